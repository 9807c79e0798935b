"""Inputs of other sizes than the file declares."""

import random
import re

import numpy as np
import onnx
import pytest

import plait
from plait import optim
from plait.onnx.reading.batching import RULES
from plait.onnx.reading.operators import READERS
from tests.onnx.files import by_batch, graph, node, saved
from tests.onnx.peer import run_in_onnxruntime
from tests.support import assert_close, normal

SAMPLE = (2, 4, 4)
PLANE = normal(0, (4, 4))


def chain(folder, steps, shape, name="m.onnx", opset=19):
    """A step is an operator, its other inputs and its attributes. A tuple is a weight's shape.

    The first input is the last step's result, unless `...` stands in its place.
    """
    nodes, stored, last = [], {}, "x"
    for n, (operator, *others) in enumerate(steps):
        attributes, names = others.pop() if others and isinstance(others[-1], dict) else {}, [last]
        if others and others[0] is ...:
            names, others = [], others[1:]
        for k, other in enumerate(others):
            names.append(other if isinstance(other, str) else f"c{n}_{k}")
            if not isinstance(other, str):
                stored[names[-1]] = abs(normal(n + k, other)) if isinstance(other, tuple) else other
        last = "y" if n + 1 == len(steps) else f"t{n}"
        nodes.append(node(operator, " ".join(names), last, **attributes))
    return saved(folder, nodes, shape, stored, name=name, opset=opset)


def one_by_one(path, x, declared):
    """Each sample's result, from onnxruntime at the declared batch size."""
    results = [run_in_onnxruntime(path, np.stack([sample] * declared))[0] for sample in x]
    return np.stack([y[0] if y.shape[:1] == (declared,) else y for y in results])


def attention(b):
    return [
        ("Reshape", [b, 2, 16]),
        ("Transpose", {"perm": [2, 0, 1]}),
        ("Reshape", [16, 2 * b, 1]),
        ("Transpose", {"perm": [1, 0, 2]}),
        ("Transpose", {"perm": [0, 2, 1]}),
        ("MatMul", "t3"),
        ("Reshape", [2 * b, 1]),
        ("Gemm", (1, 3), (3,)),
        ("Reshape", [b, 6]),
    ]


