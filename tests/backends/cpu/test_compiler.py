import re
import signal
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import plait
from plait import ops, optim
from plait.backends.cpu import settings
from plait.backends.cpu.jit import compiler
from plait.backends.cpu.jit.cache import DiskCache
from plait.backends.cpu.jit.scheduler import Leader, Worker
from plait.backends.cpu.jit.targets import CPUS, TARGETS, Machine
from plait.backends.cpu.kernels.by_points import PointKernel
from plait.backends.cpu.kernels.product import ProductKernel
from plait.backends.cpu.kernels.remembering import remembered
from plait.core import progress, sources
from plait.core.dtypes import FLOAT32
from tests.support import FAMILIES, configured, normal, python

CONV = """
    import numpy as np, plait
    from plait.backends.cpu.jit import compiler
    compiled, original = [], compiler._compile
    compiler._compile = lambda *arguments: compiled.append(1) or original(*arguments)
    y = plait.ops.conv(np.ones((1, 2, 5, 5), np.float32), np.ones((3, 2, 3, 3), np.float32))
    print(y.sum(), bool(compiled))
"""


def test_a_warm_start_compiles_nothing_and_damaged_entries_are_rebuilt(tmp_path):
    assert python(CONV, PLAIT_CACHE_DIR=str(tmp_path)) == "486.0 True\n"
    assert python(CONV, PLAIT_CACHE_DIR=str(tmp_path)) == "486.0 False\n"
    for n, entry in enumerate(tmp_path.iterdir()):
        content = entry.read_bytes()
        entry.write_bytes([content[:200], b"", content[:-9] + b"X" * 9][n % 3])
    assert python(CONV, PLAIT_CACHE_DIR=str(tmp_path)) == "486.0 True\n"
    assert python(CONV, PLAIT_CACHE_DIR=str(tmp_path)) == "486.0 False\n"


def test_many_threads_compile_the_same_code_as_one(tmp_path):
    code = """
        import numpy as np, plait
        net = plait.Network(plait.models.create("small"), optimizer=plait.optim.SGD(0.1))
        net.plan(np.zeros((4, 1, 28, 28), np.float32), np.zeros(4, int))
    """
    entries = []
    for threads in "18":
        python(code, PLAIT_CACHE_DIR=str(tmp_path / threads), PLAIT_THREADS=threads)
        entries.append({file.name: file.read_bytes() for file in (tmp_path / threads).iterdir()})
    assert len(entries[0]) > 10
    assert entries[0] == entries[1]


def test_an_unwritable_cache_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert python(CONV, PLAIT_CACHE_DIR=str(tmp_path / "file" / "cache")) == "486.0 True\n"


def test_an_entry_under_another_key_is_not_trusted(tmp_path):
    cache = DiskCache(tmp_path)
    cache.write("a", b"code")
    assert cache.read("a") == b"code"
    (tmp_path / "a.kernel").rename(tmp_path / "b.kernel")
    assert cache.read("b") is None


def test_the_disk_cache_is_bounded(tmp_path):
    for n in range(30):
        DiskCache(tmp_path, capacity=10_000).write(str(n), bytes(1000))
    assert 5000 < sum(entry.stat().st_size for entry in tmp_path.iterdir()) <= 10_000


def test_a_plan_outlives_the_cache_of_loaded_kernels():
    x = normal(0, 100)
    plan = plait.plan(lambda x: ops.leaky_relu(x, slope=0.125), x)
    compiler._loaded.clear()
    np.testing.assert_array_equal(plan(x), np.maximum(x, x / 8))


@dataclass(frozen=True)
class Sine:
    def emit(self, k):
        x = k.pointer(0, FLOAT32)
        x[0] = x[0].intrinsic("sin")


class Nothing:
    def emit(self, k):
        pass


def test_a_kernel_of_other_source_is_not_loaded(tmp_path, monkeypatch):
    kernel = Nothing()
    for digest, entries in ("old", 1), ("old", 1), ("new", 2):
        monkeypatch.setattr(sources, "digest", lambda digest=digest: digest)
        compiler.load(kernel, settings.current().machine, DiskCache(tmp_path))
        assert len(list(tmp_path.iterdir())) == entries


def test_a_search_is_remembered_on_disk_for_the_same_source(tmp_path, monkeypatch):
    asked = []

    def search(n):
        asked.append(n)
        return [n, None]

    with configured(cache=DiskCache(tmp_path)):
        for digest, n in ("old", 1), ("old", 1), ("old", 2), ("new", 1):
            monkeypatch.setattr(sources, "digest", lambda digest=digest: digest)
            assert remembered(search)(n) == [n, None]
    assert asked == [1, 2, 1]


