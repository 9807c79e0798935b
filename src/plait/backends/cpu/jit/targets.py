"""What kernels need to know about each instruction set."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from plait.core.dtypes import DType


class Tile(NamedTuple):
    """A block of accumulators: MR rows of NV vectors."""

    mr: int
    nv: int


@dataclass(frozen=True)
class Target:
    """The table of sizes for one instruction set. With the shapes, it fixes the order of every sum.

    Cache sizes are typical ones, not this machine's, so that all machines of a target agree.
    """

    family: str
    vector_bytes: int
    fma: bool
    tiles: tuple[Tile, ...]
    l1_bytes: int
    l2_bytes: int
    extension: str = ""
    features: tuple[str, ...] = ()  # What the extension adds, by LLVM's names.

    @property
    def name(self) -> str:
        return f"{self.family}_{self.extension}" if self.extension else self.family

    @property
    def registers(self) -> int:
        return 32 if self.family in ("avx512", "neon") else 16

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def sweep_lanes(self, dtype: DType) -> int:
        """The step of a streaming loop: two registers, unless one fills a cache line."""
        return min(2 * self.vector_bytes, 64) // dtype.itemsize


_KIB = 1024
_BASES = (
    Target("sse4", 16, False, (Tile(4, 2), Tile(8, 1)), 32 * _KIB, 256 * _KIB),
    Target("avx2", 32, True, (Tile(6, 2), Tile(4, 3), Tile(8, 1)), 32 * _KIB, 512 * _KIB),
    Target("avx512", 64, True, (Tile(8, 3), Tile(6, 4), Tile(8, 2), Tile(8, 1)), 32 * _KIB,
           1024 * _KIB),
    Target("neon", 16, True, (Tile(5, 4), Tile(6, 3), Tile(8, 2), Tile(8, 1)), 64 * _KIB,
           1024 * _KIB),
)  # fmt: skip
# An extension adds instructions that multiply bfloat16 and 8-bit data.
_EXTENSIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "avx2": {"vnni": ("avxvnni",)},
    "avx512": {
        "vnni": ("avx512vnni",),
        "bf16": ("avx512vnni", "avx512bf16"),
        "amx": ("avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16"),
    },
    # Whatever has the dot product has LSE, whose atomics need no retries when threads contend.
    "neon": {"dot": ("lse", "dotprod"), "bf16": ("lse", "dotprod", "bf16")},
}
TARGETS = {
    target.name: target
    for base in _BASES
    for extension, features in {"": (), **_EXTENSIONS.get(base.family, {})}.items()
    for target in [replace(base, extension=extension, features=features)]
}
CPUS = {"sse4": "x86-64-v2", "avx2": "x86-64-v3", "avx512": "x86-64-v4", "neon": "generic"}


@dataclass(frozen=True)
class Machine:
    """A target's table, and the processor that LLVM compiles it for."""

    target: Target
    triple: str
    cpu: str
    is_native: bool = True  # Whether the processor has all the target's instructions.
    # Whether a conversion to bfloat16 may turn denormals into 0, as AVX-512's instruction does.
    flushes_bfloat16: bool = False

    @property
    def features(self) -> str:
        return ",".join(f"+{name}" for name in self.target.features if self.is_native)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def converts_float16(self) -> bool:
        return self.cpu != CPUS["sse4"]

    @property
    def fma(self) -> bool:
        return self.target.fma and self.cpu != CPUS["sse4"]