WORKING = {
    "reshape to [b, -1]": lambda b: [("Reshape", [b, -1])],
    "reshape to [b, 32]": lambda b: [("Reshape", [b, 32]), ("Gemm", (32, 3), (3,)), ("Softmax",)],
    "reshape to [-1, 32]": lambda b: [("Reshape", [-1, 32])],
    "shuffle": lambda b: [
        ("Reshape", [b, 2, 2, 8]),
        ("Transpose", {"perm": [0, 2, 1, 3]}),
        ("Reshape", [b, -1, 4, 4]),
        ("Add", "x"),
    ],
    "squeeze": lambda b: [("GlobalMaxPool",), ("Squeeze",), ("MatMul", (2, 3)), ("Softmax",)],
    "resize": lambda b: [("Resize", "-", "-", [b, 2, 6, 8], {"mode": "linear"})],
    "expand": lambda b: [
        ("GlobalAveragePool",),
        ("Expand", [b, 2, 4, 4]),
        ("Concat", "x", {"axis": 1}),
    ],
    "slice": lambda b: [("Slice", [0, 1], [b, 3], [0, 2]), ("Pad", [0, 0, 1, 0, 0, 0, 0, 2])],
    "batch second": lambda b: [
        ("Unsqueeze", [0]),
        ("Concat", "t0", {"axis": 0}),
        ("Gather", [1, 0, 1]),
        ("ReduceMax", [0, 2], {"keepdims": 0}),
    ],
    "samples as columns": lambda b: [
        ("Flatten",),
        ("Transpose",),
        ("Gemm", (32, 3), {"transA": 1}),
    ],
    "attention": attention,
}
OF_OPSET_23 = {
    "norms": lambda b: [
        ("InstanceNormalization", (2,), (2,)),
        ("LayerNormalization", (4, 4), (4, 4), {"axis": 2}),
        ("LpNormalization", {"axis": 1}),
    ],
    "lookups": lambda b: [
        ("ArgMax", {"axis": 2}),
        ("GatherElements", ..., "x", "t0", {"axis": 2}),
        ("ScatterElements", ..., "x", "t0", "t1", {"axis": 3, "reduction": "add"}),
    ],
    "embedding": lambda b: [
        ("ArgMin", {"axis": 1, "keepdims": 0}),
        ("Gather", ..., np.float32([[1, 2, 3], [4, 5, 6]]), "t0"),
    ],
    "samples as indices of columns": lambda b: [
        ("ArgMin", {"axis": -1}),
        ("Gather", ..., PLANE, "t0", {"axis": 1}),
        ("Transpose", {"perm": [1, 0, 2, 3, 4]}),
    ],
    "logic": lambda b: [("Greater", (4,)), ("Where", (4, 1), "x"), ("CumSum", np.int64(2))],
    "indices that all samples share": lambda b: [
        ("GatherElements", np.tile([3, -4], (b, 2, 4, 1)), {"axis": 3})
    ],
    "triangles": lambda b: [("Tile", [1, 2, 1, 2]), ("Trilu",)],
    "cast": lambda b: [("CastLike", ..., np.float64([1, 2, 3, 4]), "x"), ("Mul", "x")],
    "heads": lambda b: [
        ("RMSNormalization", (4,)),
        ("Attention", "x", "x", (4, 4), {"is_causal": 1}),
        ("GroupNormalization", (2,), (2,), {"num_groups": 1}),
    ],
    "masked heads": lambda b: [("Greater", (4, 4)), ("Attention", ..., "x", "x", "x", "t0")],
    "quantised": lambda b: [
        ("QuantizeLinear", np.float32([1 / 8, 1 / 64]), np.uint8([128, 9])),
        ("DequantizeLinear", np.float32(0.3), np.uint8(128)),
    ],
    "shared keys": lambda b: [
        ("Expand", ..., PLANE, [b, 1, 4, 4]),
        ("Attention", ..., "x", "t0", "t0"),
    ],
}
WITH_ONE = {
    "flatten at 0": [("Flatten", {"axis": 0})],
    "reshape to a vector": [("Reshape", [-1]), ("MatMul", (32, 3)), ("Unsqueeze", [0])],
    "squeeze the batch": [("Squeeze", [0]), ("Mul", (4,)), ("Add", "x")],
    "strided view": [("Reshape", [-1]), ("Gather", [[[9, 1], [4, 30]]]), ("Softmax", {"axis": 1})],
    "class token": [("Reshape", [1, 8, 4]), ("Concat", (1, 1, 4), {"axis": 1})],
    "rows of pixels": [("Reshape", [8, 4]), ("Add", (8, 4)), ("Reshape", [1, 32])],
}
REFUSED = {
    "mean of all": [("ReduceMean",)],
    "sum over the batch": [("ReduceSum", [0]), ("Add", "x")],
    "gather": [("Gather", np.int64(0))],
    "softmax over the batch": [("Softmax", {"axis": 0})],
    "concat": [("Concat", "x", {"axis": 0})],
    "pad": [("Pad", [1, 0, 0, 0, 0, 0, 0, 0])],
    "expand": [("Expand", [4, 2, 4, 4])],
    "resize": [("Resize", "-", "-", [4, 2, 4, 4])],
    "broadcast": [("Add", (4, 1, 1, 1))],
    "transpose": [("Transpose", {"perm": [1, 0, 2, 3]})],
    "other rows": [("Reshape", [4, -1])],
    "axes after a squeeze": [("Squeeze",), ("ReduceMean", [1])],
    "gram matrix": [("Reshape", [2, 16]), ("Gemm", "t0", {"transB": 1})],
    "shape": [("Shape",)],
    "position in the batch": [("ArgMax",)],
    "running sum": [("CumSum", np.int64(0))],
    "layer norm of all": [("LayerNormalization", (4,), {"axis": 0})],
    "tile": [("Tile", [2, 1, 1, 1])],
    "elements of the batch": [("GatherElements", np.zeros((1, *SAMPLE), np.int64))],
    "indices into the samples": [("ArgMax", {"axis": 1}), ("Gather", ..., "x", "t0", {"axis": 3})],
}


def test_every_operator_has_a_rule():
    assert RULES.keys() == READERS.keys()


@pytest.mark.parametrize(
    ("steps", "declared"),
    [
        *(pytest.param(f(b), b, id=f"{name}-{b}") for name, f in WORKING.items() for b in (1, 3)),
        *(pytest.param(steps, 1, id=name) for name, steps in WITH_ONE.items()),
    ],
)
def test_a_built_in_batch_size_gives_way(steps, declared, tmp_path):
    path, x = chain(tmp_path, steps, (declared, *SAMPLE)), normal(0, (4, *SAMPLE))
    model, expected = plait.onnx.load(path), one_by_one(path, x, declared)
    assert_close(model(x), expected)
    if declared > 1:
        assert_close(model(x[:1]), expected[:1])


