"""Random attributes of pooling and resizing, beside onnxruntime and the specification."""

import itertools
import math
import random

import numpy as np
import pytest

import plait
from plait.graph import tree
from tests.onnx.files import node, saved
from tests.onnx.peer import run_in_onnxruntime
from tests.support import normal

LOWEST = np.finfo(np.float32).min


def seeds(quick, full):
    blocks = (range(n, min(n + 250, full)) for n in range(quick, full, 250))
    return [range(quick), *(pytest.param(block, marks=pytest.mark.full) for block in blocks)]


def assert_same(ours, theirs, case):
    assert ours.shape == theirs.shape, case
    np.testing.assert_allclose(ours, theirs, 0, 2e-5, err_msg=str(case))


def pooling_case(r):
    operator, opset = r.choice(["MaxPool", "AveragePool"]), r.choice([9, 10, 11, 12, 18, 19, 22])
    sizes = [r.randint(2, 10) for _ in range(r.choice([1, 1, 2, 2, 3]))]
    given = {name: [r.randint(1, 4) for _ in sizes] for name in ("kernel_shape", "strides")}
    if opset >= (10 if operator == "MaxPool" else 19) and r.random() < 0.5:
        given["dilations"] = [r.randint(1, 3) for _ in sizes]
    if opset >= 10:
        given["ceil_mode"] = r.randint(0, 1)
    given["auto_pad"] = r.choice(["NOTSET"] * 3 + ["VALID", "SAME_UPPER", "SAME_LOWER"])
    if given["auto_pad"] == "NOTSET":
        given["pads"] = [r.randrange(kernel) for kernel in given["kernel_shape"] * 2]
    given["storage_order" if operator == "MaxPool" else "count_include_pad"] = r.randint(0, 1)
    return operator, opset, sizes, given


def windows(size, axis, given):
    """Each window's positions, and where the padding ends."""
    kernel, stride = given["kernel_shape"][axis], given["strides"][axis]
    gap, rank = given.get("dilations", [1] * 3)[axis], len(given["strides"])
    reach, (before, after) = (kernel - 1) * gap + 1, given.get("pads", [0] * 2 * rank)[axis::rank]
    if given["auto_pad"].startswith("SAME"):
        count = math.ceil(size / stride)
        total = (count - 1) * stride + reach - size
        before = int((total + (given["auto_pad"] == "SAME_LOWER")) / 2)
        after = total - before
    else:
        rounded = math.ceil if given.get("ceil_mode") else math.floor
        count = rounded((size + before + after - reach) / stride) + 1
    starts = [n * stride - before for n in range(count) if n * stride - before < size]
    return [range(start, start + reach, gap) for start in starts], size + after


def pooled(operator, x, given):
    """The values and the indices, window by window. An index that means nothing is -1."""
    sizes = x.shape[2:]
    axes, ends = zip(*(windows(size, n, given) for n, size in enumerate(sizes)), strict=True)
    y = np.full((*x.shape[:2], *map(len, axes)), LOWEST if operator == "MaxPool" else 0.0)
    indices = np.full(y.shape, -1)
    for n, c, *at in np.ndindex(y.shape):
        taps = [axis[k] for axis, k in zip(axes, at, strict=True)]
        real = [[k for k in own if 0 <= k < size] for own, size in zip(taps, sizes, strict=True)]
        if not (places := list(itertools.product(*real))):
            continue
        values = [x[n, c, *place] for place in places]
        if operator == "MaxPool":
            order = "F" if given["storage_order"] else "C"
            inner = np.ravel_multi_index(places[np.argmax(values)], sizes, order=order)
            indices[n, c, *at] = (n * x.shape[1] + c) * math.prod(sizes) + inner
            y[n, c, *at] = max(values)
        else:
            pairs = zip(taps, ends, strict=True)
            padded = math.prod(sum(k < end or own.step > 1 for k in own) for own, end in pairs)
            y[n, c, *at] = sum(values) / (padded if given["count_include_pad"] else len(values))
    return y, indices


def onnxruntime_departs(given):
    """The two cases of the manual's table in which it is not followed."""
    counts_overhang = given.get("ceil_mode") and given.get("count_include_pad")
    is_dilated = max(given.get("dilations", [1])) > 1
    return is_dilated and (given["auto_pad"].startswith("SAME") or counts_overhang)


