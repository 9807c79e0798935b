import random

import numpy as np
import pytest
import torch
from hypothesis import given

import plait
from plait import ops
from tests.reference import pointwise
from tests.support import (
    assert_close,
    check_gradients,
    float_types,
    laid_out,
    layouts,
    normal,
    run,
    seeds,
)


def both(logits, labels):
    return ops.cross_entropy(logits, labels), ops.cross_entropy_backward(logits, labels)


@given(seed=seeds, dtype=float_types, layout=layouts)
def test_loss_and_gradient_match_the_oracle_and_pytorch(target, seed, dtype, layout):
    r = random.Random(seed)
    classes = r.choice([2, 10, 17, 1000])
    shape = (r.randint(1, 40), *(r.randint(1, 5) for _ in range(r.choice([0, 0, 2]))))
    logits = normal(seed, (shape[0], classes, *shape[1:]), dtype=dtype) * 5
    labels = np.random.default_rng(seed).integers(0, min(classes, 200), shape)
    given_labels = laid_out(labels.astype(r.choice(["uint8", "int32", "int64"])), layout)
    loss, gradient = run(both, laid_out(logits, layout), given_labels)
    exact = pointwise.cross_entropy(logits, labels)
    assert_close(loss, exact[0])
    assert_close(gradient, exact[1])
    tensors = torch.tensor(logits.astype(np.float64)), torch.tensor(labels)
    assert_close(loss, torch.nn.functional.cross_entropy(*tensors))


def test_huge_confident_and_masked_logits():
    logits = np.array([[1e4, 1e4 - 15, 0], [-1e4 - 16, -1e4, -1e5]], np.float32)
    labels = np.array([0, 1])
    for actual, exact in zip(
        run(both, logits, labels), pointwise.cross_entropy(logits, labels), strict=True
    ):
        assert_close(actual, exact)
    loss, gradient = both(np.array([[0, -np.inf, 0]], np.float32), np.array([0]))
    assert_close(loss, np.log(2))
    assert gradient.tolist() == [[-0.5, 0, 0.5]]


def test_the_gradient_passes_finite_differences():
    labels = np.array([2, 0, 1, 2])
    check_gradients(
        lambda *a: ops.cross_entropy(*a) * 3, normal(0, (4, 3), dtype="float64"), labels
    )


@pytest.mark.parametrize("label", [100, -1, 2])
def test_a_label_out_of_range_names_its_sample(label):
    out = np.full((), 7, np.float32)
    with pytest.raises(plait.InvalidArgument, match=f"sample 1 has label {label}; .* from 0 to 1"):
        ops.cross_entropy(normal(0, (3, 2)), np.array([0, label, 1]), out=out)
    assert out == 7


def test_labels_are_checked_through_views_and_per_pixel():
    plan = plait.plan(
        lambda x, labels: ops.cross_entropy(x, ops.transpose(labels)),
        plait.spec((2, 3, 4)),
        plait.spec((4, 2), "int64"),
    )
    labels = np.zeros((4, 2), np.int64)
    labels[3, 1] = 3
    with pytest.raises(plait.InvalidArgument, match=r"sample 1 has label 3 at \(3,\)"):
        plan(normal(0, (2, 3, 4)), labels)


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        ((3, 2), np.zeros(3, np.float32), "labels are float32 .*; they must be integer"),
        ((2, 2), np.eye(2, dtype=bool), r"labels are bool .* or float probabilities of \(2, 2\)"),
        ((3, 2), np.zeros((3, 1), int), r"labels has shape \(3, 1\); it must be \(3,\)"),
        ((3,), np.zeros(3, int), r"must be \(N, classes, ...\)"),
        ((0, 2), np.zeros(0, int), "not empty"),
    ],
)
def test_bad_arguments_are_refused(logits, labels, message):
    with pytest.raises(plait.InvalidArgument, match=f"cross_entropy: .*{message}"):
        ops.cross_entropy(normal(0, logits), labels)


def test_labels_are_checked_through_vjp_slices_and_copying_reshapes():
    logits, labels = normal(0, (2, 5, 4, 3)), np.zeros((3, 9), int).T
    labels[8] = 99

    def loss(logits, labels):
        return ops.cross_entropy(
            logits, ops.transpose(ops.reshape(labels[:8], (2, 3, 4)), (0, 2, 1))
        )

    assert np.isfinite(plait.vjp(loss, logits, labels)[0])
    labels[7, 1] = 5
    with pytest.raises(plait.InvalidArgument, match="has label 5"):
        plait.vjp(loss, logits, labels)