@pytest.mark.parametrize("declared", [1, pytest.param(3, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", OF_OPSET_23)
def test_it_gives_way_in_norms_lookups_and_attention(name, declared, tmp_path):
    path = chain(tmp_path, OF_OPSET_23[name](declared), (declared, *SAMPLE), opset=23)
    x = normal(0, (4, *SAMPLE))
    assert_close(plait.onnx.load(path)(x), one_by_one(path, x, declared), 1e-5)


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_mix_the_samples_is_refused(name, tmp_path):
    path, x = chain(tmp_path, REFUSED[name], (1, *SAMPLE)), normal(0, (4, *SAMPLE))
    model = plait.onnx.load(path)
    np.testing.assert_allclose(model(x[:1]), run_in_onnxruntime(path, x[:1])[0], 1e-5, 1e-6)
    for call in model, plait.Network(model).predict:
        with pytest.raises(
            plait.InvalidArgument, match=r"\(4, 2, 4, 4\), .* declares \(1, 2, 4, 4\)"
        ):
            call(x)


def test_it_trains_and_is_saved_as_if_the_batch_were_free(tmp_path):
    x, found = normal(0, (5, *SAMPLE)), []
    for declared, rows in (1, 1), ("N", -1):
        steps = [("BatchNormalization", *[(2,)] * 4), ("Reshape", [rows, 32]), ("Gemm", (32, 3))]
        model = plait.onnx.load(chain(tmp_path, steps, (declared, *SAMPLE)))
        plait.Network(model, optimizer=optim.SGD(0.1)).step(x, np.arange(5) % 3)
        plait.onnx.save(model, tmp_path / "again.onnx", SAMPLE)
        found += run_in_onnxruntime(tmp_path / "again.onnx", x)
    assert_close(*found)


def test_a_token_is_repeated_for_a_batch_of_another_size(tmp_path):
    nodes = [
        node("Shape", "x", "s"),
        node("Expand", "t s", "e"),
        node("Concat", "e x", "y", axis=1),
    ]
    x, token = normal(0, (5, 3), (1, 3))
    model = plait.onnx.load(saved(tmp_path, nodes, (2, 3), {"t": token}))
    assert_close(model(x), np.hstack([token.repeat(5, 0), x]))
    with pytest.raises(plait.InvalidArgument, match=r"declares \(2, 3\)"):
        plait.onnx.load(saved(tmp_path, nodes, (2, 3), {"t": x[:2]}))(x)


def test_samples_pass_through_a_branch_and_come_from_several_inputs(tmp_path):
    both = [graph([node("Mul", "x z", "a"), node("Reshape", "a s", "b")], {}, "b", {})] * 2
    path = saved(tmp_path, by_batch(*both), {"x": (1, 2, 3), "z": (1, 2, 3)}, {"s": [1, -1]})
    model, (x, z) = plait.onnx.load(path), normal(0, (4, 2, 3), (4, 2, 3))
    assert_close(model(x, z), (x * z).reshape(4, 6))
    assert_close(model(x, z[:1]), (x * z[:1]).reshape(4, 6))


@pytest.mark.parametrize("declared", [1, "N"])
@pytest.mark.parametrize("shape", [(1, 2, 8, 8), (4, 2, 2, 2), (3, 2, 8, 4)])
def test_other_images_must_not_become_other_rows(declared, shape, tmp_path):
    for rest in [], [("Reshape", [-1, 2, 4, 4]), ("GlobalAveragePool",)]:
        path = chain(tmp_path, [("Reshape", [-1, 32]), *rest], (declared, *SAMPLE))
        with pytest.raises(
            plait.InvalidArgument, match=re.escape(f"declares ({declared}, 2, 4, 4)")
        ):
            plait.onnx.load(path)(normal(0, shape))


@pytest.mark.parametrize("count", [1, 3])
def test_other_images_work_where_the_graph_allows(count, tmp_path):
    steps, x = (
        [("Conv", (3, 2, 3, 3)), ("Reshape", [1, 3, -1]), ("ReduceMean", [2])],
        normal(0, (count, 2, 7, 5)),
    )
    expected = one_by_one(chain(tmp_path, steps, (1, 2, 7, 5), "right.onnx"), x, 1)
    assert_close(plait.onnx.load(chain(tmp_path, steps, (1, *SAMPLE)))(x), expected)


def test_a_free_batch_may_be_reduced_unless_the_output_declares_it(tmp_path):
    path, x = chain(tmp_path, [("ReduceMean", [0])], ("N", 3)), normal(0, (4, 3))
    assert_close(plait.onnx.load(path)(x), x.mean(0, keepdims=True))
    model = onnx.load(path)
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    onnx.save(model, path)
    with pytest.raises(plait.InvalidArgument, match=r"would be \(1, 3\), and its rows not"):
        plait.onnx.load(path)(x)


def random_step(r, shape):
    """One that fits a tensor of this shape."""
    rank, factors = len(shape), [1, 1]
    for size in shape:
        for prime in 2, 2, 2, 2, 2, 3, 3:
            if not size % prime:
                size //= prime
                factors.append(prime)
        factors.append(size)
    r.shuffle(factors)
    sizes = [int(np.prod(part)) for part in np.array_split(factors, r.randint(1, 4))]
    steps = [("Reshape", sizes), ("Reshape", [-1, *sizes[1:]]), ("Unsqueeze", [r.randint(0, rank)])]
    steps += [("Squeeze",), ("Tanh",), ("Add", shape[r.randint(0, rank) :])]
    if not rank:
        return r.choice(steps)
    axis = r.randrange(-rank, rank)
    pads = np.eye(2 * rank, dtype=np.int64)[axis]
    return r.choice([
        *steps,
        ("Flatten", {"axis": axis}),
        ("Transpose", {"perm": r.sample(range(rank), rank)}),
        ("Softmax", {"axis": axis}),
        ("ReduceSum", [axis], {"keepdims": r.randint(0, 1)}),
        ("Gather", r.choice([np.int64(0), [0, -1]]), {"axis": axis}),
        ("Slice", [0], [r.randint(1, 3)], [axis]),
        ("Pad", pads),
        ("CumSum", np.int64(axis), {"exclusive": r.randint(0, 1), "reverse": r.randint(0, 1)}),
        ("LayerNormalization", shape[-1:], {"axis": axis, "epsilon": 0.1}),
        ("ReduceL2", [axis], {"keepdims": r.randint(0, 1)}),
        ("GatherElements", -np.ones(shape, np.int64), {"axis": axis}),
        ("Tile", pads[:rank] + pads[rank:] + 1),
        ("Concat", shape, {"axis": axis}),
        ("Expand", [r.choice([1, 2]) if n == 1 else n for n in (1, *shape)][r.randint(0, 1) :]),
        ("MatMul", r.choice([(shape[-1],), (shape[-1], 2), (1, shape[-1], 2)])),
    ])  # fmt: skip


@pytest.mark.parametrize(
    "seeds",
    [
        range(25),
        *(pytest.param(range(n, n + 250), marks=pytest.mark.full) for n in range(25, 2000, 250)),
    ],
)
def test_random_graphs_give_each_sample_its_row_or_are_refused(seeds, tmp_path):
    worked = 0
    for seed in seeds:
        r, steps = random.Random(seed), []
        shape = declared = (r.choice([1, 1, 2]), *r.choices([1, 2, 3, 4], k=r.randint(1, 3)))
        for _ in range(r.randint(1, 5)):
            steps.append(random_step(r, shape))
            shape = run_in_onnxruntime(chain(tmp_path, steps, declared), normal(0, declared))[
                0
            ].shape
        if r.random() < 0.5 and not np.prod(shape) % declared[0]:
            steps.append(("Reshape", [declared[0], -1]))
        path, x = chain(tmp_path, steps, declared), normal(seed, (4, *declared[1:]))
        try:
            y = plait.onnx.load(path)(x)
        except plait.InvalidArgument as error:
            if not re.search(
                f"{re.escape(str(declared))}: .*(samples apart|not the samples)", str(error)
            ):
                raise
            continue
        parts = [run_in_onnxruntime(path, part)[0] for part in np.split(x, 4 // declared[0])]
        assert len(y) == 4
        np.testing.assert_allclose(y.ravel(), np.ravel(parts), 1e-4, 1e-5, err_msg=str(steps))
        worked += 1
    assert worked > 0.25 * len(seeds)


@pytest.mark.parametrize("batch", ["n", None])
def test_a_built_in_one_is_refused_under_a_free_batch_size(batch, tmp_path):
    model = plait.onnx.load(chain(tmp_path, [("Reshape", [1, -1]), ("Relu",)], (batch, *SAMPLE)))
    assert model(normal(0, (1, *SAMPLE))).shape == (1, 32)
    with pytest.raises(plait.InvalidArgument, match="its rows not the samples"):
        model(normal(0, (4, *SAMPLE)))
