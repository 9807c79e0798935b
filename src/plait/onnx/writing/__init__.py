"""From a traced module to an ONNX graph."""
