"""What other systems lack or forbid, as far as Linux can show it."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest

import plait
from plait import optim
from plait.backends.cpu.jit import compiler
from plait.backends.cpu.jit.scheduler import Guest, Leader, Worker
from tests.backends.cpu.test_compiler import Sine, own_machine
from tests.support import configured, normal, python


def test_windows_gets_a_message_before_anything_else_can_fail():
    code = "import sys; sys.platform = 'win32'; sys.modules['numpy'] = None; import plait"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("ImportError: Plait needs POSIX threads")


def test_a_run_needs_nothing_that_macos_lacks(tmp_path):
    code = f"""
        import fcntl, os, pathlib, resource, sys
        import filelock, llvmlite.binding, numpy, psutil, sysconfig, urllib.request, uuid
        sysconfig.get_config_vars()  # Those must see the real system.
        sys.platform, fcntl.F_FULLFSYNC, flushed = "darwin", 51, []
        fcntl.fcntl = lambda descriptor, command: flushed.append(command)
        del os.sched_getaffinity, os.sched_setaffinity, os.fork, os.environ["PLAIT_THREADS"]
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        read_text = pathlib.Path.read_text
        def read(path, *rest, **options):
            if path.parts[1] in ("proc", "sys"):
                raise FileNotFoundError(path)
            return read_text(path, *rest, **options)
        pathlib.Path.read_text = read

        import plait
        model = plait.nn.Sequential(plait.nn.Flatten(), plait.nn.Linear(784, 10))
        net = plait.Network(model, optimizer=plait.optim.Adam())
        (epoch,) = plait.fit(
            net, plait.data.fashion_mnist_sample(), epochs=1, batch_size=500, out={str(tmp_path)!r},
            augmentation=lambda image, target, rng: (image, target),
        )
        cpu = plait.devices()[0]
        print(epoch.loss < 2, set(flushed), cpu.threads == os.cpu_count())
        print(cpu.description == llvmlite.binding.get_host_cpu_name())
    """
    assert python(code).splitlines()[-2:] == ["True {51} True", "True"]


def test_kernels_for_apples_processors_need_no_library():
    machine = dataclasses.replace(own_machine("neon_dot"), triple="arm64-apple-darwin24.0.0")
    with configured(target="neon_dot"):
        net = plait.Network(plait.models.create("small"), optimizer=optim.Adam())
        steps = net.plan(normal(0, (16, 1, 28, 28)), np.zeros(16, int)).executable.program.steps
    for kernel in {step.call.kernel for step in steps} | {Leader(), Worker(), Guest()}:
        assert compiler._compile(kernel, machine)[8:12] == b"\xcf\xfa\xed\xfe"
    with pytest.raises(plait.Unsupported, match="Sine would call _sinf"):
        compiler._compile(Sine(), machine)


def test_a_system_that_forbids_generated_code_gives_an_error():
    code = """
        import ctypes, os, numpy as np, plait
        set_mdwe, refuse_exec_gain = 65, 1
        if ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (set_mdwe, refuse_exec_gain, 0, 0, 0))):
            import llvmlite.binding as llvm  # Linux before 6.3 cannot forbid it.
            llvm.check_jit_execution = lambda: os.mkdir("/")
        for _ in range(2):
            try:
                plait.ops.relu(np.ones(3))
            except plait.DeviceError as error:
                print(error)
    """
    assert python(code).count("the system must let Python make memory executable") == 2
