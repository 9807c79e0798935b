"""The table of the operators that can be read."""

from plait.onnx.reading import arithmetic, layers, pooling, resize, shapes

READERS = arithmetic.reads | layers.reads | pooling.reads | resize.reads | shapes.reads
