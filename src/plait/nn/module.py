"""The base of layers and models."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, SupportsIndex

from plait import ops
from plait.core.arrays import Array, as_any_array
from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument, Unsupported
from plait.core.options import flag
from plait.graph import trace, tree
from plait.graph.blend import Into, blend_factors
from plait.graph.views import Alias
from plait.nn import passes, states
from plait.nn.outline import outline
from plait.nn.parts import PLANS, HasParts, Parameter, matching, pass_history, walk
from plait.nn.versions import Versions
from plait.ops.checks import Blend, Tensor, type_of
from plait.runtime.inputs import writable_spec
from plait.runtime.plan import check_arity
from plait.runtime.plan_cache import PlanCache
from plait.runtime.vjp import pulled_back


class Module(HasParts):
    """Subclass it and write `forward`. Its attributes, lists and dicts are searched for parts.

    `forward` is traced, not run: once for each kind of input, and again if what it reads changes.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported(f"{type(self).__name__} has no forward method")

    @property
    def training(self) -> bool:
        """Whether `forward` is being traced for a training step."""
        now = passes.current_pass()
        return now is not None and now.training

    def __call__(
        self,
        *inputs: Any,
        training: bool | None = None,
        out: Any = None,
        blend: Blend = None,
        **options: Any,
    ) -> Any:
        """Runs inference on arrays. Inside a traced function, records `forward`.

        `training=True` runs a training pass in which no state changes. Inside another module, the
        mode is by default that module's; there, if `forward` has a `training` parameter, the
        argument goes to it and sets no mode. `out` and `blend` work as they do for operators.
        """
        who, now = type(self).__name__, passes.current_pass()
        mode = None if training is None else flag(who, "training", training)
        if not trace.active():
            if options:
                raise InvalidArgument(f"{who}: pass inputs by position")
            record = self if mode is None else functools.partial(self, training=mode)
            y = self._plans().run(who, record, inputs, (self._parts_key(), mode))
        elif now is None:
            own = options if mode is None else options | {"training": mode}
            with trace.current().rehearsing() if mode else nullcontext():
                y = self._as_model(inputs, own, training=bool(mode))
        else:
            if mode is not None and _takes_training(self.forward):
                options, mode = options | {"training": mode}, None
            with passes.in_mode(mode):
                record = functools.partial(self._record, **options)
                y = passes.watched(passes.path_of(self), self, inputs, record)
        return blended(who, y, out, blend)

    def _record(self, *inputs: Any, **options: Any) -> Any:
        check_arity(f"{type(self).__name__}.forward", self.forward, *inputs, **options)
        return self.forward(*inputs, **options)

    def _as_model(self, inputs: Any, options: Mapping[str, Any], *, training: bool) -> Any:
        with passes.passing(self, training=training):
            if not passes.is_channels_last(self):
                return self(*inputs, **options)
            inner = passes.channels_to_front(inputs)
            with passes.explaining_axes(True):
                return passes.channels_to_back(self(*inner, **options), inner)

    def __repr__(self) -> str:
        return outline(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        walk(self)  # It makes room on Python's stack for copying a deep model.
        return super().__reduce_ex__(protocol)

    def _plans(self) -> PlanCache:
        if PLANS not in vars(self):
            vars(self).setdefault(PLANS, PlanCache(passes.device_of(self)))
        plans: PlanCache = vars(self)[PLANS]
        return plans

    def _parts_key(self) -> Hashable:
        plans = self._plans()
        plans.versions = versions = plans.versions or Versions()
        return versions.of(self)

    def gradients(
        self,
        x: Any,
        dy: Any,
        *,
        training: bool | None = None,
        out: Any = None,
        parameter_out: Mapping[str, Tensor] | None = None,
        blend: Blend = None,
        parameter_blend: Blend = None,
    ) -> tuple[Any, dict[str, Tensor]]:
        """The gradients of x and of each parameter that is not frozen, given that of the output.

        The forward pass is that of `model(x, training=training)`. No state changes. `out` and
        `blend` apply to x's gradient; `parameter_out` and `parameter_blend` to the parameters'.
        """
        who = f"{type(self).__name__}.gradients"
        mode = self.training if training is None else flag(who, "training", training)
        record = functools.partial(self._record_gradients, mode)
        if trace.active():
            dx, found = record(x, dy)
        else:
            dx, found = self._plans().run(who, record, (x, dy), (self._parts_key(), mode))
        if parameter_out is not None:
            if not isinstance(parameter_out, Mapping) or set(parameter_out) != set(found):
                raise InvalidArgument(f"{who}: parameter_out must be a dict of {', '.join(found)}")
            parameter_out = {name: parameter_out[name] for name in found}
        check_places(who, list(found.values()), parameter_out, parameter_blend)
        return blended(who, dx, out, blend), blended(who, found, parameter_out, parameter_blend)

    def _record_gradients(self, training: bool, x: Any, dy: Any) -> tuple[Any, dict[str, Tensor]]:
        who, now = f"{type(self).__name__}.gradients", trace.current()
        trained = {name: p for name, p in self.parameters().items() if not p.frozen}
        x, own = tree.mapped(lambda part: trace.record(Alias(), part), (x, trained))
        start = len(now.nodes)
        with now.rehearsing(), now.replacing({trained[name]: own[name] for name in own}):
            y = self._as_model(tree.several(x), {}, training=training)
        grads = [now.value_of(grad, who) for grad in tree.leaves(dy)]
        dx, found = pulled_back(who, now.nodes[start:], (x, own), tree.leaves(y), grads)
        return dx, found

    def freeze(self, *patterns: str) -> None:
        """Stops training the parameters that the patterns name, or with no pattern all of them.

        A pattern names a parameter or a module, and may have shell wildcards.
        """
        self._set_frozen("freeze", patterns, True)

    def unfreeze(self, *patterns: str) -> None:
        """The opposite of `freeze`."""
        self._set_frozen("unfreeze", patterns, False)

    def _set_frozen(self, who: str, patterns: tuple[str, ...], frozen: bool) -> None:
        named = {name: part for name, part in walk(self) if isinstance(part, Parameter)}
        for name in matching(who, "parameter", named, patterns) if patterns else named:
            named[name].frozen = frozen

    def parameters(self) -> dict[str, Parameter]:
        """Each parameter once, under the first of its names."""
        return states.parameters(walk(self))

    def state_dict(self) -> dict[str, Array]:
        """Copies of the parameters and running statistics, with PyTorch's names and shapes."""
        return states.state_dict(walk(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads every entry or none. The error names what is missing, extra or misshapen."""
        states.load_state_dict(walk(self), state)
        pass_history(state, self)


def _takes_training(forward: Callable[..., Any]) -> bool:
    parameters = inspect.signature(forward).parameters.values()
    return any(x.name == "training" or x.kind == x.VAR_KEYWORD for x in parameters)


def blended(who: str, results: Any, out: Any, blend: Blend) -> Any:
    """Each result, blended into its place in `out`, which has the structure of the results."""
    if out is None and blend is None:
        return results
    flat, out = tree.leaves(results), tree.in_order_of(results, out)
    pairs = zip(flat, check_places(who, flat, out, blend), strict=True)
    return tree.rebuilt(results, [_stored(y, place, blend) for y, place in pairs])


def _stored(y: Tensor, place: Tensor, blend: Blend) -> Tensor:
    if y.dtype in FLOATS:
        return ops.identity(y, out=place, blend=blend)
    return ops.cast(y, y.dtype, out=place)


def check_places(who: str, results: Sequence[Tensor], out: Any, blend: Blend) -> list[Tensor]:
    """The `out` array of each result. All are checked first, so an error leaves all unwritten."""
    places = [None] * len(results) if out is None else tree.leaves(out)
    if len(places) != len(results):
        raise InvalidArgument(f"{who}: out has {len(places)} arrays, for {len(results)} results")
    for result, place in zip(results, places, strict=True):
        is_float = result.dtype in FLOATS
        if blend_factors(who, Into(place, blend)) and not is_float:
            raise InvalidArgument(f"{who}: a result is {result.dtype}; only floats can be blended")
        if place is None:
            continue
        if not trace.active():
            writable_spec(who, as_any_array(place, who, writable=True))
        shape, dtype = type_of(who, place)
        if shape != result.shape or not (dtype in FLOATS if is_float else dtype == result.dtype):
            kind = "floats" if is_float else result.dtype
            raise InvalidArgument(
                f"{who}: out is {dtype} {shape}; it must be {kind} of {result.shape}"
            )
    return places