@pytest.mark.parametrize("block", seeds(20, 3000))
def test_pooling(block, tmp_path):
    compared = 0
    for seed in block:
        operator, opset, sizes, given = case = pooling_case(r := random.Random(seed))
        outputs = r.choice(["y", "y i"]) if operator == "MaxPool" else "y"
        x = normal(seed, (2, 2, *sizes)).round(1)  # With ties.
        nodes = [node(operator, "x", outputs, **given)]
        path = saved(tmp_path, nodes, x.shape, outputs=outputs, opset=opset)
        y, indices = pooled(operator, x, given)
        if not y.size:
            with pytest.raises(plait.InvalidArgument, match="does not fit the input"):
                plait.onnx.load(path)(x)
            continue
        ours, judges = tree.leaves(plait.onnx.load(path)(x)), [(y, indices)]
        try:
            judges += [] if onnxruntime_departs(given) else [run_in_onnxruntime(path, x)]
        except Exception as error:
            if "padding values must be non-negative" not in str(error):
                raise
        for theirs in judges:
            assert_same(ours[0], theirs[0], case)
            if len(ours) > 1:
                assert_same(ours[1][indices >= 0], theirs[1][indices >= 0], case)
        compared += len(judges) - 1
    assert compared > 0.6 * len(block)


def resizing_case(r):
    """The operator, the opset, the input's sizes, the attributes, and the other inputs."""
    opset, mode = r.choice([9, 10, 11, 13, 18, 19, 19, 19]), r.choice(["nearest", "linear"])
    old = [r.randint(3, 12) for _ in range(r.choice([1, 2, 2, 3]))]
    factors = [1, 1.1, 1.5, 1.7, 2, 2.5, 3] + [0.34, 0.5, 0.6, 0.75, 0.9] * (opset > 9)
    scales, given = np.float32([1, 1, *r.choices(factors, k=len(old))]), {"mode": mode}
    if opset < 11:
        return "Upsample" if opset == 9 else "Resize", opset, old, given, {"scales": scales}
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "crop"]
    coordinates += {11: ["tf_half_pixel_for_nn"], 19: ["half_pixel_symmetric"]}.get(opset, [])
    is_crop = (chosen := r.choice(coordinates)) == "crop"
    given["coordinate_transformation_mode"] = "tf_crop_and_resize" if is_crop else chosen
    given["extrapolation_value"] = r.choice([0.0, 7.0])
    if mode == "linear" and len(old) == 2 and r.random() < 0.6:  # onnxruntime's only cubic rank.
        slope = r.choice([-0.75, -0.5])
        given |= {"mode": "cubic", "cubic_coeff_a": slope, "exclude_outside": r.randint(0, 1)}
    if mode == "nearest":
        given["nearest_mode"] = r.choice(
            ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
        )
    elif opset >= 18 and r.random() < 0.5:
        given |= {"antialias": 1, "exclude_outside": r.randint(0, 1)}
    starts, ends = (r.choices(own, k=len(old)) for own in ([0, 0.2, -0.2, 0.4], [1, 0.8, 1.3, 0.6]))
    roi, axes = np.float32([[0, 0, *starts], [1, 1, *ends]]), list(range(len(scales)))
    sizes, has_sizes = np.int64([2, 2, *(r.randint(2, 14) for _ in old)]), r.random() < 0.5
    if opset >= 18 and r.random() < 0.5:
        given["axes"] = axes = r.sample(axes[2:], r.randint(1, len(old)))
        if has_sizes:
            given["keep_aspect_ratio_policy"] = r.choice(["stretch", "not_larger", "not_smaller"])
    nothing = np.float32([]) if opset == 11 else None
    inputs = {"roi": roi[:, axes].ravel() if is_crop else nothing}
    inputs |= {"scales": nothing, "sizes": sizes[axes]} if has_sizes else {"scales": scales[axes]}
    return "Resize", opset, old, given, inputs


def resized(folder, x, operator, opset, given, inputs):
    stored = {name: value for name, value in inputs.items() if value is not None}
    names = " ".join(name if name in stored else "-" for name in inputs)
    path = saved(folder, [node(operator, f"x {names}", "y", **given)], x.shape, stored, opset=opset)
    return plait.onnx.load(path)(x), run_in_onnxruntime(path, x)[0]


