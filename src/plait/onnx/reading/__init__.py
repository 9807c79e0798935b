"""From an ONNX graph to a module."""
