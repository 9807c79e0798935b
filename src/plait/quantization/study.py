"""Watching a model on samples, and finding the layers that lose most in 8 bits."""

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from plait.core.arrays import Array
from plait.core.dtypes import FLOAT32, FLOAT64, FLOATS
from plait.core.errors import NonFiniteError, Unsupported
from plait.graph import tree
from plait.graph.nodes import Type
from plait.graph.vocabulary import WORDS
from plait.nn.parts import walk
from plait.ops.conv_passes import filter_order
from plait.ops.quantized import LONGEST_INTEGER_SUM
from plait.quantization.layers import FoundLayer, layers_of
from plait.quantization.rewriting import Calibrated, Rewriter, gate_of
from plait.quantization.scales import Observed, rounded_weights
from plait.stored import format
from plait.stored.editing import Editor, pruned, tagged
from plait.stored.format import Routine, StoredGraph, StoredPart
from plait.stored.model import GraphModel, player_of

Batch: TypeAlias = tuple[Array, ...]
Chosen: TypeAlias = Mapping[Hashable, Calibrated]
M = TypeVar("M", bound=GraphModel)

# Each layer is tried alone on about this many samples.
_FOR_A_LAYER = 16
# An output is compared at no more positions than this, in each batch.
_MOST_COMPARED = 1 << 18
_SHAPING = {"reshape", "subscript", "slice", "transpose", "broadcast_to", "identity"}