def has_a_tie_to_round(old, new, given):
    """Whether float32 puts a whole position on the wrong side. Only onnxruntime uses it there."""
    if given.get("nearest_mode") not in ("floor", "ceil"):
        return False
    if given["coordinate_transformation_mode"] == "half_pixel_symmetric":
        return True  # Its offset, which should be 0, has an error of its own.
    halves = np.arange(2 * new) / 2
    exact, rough = halves * old / new, np.float32(halves) / (np.float32(new) / np.float32(old))
    return bool(((exact % 0.5 == 0) & (rough != exact)).any())


@pytest.mark.parametrize("block", seeds(20, 3000))
def test_resizing(block, tmp_path):
    compared = 0
    for seed in block:
        operator, opset, old, given, inputs = case = resizing_case(random.Random(seed))
        x = normal(seed, (2, 2, *old))
        ours, theirs = resized(tmp_path, x, operator, opset, given, inputs)
        assert ours.shape == theirs.shape, case
        pairs = [(x.shape[n], ours.shape[n]) for n in given.get("axes", range(2, x.ndim))]
        if given.get("coordinate_transformation_mode") == "tf_crop_and_resize":
            departs = any(before == after for before, after in pairs)
        else:
            departs = "sizes" in inputs and any(has_a_tie_to_round(*p, given) for p in pairs)
        if not departs:
            assert_same(ours, theirs, case)
            compared += 1
    assert compared > 0.8 * len(block)


@pytest.mark.parametrize(
    ("operator", "given", "expected"),
    [
        ("MaxPool", {"kernel_shape": [4], "strides": [3], "auto_pad": "VALID"}, [3, 5]),
        ("AveragePool", {"kernel_shape": [4], "strides": [3], "auto_pad": "VALID"}, [1.5, 4]),
        ("MaxPool", {"kernel_shape": [2], "strides": [6], "auto_pad": "SAME_UPPER"}, [3]),
        ("MaxPool", {"kernel_shape": [2], "dilations": [7], "pads": [1, 1]}, [LOWEST]),
        (
            "MaxPool",
            {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"},
            [1, 2, 3, 4, 5, 4],
        ),
        (
            "AveragePool",
            {"kernel_shape": [3], "dilations": [2], "strides": [2], "count_include_pad": 1},
            [2, 2],
        ),
    ],
)
def test_the_pooling_rows_of_the_manual(operator, given, expected, tmp_path):
    path = saved(tmp_path, [node(operator, "x", "y", ceil_mode=1, **given)], (1, 1, 6))
    y = plait.onnx.load(path)(np.arange(6, dtype=np.float32)[None, None])
    assert_same(y[0, 0], np.float32(expected), given)


@pytest.mark.parametrize(
    ("size", "coordinates", "rounding", "inputs", "expected", "is_theirs"),
    [
        (4, "asymmetric", None, {"scales": [1.1]}, [0, 1, 2, 3], True),
        (6, "half_pixel", "floor", {"scales": [0.6]}, [0, 2, 3], True),
        (5, "tf_crop_and_resize", None, {"roi": [0, 0.5], "scales": [0.6]}, [0, 1, 2], True),
        (3, "tf_crop_and_resize", None, {"roi": [0, 0.5], "sizes": [3]}, [0, 0.5, 1], False),
        (14, "asymmetric", "floor", {"sizes": [2]}, [0, 7], False),
    ],
)
def test_the_resizing_rows_of_the_manual(
    size, coordinates, rounding, inputs, expected, is_theirs, tmp_path
):
    given = {"axes": [2], "coordinate_transformation_mode": coordinates}
    given |= {"nearest_mode": rounding} if rounding else {"mode": "linear"}
    kinds = {"roi": np.float32, "scales": np.float32, "sizes": np.int64}
    arrays = {name: kind(inputs[name]) if name in inputs else None for name, kind in kinds.items()}
    x = np.arange(size, dtype=np.float32)[None, None]
    ours, theirs = resized(tmp_path, x, "Resize", 19, given, arrays)
    assert_same(ours[0, 0], np.float32(expected), given)
    assert np.allclose(ours, theirs) == is_theirs
