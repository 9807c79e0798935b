"""What the interpreter cannot show: the kernels compile, use matrix instructions, and fit."""

import re
import subprocess
import tempfile

import numpy as np
import pytest
import triton

import plait
from plait import ops
from plait.bench.contestant import plait_network
from plait.bench.workloads import SIX, WORKLOADS
from tests.backends.gpu.chips import CHIPS, compiled, in_a_new_process, pretend
from tests.support import with_gradients

MATRIX = re.compile(r"\b(wgmma\.mma_async|mma\.sync|v_mfma_)\S*")
ATOMIC = re.compile(r"\b(atom|red)\.|_atomic_")


def check(plan, chip):
    """Returns the matrix instructions."""
    found = set()
    for kernel in compiled(plan):
        detail, assembly = kernel.launch.detail, kernel.assembly
        own = {match[0] for match in MATRIX.finditer(assembly)}
        assert own or not re.match("product on (b?float16|tf32)", detail), detail
        assert kernel.code.metadata.shared <= CHIPS[chip], detail
        assert not ATOMIC.search(assembly), detail
        assert ".ftz" not in assembly, f"{detail} flushes denormals"
        found |= own
    return " ".join(found)


def networks(chip, precision, names):
    pretend(chip)
    for name in names:
        net = plait_network(WORKLOADS[name], precision=precision, device="cuda")
        plan = net.plan(*WORKLOADS[name].batch())
        instructions = check(plan, chip)
        if precision == "bfloat16":
            assert "bf16" in instructions
            assert "on ieee" not in plan.explain()


@pytest.mark.parametrize("names", [["small"], pytest.param(SIX, marks=pytest.mark.full)])
def test_every_kernel_of_the_networks_compiles_for_sm_90(names):
    in_a_new_process(networks, "sm_90", "bfloat16", names)


def stack_bytes(code):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(code.kernel)
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        )
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def without_spills(images):
    pretend("sm_90")
    workload = WORKLOADS["resnet50"]._replace(shape=(images, 3, 224, 224))
    plan = plait_network(workload, precision="bfloat16", device="cuda").plan(*workload.batch())
    distinct = {kernel.launch.kernel: kernel for kernel in compiled(plan)}.values()
    assert [kernel.launch.detail for kernel in distinct if stack_bytes(kernel.code)] == []


@pytest.mark.full
@pytest.mark.parametrize("images", [8, 128])
def test_no_kernel_of_resnet50_spills_registers_on_sm_90(images):
    in_a_new_process(without_spills, images)


@pytest.mark.full
@pytest.mark.parametrize(
    ("chip", "precision", "names"),
    [
        ("sm_90", "float32", SIX),
        ("sm_90", "bfloat16", ["convnext_tiny", "vit_small"]),
        ("sm_89", "float16", ["resnet9"]),
        ("gfx942", "bfloat16", ["resnet9", "alexnet"]),
    ],
)
def test_networks_compile_in_other_types_and_for_other_chips(chip, precision, names):
    in_a_new_process(networks, chip, precision, names)


def planned(function, *shapes, dtype="float32"):
    arrays = [
        np.empty((s[0], *s[2:], s[1]), dtype) if len(s) == 4 else np.empty(s, dtype) for s in shapes
    ]
    specs = [plait.spec(x.transpose(0, 3, 1, 2) if x.ndim == 4 else x) for x in arrays]
    return plait.plan(function, *specs, device="cuda")


def families(chip):
    pretend(chip)
    x, w = (64, 128, 16, 16), (128, 128, 3, 3)
    is_amd, small = chip.startswith("gfx"), ((2, 16, 8, 8), (16, 16, 3, 3))

    def conv(math, dtype="float32"):
        return check(planned(lambda *a: ops.conv(*a, math=math), *small, dtype=dtype), chip)

    passes = with_gradients(lambda x, w: ops.relu(ops.conv(x, w, padding=1)))
    assert "bf16" in check(planned(passes, x, w, x, dtype="bfloat16"), chip)
    assert "f16" in check(planned(ops.matmul, (256, 512), (512, 256), dtype="float16"), chip)
    rough = "xf32" if is_amd else "tf32"
    assert rough in conv("tensor_op")
    assert "bf16" in conv("allow_conversion")
    for exact in conv("default"), conv("strict", "bfloat16"), conv("tensor_op", "float64"):
        assert not re.search(f"{rough}|f16", exact)
    assert conv("default", "int8")

    def others(x, w, scale):
        y, stats = ops.batch_norm(ops.conv(x, w, groups=16, padding=1), scale, scale)
        y = ops.resize(ops.lrn(ops.avg_pool(ops.max_pool(y, 2), 2)), 5, mode="bilinear")
        return ops.softmax(ops.gelu(ops.dropout(y, keep=0.5, seed=1))), stats.variance

    plan = planned(others, small[0], (16, 1, 3, 3), (16,))
    check(plan, chip)
    for family in "depthwise", "merge", "windows", "channel windows", "elementwise":
        assert f": {family}" in plan.explain()
    check(planned(lambda x: ops.reduce(x, "product", axes=1), (3, 40), dtype="float64"), chip)
    rows = planned(lambda x: ops.attention(x, x, ops.layer_norm(x)), (2, 64, 16), dtype="bfloat16")
    assert "bf16" in check(rows, chip)
    huge = plait.plan(lambda x: ops.relu(x)[::2], plait.spec((2**16, 2**16)), device="cuda")
    assert "tl.int64" in huge.executable.program.launches[0].kernel.source
    check(huge, chip)


def transformer_parts(chip, dtype):
    pretend(chip)

    def block(x, mask, table, indices):
        x = ops.layer_norm(x + ops.embedding(indices, table)).cumsum(1)
        y = ops.attention(x, x, x, mask, causal=True, keep=0.9, seed=1)
        return ops.top_k(ops.group_norm(ops.sin(y), groups=4), 2)[0]

    def passes(indices, *floats):
        y, pullback = plait.vjp(lambda *own: block(*own, indices), *floats)
        return y, *pullback(y)

    floats = [plait.spec(shape, dtype) for shape in ((2, 200, 64), (200, 200), (50, 64))]
    plan = plait.plan(passes, plait.spec((2, 200), "int64"), *floats, device="cuda")
    instructions = check(plan, chip)
    assert ("bf16" in instructions) == (dtype == "bfloat16")
    assert "chain of" in plan.explain()


@pytest.mark.full
@pytest.mark.parametrize(
    ("chip", "dtype"),
    [("sm_90", "bfloat16"), ("sm_89", "float32"), ("sm_80", "float64"), ("gfx942", "bfloat16")],
)
def test_attention_norms_and_lookups_compile(chip, dtype):
    in_a_new_process(transformer_parts, chip, dtype)


@pytest.mark.parametrize("chip", [pytest.param("sm_80", marks=pytest.mark.full), "gfx942"])
def test_one_kernel_of_each_family_compiles(chip):
    in_a_new_process(families, chip)
