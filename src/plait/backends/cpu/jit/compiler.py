"""From a kernel's description to its machine code in this process."""

import ctypes
import functools
import hashlib
import itertools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from plait.backends.cpu.jit.builder import ENTRY_POINT, Builder, Kernel
from plait.backends.cpu.jit.cache import DiskCache
from plait.backends.cpu.jit.objects import undefined_symbols
from plait.backends.cpu.jit.targets import Machine
from plait.core import sources
from plait.core.errors import DeviceError, Unsupported
from plait.core.interrupts import uninterrupted
from plait.core.jobs import share
from plait.core.lru import Lru
from plait.core.progress import counting

_LLVM = llvmlite.__version__, llvm.llvm_version_info
_LOADED_KERNELS = 512
_MOST_THREADS = 8  # More would only wait for Python, which writes the kernels one at a time.
# A linker never frees its record of an unloaded library, so it is retired after this many.
_LIBRARIES_PER_LINKER = 256

_loaded: Lru["Native"] = Lru(_LOADED_KERNELS)
_idle_targets: dict[Machine, list[Any]] = {}
_serial = itertools.count()
_lock = threading.RLock()
# A child must not inherit LLVM in the middle of another thread's compilation.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Native:
    """Loaded code. It stays mapped for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        """`code` is the size of its scratch memory in 8 bytes, and then an object file."""
        serial = next(_serial)
        linker = _linker(serial // _LIBRARIES_PER_LINKER)
        builder = llvm.JITLibraryBuilder().add_object_img(code[8:]).export_symbol(ENTRY_POINT)
        library = builder.link(linker, f"kernel{serial}")
        self.address: int = library[ENTRY_POINT]
        self.scratch_bytes = int.from_bytes(code[:8], "little")
        # The finaliser holds the linker too, which must outlive its libraries.
        weakref.finalize(self, lambda _: library.close(), linker).atexit = False


def load(kernel: Kernel, machine: Machine, cache: DiskCache) -> Native:
    return load_all([kernel], machine, cache, threads=1)[0]


def load_all(
    kernels: Sequence[Kernel], machine: Machine, cache: DiskCache, threads: int
) -> list[Native]:
    """Each kernel's code: from memory, else from disk, else newly compiled."""
    setting = f"{sources.digest()} {_LLVM} {machine!r}"
    keys = [hashlib.sha256(f"{setting} {own!r}".encode()).hexdigest() for own in kernels]
    by_key = dict(zip(keys, kernels, strict=True))
    with _lock:
        natives = {key: native for key in by_key if (native := _loaded.get(key))}
        wanted = [key for key in by_key if key not in natives]
        codes = {key: code for key in wanted if (code := cache.read(key))}

        def make(key: str) -> None:
            # Python drops an interrupt that comes within a finaliser, and llvmlite runs many.
            with uninterrupted():
                codes[key] = _compile(by_key[key], machine)
            cache.write(key, codes[key])
            advance()

        if missing := [key for key in wanted if key not in codes]:
            _initialize()
            with counting("compiling kernels", len(missing)) as advance:
                share(make, missing, min(threads, _MOST_THREADS))
        with uninterrupted(enabled=bool(wanted)):
            natives |= {key: _loaded.put(key, Native(codes[key])) for key in wanted}
    return [natives[key] for key in keys]


def _compile(kernel: Kernel, machine: Machine) -> bytes:
    builder = Builder(machine)
    kernel.emit(builder)
    image = _translate(builder, is_object=True)
    # A library routine would be scalar, and its results would differ between systems.
    if missing := undefined_symbols(image):
        raise Unsupported(
            f"cpu: on {machine.cpu}, {type(kernel).__name__} would call {', '.join(missing)}; "
            "kernels must be self-contained"
        )
    return builder.scratch_bytes.to_bytes(8, "little") + image


def assembly(kernel: Kernel, machine: Machine) -> str:
    """The kernel as assembly text, for any machine."""
    builder = Builder(machine)
    kernel.emit(builder)
    with _lock:
        return _translate(builder, is_object=False).decode()


def _translate(builder: Builder, *, is_object: bool) -> bytes:
    # A context of its own, because a context keeps every constant and type that it has seen.
    with (
        _target_machine(builder.machine) as target,
        llvm.create_context() as context,
        llvm.parse_assembly(builder.module(), context) as module,
    ):
        module.data_layout = str(target.target_data)
        module.verify()
        _optimize(module, target)
        with ffi.OutputString() as error:
            emit = _unlocked(ffi.lib.LLVMPY_TargetMachineEmitToMemory)
            if not (buffer := emit(target, module, is_object, error)):
                raise RuntimeError(str(error))
    start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
    try:
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def _unlocked(function: Any) -> Any:
    """llvmlite lets one thread into LLVM at a time, which protects its shared context.

    That is needless where each thread has a context and a target machine of its own.
    """
    return function._cfn  # noqa: SLF001


def _optimize(module: Any, target: Any) -> None:
    """Only simplifies: kernels arrive vectorised and unrolled as their generators want them.

    The whole-module pipeline would add a vector pass that aborts on some valid code in LLVM 22.
    """
    with llvm.create_pipeline_tuning_options(speed_level=1) as options:
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        # A pass builder leaks 1.5 KB, but a second run on one would call freed callbacks.
        with llvm.create_pass_builder(target, options) as passes:
            manager = passes.getFunctionPassManager()
            run = _unlocked(ffi.lib.LLVMPY_RunNewFunctionPassManager)
            run(manager, module.get_function(ENTRY_POINT), passes)
            # In llvmlite 0.50 the manager's own close() frees nothing: 45 KB a kernel.
            llvm.newpassmanagers.NewPassManager._dispose(manager)  # noqa: SLF001
            manager.detach()


@contextmanager
def _target_machine(machine: Machine) -> Iterator[Any]:
    """One that no other thread uses meanwhile."""
    _initialize()
    idle = _idle_targets.setdefault(machine, [])
    try:
        target = idle.pop()
    except IndexError:
        target = llvm.Target.from_triple(machine.triple).create_target_machine(
            cpu=machine.cpu, features=machine.features, opt=2, reloc="pic", codemodel="small"
        )
    yield target
    idle.append(target)


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    _initialize()
    try:
        llvm.check_jit_execution()  # The linker would end the process.
    except OSError as error:
        raise DeviceError(
            "cpu: the system must let Python make memory executable, and does not; see systemd's "
            "MemoryDenyWriteExecute, SELinux's execmem, or macOS's allow-unsigned-executable-memory"
        ) from error
    # The older linker maps code and constants apart, and aborts if 2 GiB come to lie between them.
    return llvm.create_lljit_compiler(use_jit_link=True)


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
