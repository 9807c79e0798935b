"""Compiling for a GPU that is not there. It must run in a process without TRITON_INTERPRET."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from plait.backends.gpu import discovery
from plait.backends.gpu.chips import Chip
from plait.backends.gpu.compiler import Variant, compile_all
from plait.backends.gpu.device import Interpreted

# The shared memory that one program may have, from the makers' tables.
CHIPS = {"sm_80": 163 << 10, "sm_89": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}
ROOT = Path(__file__).parents[3]


def pretend(name):
    """From now on, "cuda" is that chip, and its plans can be made but not run."""
    gpu = Interpreted(torch)
    gpu.chip = Chip(name, CHIPS[name])
    discovery.gpu = lambda number: gpu


def compiled(plan):
    """Each launch of the plan, with its assembly and the shared memory that it takes."""
    chip, launches = plan.executable.gpu.chip, plan.executable.program.launches
    codes = compile_all(map(Variant.of, launches), chip)
    for launch in launches:
        code = codes[Variant.of(launch)]
        assembly = code.asm["amdgcn" if chip.is_amd else "ptx"]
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
