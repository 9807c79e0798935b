"""An ONNX graph that is being written."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from plait.core.errors import Unsupported
from plait.graph.nodes import Value
from plait.onnx.ties import MOVES
from plait.onnx.writing.steps import BATCHES, depends_on_the_batch


class Writer:
    """Collects the nodes. An input of a node is a traced value, a tensor's name or a constant."""

    def __init__(self, twins: Mapping[Value, Value], batch_of: str, taken: Iterable[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.names: dict[Value, str] = {}
        self._twins, self._batch_of, self._taken = twins, batch_of, set(taken)

    def name_of(self, source: Any) -> str:
        if isinstance(source, Value):
            if source not in self.names:
                raise Unsupported("onnx.save: the positions of extremes cannot be exported")
            return self.names[source]
        if isinstance(source, str):
            return source
        dtype = np.float32 if isinstance(source, float) else np.int64
        array = source if isinstance(source, np.ndarray) else np.array(source, dtype)
        return self.node("Constant", value=numpy_helper.from_array(array))

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        given = list(map(self.name_of, inputs))
        name = f"{operator}_{len(self.nodes)}"
        while name in self._taken:
            name += "_"
        self.nodes.append(helper.make_node(operator, given, [name], name, **attributes))
        return name

    def reused(self, weights: Iterable[str]) -> list[str]:
        """The weights that have several uses."""
        sources, counts = {name: name for name in weights}, Counter[str]()
        for node in self.nodes:
            if node.op_type in MOVES and node.input[0] in sources:
                sources[node.output[0]] = sources[node.input[0]]
            else:
                counts.update(sources[name] for name in node.input if name in sources)
        return [name for name, count in counts.items() if count > 1]

    def multiples(self, value: Value) -> list[int]:
        """Each axis's size as a multiple of the batch size, or 0 if the size is fixed."""
        found = []
        for sizes in zip(value.shape, self._twins[value].shape, strict=True):
            times = 0 if sizes[0] == sizes[1] else sizes[0] // BATCHES[0]
            if sizes[0] != sizes[1] and sizes != tuple(times * batch for batch in BATCHES):
                raise depends_on_the_batch("a size that is no multiple of it")
            found.append(times)
        return found

    def shape(self, value: Value, *, may_infer: bool = False) -> str:
        multiples = self.multiples(value)
        fixed = [0 if times else size for size, times in zip(value.shape, multiples, strict=True)]
        if np.count_nonzero(multiples) <= may_infer:
            return self.name_of([-1 if m else n for n, m in zip(fixed, multiples, strict=True)])
        batch = self.node("Shape", self._batch_of, start=0, end=1)
        return self.node("Add", self.node("Mul", batch, multiples), fixed)

    def declared(self, name: str, value: Value) -> onnx.ValueInfoProto:
        sizes: Sequence[int | str] = [
            size if not times else "batch" if times == 1 else f"{times}*batch"
            for size, times in zip(value.shape, self.multiples(value), strict=True)
        ]
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor_value_info(name, kind, sizes)
