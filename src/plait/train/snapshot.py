"""All that a network's next step depends on, beside its state dict."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from plait.core.arrays import Array
from plait.graph.state import State
from plait.nn.noise import Random
from plait.nn.parts import Counter, Shard
from plait.optim.base import zeros_like
from plait.train.network import Network
from plait.train.ranks import shard_of


def _states(net: Network) -> dict[str, State]:
    """Those that exist so far."""
    assert net.optimizer is not None
    parameters, sums = net._objective.parameters(), net._accumulator
    found = {f"optimizer/{name}": x for name, x in net.optimizer._states(parameters).items()}
    for name, part in net._objective.parts():
        if isinstance(part, Counter) and not part.in_state_dict:
            found[f"counter/{name}"] = part
    return found | {
        f"gradient/{n}": sums.buffers[p] for n, p in parameters.items() if p in sums.waiting
    }


def capture(net: Network) -> dict[str, Array]:
    arrays = {name: np.array(state.value, order="C") for name, state in _states(net).items()}
    for name, part in [("", net.model), *net._objective.parts()]:
        if isinstance(part, Random):
            arrays[f"seed/{name}"] = np.array(part.seed, np.uint64)
    arrays["accumulated"] = np.array([net._accumulator.steps, net._accumulator.samples], np.int64)
    if scale := net._objective.scale:
        arrays["loss_scale"] = np.array([scale.value, scale.good_runs], np.float64)
    return arrays


def restore(net: Network, arrays: Mapping[str, Array]) -> None:
    """For a network like the one that was captured. What that had not made yet starts at 0."""
    assert net.optimizer is not None
    parameters, sums = net._objective.parameters(), net._accumulator
    net.optimizer._make_states(parameters, [name.removeprefix("optimizer/") for name in arrays])
    sums.waiting = {p for name, p in parameters.items() if f"gradient/{name}" in arrays}
    sums.buffers |= {p: zeros_like(p) for p in sums.waiting if p not in sums.buffers}
    sums.steps, sums.samples = map(int, arrays["accumulated"])
    for name, state in _states(net).items():
        state.load(arrays[name] if name in arrays else np.zeros(state.shape, state.dtype))
    for name, part in [("", net.model), *net._objective.parts()]:
        if isinstance(part, Random) and f"seed/{name}" in arrays:
            part.seed = int(arrays[f"seed/{name}"])
    if (scale := net._objective.scale) and "loss_scale" in arrays:
        scale.value, scale.good_runs = float(arrays["loss_scale"][0]), int(arrays["loss_scale"][1])


def _shards(net: Network, names: Iterable[str]) -> dict[str, Shard]:
    """Of the arrays that have a sharded parameter's shape: itself, its moments and its gradient."""
    parameters, found = dict(net._objective.parts()), dict[str, Shard]()
    for name in names:
        shard = shard_of(parameters.get(re.sub(r"^(optimizer/\d+|gradient)/", "", name)))
        found |= {name: shard} if shard else {}
    return found


def joined(net: Network, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """With whole parameters in place of shards, so that any mesh can take them."""
    ranks, shards = net._objective.ranks, _shards(net, arrays)
    return {n: ranks.whole(x, shards[n]) if ranks and n in shards else x for n, x in arrays.items()}


def divided(net: Network, arrays: Mapping[str, Array]) -> dict[str, Array]:
    shards = {n: s for n, s in _shards(net, arrays).items() if arrays[n].shape == s.shape}
    return {name: x[shards[name].box] if name in shards else x for name, x in arrays.items()}
