"""The pass that a model is being traced for, and the axis order of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

from plait.core.errors import InvalidArgument
from plait.core.layout import channels_last
from plait.graph import trace, tree, views
from plait.graph.nodes import Value
from plait.nn.following.followed import following
from plait.nn.parts import PLANS, walk
from plait.ops.ranks.batch import Spread

# The attributes in which a Builder notes its layout and device on each module that it makes.
LAYOUT, DEVICE = "_plait_layout", "_plait_device"

# Stands in for every layer's call: it gets the path, the layer, its inputs and the call itself.
Watcher: TypeAlias = Callable[[str, Any, tuple[Any, ...], Callable[..., Any]], Any]


class Pass(NamedTuple):
    training: bool
    paths: dict[int, str]
    watcher: Watcher | None
    warms_up_batch_norm: bool


_pass: ContextVar[Pass | None] = ContextVar("pass", default=None)


def current_pass() -> Pass | None:
    return _pass.get()


@contextmanager
def passing(
    model: object,
    *,
    training: bool,
    watcher: Watcher | None = None,
    warm_up_batch_norm: bool = False,
) -> Iterator[None]:
    """Modules that are called in this block are parts of `model`."""
    now, is_outermost = trace.current(), _pass.get() is None
    paths = {id(part): name for name, part in reversed(walk(model))}
    token = _pass.set(Pass(training, paths, watcher, warm_up_batch_norm))
    try:
        with following(model, now) if now.is_for_a_cache and is_outermost else nullcontext():
            yield
    finally:
        _pass.reset(token)


@contextmanager
def in_mode(training: bool | None) -> Iterator[None]:
    """Sets the mode for a part of the current pass. If that switches it, no state changes there."""
    now = _pass.get()
    if now is None or training is None or training == now.training:
        yield
        return
    token = _pass.set(now._replace(training=training))
    try:
        with trace.current().rehearsing():
            yield
    finally:
        _pass.reset(token)


def current_spread() -> Spread | None:
    """How the batch that is being traced is spread over ranks."""
    spread: Spread | None = trace.current().spread
    return spread


def path_of(module: object) -> str:
    """The module's name in the model that is being traced."""
    now = _pass.get()
    return now.paths.get(id(module), "") if now else ""


def title(path: str, layer: object) -> str:
    kind = getattr(layer, "__name__", type(layer).__name__)
    return f"layer {path} ({kind})" if path else f"the model ({kind})"


class _LayerError(InvalidArgument):
    """An error that already names its layer."""


@contextmanager
def naming(path: str, layer: object) -> Iterator[None]:
    """Puts the innermost layer's path into the errors of this block."""
    try:
        yield
    except InvalidArgument as error:
        if not path or isinstance(error, _LayerError):
            raise
        raise _LayerError(f"{title(path, layer)}: {error}") from error


def watched(path: str, layer: object, inputs: tuple[Any, ...], record: Callable[..., Any]) -> Any:
    """Records one call of a layer, under its name and through the pass's watcher."""

    def named(*values: Any) -> Any:
        with trace.current().in_layer(path), naming(path, layer):
            return record(*values)

    now = _pass.get()
    return now.watcher(path, layer, inputs, named) if now and now.watcher else named(*inputs)


def is_channels_last(model: object) -> bool:
    """Whether a Builder with the layout "nhwc" made the model or any layer of it."""
    parts = [model, *(part for _, part in walk(model))]
    return any(getattr(part, "__dict__", {}).get(LAYOUT) == "nhwc" for part in parts)


def device_of(model: object) -> str | None:
    """The GPU of the Builder that made the model or any layer of it."""
    parts = [model, *(part for _, part in walk(model))]
    noted = (getattr(part, "__dict__", {}).get(DEVICE, "cpu") for part in parts)
    return next((device for device in noted if device != "cpu"), None)


def place_like(made: object, model: object) -> None:
    """Gives a module the layout and the device that a Builder gave `model`."""
    layout = "nhwc" if is_channels_last(model) else "nchw"
    vars(made).update({LAYOUT: layout, DEVICE: device_of(model) or "cpu"})
    vars(made).pop(PLANS, None)


def channels_to_front(tensors: Any, inputs: Any = ()) -> Any:
    """Records (N, spatial..., C) as (N, C, spatial...), for each tensor with spatial axes."""
    return _transposed(tensors, inputs, lambda rank: (0, rank - 1, *range(1, rank - 1)))


def channels_to_back(tensors: Any, inputs: Any) -> Any:
    return _transposed(tensors, inputs, channels_last)


def _transposed(tensors: Any, inputs: Any, axes: Callable[[int], tuple[int, ...]]) -> Any:
    """A tensor with one axis fewer than the `inputs`, such as a mask, has no channels to move."""
    ranks = {len(x.shape) for x in tree.leaves(inputs)}

    def one(tensor: Any) -> Value:
        x = trace.current().value_of(tensor, "the model")
        has_channels = x.ndim > 2 and (x.ndim in ranks or x.ndim + 1 not in ranks)
        return trace.record(views.Transpose(axes(x.ndim)), x) if has_channels else x

    return tree.mapped(one, tensors)


@contextmanager
def explaining_axes(is_last: bool) -> Iterator[None]:
    try:
        yield
    except InvalidArgument as error:
        if not is_last:
            raise
        note = "these shapes are (N, C, ...), as inside the model; its arrays are (N, ..., C)"
        raise InvalidArgument(f"{error} ({note})") from error
