"""Handing generated source to Triton, which keeps the compiled code on disk."""

from __future__ import annotations

import hashlib
import linecache
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from plait.backends.gpu.chips import Chip
from plait.backends.gpu.kernels.builder import Kernel, Launch, Pointer
from plait.core.errors import DeviceError
from plait.core.extras import require
from plait.core.limits import own_processors
from plait.core.lru import Lru

_ALIGNMENT = 16
_MOST_THREADS = 16


@dataclass(frozen=True)
class _Address:
    """What Triton asks of a tensor in order to compile: its type, and how it is aligned."""

    dtype: Any
    offset: int

    def data_ptr(self) -> int:
        return self.offset

    def ptr_range(self) -> int:
        """On AMD, memory of 2 GiB or more gets other code, which is then compiled at its launch."""
        return 0


class Function:
    """A kernel that Triton knows."""

    def __init__(self, kernel: Kernel) -> None:
        triton, source = require("triton", "gpu"), kernel.source
        # Triton reads a function's text through `inspect`, which looks in this cache.
        file = f"<plait {hashlib.sha256(source.encode()).hexdigest()[:16]} {id(self)}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        weakref.finalize(self, linecache.cache.pop, file, None)
        names = {"tl": triton.language, "__name__": __name__}
        exec(compile(source, file, "exec"), names)
        self._jitted = triton.jit(do_not_specialize=kernel.integers)(names[kernel.name])
        # Fusing a multiplication with an addition would make the bits depend on the compiler.
        self._options = {
            "num_warps": kernel.warps,
            "num_stages": kernel.stages,
            "enable_fp_fusion": False,
        }

    def compiled(self, arguments: Sequence[_Address | int], chip: Chip) -> Any:
        while True:
            code = self._jitted.warmup(*arguments, grid=(1,), **self._options)
            if code.metadata.shared <= chip.shared_bytes:
                return code
            if self._options["num_stages"] == 1:
                raise DeviceError(
                    f"a kernel needs {code.metadata.shared} bytes of shared memory, and "
                    f"{chip.name} has {chip.shared_bytes}"
                )
            self._options["num_stages"] -= 1

    def __call__(self, programs: int, arguments: Sequence[Any]) -> None:
        self._jitted[(programs,)](*arguments, **self._options)


_functions: Lru[Function] = Lru(4096)


def function_of(kernel: Kernel, chip: Chip) -> Function:
    return _functions.get((kernel, chip)) or _functions.put((kernel, chip), Function(kernel))


def compile_all(
    launches: Iterable[Launch], chip: Chip, selected: Callable[[], AbstractContextManager[Any]]
) -> list[Any]:
    """Triton's code for each distinct launch, for storages that are aligned."""
    torch = require("torch", "gpu")

    def stand_in(argument: Pointer | int) -> _Address | int:
        if isinstance(argument, int):
            return 2 if -(2**31) <= argument < 2**31 else 2**32
        return _Address(getattr(torch, argument.dtype.name), int(argument.offset % _ALIGNMENT > 0))

    wanted: dict[Function, set[tuple[_Address | int, ...]]] = {}
    for launch in launches:
        own = wanted.setdefault(function_of(launch.kernel, chip), set())
        own.add(tuple(map(stand_in, launch.arguments)))

    def build(function: Function) -> list[Any]:
        with selected():
            return [function.compiled(arguments, chip) for arguments in wanted[function]]

    pool = ThreadPoolExecutor(min(own_processors(), _MOST_THREADS), "plait-compiler")
    try:
        return [code for codes in pool.map(build, wanted) for code in codes]
    finally:
        pool.shutdown(cancel_futures=True)