@pytest.mark.parametrize(("is_terminal", "quiet"), [(True, 0), (True, 1000), (False, 0)])
def test_a_long_compilation_shows_on_a_terminal(tmp_path, monkeypatch, capsys, is_terminal, quiet):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    compiler._loaded.clear()
    compiler.load_all([Nothing(), Nothing()], settings.current().machine, DiskCache(tmp_path), 1)
    lines = "\rcompiling kernels: 1 of 2\x1b[K\rcompiling kernels: 2 of 2\x1b[K\r\x1b[K"
    assert capsys.readouterr().err == (lines if is_terminal and not quiet else "")


def test_ctrl_c_within_a_finaliser_of_the_compiler_is_not_lost(tmp_path, monkeypatch):
    class Finalised:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(compiler, "_optimize", lambda *_: Finalised())
    compiler._loaded.clear()
    with pytest.raises(KeyboardInterrupt):
        compiler.load(Nothing(), settings.current().machine, DiskCache(tmp_path))


def test_code_that_calls_a_library_is_refused():
    now = settings.current()
    with pytest.raises(plait.Unsupported, match="Sine would call sinf"):
        compiler.load(Sine(), now.machine, now.cache)


# A vector register that moves to or from the stack.
SPILL = r"[xyz]mm.*\(%rsp\)|\(%rsp\).*[xyz]mm|\b(ld|st)[rp]\s+q.*\[sp"


def own_machine(name):
    target = TARGETS[name]
    triple = "aarch64" if target.family == "neon" else "x86_64"
    return Machine(target, f"{triple}-unknown-linux-gnu", CPUS[target.family])


def multiplying_loops(assembly, multiply, least=8):
    """The core's inner loops: blocks that jump to their start, multiply, and store nothing."""
    loops = re.findall(
        r"^(\.LBB\w+):\n((?:\t.*\n)*?\t(?:j|b\.|cb)\w+\s.*\1\n)", assembly, re.MULTILINE
    )
    stores = r"mov\w+\s+%[xyz]mm\d+, \S*\((?!%rsp)|\bst\w+\s+[q{sd](?!.*\[sp)"
    return [
        body
        for _, body in loops
        if len(re.findall(multiply, body)) >= least and not re.search(stores, body)
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_step_compiles_for_each_instruction_set_and_its_core_spills_nothing(name):
    with configured(target=name):
        net = plait.Network(plait.models.create("small"), optimizer=optim.Adam())
        steps = net.plan(normal(0, (16, 1, 28, 28)), np.zeros(16, int)).executable.program.steps
    machine = own_machine(name)
    multiply = {
        "sse4": r"mulps",
        "avx2": r"vfmadd\w+.*ymm",
        "avx512": r"vfmadd\w+.*zmm",
        "neon": "fmla",
    }
    found = 0
    for kernel in {step.call.kernel for step in steps}:
        if isinstance(kernel, ProductKernel | PointKernel):
            loops = multiplying_loops(compiler.assembly(kernel, machine), multiply[name])
            found += len(loops)
            assert [loop for loop in loops if re.search(SPILL, loop)] == []
        else:
            assert compiler._compile(kernel, machine)
    assert found >= 8
    assert all(compiler._compile(kernel, machine) for kernel in (Leader(), Worker()))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("PLAIT_THREADS", "0", "PLAIT_THREADS is 0; it must be at least 1"),
        ("PLAIT_THREADS", "many", "PLAIT_THREADS is 'many'; it must be an integer"),
        ("PLAIT_TARGET", "avx3", "PLAIT_TARGET is 'avx3'; it must be one of 'sse4'"),
    ],
)
def test_a_bad_environment_is_refused(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(plait.InvalidArgument, match=message):
        settings.Settings.from_environment()


def test_kernels_load_with_gigabytes_between_their_pages():
    """The holes take a kernel's code or its constants, and the other goes beyond the wall."""
    code = """
        import mmap, numpy as np, plait
        x, held = np.ones(99, np.float32), []
        plait.ops.relu(x)
        for n in range(1, 5):
            held += [mmap.mmap(-1, 4096) for _ in range(3000)]
            held.append(mmap.mmap(-1, 3 << 30, mmap.MAP_PRIVATE, prot=0))
            held += [mmap.mmap(-1, 4096) for _ in range(1000)]
            for page in held[-1500 : -1500 + 2 * n : 2]:
                page.close()
            print(plait.ops.exp(x[n:])[0].round(2))
    """
    assert python(code).split() == ["2.72"] * 4