@pytest.mark.parametrize("kind", ["indices", "probabilities"])
@given(seed=seeds, dtype=float_types, layout=layouts)
@pytest.mark.slow_in_triton
def test_weights_smoothing_and_probabilities_match_pytorch(target, kind, seed, dtype, layout):
    r = np.random.default_rng(seed)
    shape = (r.integers(1, 9), r.integers(2, 40), *r.integers(1, 6, r.integers(3)))
    logits, shares = normal(seed, shape, shape, dtype=dtype)
    shares = ops.softmax(shares)
    wanted = shares if kind == "probabilities" else shares.astype(float).argmax(1)
    weight = r.uniform(0.1, 3, shape[1]) if r.random() < 0.7 else None
    smoothing = r.choice([0, 0.1, 1])

    def both(logits, wanted):
        options = {"weight": weight, "label_smoothing": smoothing}
        return [
            f(logits, wanted, **options) for f in (ops.cross_entropy, ops.cross_entropy_backward)
        ]

    loss, grad = run(both, laid_out(logits, layout), wanted)
    leaf = torch.tensor(logits.astype(float), requires_grad=True)
    exact = torch.nn.functional.cross_entropy(
        leaf,
        torch.tensor(wanted.astype(float) if kind == "probabilities" else wanted),
        weight=None if weight is None else torch.tensor(weight),
        label_smoothing=smoothing,
    )
    assert_close(loss, exact.detach())
    assert_close(grad, torch.autograd.grad(exact, leaf)[0])


@pytest.mark.parametrize("is_plain", [True, False])
@given(seed=seeds, dtype=float_types, layout=layouts)
@pytest.mark.slow_in_triton
def test_ignored_labels_are_left_out_as_in_pytorch(is_plain, seed, dtype, layout):
    r = np.random.default_rng(seed)
    shape = (r.integers(2, 9), r.integers(2, 20), *r.integers(1, 6, r.integers(3)))
    logits, ignored = normal(seed, shape, dtype=dtype), int(r.choice([255, -100, 0]))
    labels = r.integers(shape[1], size=(shape[0], *shape[2:]))
    labels[r.random(labels.shape) < 0.4] = ignored
    labels.flat[:2] = 1, ignored
    weight = None if is_plain or r.random() < 0.3 else r.uniform(0.1, 3, shape[1])
    options = {"ignore_index": ignored, "label_smoothing": 0 if is_plain else r.choice([0, 0.2])}

    def both(*arrays):
        pair = ops.cross_entropy, ops.cross_entropy_backward
        return [f(*arrays, weight=weight, **options) for f in pair]

    loss, grad = run(both, laid_out(logits, layout), labels)
    leaf = torch.tensor(logits.astype(float), requires_grad=True)
    weights = None if weight is None else torch.tensor(weight)
    exact = torch.nn.functional.cross_entropy(leaf, torch.tensor(labels), weights, **options)
    assert_close(loss, exact.detach())
    assert_close(grad, torch.autograd.grad(exact, leaf)[0])
    assert not np.moveaxis(grad, 1, -1)[labels == ignored].any()
    assert not any(result.any() for result in run(both, logits, np.full_like(labels, ignored)))


def test_only_the_ignored_label_may_be_out_of_range():
    logits, labels = normal(0, (3, 2)), np.array([255, 254, 1], np.uint8)
    for target, ignored, message in [
        (labels, 255, "sample 1 has label 254"),
        (labels, -1, "sample 0 has label 255"),
        (labels, 2.5, "ignore_index is 2.5"),
        (logits, 0, "ignore_index needs class indices"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            ops.cross_entropy(logits, target, ignore_index=ignored)


def test_probabilities_have_a_gradient_too():
    logits, shares = normal(0, (3, 5, 2), (3, 5, 2), dtype="float64")
    weight = np.arange(1.0, 6)
    check_gradients(
        lambda x, p: ops.cross_entropy(x, p, weight=weight, label_smoothing=0.2), logits, shares
    )


def test_a_weighted_loss_masks_classes_and_checks_labels():
    logits, weight = np.array([[0, -np.inf, 0]], np.float32), np.ones(3)
    assert ops.cross_entropy(logits, np.array([2]), weight=weight) == pytest.approx(np.log(2))
    grad = ops.cross_entropy_backward(logits, np.array([2]), weight=weight)
    assert grad.tolist() == [[0.5, 0, -0.5]]
    with pytest.raises(plait.InvalidArgument, match="cross_entropy: sample 0 has label 3"):
        ops.cross_entropy(logits, np.array([3]), weight=weight)
    with pytest.raises(plait.InvalidArgument, match=r"weight has shape \(2,\); it must be \(3,\)"):
        ops.cross_entropy(logits, np.array([0]), weight=weight[:2])
