"""A routine with `quantize` and `dequantize` around some of its layers."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.core.arrays import Array
from plait.quantization.layers import FoundLayer, layers_of
from plait.quantization.scales import Range, RoundedWeights
from plait.stored import format
from plait.stored.editing import Editor, Reference
from plait.stored.format import Routine, Step


class Calibrated(NamedTuple):
    weights: RoundedWeights
    input: Range
    output: Range | None  # For a term of a residual sum.


def gate_of(name: str) -> str:
    return f"{name}.is_int8"


class _Rounding(NamedTuple):
    """A layer's wish that a tensor be held in 8 bits. `part` names the scale."""

    layer: str
    part: str
    range: Range


class Rewriter:
    """`state` collects the arrays that the new routines name.

    With `gates`, a bool in the state switches each layer between its two forms, and all arithmetic
    is in floats. One plan can then try any choice of layers.
    """

    def __init__(self, chosen: Mapping[Hashable, Calibrated], *, gates: bool = False) -> None:
        self.state: dict[str, Array] = {}
        self._chosen, self._gates = chosen, gates

    def rewritten(self, routine: Routine) -> Routine:
        layers = {own.place: own for own in layers_of(routine)}
        chosen = {place: own for place, own in layers.items() if own.key in self._chosen}
        norms = {own.last: place for place, own in chosen.items() if own.last != place}
        wishes = self._wishes(list(chosen.values()))
        self._editor = editor = Editor()
        # Other steps read the 8-bit tensor too, so that the floats need not be stored.
        rounded, shared = dict[Reference, Any](), dict[Reference, Any]()
        for place, step in enumerate(routine):
            if place in chosen:
                self._product(chosen[place], step, rounded)
            elif place in norms:
                editor.places[place] = editor.places[norms[place]]
            else:
                is_exact = place in layers or step.op in (format.RETURN, "size")
                editor.copy(place, step, None if is_exact else shared)
            for result, own in wishes[place].items():
                x = editor.moved({"step": place, "result": result})
                rounded[place, result] = y = self._rounded(x, own, step.layer)
                shared |= {} if step.op == format.INPUT else {(place, result): y}
        return editor.steps

    def _wishes(self, layers: Sequence[FoundLayer]) -> Mapping[int, Mapping[int, list[_Rounding]]]:
        """By step and result. Rounding and max pooling commute, so rounding comes first."""
        wishes: dict[int, dict[int, list[_Rounding]]] = defaultdict(lambda: defaultdict(list))
        for own in layers:
            found = self._chosen[own.key]
            for place, result in filter(None, [own.data, own.pooled]):
                wishes[place][result].append(_Rounding(own.name, "input_scale", found.input))
            if own.is_added and found.output:
                wishes[own.last][0].append(_Rounding(own.name, "output_scale", found.output))
        return wishes

    def _part(self, layer: str, name: str, array: Array) -> Any:
        self.state[f"{layer}.{name}"] = array
        return {"part": f"{layer}.{name}"}

    def _switched(self, name: str, on: Any, off: Any) -> Any:
        if not self._gates:
            return on
        self.state[gate_of(name)] = np.ones((), bool)
        return self._editor.write("where", [{"part": gate_of(name)}, on, off], "")

    def _rounded(self, x: Any, wishes: Sequence[_Rounding], path: str) -> Any:
        (name, part, (scale, dtype)), write = wishes[0], self._editor.write
        factor = self._part(name, part, scale)
        y = write(
            "dequantize", [write("quantize", [x, factor], path, dtype=dtype.name), factor], path
        )
        for wish in wishes:
            x = self._switched(wish.layer, y, x)
        return x

    def _product(self, own: FoundLayer, step: Step, rounded: Mapping[Reference, Any]) -> None:
        editor, name, weights = self._editor, own.name, self._chosen[own.key].weights
        x, entry = rounded[own.data], {"step": own.data[0], "result": own.data[1]}
        integers = self._part(name, "int8_weight", weights.integers)
        scale = self._part(name, "weight_scale", weights.scale)
        w = editor.write("dequantize", [integers, scale], step.layer, axis=0)
        bias = self._part(name, "int8_bias", weights.bias)
        if self._gates:
            x = self._switched(name, x, editor.moved(entry))
            w = self._switched(name, w, self._part(name, "exact_weight", weights.exact))
            bias = self._switched(name, bias, self._part(name, "exact_bias", weights.exact_bias))
        options = {key: editor.moved(value) for key, value in own.options.items()}
        op = "conv" if step.op == "conv" else "linear"
        editor.places[own.place] = editor.write(op, [x, w, bias], step.layer, **options)["step"]
