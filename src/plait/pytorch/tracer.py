"""The translator: it catches each ATen operator that a model calls, and records Plait's instead.

Operators arrive before autograd has taken them apart, so `linear`, the norms and attention are
whole. One without a rule is decomposed, if PyTorch defines it by others. PyTorch also runs each one
on fake tensors. That gives the result's strides, tells whether it is a view, and checks the rule.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from plait import ops
from plait.core.dtypes import FLOAT32, FLOATS, DType, bfloat16, widened
from plait.core.errors import Error, Unsupported
from plait.graph import trace
from plait.graph.kinds import Narrow
from plait.ops.checks import Tensor
from plait.pytorch import layers, lookups, making, maps, pointwise, reductions  # noqa: F401
from plait.pytorch.making import Draw
from plait.pytorch.stand_ins import ANSWERS, NEEDS_VALUES, Contents, StandIn
from plait.pytorch.symints import as_size
from plait.pytorch.table import RULES, AtenRule, as_type, is_tensor
from plait.pytorch.tensors import array_of, check_plain, dtype_of
from plait.pytorch.venues import gpu_for
from plait.pytorch.views import Detached, Lenses, shown
from plait.stored.sizes import plain

# Each kind of device, and its autocast.
DEVICES = {"cpu": torch._C.DispatchKey.AutocastCPU, "cuda": torch._C.DispatchKey.AutocastCUDA}
_CPU = torch.device("cpu")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# The functional form of an operator that writes to its first argument, where that is not its name
# without the underscore.
_FUNCTIONAL = {"normal_": "normal_functional", "_index_put_impl_": "index_put"}
_MOST_FOLDED = 1 << 20  # Elements.


class MissingOperatorError(Unsupported):
    """It names the operator that cannot be translated."""


def each(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies a function to the leaves of an operator's arguments or results."""
    if isinstance(tree, dict):
        return {name: each(function, branch) for name, branch in tree.items()}
    if isinstance(tree, list | tuple):
        return [each(function, branch) for branch in tree]
    return function(tree)


