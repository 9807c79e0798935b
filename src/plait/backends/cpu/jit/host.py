"""Which targets this processor can run."""

import ctypes
import functools
import platform
import sys

import llvmlite.binding as llvm

from plait.backends.cpu.jit.targets import CPUS, TARGETS, Machine
from plait.core.errors import DeviceError

# What each x86-64 level adds to the one before it.
_X86_LEVELS = {
    "sse4": ("cx16", "popcnt", "sse4.1", "sse4.2", "ssse3"),
    "avx2": ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"),
    "avx512": ("avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"),
}
# Linux's numbers for arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
_ASK_FOR_TILES = 158, 0x1023, 18
# Where Linux lists ARM's features: the entry of the auxiliary vector, and the bit in it.
_ARM_BITS = {"lse": (16, 8), "dotprod": (16, 20), "bf16": (26, 14)}


def _may_use_tiles() -> bool:
    """Linux lends AMX's registers only to a process that asks for them."""
    arguments = map(ctypes.c_long, _ASK_FOR_TILES)
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)


def _x86_features() -> set[str]:
    found = {name for name, is_there in llvm.get_host_cpu_features().items() if is_there}
    return found - {"amx-tile"} if "amx-tile" in found and not _may_use_tiles() else found


def _arm_features() -> set[str]:
    """LLVM does not look for these. Apple's cores all have the dot product, and a slow BFDOT."""
    if sys.platform != "linux":
        return {"lse", "dotprod"} if sys.platform == "darwin" else set()
    entry_of = ctypes.CDLL(None).getauxval
    entry_of.argtypes, entry_of.restype = [ctypes.c_ulong], ctypes.c_ulong
    return {name for name, (entry, bit) in _ARM_BITS.items() if entry_of(entry) >> bit & 1}


@functools.cache
def native_targets() -> tuple[str, ...]:
    """The targets whose instructions this processor has, the best one last."""
    triple, families, features = llvm.get_process_triple(), list[str](), set[str]()
    if triple.startswith(("aarch64", "arm64")):
        families, features = ["neon"], _arm_features()
    elif triple.startswith("x86_64"):
        features = _x86_features()
        for name, needed in _X86_LEVELS.items():
            if not features.issuperset(needed):
                break
            families.append(name)
    if not families:
        raise DeviceError(
            f"cpu: this is {platform.machine()}; Plait needs x86-64 with SSE4.2, or AArch64"
        )
    return tuple(
        name
        for name, target in TARGETS.items()
        if target.family in families and features.issuperset(target.features)
    )


def host_machine(name: str | None = None) -> Machine:
    """This processor with the named target, or with its best one.

    Another processor's target runs too. LLVM splits or pads its vectors, and its multipliers run
    as their portable definitions.
    """
    native = native_targets()
    target, best = TARGETS[name or native[-1]], TARGETS[native[-1]]
    family = target.family if target.family in native else best.family
    return Machine(target, llvm.get_process_triple(), CPUS[family], target.name in native)
