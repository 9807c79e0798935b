"""Starting kernels: on a GPU, or in Triton's interpreter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plait.backends.gpu.chips import Chip
from plait.backends.gpu.compiler import Variant, compile_all, function_of
from plait.backends.gpu.driver import Code, Driver, DriverCall
from plait.backends.gpu.kernels.builder import Launch
from plait.core.device_array import DeviceArray
from plait.core.lru import Lru

_KERNELS = 4096


class BoundLaunch(NamedTuple):
    """A launch, and for each pointer an array and a byte offset from the array's first element."""

    launch: Launch
    places: Sequence[tuple[DeviceArray, int]]


class Runner(ABC):
    @abstractmethod
    def prepare(self, launches: Iterable[Launch]) -> None:
        """Compiles and loads the launches' kernels, so that their first run need not."""

    @abstractmethod
    def launch(self, bound: BoundLaunch) -> None: ...

    @abstractmethod
    def graph(
        self, every: Sequence[BoundLaunch], after: Sequence[Sequence[int]]
    ) -> Callable[[], None]:
        """A function that starts every launch. Launch n waits only for those in `after[n]`."""

    @abstractmethod
    def timed(self, bound: BoundLaunch) -> float | None:
        """Runs the launch to its end, and returns the seconds by the GPU's clock if it has one."""


class DriverRunner(Runner):
    def __init__(self, torch: Any, driver: Driver, chip: Chip, stream: int) -> None:
        self._torch, self._driver, self._chip, self._stream = torch, driver, chip, stream
        self._codes: Lru[Code] = Lru(_KERNELS)

    def prepare(self, launches: Iterable[Launch]) -> None:
        self._load(variant for variant in map(Variant.of, launches) if not self._codes.get(variant))

    def _load(self, variants: Iterable[Variant]) -> list[Code]:
        loaded = []
        for variant, code in compile_all(variants, self._chip).items():
            about = code.metadata
            threads = about.num_warps * about.warp_size
            own = self._driver.load(code.kernel, about.name, threads, about.shared)
            loaded.append(self._codes.put(variant, own))
        return loaded

    def _call(self, bound: BoundLaunch) -> DriverCall:
        launch, addresses = bound.launch, [array.region.address + at for array, at in bound.places]
        variant = Variant.of(launch, addresses)
        code = self._codes.get(variant) or self._load([variant])[0]
        return DriverCall(code, launch.programs, [*addresses, *launch.integers])

    def launch(self, bound: BoundLaunch) -> None:
        self._driver.launch(self._call(bound), self._stream)

    def graph(
        self, every: Sequence[BoundLaunch], after: Sequence[Sequence[int]]
    ) -> Callable[[], None]:
        return self._driver.graph(list(map(self._call, every)), after, self._stream)

    def timed(self, bound: BoundLaunch) -> float:
        """In a graph, the GPU does not wait for the host between the events."""
        start, end = (self._torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in start, end:
            event.record()  # PyTorch creates an event only when it is first recorded.
        calls = [start.cuda_event, self._call(bound), end.cuda_event]
        self._driver.graph(calls, [[], [0], [1]], self._stream)()
        self._torch.cuda.current_stream().synchronize()
        return float(start.elapsed_time(end)) / 1e3


class Interpreter(Runner):
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._functions: Lru[Any] = Lru(_KERNELS)

    def prepare(self, launches: Iterable[Launch]) -> None:
        pass

    def launch(self, bound: BoundLaunch) -> None:
        (launch, places), kernel, pointers = bound, bound.launch.kernel, []
        for (array, offset), (_, _, dtype) in zip(places, launch.pointers, strict=True):
            element = array.region.memory[array.region.origin + offset :][: dtype.itemsize]
            pointers.append(element.view(getattr(self._torch, dtype.name)))
        function = self._functions.get(kernel) or self._functions.put(kernel, function_of(kernel))
        with np.errstate(all="ignore"):  # It computes in NumPy, which would warn of every NaN.
            function[(launch.programs,)](*pointers, *launch.integers)

    def graph(
        self, every: Sequence[BoundLaunch], after: Sequence[Sequence[int]]
    ) -> Callable[[], None]:
        """It always takes the last launch that is free to run, so that a missing wait shows."""
        order: dict[int, BoundLaunch] = {}
        while len(order) < len(every):
            waiting = (n for n in reversed(range(len(every))) if n not in order)
            free = next(n for n in waiting if all(earlier in order for earlier in after[n]))
            order[free] = every[free]
        return partial(self._launch_all, list(order.values()))

    def timed(self, bound: BoundLaunch) -> None:
        self.launch(bound)

    def _launch_all(self, every: Sequence[BoundLaunch]) -> None:
        for bound in every:
            self.launch(bound)
