"""Handing generated source to Triton, which keeps the compiled code on disk.

Triton only compiles. Its own launcher would need a C compiler and Python's headers.
"""

from __future__ import annotations

import hashlib
import linecache
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from plait.backends.gpu.chips import Chip
from plait.backends.gpu.kernels.builder import Kernel, Launch
from plait.core.collector import without_collections
from plait.core.errors import DeviceError
from plait.core.extras import require
from plait.core.limits import own_processors

_ALIGNMENT = 16
_MOST_THREADS = 16


class Variant(NamedTuple):
    """A kernel, and the positions of its pointers that are not aligned for whole vectors."""

    kernel: Kernel
    unaligned: tuple[int, ...]

    @staticmethod
    def of(launch: Launch, addresses: Iterable[int] | None = None) -> Variant:
        """Without the pointers' `addresses`, it assumes that every storage starts aligned."""
        places = enumerate((p.offset for p in launch.pointers) if addresses is None else addresses)
        return Variant(launch.kernel, tuple(n for n, place in places if place % _ALIGNMENT))


def function_of(kernel: Kernel) -> Any:
    """The kernel as a Triton function, for the compiler or the interpreter."""
    triton, source = require("triton", "gpu"), kernel.source
    names = {"tl": triton.language, "__name__": __name__}
    # Triton reads a function's text through `inspect`, which looks in this cache.
    file = f"<plait {hashlib.sha256(source.encode()).hexdigest()[:16]} {id(names)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names)
    weakref.finalize(names[kernel.name], linecache.cache.pop, file, None)
    return triton.jit(names[kernel.name])


def compiled(variant: Variant, chip: Chip) -> Any:
    """Triton's code, with fewer stages if the kernel's own do not fit."""
    triton, (kernel, unaligned) = require("triton", "gpu"), variant
    function = function_of(kernel)
    aligned = (n for n, kind in enumerate(kernel.types) if kind[0] == "*" and n not in unaligned)
    source = triton.compiler.ASTSource(
        function,
        dict(zip(function.arg_names, kernel.types, strict=True)),
        attrs={(n,): [["tt.divisibility", _ALIGNMENT]] for n in aligned},
    )
    target = triton.backends.compiler.GPUTarget(*chip.target)
    # Fusing a multiplication with an addition would make the bits depend on the compiler.
    options = {"num_warps": kernel.warps, "enable_fp_fusion": False, "sanitize_overflow": False}
    limit = {} if chip.is_amd else {"maxnreg": kernel.registers}
    for stages in range(kernel.stages, 0, -1):
        code = triton.compile(source, target, {**options, **limit, "num_stages": stages})
        if code.metadata.shared <= chip.shared_bytes:
            return code
    raise DeviceError(
        f"a kernel needs {code.metadata.shared} bytes of shared memory, and {chip.name} has "
        f"{chip.shared_bytes}"
    )


# In Python 3.11, a garbage collection in `ast.parse` can switch threads, which spoils it.
@without_collections()
def compile_all(variants: Iterable[Variant], chip: Chip) -> dict[Variant, Any]:
    # The longest first, so that the threads end together.
    wanted = sorted(set(variants), key=lambda variant: -len(variant.kernel.source))
    pool = ThreadPoolExecutor(min(own_processors(), _MOST_THREADS), "plait-compiler")
    try:
        return dict(zip(wanted, pool.map(compiled, wanted, [chip] * len(wanted)), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