class Study:
    def __init__(
        self, graph: StoredGraph, state: Mapping[str, Array], batches: Sequence[Batch]
    ) -> None:
        self._graph, self._state, self._batches = graph, state, batches
        inputs = [Type(x.shape, x.dtype) for x in batches[0]]
        self._routine = player_of(graph, state).first_fit(graph.inference, inputs)
        self.layers = layers_of(self._routine)
        self._exact: list[list[Array]] = []
        self._calibrated = self._calibrate()

    def _model(self, kind: type[M], routines: Sequence[Routine], more: Mapping[str, Array]) -> M:
        """It has only the state that the routines name, and trains none of it."""
        graph, routines = self._graph, list(map(pruned, routines))
        entries = (
            x for own in routines for step in own for x in tagged(step, "part", "constant", "array")
        )
        used = {value for entry in entries for value in entry.values()}
        fixed = dict.fromkeys([format.PARAMETER, format.FROZEN], format.BUFFER)
        parts = [own._replace(kind=fixed.get(own.kind, own.kind)) for own in graph.parts]
        parts += [
            StoredPart(format.BUFFER, [name], filter_order(x.ndim) if x.ndim > 1 else None)
            for name, x in more.items()
        ]
        parts = [part for part in parts if not used.isdisjoint(part.names)]
        constants = [x if n in used else np.zeros(0) for n, x in enumerate(graph.constants)]
        made = StoredGraph(graph.inputs, parts, routines, routines, constants)
        return kind(made, {**self._state, **more})

    def rewritten(self, kind: type[M], rewriter: Rewriter) -> M:
        """A routine for another batch size stays in float if it computes something else."""
        seen = _arithmetic(self._routine)
        routines = [
            rewriter.rewritten(own) if _arithmetic(own) == seen else own
            for own in self._graph.inference
        ]
        return self._model(kind, routines, rewriter.state)

    def _tapped(self, taps: Sequence[tuple[int, Any]], outputs: Any = None) -> GraphModel:
        """A model that gives each entry as it is before the step at its place, then `outputs`."""
        editor, read, waiting = Editor(), dict[int, Any](), defaultdict(list)
        for n, (place, entry) in enumerate(taps):
            waiting[place].append((n, entry))
        for place, step in enumerate(self._routine):
            for n, entry in waiting[place]:
                read[n] = editor.write(format.READ, [editor.moved(entry)], "")
            if step.op != format.RETURN:
                editor.copy(place, step)
        editor.write(format.RETURN, [[*map(read.get, range(len(taps))), editor.moved(outputs)]], "")
        return self._model(GraphModel, [editor.steps], {})

    def _constants(self) -> dict[FoundLayer, dict[str, Array]]:
        """Those of each layer that suits the integer kernels. Weights may be computed."""
        taps = [(own.last, entry) for own in self.layers for entry in own.constants.values()]
        arrays, found = iter(self._tapped(taps)(*self._batches[0]) if taps else ()), {}
        for own in self.layers:
            constants = {name: next(arrays) for name in own.constants}
            weight, is_turned = constants["weight"], self._routine[own.place].op == "matmul"
            constants["weight"] = weight = weight.T if is_turned else weight
            is_short = 0 < math.prod(weight.shape[1:]) <= LONGEST_INTEGER_SUM
            if weight.dtype == FLOAT32 and is_short and not (is_turned and weight.ndim != 2):
                found[own] = constants
        if not found:
            raise Unsupported("quantize: the model has no float32 convolution or linear layer")
        return found

    def _calibrate(self) -> Chosen:
        constants, end = self._constants(), len(self._routine) - 1
        inputs = {
            own: (own.data, 1 if self._routine[own.place].op == "conv" else -1) for own in constants
        }
        outputs = {own: ((own.last, 0), -1) for own in constants if own.is_added}
        seen = {key: Observed(key[1]) for key in (*inputs.values(), *outputs.values())}
        taps = [(end, {"step": place, "result": result}) for (place, result), _ in seen]
        watched = self._tapped(taps, self._routine[end].arguments[0])
        for batch in self._batches:
            *tensors, results = watched(*batch)
            self._exact.append(_compared(results))
            for observed, x in zip(seen.values(), tensors, strict=True):
                observed.add(x)
        chosen: dict[Hashable, Calibrated] = {}
        for own, arrays in constants.items():
            data, result = seen[inputs[own]], seen[outputs[own]] if own.is_added else None
            if not data.is_finite or not all(np.isfinite(x).all() for x in arrays.values()):
                raise NonFiniteError(f"quantize: {own.name} has NaN or inf in its input or weights")
            weights = rounded_weights(arrays, own.eps, data.means)
            chosen[own.key] = Calibrated(weights, data.range(), result.range() if result else None)
        return chosen

    def error(self, model: GraphModel, batches: int | None = None) -> float:
        """That of the output which errs most."""
        results = [_compared(model(*batch)) for batch in self._batches[:batches]]
        found, exact = (
            map(np.concatenate, zip(*own, strict=True)) for own in (results, self._exact[:batches])
        )
        if not results[0]:
            raise Unsupported(
                "quantize: the model gives no floats, so its error cannot be measured"
            )
        return max(map(_error, found, exact))

    def choices(self, tolerance: float) -> Iterator[Chosen]:
        """All layers first. Then as many as seem to fit the tolerance, and fewer and fewer."""
        yield (every := self._calibrated)
        trial = self.rewritten(GraphModel, Rewriter(every, gates=True))
        parts = dict(walk(trial))
        gates: dict[Hashable, Any] = {
            own.key: parts[gate_of(own.name)] for own in self.layers if own.key in every
        }

        def error_of(keys: Collection[Hashable], batches: int | None = None) -> float:
            for key, gate in gates.items():
                gate.load(np.array(key in keys))
            return self.error(trial, batches)

        few = math.ceil(_FOR_A_LAYER / len(self._batches[0][0]))
        ranked = sorted(every, key=lambda key: error_of([key], few))
        count = bisect.bisect(range(1, len(ranked)), tolerance, key=lambda n: error_of(ranked[:n]))
        for fewer in 0, *(2**n for n in range(count.bit_length() + 1)):
            yield {key: every[key] for key in ranked[: max(count - fewer, 0)]}


def _error(found: Array, exact: Array) -> float:
    """The root mean square difference, over the exact values' standard deviation."""
    if not np.isfinite(exact).all():
        raise NonFiniteError("quantize: the model gives NaN or inf on these samples")
    spread = exact.std() or np.abs(exact).max() or 1.0
    return float(np.nan_to_num(np.sqrt(np.mean((found - exact) ** 2)) / spread, nan=math.inf))


def _compared(outputs: Any) -> list[Array]:
    """Each float output as a vector. Of a large one it takes some positions, always the same."""
    vectors = [y.ravel() for y in tree.leaves(outputs) if y.dtype in FLOATS and y.size]
    return [
        (
            np.random.default_rng(0).choice(y, _MOST_COMPARED) if y.size > _MOST_COMPARED else y
        ).astype(FLOAT64)
        for y in vectors
    ]


def _arithmetic(routine: Routine) -> list[Any]:
    """What a routine computes, without how it gets its shapes."""
    steps = (step for step in routine if step.op in WORDS and step.op not in _SHAPING)
    return [
        (step.op, [x for x in step.arguments if not isinstance(x, dict | list)]) for step in steps
    ]
