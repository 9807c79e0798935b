"""`from_torch` and `to_torch`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch

from plait import nn
from plait.core.arrays import as_array
from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument, Unsupported
from plait.graph import trace
from plait.graph.nodes import Type
from plait.graph.state import State
from plait.nn.noise import Random, next_draw
from plait.nn.normalization import learning_batch_norm
from plait.nn.parts import Counter
from plait.ops.checks import Tensor
from plait.ops.conv_passes import filter_order
from plait.pytorch.stand_ins import StandIn
from plait.pytorch.tensors import array_of
from plait.pytorch.tracer import MissingOperatorError, Tracer
from plait.stored.model import GraphModel
from plait.stored.recording import recorded
from plait.stored.sizes import plain

_WHO = "from_torch"
_WITH_FILTERS = torch.nn.modules.conv._ConvNd, torch.nn.Linear
_BatchNorm = torch.nn.modules.batchnorm._BatchNorm
# The name of the one stream of random numbers. No module of PyTorch's can have a part so named.
_RANDOM = "training"


def converted(model: Any, example: Any) -> GraphModel:
    model = getattr(model, "_orig_mod", model)  # What `torch.compile` has wrapped.
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgument(
            f"{_WHO}: model is {type(model).__name__}; expected a torch.nn.Module"
        )
    given = example if isinstance(example, tuple | list) else [example]
    arrays = [array_of(x) if isinstance(x, torch.Tensor) else as_array(x, _WHO) for x in given]
    live = _Live(model)
    try:
        graph = recorded(live, [Type(x.shape, x.dtype) for x in arrays])
    except MissingOperatorError as error:
        raise Unsupported(
            f"{_WHO}: Plait cannot translate {error}. torch.compile(model, backend='plait') would "
            "leave just that to PyTorch"
        ) from error
    except Unsupported as error:
        raise Unsupported(f"{_WHO}: {error}") from error
    return GraphModel(graph, {name: state.value for name, state in live.states.items()})


def as_tensors(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise InvalidArgument(f"to_torch: got {type(state).__name__}; expected a state dict")

    def tensor(name: str) -> Any:
        array = np.array(as_array(state[name], f"to_torch: {name}"), order="C")
        # PyTorch does not know NumPy's bfloat16, so the bits pass as integers.
        bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))

    return {name: tensor(name) for name in state}


class _Live(nn.Module):
    """Runs a PyTorch model's own code at each trace, on a copy that has stand-ins for weights."""

    def __init__(self, model: Any) -> None:
        self._model, self._random = model, Random()
        self._tensors = model.state_dict(keep_vars=True)
        modules = list(model.modules())
        filters = {id(x.weight) for x in modules if isinstance(x, _WITH_FILTERS)}
        counts = {id(x.num_batches_tracked) for x in modules if isinstance(x, _BatchNorm)}
        self._states: dict[int, State] = {}
        for name, tensor in self._tensors.items():
            if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
                raise Unsupported(f"{_WHO}: {name} in the state dict is no tensor with contents")
            if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
                raise Unsupported(f"{_WHO}: {name} has a hook, which Plait would not call")
            if id(tensor) not in self._states:
                self._states[id(tensor)] = _state(
                    tensor, id(tensor) in filters, id(tensor) in counts
                )
        if any(id(own) not in self._states for own in model.parameters()):
            raise Unsupported(f"{_WHO}: the model's state dict does not hold its own parameters")
        self.states = {name: self._states[id(tensor)] for name, tensor in self._tensors.items()}

    def __plait_parts__(self) -> Mapping[str, Any]:
        return {**self.states, _RANDOM: self._random}

    def forward(self, *inputs: Tensor) -> Any:
        tracer = Tracer(functools.partial(next_draw, self._random), differentiates=True)
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            model, held = self._copy(tracer)
            buffers = dict(model.named_buffers(remove_duplicate=False))
            given = [tracer.stand_in(_like(x), x) for x in inputs]
            with _naming_layers(model), _taking_lone_values(), tracer.translating():
                returned = _main_output(model(*given))
            results = _read(tracer, returned)
            _keep_assigned(tracer, model, {n: x for n, x in buffers.items() if n in self.states})
        for state, own in held.items():
            if own.contents.root.writes:
                if isinstance(state, nn.Parameter):
                    raise Unsupported("the model's forward writes to a parameter")
                now = trace.current()
                now.assign(state, now.value_of(own.contents.root.read(), _WHO))
        return results

    def _copy(self, tracer: Tracer) -> tuple[Any, dict[State, StandIn]]:
        """What `forward` caches on the copy cannot reach the user's model, or another trace."""
        memo, held = dict[int, Any](), dict[State, StandIn]()
        for module in self._model.modules():
            for tensor in (vars(module) | module._parameters | module._buffers).values():
                if isinstance(tensor, torch.Tensor) and id(tensor) not in memo:
                    if (state := self._states.get(id(tensor))) is None:
                        memo[id(tensor)] = tensor.cpu() if tensor.is_leaf else tensor.detach().cpu()
                    else:
                        memo[id(tensor)] = held[state] = tracer.stand_in(tensor, state)
        model = copy.deepcopy(self._model, memo)
        # Parts that the user has put in eval mode within a training model stay so.
        fixed = [x for x in model.modules() if model.training and not x.training]
        model.train().train(self.training)
        for module in fixed:
            module.training = False
        for module in model.modules():
            if type(module) is torch.nn.SyncBatchNorm:  # Plait has its own setting for that.
                module.forward = functools.partial(_BatchNorm.forward, module)
            if isinstance(module, _BatchNorm) and isinstance(module.running_mean, StandIn):
                running = module.running_mean.contents.value, module.running_var.contents.value
                count, module.num_batches_tracked = module.num_batches_tracked, None
                learned = [own.contents.value for own in module.parameters(recurse=False)]
                tracer.batch_norms[id(module.running_mean)] = functools.partial(
                    _always_learning if all(x.frozen for x in learned) else learning_batch_norm,
                    running=running,
                    counter=None if count is None else count.contents.value,
                    momentum=module.momentum,
                )
        return model, held


