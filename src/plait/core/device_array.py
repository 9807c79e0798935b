"""Arrays in a GPU's memory."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

from numpy.typing import NDArray

from plait.core.dtypes import UINT8, DType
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


class DeviceArray:
    """An array on a GPU: one from `plait.to_device`, or the result of a call on such arrays.

    Other libraries take it through DLPack, without a copy. `strides` count bytes, as in NumPy.
    """

    # The runtime's function that takes another library's GPU array.
    _imported: ClassVar[Callable[[Any, int], DeviceArray]]

    def __init__(self, *_: Any) -> None:
        raise InvalidArgument("DeviceArray: make one with plait.to_device")

    _gpu: Accelerator
    _memory: Any  # The back end's run of bytes, in which the first element lies at `_origin`.
    _origin: int
    _address: int
    _layout: tuple[Shape, DType, Strides]

    @classmethod
    def _over(cls, gpu: Accelerator, memory: Any, start: int, nbytes: int) -> DeviceArray:
        made = cls.__new__(cls)
        made._gpu, made._memory, made._origin, made._address = gpu, memory, 0, start
        made._layout = (nbytes,), UINT8, normalized((nbytes,), (1,))
        return made

    def _window(self, offset: int, shape: Shape, dtype: DType, strides: Strides) -> DeviceArray:
        """Other elements of the same memory, from `offset` bytes after this array's first on."""
        made = DeviceArray.__new__(DeviceArray)
        made._gpu, made._memory = self._gpu, self._memory
        made._origin, made._address = self._origin + offset, self._address + offset
        made._layout = shape, dtype, normalized(shape, strides)
        return made

    def _bytes(self) -> Any:
        """The memory from its lowest element to its highest."""
        low, high = reach(self.shape, self._layout[2])
        return self._memory[
            self._origin + low * self.itemsize : self._origin + high * self.itemsize
        ]

    @property
    def device(self) -> str:
        return self._gpu.name

    @property
    def shape(self) -> Shape:
        return self._layout[0]

    @property
    def dtype(self) -> DType:
        return self._layout[1]

    @property
    def strides(self) -> Strides:
        return tuple(stride * self.itemsize for stride in self._layout[2])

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
        return self._gpu.download(self)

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
        return self._gpu.exported(self, **options)

    def __dlpack_device__(self) -> Any:
        return self._memory.__dlpack_device__()

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument(f"{self!r} cannot be pickled or copied; use its numpy()")

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}, {self.shape}, on {self.device})"
