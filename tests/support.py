"""What tests share: accuracy, awkward layouts, and buffers that fault when they are overrun."""

import ctypes
import dataclasses
import importlib.util
import mmap
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import ml_dtypes  # noqa: F401 - Teaches NumPy the name "bfloat16".
import numpy as np
import pytest
from hypothesis import strategies as st

import plait
from plait.backends.cpu import settings
from plait.backends.cpu.jit.host import host_machine
from plait.backends.cpu.jit.targets import TARGETS
from plait.core.layout import reach
from plait.graph import tree
from plait.runtime import devices

TOLERANCE = {"float32": 1e-5, "float64": 1e-12, "float16": 2e-3, "bfloat16": 1.6e-2}
FAMILIES = [name for name, target in TARGETS.items() if not target.extension]
WINOGRAD_TOLERANCE = 1e-4
HAS_TRITON = bool(importlib.util.find_spec("triton"))  # It has no build for macOS.
LAYOUTS = ("row_major", "channels_last", "reversed_axes", "gaps", "backwards")

seeds = st.integers(0, 2**32 - 1)
float_types = st.sampled_from(list(TOLERANCE))
layouts = st.sampled_from(LAYOUTS)

_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def configured(*, target=None, threads=None, cache=None):
    now = settings.current()
    machine = host_machine(target) if target else now.machine
    new = dataclasses.replace(
        now, machine=machine, threads=threads or now.threads, cache=cache or now.cache
    )
    with settings.using(new):
        yield new


def full(*values):
    """A case of a parametrised test that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def normal(seed, *shapes, dtype="float32"):
    """Arrays of standard normal values, one for each shape."""
    generator = np.random.default_rng(seed)
    arrays = [np.asarray(generator.standard_normal(shape)).astype(dtype) for shape in shapes]
    return arrays[0] if len(arrays) == 1 else arrays


def parameter_type(x):
    return np.float64 if x.dtype == np.float64 else np.float32


def small_integers(seed, *shapes, dtype="float32"):
    """Data whose sums are exact, so results can be compared bit for bit."""
    generator = np.random.default_rng(seed)
    return [generator.integers(-2, 3, shape).astype(dtype) for shape in shapes]


def assert_close(actual, exact, tolerance=None):
    """The largest error over the largest exact value is within the type's stated accuracy."""
    exact = np.asarray(exact, np.float64)
    assert actual.shape == exact.shape
    tolerance = TOLERANCE[actual.dtype.name] if tolerance is None else tolerance
    error = np.abs(actual.astype(np.float64) - exact).max(initial=0)
    scale = np.abs(exact).max(initial=0)
    assert error <= tolerance * scale, f"error {error:.3g} on values up to {scale:.3g}"


def laid_out(array, layout):
    """The same values with other strides."""
    if layout == "row_major" or not array.ndim:
        return array
    if layout == "gaps":
        room = np.zeros([2 * size + 1 for size in array.shape], array.dtype)
        view = room[(slice(1, None, 2),) * array.ndim]
    elif layout == "backwards":
        view = np.flip(np.zeros(array.shape, array.dtype))
    else:
        axes = [0, *range(2, array.ndim), 1][: array.ndim]
        order = axes if layout == "channels_last" else list(reversed(range(array.ndim)))
        view = np.zeros([array.shape[a] for a in order], array.dtype).transpose(np.argsort(order))
    view[...] = array
    return view


