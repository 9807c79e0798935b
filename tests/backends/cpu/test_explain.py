"""The line below a product's step in `explain()`, which lists the algorithms that lost."""

import re

import pytest

import plait
from plait import ops
from plait.backends.cpu.kernels import nests, winograd_ways
from tests.support import configured

X, W = (8, 64, 16, 16), (64, 64, 3, 3)


def planned(function, *shapes, dtype="float32"):
    with configured(target="avx2"):
        return plait.plan(function, *(plait.spec(shape, dtype) for shape in shapes))


def losers(plan):
    """The lines that are not numbered, by the step above each."""
    lines = plan.explain().splitlines()[1:]
    numbered = [line for line in lines if re.match(r" *\d+ ", line)]
    assert f"steps: {len(numbered)}," in plan.explain()
    return {lines[n - 1]: line.strip() for n, line in enumerate(lines) if line not in numbered}


def test_each_loser_has_its_estimate_relative_to_the_winner(monkeypatch):
    direct, best_direct = [], nests._best_direct
    monkeypatch.setattr(
        nests, "_best_direct", lambda *a: direct.append(best_direct(*a)) or direct[-1]
    )
    chosen, product_calls = [], nests.product_calls
    monkeypatch.setattr(nests, "product_calls", lambda *a: chosen.append(a[0]) or product_calls(*a))
    ((step, line),) = losers(planned(lambda x, w: ops.conv(x, w, padding=1), X, W)).items()
    assert ": Winograd F(4x4, 3x3)" in step
    found = re.fullmatch(r"over winograd F\(\dx\d, 3x3\) (\S+)x, .*direct (\S+)x", line)
    assert 1 < float(found[1]) < float(found[2])
    cycles = winograd_ways._with_error(chosen[0].cycles, chosen[0].scheme.tiling)
    assert found[2] == f"{direct[0].cycles / cycles:.2f}"


@pytest.mark.parametrize(
    ("w", "options", "dtype", "reason"),
    [
        (W, {"math": "strict"}, "float32", "math is strict"),
        (W, {}, "float64", "needs float32"),
        ((64, 4, 3, 3), {"groups": 16}, "float32", "needs 8 input channels in each group"),
        ((64, 64, 9, 9), {}, "float32", "no tile is both accurate and of use"),
    ],
)
def test_a_filter_says_why_winograd_was_ruled_out(w, options, dtype, reason):
    plan = planned(lambda x, w: ops.conv(x, w, **options), X, w, dtype=dtype)
    assert list(losers(plan).values()) == [f"not winograd: {reason}"]


def test_a_product_without_a_choice_has_no_line():
    assert losers(planned(ops.conv, X, (64, 64, 1, 1))) == {}


@pytest.mark.parametrize(
    ("function", "shapes", "loser"),
    [
        (ops.matmul, [(2, 64), (64, 256)], "vectors across rows"),
        (lambda x, w: ops.conv(x, w, groups=64), [X, (64, 1, 9, 9)], "direct"),
        (
            lambda x, dy: ops.conv_backward_filter(x, dy, (3, 64, 9, 9), padding=4),
            [X, (8, 3, 16, 16)],
            "vectors across outputs",
        ),
    ],
)
def test_other_products_name_their_loser(function, shapes, loser):
    (line,) = losers(planned(function, *shapes)).values()
    assert re.fullmatch(rf"over {loser} [1-9]\d*\.\d\dx(; not .*)?", line)
