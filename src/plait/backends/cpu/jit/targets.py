"""What kernels need to know about each instruction set, and which one this machine has."""

import functools
import platform
import sys
from dataclasses import dataclass
from typing import NamedTuple

import llvmlite.binding as llvm

from plait.core.dtypes import DType
from plait.core.errors import DeviceError


class Tile(NamedTuple):
    """A block of accumulators: MR rows of NV vectors."""

    mr: int
    nv: int


@dataclass(frozen=True)
class Target:
    """The table of sizes for one instruction set. With the shapes, it fixes the order of every sum.

    Cache sizes are typical ones, not this machine's, so that all machines of a target agree.
    """

    name: str
    vector_bytes: int
    fma: bool
    tiles: tuple[Tile, ...]
    l1_bytes: int
    l2_bytes: int

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def sweep_lanes(self, dtype: DType) -> int:
        """The step of a streaming loop: two registers, unless one fills a cache line."""
        return min(2 * self.vector_bytes, 64) // dtype.itemsize


_KIB = 1024
TARGETS = {
    target.name: target
    for target in (
        Target("sse4", 16, False, (Tile(4, 2), Tile(8, 1)), 32 * _KIB, 256 * _KIB),
        Target("avx2", 32, True, (Tile(6, 2), Tile(4, 3), Tile(8, 1)), 32 * _KIB, 512 * _KIB),
        Target("avx512", 64, True, (Tile(8, 3), Tile(6, 4), Tile(8, 2), Tile(8, 1)), 32 * _KIB,
               1024 * _KIB),
        Target("neon", 16, True, (Tile(5, 4), Tile(6, 3), Tile(8, 2), Tile(8, 1)), 64 * _KIB,
               1024 * _KIB),
    )
}  # fmt: skip


@dataclass(frozen=True)
class Machine:
    """A target's table, and the processor that LLVM compiles it for."""

    target: Target
    triple: str
    cpu: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def converts_float16(self) -> bool:
        return self.cpu != CPUS["sse4"]

    @property
    def fma(self) -> bool:
        return self.target.fma and self.cpu != CPUS["sse4"]


CPUS = {"sse4": "x86-64-v2", "avx2": "x86-64-v3", "avx512": "x86-64-v4", "neon": "generic"}
# What each x86-64 level adds to the one before it.
_X86_LEVELS = {
    "sse4": ("cx16", "popcnt", "sse4.1", "sse4.2", "ssse3"),
    "avx2": ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"),
    "avx512": ("avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"),
}


@functools.cache
def native_targets() -> tuple[str, ...]:
    """The targets whose instructions this processor has, the best one last."""
    triple = llvm.get_process_triple()
    found: list[str] = []
    if triple.startswith(("aarch64", "arm64")):
        found.append("neon")
    elif triple.startswith("x86_64"):
        features = llvm.get_host_cpu_features()
        for name, needed in _X86_LEVELS.items():
            if not all(features.get(feature) for feature in needed):
                break
            found.append(name)
    if not found or sys.platform == "win32":
        raise DeviceError(
            f"cpu: this is {platform.system()} on {platform.machine()}; Plait needs POSIX "
            "threads, and x86-64 with SSE4.2 or AArch64"
        )
    return tuple(found)


def host_machine(name: str | None = None) -> Machine:
    """This processor with the named table, or with its best one.

    A table of another instruction set runs too: LLVM splits or pads its vectors.
    """
    native = native_targets()
    name = name or native[-1]
    cpu = CPUS[name if name in native else native[-1]]
    return Machine(TARGETS[name], llvm.get_process_triple(), cpu)