def fenced_bytes(count, *, at_end=True):
    """Bytes of 0xFF, which is NaN in every float type, that touch a protected page."""
    page = mmap.PAGESIZE
    size = -(-count // page) * page
    room = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    room[:] = 0xFF
    for start in 0, page + size:
        fence = ctypes.c_void_p(room.ctypes.data + start)
        assert _libc.mprotect(fence, ctypes.c_size_t(page), 0) == 0
    start = page + size - count if at_end else page
    return room[start : start + count]


def fenced(spec, *, at_end=True):
    """An array like `spec` whose last element, or else its first, touches a protected page."""
    if 0 in spec.shape:
        return np.empty(spec.shape, spec.dtype)
    reaches = [(size - 1) * stride for size, stride in zip(spec.shape, spec.strides, strict=True)]
    low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    itemsize = spec.dtype.itemsize
    room = fenced_bytes((high - low + 1) * itemsize, at_end=at_end)
    strides = [stride * itemsize for stride in spec.strides]
    return np.ndarray(spec.shape, spec.dtype, room, -low * itemsize, strides)


def is_interpreted():
    return bool(os.environ.get("TRITON_INTERPRET"))


def hasten_the_interpreter():
    """Its overflow checks take two thirds of its time, and report only when debugging."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def on_the_gpu(array):
    """With the same strides. The interpreter gets the very memory, fences and all."""
    gpu, spec = devices.resolve("test", "cuda"), plait.spec(array)
    if not (gpu.chip.is_interpreted and array.size):
        return gpu.uploaded(array, spec.strides)
    low, high = (end * array.itemsize for end in reach(spec.shape, spec.strides))
    memory = np.frombuffer(
        (ctypes.c_char * (high - low)).from_address(array.ctypes.data + low), "u1"
    )
    made = gpu.imported(memory).region.window(-low, spec.shape, spec.dtype, spec.strides)
    made.owner = array
    return made


def run(function, *arrays):
    """Plans and runs `function` on buffers full of NaN, fenced at one end and then the other."""
    plan, results = plait.plan(function, *arrays), []
    moved = (lambda x: x) if plan.device == "cpu" else on_the_gpu
    ends = [True, False]
    if plan.device != "cpu" and is_interpreted():  # It is slow, and has no races to show.
        ends = [sum(x.size for x in arrays) % 2 == 0]
    for at_end in ends:
        inputs = [fenced(spec, at_end=at_end) for spec in plan.inputs]
        for fenced_input, array in zip(inputs, arrays, strict=True):
            fenced_input[...] = array
        inputs = list(map(moved, inputs))
        outs = [moved(fenced(spec, at_end=at_end)) for spec in plan.outputs]
        workspace = moved(fenced_bytes(plan.workspace_bytes, at_end=at_end))
        returned = plan(*inputs, out=outs, workspace=workspace)
        results.append(tree.mapped(lambda out: np.array(out, order="K"), returned))
        for given, array in zip(inputs, arrays, strict=True):
            assert np.asarray(given).tobytes() == array.tobytes(), "an input was written"
    for first, second in zip(tree.leaves(results[0]), tree.leaves(results[-1]), strict=True):
        assert first.tobytes() == second.tobytes(), "the result depends on addresses"
    return results[0]


def with_gradients(function):
    """A function of (inputs..., dy) that gives the result and then each input's gradient."""

    def both(*arrays):
        y, pullback = plait.vjp(function, *arrays[:-1])
        return y, *pullback(arrays[-1])

    return both


def check_gradients(function, *inputs, seed=0):
    """Compares the pullback with central differences in float64, along random directions."""
    y, pullback = plait.vjp(function, *inputs)
    plan = plait.plan(function, *inputs)
    dy = normal(seed, y.shape, dtype="float64")
    for n, gradient in enumerate(pullback(dy)):
        if gradient is None:
            continue
        direction, step = normal(seed + n + 1, gradient.shape, dtype="float64"), 1e-6
        ends = [
            plan(*inputs[:n], np.asarray(inputs[n] + sign * step * direction), *inputs[n + 1 :])
            for sign in (1, -1)
        ]
        measured = np.sum((ends[0] - ends[1]) * dy) / (2 * step)
        scale = np.abs(gradient * direction).sum() + 1e-3 * np.abs(y * dy).sum()
        assert abs(measured - np.sum(gradient * direction)) <= 1e-6 * scale, f"input {n}"


def kernels(function, *specs):
    """What each fused task of a plan does, as a tuple of operator names."""
    plan = function if isinstance(function, plait.Plan) else plait.plan(function, *specs)
    tasks = {id(step.task): step.task.labels for step in plan.executable.program.steps}
    return list(tasks.values())


def python(code, *, timeout=120, **environment):
    """Runs code in a new process, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
