"""Arrays in a GPU's memory."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, NoReturn

from numpy.typing import NDArray

from plait.core.dtypes import DType
from plait.core.errors import InvalidArgument
from plait.core.layout import Shape, Strides, normalized, reach


class Accelerator(ABC):
    """What arrays and state need of a GPU. All its work happens in the order of the calls."""

    name: str

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType, strides: Strides, what: str) -> DeviceArray: ...

    @abstractmethod
    def upload(self, source: NDArray[Any], into: DeviceArray) -> None:
        """What lies between the elements of `into` is lost."""

    @abstractmethod
    def download(self, source: DeviceArray) -> NDArray[Any]:
        """A copy with the same strides."""

    @abstractmethod
    def exported(self, source: DeviceArray, **options: Any) -> Any:
        """The same memory as a DLPack capsule."""


class Region(NamedTuple):
    """Where an array lies on a GPU. Here `strides` count elements.

    `memory` is the back end's run of bytes. The array's first element is `origin` bytes into that,
    at `address`.
    """

    gpu: Accelerator
    memory: Any
    origin: int
    address: int
    shape: Shape
    dtype: DType
    strides: Strides

    def window(self, offset: int, shape: Shape, dtype: DType, strides: Strides) -> DeviceArray:
        """An array in the same memory, whose first element is `offset` bytes further on."""
        origin, address = self.origin + offset, self.address + offset
        strides = normalized(shape, strides)
        return DeviceArray(Region(self.gpu, self.memory, origin, address, shape, dtype, strides))

    def bytes(self) -> Any:
        """The memory from its lowest element to its highest."""
        low, high = reach(self.shape, self.strides)
        size = self.dtype.itemsize
        return self.memory[self.origin + low * size : self.origin + high * size]


class DeviceArray:
    """An array on a GPU: one from `plait.to_device`, or the result of a call on such arrays.

    Other libraries take it through DLPack, without a copy. `strides` count bytes, as in NumPy.
    """

    def __init__(self, region: Any = None, *_: Any) -> None:
        if not isinstance(region, Region):
            raise InvalidArgument("DeviceArray: make one with plait.to_device")
        self.region = region

    @property
    def device(self) -> str:
        return self.region.gpu.name

    @property
    def shape(self) -> Shape:
        return self.region.shape

    @property
    def dtype(self) -> DType:
        return self.region.dtype

    @property
    def strides(self) -> Strides:
        return tuple(stride * self.itemsize for stride in self.region.strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def numpy(self) -> NDArray[Any]:
        """A copy in the host's memory, once the work that fills it has ended."""
        return self.region.gpu.download(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise InvalidArgument(f"{self!r} can reach the host only as a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __float__(self) -> float:
        return float(self.numpy())

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of shape () has no length")
        return self.shape[0]

    def __dlpack__(self, **options: Any) -> Any:
        return self.region.gpu.exported(self, **options)

    def __dlpack_device__(self) -> Any:
        return self.region.memory.__dlpack_device__()

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument(f"{self!r} cannot be pickled or copied; use its numpy()")

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}, {self.shape}, on {self.device})"
