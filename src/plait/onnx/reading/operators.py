"""The table of the operators that can be read."""

from plait.onnx.reading import (
    arithmetic,
    attention,
    layers,
    logic,
    lookups,
    norms,
    pooling,
    quantized,
    reductions,
    resize,
    shapes,
)

_FAMILIES = (
    arithmetic,
    attention,
    layers,
    logic,
    lookups,
    norms,
    pooling,
    quantized,
    reductions,
    resize,
    shapes,
)
READERS = {name: reader for family in _FAMILIES for name, reader in family.reads.items()}