class Tracer(TorchDispatchMode):
    """Use it in Plait's trace. Without `differentiates`, it does not track PyTorch's grad mode.

    With `folds`, what depends on no input, such as a mask or a table of positions, is worked out
    now. That suits only a trace whose sizes are fixed. Such a trace may also be for a GPU: its
    `device` is that of the first tensor that it meets.
    """

    def __init__(self, draw: Draw, *, differentiates: bool, folds: bool = False) -> None:
        super().__init__()
        self._draw, self._differentiates, self._folds = draw, differentiates, folds
        self._fakes, self._device = FakeTensorMode(), None if folds else _CPU
        self._autocasts = [kind for kind in DEVICES if folds and torch.is_autocast_enabled(kind)]
        self._is_below_autocast = False
        self._constants: dict[int, tuple[Any, StandIn]] = {}
        # What to record in place of a batch norm that learns, by the id of its running mean.
        self.batch_norms: dict[int, Callable[..., Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Shielding the mode from Dynamo would import it, which takes seconds."""
        return False

    @property
    def device(self) -> Any:
        return self._device or _CPU

    def meet(self, device: Any) -> None:
        """Refuses a second device."""
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if self._device is None:
            gpu_for(device)  # Refuses now a device that could not run it.
            self._device = device
        if device != self._device:
            raise Unsupported(f"on both {self._device} and {device}")

    def stand_in(self, tensor: Any, value: Tensor) -> StandIn:
        """For a tensor from outside, of `tensor`'s strides."""
        if not tensor.is_meta:
            self.meet(tensor.device)
        return self._stand_in(tensor, value)

    def _stand_in(self, tensor: Any, value: Tensor) -> StandIn:
        options = {"dtype": tensor.dtype, "device": _CPU if tensor.is_meta else tensor.device}
        with self._fakes:
            fake = torch.empty_strided(tensor.shape, tensor.stride(), **options)
        return StandIn(Contents(fake, value))

    @contextmanager
    def translating(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)  # It would miss writes to a stand-in.
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                self._usual_keys = _dispatch_keys()
            stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
            stack.enter_context(self)
            yield
        if any(own.contents.root.writes for _, own in self._constants.values()):
            raise MissingOperatorError("a write to a tensor that is no input, parameter or buffer")

    def contents(self, tensor: Any) -> Contents:
        """A real tensor is a constant."""
        if not isinstance(tensor, StandIn):
            if id(tensor) not in self._constants:
                self._constants[id(tensor)] = tensor, self._constant(tensor)
            tensor = self._constants[id(tensor)][1]
        if tensor.grad_fn is not None:
            raise MissingOperatorError(f"{tensor.grad_fn.name()}, an autograd.Function or a hook")
        found: Contents = tensor.contents
        return found

    def _constant(self, tensor: Any) -> StandIn:
        check_plain(tensor)
        if tensor.requires_grad:
            raise Unsupported("it uses a tensor that needs a gradient, and is no parameter")
        # PyTorch wraps a number, as in `x[0] = 1`, in a tensor on the CPU.
        if tensor.ndim or not tensor.is_cpu:
            self.meet(tensor.device)
        made = self._stand_in(tensor, trace.current().value_of(array_of(tensor), "a constant"))
        made.contents.known = tensor if self._folds else None
        return made

    def read(self, argument: Any) -> Any:
        """An operator's argument, as a rule takes it."""
        if not isinstance(argument, torch.Tensor):
            return as_size(argument)
        value = self.contents(argument).read()
        is_hidden = self._hides_gradients and value.dtype in FLOATS
        return ops.stop_gradient(value) if is_hidden else value

    def replace(self, tensor: Any, value: Tensor) -> None:
        """Writes to a tensor that has no gradient."""
        own = self.contents(tensor)
        own.write(as_type(value, own.value.dtype), openly=False)

    @property
    def _hides_gradients(self) -> bool:
        return self._differentiates and not torch.is_grad_enabled()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in ANSWERS:
            return ANSWERS[op](args[0].contents, *args[1:])
        try:
            if op is torch.ops.aten.lift_fresh.default:  # Made by `torch.tensor` just now.
                return self._constant(args[0])
            return self._translated(op, args, kwargs or {})
        except MissingOperatorError:
            raise
        except Error as error:
            raise MissingOperatorError(f"{op.overloadpacket} ({error})") from error

    def _translated(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = op.overloadpacket.__name__ if op.namespace == "aten" else ""
        names = [argument.name for argument in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | dict(kwargs)
        written = [x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
        rule = RULES.get(_FUNCTIONAL.get(name, name.removesuffix("_")) if written else name)
        if rule and rule.kind == "viewing" and written in ([], names[:1]):
            return self._view(op, rule, given, in_place=bool(written))
        is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)
        if rule and rule.kind != "viewing" and written in ([], names[:1], ["out"]):
            if is_composite and not written and self._casts_inside(op):
                given = self._cast_for(op, given)
            return self._computed(op, rule, given, given[written[0]] if written else None)
        if name == "_local_scalar_dense":
            raise MissingOperatorError(NEEDS_VALUES)
        if not is_composite:
            raise MissingOperatorError(str(op.overloadpacket))
        before, casts = self._is_below_autocast, self._casts_inside(op)
        self._is_below_autocast = not casts
        try:
            with self, self._autocasting() if casts else nullcontext():
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        finally:
            self._is_below_autocast = before

    def _casts_inside(self, op: Any) -> bool:
        """Autocast has already cast the inputs of an operator that it lists. Of any other it
        would see the parts, but PyTorch turns it off before an operator comes here."""
        kind = self.device.type
        is_on = kind in self._autocasts and not self._is_below_autocast
        return is_on and not torch._C._dispatch_has_kernel_for_dispatch_key(
            op.name(), DEVICES[kind]
        )

    def _autocasting(self) -> Any:
        return torch._C._SetExcludeDispatchKeyGuard(DEVICES[self.device.type], False)

    def _cast_for(self, op: Any, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments of an operator that a rule takes whole, in the type that its parts give."""
        floats = [x for x in _tensors_in(given) if x.is_floating_point()]
        result: Any = self._faked(op, given, self._autocasting) if floats else None
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        if not is_float or result.dtype == floats[0].dtype:
            return given

        def cast(x: Any) -> Any:
            is_other = any(x is own for own in floats) and x.dtype != result.dtype
            return torch.ops.aten._to_copy.default(x, dtype=result.dtype) if is_other else x

        with self:
            return dict(each(cast, given))

    def _computed(self, op: Any, rule: AtenRule, given: dict[str, Any], target: Any) -> Any:
        """`target` is the tensor that the operator writes to, if any."""
        taken, before = rule.arguments(op, given), self._fake_of(target)
        shape = None if target is None else before.shape
        fakes = self._faked(op, given)
        if target is not None and before.shape != shape:
            raise Unsupported("it resizes its out")
        is_several = isinstance(fakes, tuple | list)
        results = list(fakes) if is_several else [fakes]
        is_fixed = target is None and not is_several and "draw" not in rule.parameters
        known = self._folded(op, given, fakes) if is_fixed and rule.kind != "raw" else None
        if known is not None and _tensors_in(given):
            values: Any = trace.current().value_of(array_of(known), "a constant")
        else:  # A rule makes a tensor of zeros, say, without storing it.
            values = self._applied(rule, taken, dtype_of(results[0].dtype))
        is_cast = self.device.type in self._autocasts and op is torch.ops.aten._to_copy.default
        if is_cast and fakes.dtype == torch.bfloat16 and values.dtype == FLOAT32:
            values = trace.record(Narrow(bfloat16()), values)
        pairs = zip(values if is_several else [values], results, strict=True)
        values = [_checked(value, fake) for value, fake in pairs]
        if target is not None:
            own, hidden = self.contents(target), self._hides_gradients
            new = Detached().store(own.read(), values[0]) if hidden else values[0]
            own.write(new, openly=not hidden)
            return target
        first = next(iter(given.values()), None)
        if isinstance(first, torch.Tensor) and fakes is self._fake_of(first):
            return first  # As dropout does in inference.
        made = [StandIn(Contents(*pair, known=known)) for pair in zip(results, values, strict=True)]
        return tuple(made) if is_several else made[0]

    def _folded(self, op: Any, given: Mapping[str, Any], fake: Any) -> Any:
        """The operator's real result, if its inputs are known and it is small."""
        known = (self.contents(x).constant is not None for x in _tensors_in(given))
        if not self._folds or fake.numel() > _MOST_FOLDED or not all(known):
            return None
        real = each(
            lambda x: self.contents(x).constant if isinstance(x, torch.Tensor) else x, given
        )
        with torch._C._ForceDispatchKeyGuard(*self._usual_keys):
            return op(**real)

    def _applied(self, rule: AtenRule, taken: dict[str, Any], dtype: DType) -> Any:
        read = taken if rule.kind == "raw" else each(self.read, taken)
        if rule.kind in ("promoting", "comparing"):
            common = widened(dtype)
            if rule.kind == "comparing":
                common = dtype_of(torch.result_type(*each(self._fake_of, list(taken.values()))))
            read = each(lambda x: as_type(x, common) if is_tensor(x) else x, read)
        supplied = {"dtype": dtype, "draw": self._draw, "tracer": self}
        return rule.function(**read | {n: x for n, x in supplied.items() if n in rule.parameters})

    def _view(self, op: Any, rule: AtenRule, given: dict[str, Any], *, in_place: bool) -> Any:
        taken, tensor = rule.arguments(op, given), next(iter(given.values()))
        parent = self.contents(tensor)
        source = parent.read()
        found = rule.function(**each(as_size, taken) | {"x": source})
        options = dict(list(each(self._fake_of, given).items())[1:])
        if in_place:  # Such as `squeeze_`, which changes only how this one tensor is seen.
            packet = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"))
            op = getattr(packet, op._overloadname, packet)
        fakes = self._faked(op, given)
        hidden = (Detached(),) if self._hides_gradients else ()
        if fakes is parent.fake and not hidden:
            return tensor

        def view(fake: Any, lenses: Lenses, place: int | None) -> StandIn:
            value = _checked(shown((*hidden, *lenses), source), fake)
            again = functools.partial(_again, op, options, place, bool(hidden))
            known = None if parent.constant is None else again(parent.constant)
            if not torch._C._is_alias_of(fake, parent.fake):
                return StandIn(Contents(fake, value, known=known))
            return StandIn(
                Contents(fake, value, parent, (*hidden, *lenses), again, known, parent.root.writes)
            )

        if isinstance(found, list):
            return [view(*pair, n) for n, pair in enumerate(zip(fakes, found, strict=True))]
        if in_place:
            tensor.contents = view(fakes, found, None).contents
            return tensor
        return view(fakes, found, None)

    def _fake_of(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return self.contents(argument).fake
        if isinstance(argument, torch.device):
            self.meet(argument)
        return plain(as_size(argument))

    def _faked(self, op: Any, given: Mapping[str, Any], mode: Any = nullcontext) -> Any:
        fakes = each(self._fake_of, given)
        with torch._C._ForceDispatchKeyGuard(*self._usual_keys), self._fakes, _unlogged():
            with mode():
                return op(**fakes)


def _tensors_in(tree: Any) -> list[Any]:
    found: list[Any] = []
    each(found.append, tree)
    return [x for x in found if isinstance(x, torch.Tensor)]


@contextmanager
def _unlogged() -> Iterator[None]:
    """Fake tensors log each error that they raise, also at a batch size that is only tried."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def _dispatch_keys() -> tuple[Any, Any]:
    return torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def _again(op: Any, options: Mapping[str, Any], place: int | None, detaches: bool, x: Any) -> Any:
    made = op(x.detach() if detaches else x, **options)
    return made if place is None else made[place]


def _checked(value: Tensor, fake: Any) -> Tensor:
    """A rule's result, in the type that PyTorch gives it."""
    if value is None:
        return None
    if (shape := tuple(map(plain, value.shape))) != tuple(fake.shape):
        raise Unsupported(f"Plait's result would be {shape}, and PyTorch's is {tuple(fake.shape)}")
    return as_type(value, dtype_of(fake.dtype))
