"""Which initializers are trained, and which of their uses share a parameter.

Exporters store arrays that happen to be equal once, so several uses need not mean a tied weight.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from plait.core.arrays import Array
from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument
from plait.core.notices import listed
from plait.graph.state import State
from plait.nn import Parameter
from plait.onnx.reading.operators import READERS
from plait.onnx.reading.scopes import UniqueNames, every, graphs_in
from plait.onnx.reading.uses import (
    CONSTANT,
    FROZEN,
    WEIGHT,
    ArrayUse,
    Operand,
    deciding,
    frozen_in,
    redirect,
    uses_in,
)
from plait.onnx.ties import TIED, Undecided
from plait.ops.conv_passes import filter_order

Tied: TypeAlias = bool | Collection[str] | None
# An initializer that these operators use is a weight, even if it has only one element.
_LAYERS = {
    "Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu", "BatchNormalization", "LayerNormalization",
    "RMSNormalization", "GroupNormalization", "InstanceNormalization",
}  # fmt: skip
_FLAT = {
    "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "Floor", "Ceil",
    "Round", "Sign", "ArgMax", "ArgMin", "QuantizeLinear", "DequantizeLinear",
}  # fmt: skip
_FLOAT_TYPES = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16
_FILTERS = {("Conv", 1), ("ConvTranspose", 1), ("Gemm", 1)}


class _Initializers(NamedTuple):
    """`roots` maps a name or alias to its initializer. The `constants` do not become states."""

    arrays: dict[str, Array]
    roots: dict[str, str]
    constants: set[str]
    frozen: set[Operand]


def weights_of(model: onnx.ModelProto, tied: Tied) -> tuple[dict[str, Array], dict[str, State]]:
    """The constants and the states, by name. The graph is rewritten to use these names."""
    names = UniqueNames(model.graph)
    arrays, roots, constants, _ = stored = _stored(model.graph)
    joined, undecided = _ties(model, stored, tied)
    states, by_root, moved = dict[str, State](), dict[str, State](), list[tuple[ArrayUse, str]]()
    for (name, role, n), uses in _groups(model.graph, stored, joined | undecided).items():
        root, own = roots[name], name
        state = _state(arrays[name], uses, root if root in undecided else None)
        if role == WEIGHT and root in joined:
            state = by_root.setdefault(root, state)
        if name in states or name in constants:
            label = f"use{n + 1}" if role == WEIGHT else f"{role}{n + 1 if n else ''}"
            own, state.former = names.fresh(f"{name}.{label}"), states.get(name, arrays[name])
        states[own] = state
        moved += [(use, own) for use in uses if own != name or role != WEIGHT]
    redirect(moved, names)
    states |= {name: Parameter(arrays[name]) for name in arrays.keys() - constants - states.keys()}
    for name in names.former.keys() & states.keys():
        other = states.get(names.former[name])
        fits = other is not None and other.shape == states[name].shape
        states[name].former = other if fits else arrays[name]
    in_order = {name: states[name] for name in (*arrays, *states) if name in states}
    return {name: arrays[name] for name in constants}, in_order


def _stored(graph: onnx.GraphProto) -> _Initializers:
    """Exporters give an initializer an alias through an Identity node. Such nodes are removed."""
    arrays = {x.name: numpy_helper.to_array(x) for own in graphs_in(graph) for x in own.initializer}
    roots, places = {name: name for name in arrays}, []
    for place, node in enumerate(graph.node):
        if node.op_type == "Identity" and node.input[0] in arrays:
            arrays[node.output[0]] = arrays[node.input[0]]
            roots[node.output[0]] = roots[node.input[0]]
            places.append(place)
    for place in reversed(places):
        del graph.node[place]
    operators = defaultdict(set)
    for node in every(graph.node):
        for name in node.input if _passes_gradients(node) else ():
            operators[name].add(node.op_type)
    constants = {name for name, array in arrays.items() if _is_constant(array, operators[name])}
    frozen = frozen_in(graph, {name: x for name, x in arrays.items() if x.dtype in FLOATS})
    return _Initializers(arrays, roots, constants | (deciding(graph) & arrays.keys()), frozen)


def _passes_gradients(node: onnx.NodeProto) -> bool:
    targets = (a.i for a in node.attribute if node.op_type == "Cast" and a.name == "to")
    return node.op_type not in _FLAT and all(to in _FLOAT_TYPES for to in targets)


def _is_number(array: Array, operators: Iterable[str]) -> bool:
    return array.size <= 1 and _LAYERS.isdisjoint(operators)


def _is_constant(array: Array, operators: set[str]) -> bool:
    is_trainable = array.dtype in FLOATS and operators and operators <= READERS.keys()
    # An infinity marks a mask, which training must leave alone.
    return not is_trainable or _is_number(array, operators) or bool(np.isinf(array).any())


def _ties(model: onnx.ModelProto, stored: _Initializers, tied: Tied) -> tuple[set[str], set[str]]:
    """The initializers that are tied, and the ones for which the user has yet to decide."""
    arrays, roots, constants, frozen = stored
    shared = {
        keys[use.name]: None
        for keys in (roots, {name: name for name in roots})
        for use, n in uses_in(model.graph, keys, frozen)
        if n and use.role == WEIGHT and use.name not in constants
    }
    if not isinstance(tied, bool | None):
        if unknown := [name for name in tied if name not in shared]:
            raise InvalidArgument(
                f"onnx.load: tied names {listed(map(repr, unknown))}; the initializers that "
                f"several layers train are {listed(map(repr, shared)) or 'none'}"
            )
        return set(tied), set()
    if tied is False:
        return set(), set()
    notes = (json.loads(note.value) for note in model.metadata_props if note.key == TIED)
    marked = shared.keys() & next(notes, ()) if model.producer_name == "plait" else set()
    unclear = {roots[name] for name in shared if (arrays[name] != arrays[name].flat[:1]).any()}
    return (marked | unclear, set()) if tied else (marked, unclear - marked)


def _groups(
    graph: onnx.GraphProto, stored: _Initializers, whole: set[str]
) -> Mapping[tuple[str, str, int], list[ArrayUse]]:
    """The uses that share a state, by name, role and number. `whole` weights are not split."""
    floats = {name: name for name, array in stored.arrays.items() if array.dtype in FLOATS}
    numbered, groups = uses_in(graph, floats, stored.frozen), defaultdict(list)
    # Resize's scales stay a constant, but a layer's weight that equals them must be trained.
    fixed = {use.name for use, _ in numbered if use.role == CONSTANT}
    for use, n in numbered:
        is_layers = use.name in fixed and use.node.op_type in _LAYERS
        if use.role != CONSTANT and (use.name not in stored.constants or is_layers):
            is_whole = use.role == WEIGHT and {use.name, stored.roots[use.name]} & whole
            groups[use.name, use.role, 0 if is_whole or use.role == FROZEN else n].append(use)
    return groups


def _state(array: Array, uses: Sequence[ArrayUse], undecided: str | None) -> State:
    inputs = {(use.node.op_type, use.position) for use in uses if not use.moves}
    if uses[0].role == FROZEN:  # The file does not say so, and `unfreeze` can undo a wrong guess.
        guessed = Parameter(array)
        guessed.frozen = True
        return guessed
    if uses[0].role != WEIGHT or _is_number(array, (use.node.op_type for use in uses)):
        return State(array)
    order = filter_order(array.ndim) if array.ndim > 1 and inputs & _FILTERS else None
    if undecided is None:
        return Parameter(array, order=order)
    parameter = Undecided(array, order=order)
    parameter.initializer = undecided
    return parameter
