"""An ONNX graph that is being written.

Runtimes have most operators for only a few types. So the graph holds each value in its *carrier*
type: 16-bit floats in float32, and integers in int64. A result is rounded to its own type, and
then widened again.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from plait.core.dtypes import INT64, INTEGERS, DType, widened
from plait.graph.nodes import Value
from plait.onnx.ties import MOVES
from plait.onnx.writing.steps import BATCHES, depends_on_the_batch

# By a node's class or a recipe's name: a function of the writer, the operator and its inputs. It
# writes the operator, and gives its result or a tuple of them.
Rules: TypeAlias = dict[Any, Callable[..., Any]]
FAR = 2**62  # As the end of a slice, it is beyond any axis.


def carrier(dtype: DType) -> DType:
    return INT64 if dtype in INTEGERS else widened(dtype)


class Writer:
    """Collects the nodes. An input of a node is a traced value, a tensor's name or a constant."""

    def __init__(
        self, twins: Mapping[Value, Value], batch_of: str, taken: Iterable[str], opset: int
    ) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.names: dict[Value, str] = {}
        self.twins, self._batch_of, self._taken, self._opset = twins, batch_of, set(taken), opset
        self.unsigned: dict[str, str] = {}  # For int8 tensors, their uint8 twins: 128 higher.
        self._narrow: dict[tuple[str, DType], str] = {}  # What each carrier was widened from.

    def name_of(self, source: Any) -> str:
        if isinstance(source, Value):
            return self.names[source]
        if isinstance(source, str):
            return source
        dtype = np.float32 if isinstance(source, float) else np.int64
        array = source if isinstance(source, np.ndarray) else np.array(source, dtype)
        return self.node("Constant", value=numpy_helper.from_array(array))

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Adds a node that has `count` results."""
        given, names = list(map(self.name_of, inputs)), list[str]()
        for _ in range(count):
            name = f"{operator}_{len(self.nodes)}"
            while name in self._taken or name in names:
                name += "_"
            names.append(name)
        self.nodes.append(helper.make_node(operator, given, names, names[0], **attributes))
        return names

    def number(self, value: float, like: Value) -> str:
        return self.name_of(np.array(value, carrier(like.dtype)))

    def cast(self, source: Any, old: DType, new: DType) -> str:
        name = self.name_of(source)
        if old == new or (name, new) in self._narrow:
            return self._narrow.get((name, new), name)
        made = self.node("Cast", name, to=helper.np_dtype_to_tensor_dtype(new))
        if new == carrier(old):
            self._narrow[made, old] = name
        return made

    def rounded(self, source: str, dtype: DType) -> str:
        """A tensor of the carrier type, with only what `dtype` can hold."""
        return self.cast(self.cast(source, carrier(dtype), dtype), dtype, carrier(dtype))

    def on_numbers(self, function: Callable[..., str], *inputs: Value) -> str:
        """Writes `function`, which takes no bools, and whose result has its inputs' type."""
        held = carrier(inputs[0].dtype)
        number = INT64 if held.kind == "b" else held
        return self.cast(function(*(self.cast(x, held, number) for x in inputs)), number, held)

    def without_nan(self, x: Value, fill: float) -> str:
        return self.node("Where", self.node("IsNaN", x), self.number(fill, x), x)

    def reduce(self, kind: str, source: Any, axes: Sequence[int], *, keepdims: bool = False) -> str:
        if not axes:
            return self.name_of(source)
        if kind == "Sum" or self._opset >= 18:
            return self.node(f"Reduce{kind}", source, list(axes), keepdims=int(keepdims))
        return self.node(f"Reduce{kind}", source, axes=axes, keepdims=int(keepdims))

    def transposed(self, source: Any, order: Iterable[int]) -> str:
        axes = list(map(int, order))
        is_kept = axes == sorted(axes)
        return self.name_of(source) if is_kept else self.node("Transpose", source, perm=axes)

    def drop_unused(self, outputs: Iterable[str]) -> None:
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                kept.append(node)
        self.nodes = kept[::-1]

    def reused(self, weights: Iterable[str]) -> list[str]:
        """The weights that have several uses."""
        sources, counts = {name: name for name in weights}, Counter[str]()
        for node in self.nodes:
            if node.op_type in MOVES and node.input[0] in sources:
                sources[node.output[0]] = sources[node.input[0]]
            elif node.op_type != "Shape":
                counts.update(sources[name] for name in node.input if name in sources)
        return [name for name, count in counts.items() if count > 1]

    def multiples(self, value: Value) -> list[int]:
        """Each axis's size as a multiple of the batch size, or 0 if the size is fixed."""
        found = []
        for sizes in zip(value.shape, self.twins[value].shape, strict=True):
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


def same(operator: str) -> Callable[..., str]:
    """The rule of an operator that has no options, and that ONNX has too."""
    return lambda w, op, *inputs: w.node(operator, *inputs)
