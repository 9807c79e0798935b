"""Tensors that outlive a run: parameters, moments, running statistics."""

from contextvars import ContextVar
from typing import Any

from plait.core import arrays, options
from plait.core.arrays import Array
from plait.core.device_array import Accelerator, DeviceArray
from plait.core.dtypes import FLOATS, DType
from plait.core.errors import InvalidArgument
from plait.core.layout import Order, Shape, dense_strides
from plait.core.spec import Spec
from plait.graph.syntax import Syntax

# While `nn.following` watches a trace, this collects the states whose `value` Python has read.
looked_at: ContextVar[list["State"] | None] = ContextVar("looked_at", default=None)


class State(Syntax):
    """One buffer that never moves, shared by every plan that reads or updates it.

    Only `load` and a plan's updates write it, and both then replace `version`. Plans on a GPU
    share one copy there. The buffer and the copy are each brought up to date when next used.
    """

    version = object()
    loads = 0  # How many state dicts it has been loaded from.
    _copy: DeviceArray | None = None
    _copied: object = None  # The version that the copy holds.
    _is_behind = False  # Whether only the copy holds the current version.
    # The state or constant that this state was split off. Older state dicts have only that one.
    former: "State | Array | None" = None

    def __init__(self, initial: Any, *, order: Order | None = None) -> None:
        source = arrays.as_array(initial, type(self).__name__)
        if order is not None:
            order = options.integers(type(self).__name__, "order", order, source.ndim, least=0)
            if sorted(order) != list(range(source.ndim)):
                raise InvalidArgument(
                    f"order is {order}; it must name each axis of {source.shape} once"
                )
        self._spec = Spec(source.shape, source.dtype, dense_strides(source.shape, order))
        self._own(source)

    def _own(self, contents: Array) -> None:
        self._buffer = arrays.empty(self.shape, self.dtype, self._spec.strides, "a parameter")
        self._buffer[...] = contents
        self._address = arrays.address(self._buffer)

    @property
    def spec(self) -> Spec:
        return self._spec

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    def host_address(self) -> int:
        """The address of its current contents."""
        if self._is_behind:
            self._catch_up()
        return self._address

    def _catch_up(self) -> None:
        if self._is_behind and self._copy is not None:
            self._buffer[...] = self._copy.numpy()
            self._is_behind = False

    def gpu_copy(self, gpu: Accelerator) -> DeviceArray:
        if self._copy is None or self._copy.region.gpu is not gpu:
            self._catch_up()
            self._copied = None
            self._copy = gpu.empty(self.shape, self.dtype, self._spec.strides, "a parameter")
        if self._copied is not self.version:
            gpu.upload(self._buffer, self._copy)
            self._copied = self.version
        return self._copy

    def note_write(self, *, on_a_gpu: bool) -> None:
        self.version, self._is_behind = object(), on_a_gpu
        self._copied = self.version if on_a_gpu else None

    @property
    def value(self) -> Array:
        """A read-only view of the current contents."""
        if (noted := looked_at.get()) is not None:
            noted.append(self)
        self._catch_up()
        view = self._buffer.view()
        view.flags.writeable = False
        return view

    def accepts(self, array: Array) -> bool:
        same_kind = (array.dtype in FLOATS) == (self.dtype in FLOATS)
        return array.shape == self.shape and same_kind

    def load(self, source: Any) -> None:
        """Replaces the contents with an array of the same shape, converting its type."""
        array = arrays.as_array(source, "load")
        if not self.accepts(array):
            raise InvalidArgument(f"{self!r} cannot be loaded from {array.dtype} {array.shape}")
        try:
            self._buffer[...] = array
        finally:
            self.note_write(on_a_gpu=False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}, {self.shape})"

    def __getstate__(self) -> dict[str, Any]:
        self._catch_up()
        return {**vars(self), "_copy": None, "_copied": None}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A copy has its own buffer, and must not keep the original's address."""
        self.__dict__.update(fields)
        self._own(self._buffer)