def _always_learning(x: Tensor, scale: Tensor, bias: Tensor, **settings: Any) -> Tensor:
    """In PyTorch, unlike in Plait, a batch norm with frozen parameters follows its batches."""
    scale, bias = (trace.current().value_of(own, _WHO) for own in (scale, bias))
    return learning_batch_norm(x, scale, bias, **settings)


def _keep_assigned(tracer: Tracer, model: Any, buffers: Mapping[str, Any]) -> None:
    """Where `forward` has assigned another tensor to a buffer, writes that to the old one."""
    now = dict(model.named_buffers(remove_duplicate=False))
    new = {
        name: tracer.read(now.get(name)) for name, x in buffers.items() if now.get(name) is not x
    }
    for name, value in new.items():
        if value is None or value.shape != tracer.read(buffers[name]).shape:
            raise Unsupported(f"the model's forward gives the buffer {name} another shape")
        tracer.replace(buffers[name], trace.current().value_of(value, _WHO))


def _state(tensor: Any, is_filter: bool, is_count: bool) -> State:
    array = array_of(tensor)
    if is_count:
        counter = Counter(in_state_dict=True)
        counter.load(array)
        return counter
    if not isinstance(tensor, torch.nn.Parameter) or array.dtype not in FLOATS:
        return State(array)
    parameter = nn.Parameter(array, order=filter_order(array.ndim) if is_filter else None)
    parameter.frozen = not tensor.requires_grad
    return parameter


def _like(x: Tensor) -> Any:
    return torch.empty(list(map(plain, x.shape)), dtype=getattr(torch, x.dtype.name), device="meta")


def _main_output(returned: Any) -> Any:
    """The logits, where a model gives them by that name."""
    if isinstance(returned, Mapping):
        return returned.get("logits", returned)
    return getattr(returned, "logits", returned)


def _read(tracer: Tracer, returned: Any) -> Any:
    if isinstance(returned, Mapping):
        return {name: _read(tracer, branch) for name, branch in returned.items()}
    if isinstance(returned, Sequence) and not isinstance(returned, str):
        return tuple(_read(tracer, branch) for branch in returned)
    if not isinstance(returned, torch.Tensor | None):
        raise Unsupported(f"the model returns a {type(returned).__name__}; expected tensors")
    return tracer.read(returned)


def _taking_lone_values() -> AbstractContextManager[object]:
    """PyTorch's batch norm refuses one value per channel, as an epoch's last batch may have."""
    return mock.patch.object(torch.nn.functional, "_verify_batch_size", return_value=None)


@contextmanager
def _naming_layers(model: Any) -> Iterator[None]:
    """Nodes get the path of the module that records them."""
    now = trace.current()
    prefix, outer = now.layer, list[str | None]()

    def enter(path: str, *_: Any) -> None:
        outer.append(now.layer)
        now.layer = ".".join(filter(None, [prefix, path]))

    def leave(*_: Any) -> None:
        now.layer = outer.pop()

    for path, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(functools.partial(enter, path), prepend=True)
            module.register_forward_hook(leave)
    with now.in_layer(prefix or ""):
        yield
