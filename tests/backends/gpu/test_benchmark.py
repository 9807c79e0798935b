"""The GPU's benchmark and check run. Their times are not looked at."""

import re

import pytest

from benchmarks import gpu, gpu_tiles
from plait.bench.workloads import Workload


def test_the_operators_agree_with_pytorch(capsys):
    layers = {"dense": ((1, 3, 5), (4, 3, 2, 1)), "depthwise": ((1, 8, 4), (8, 3, 1, 8))}
    gpu.operators(layers, (2, 6, 5, 5), 8, calls=1, rounds=1)
    assert len(capsys.readouterr().out.splitlines()) == 2 + 10 + 9


@pytest.mark.full
def test_steps_are_compared(capsys):
    gpu.steps("bfloat16", [Workload("small", (2, 1, 28, 28), 10)], seconds=0, rounds=1)
    assert "| small | 2 |" in capsys.readouterr().out


@pytest.mark.full
def test_every_product_is_tried_with_other_tiles(capsys):
    gpu_tiles.sweep(Workload("small", (1, 1, 28, 28), 10), "bfloat16", gpu_tiles.TILES[:1])
    assert len(re.findall(r"product on bfloat16.* \| [\d.]+ \|", capsys.readouterr().out)) == 11
