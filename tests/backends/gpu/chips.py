"""Compiling for a GPU that is not there. It must run in a process without TRITON_INTERPRET.

Triton gets a driver that only names the target, so plans are compiled by the code that a GPU uses.
"""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from plait.backends.gpu import discovery
from plait.backends.gpu.chips import Chip
from plait.backends.gpu.compiler import compile_all
from plait.backends.gpu.device import Interpreted

# Triton's name for each, and the shared memory that one program may have, from the makers' tables.
CHIPS = {
    "sm_80": (("cuda", 80, 32), 163 << 10),
    "sm_89": (("cuda", 89, 32), 99 << 10),
    "sm_90": (("cuda", 90, 32), 227 << 10),
    "gfx942": (("hip", "gfx942", 64), 64 << 10),
}
ROOT = Path(__file__).parents[3]


def pretend(name):
    """From now on, "cuda" is that chip, and its plans can be made but not run."""
    import triton
    from triton.backends.compiler import GPUTarget

    target, shared_bytes = CHIPS[name]
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*target),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    gpu = Interpreted(torch)
    gpu.chip = Chip(name, shared_bytes)
    discovery.gpu = lambda number: gpu


def compiled(plan):
    """Each launch of the plan, with its assembly and the shared memory that it takes."""
    gpu = plan._executable.gpu
    for launch in plan._executable.program.launches:
        (code,) = compile_all([launch], gpu.chip, gpu.selected)
        assembly = code.asm["amdgcn" if gpu.chip.is_amd else "ptx"]
        yield SimpleNamespace(launch=launch, assembly=assembly, code=code)


def in_a_new_process(function, *arguments):
    module = ".".join(Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("").parts)
    code = (
        "import os; os.environ.pop('TRITON_INTERPRET', None); "
        f"import {module} as module; module.{function.__name__}(*{arguments!r})"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout
