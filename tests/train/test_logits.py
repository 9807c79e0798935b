"""A loss gets what it expects, or the pair is refused."""

import numpy as np
import pytest

import plait
from plait import nn, ops, optim
from tests.support import assert_close, normal

X, LABELS = normal(0, (6, 4)) * 30, np.arange(6) % 3
TAGS = np.eye(3, dtype=np.float32)[LABELS] + np.eye(3, dtype=np.float32)[LABELS - 1]


def network(*last, **options):
    plait.seed(0)
    return plait.Network(
        nn.Sequential(nn.Linear(4, 3), *last), optimizer=optim.SGD(0.01), **options
    )


def halves(y):
    return ops.concat([ops.sigmoid(y[:, :1]), ops.sigmoid(y[:, 1:])])


@pytest.mark.parametrize(
    ("last", "target", "options"),
    [
        ([nn.Softmax()], LABELS, {}),
        ([nn.Softmax()], LABELS, {"debug": True, "loss": nn.CrossEntropy(label_smoothing=0.1)}),
        ([nn.Reshape((3, 1)), nn.Softmax(), nn.Flatten()], LABELS, {}),
        ([nn.Softmax()], LABELS, {"loss": lambda y, labels: 2 * ops.cross_entropy(y, labels)}),
        ([nn.Sigmoid()], TAGS, {"loss": "binary_cross_entropy"}),
        ([halves], TAGS, {"loss": nn.GANLoss()}),
    ],
)
def test_the_loss_is_taken_from_the_logits(last, target, options):
    ours, plain = network(*last, **options), network(**options)
    for _ in range(2):
        assert ours.step(X, target) == pytest.approx(plain.step(X, target), 1e-5)
    assert ours.evaluate(X, target).accuracy == plain.evaluate(X, target).accuracy
    assert_close(ours.model[0].weight.value, plain.model[0].weight.value)
    assert 0 <= ours.predict(X).min() <= ours.predict(X).max() <= 1


def shares(terms, epsilon=0):
    total = terms.sum(1, keepdims=True)
    return terms / (total + epsilon if epsilon else total)


def lowered(y):
    return y - y.max(1, keepdims=True)


def careful_sigmoid(y):
    small = ops.exp(-abs(y))
    return ops.where(y >= 0, 1 / (1 + small), small / (1 + small))


SOFTMAXES = [
    lambda y: shares(ops.exp(y)),
    lambda y: shares(ops.exp(lowered(y)), 1e-8),
    lambda y: ops.exp(lowered(y)) / ops.exp(lowered(y)).sum(1)[:, None],
    lambda y: ops.exp(y) * (1 / ops.exp(y).sum(-1, keepdims=True)),
    lambda y: ops.exp(ops.softmax(y, algorithm="log")),
    lambda y: ops.exp(y - ops.log(ops.exp(y).sum(1, keepdims=True))),
]
SIGMOIDS = [
    lambda y: 1 / (1 + ops.exp(-y)),
    lambda y: ops.exp(y) / (ops.exp(y) + 1),
    lambda y: (1 + ops.exp(-y)) ** -1,
    careful_sigmoid,
]


@pytest.mark.parametrize("last", SOFTMAXES + SIGMOIDS)
def test_one_that_is_written_out_gets_no_second_one(last, tmp_path):
    target, loss = (
        (LABELS, "cross_entropy") if last in SOFTMAXES else (TAGS, "binary_cross_entropy")
    )
    ours, plain = network(last, loss=loss), network(loss=loss)
    plait.onnx.save(ours.model, tmp_path / "a.onnx", (4,))
    imported = plait.Network(plait.onnx.load(tmp_path / "a.onnx"), loss=loss)
    assert imported.evaluate(X, target).loss == pytest.approx(plain.evaluate(X, target).loss, 1e-5)
    for _ in range(2):
        assert ours.step(X, target) == pytest.approx(plain.step(X, target), 1e-5)


@pytest.mark.parametrize(
    "last",
    [
        ops.exp,
        ops.tanh,
        lambda y: y / (1 + ops.exp(-y)),
        lambda y: 30 / (1 + ops.exp(-y)),
        lambda y: ops.exp(y) / ops.exp(y / 2).sum(1, keepdims=True),
    ],
)
def test_other_formulas_are_logits(last):
    net = network(last)
    wanted = ops.cross_entropy(net.predict(X / 30), LABELS)
    assert net.evaluate(X / 30, LABELS).loss == pytest.approx(float(wanted), 1e-5)


def test_an_imported_softmax_gets_no_second_one(tmp_path):
    plait.onnx.save(network(nn.Softmax()).model, tmp_path / "a.onnx", (4,))
    loss = plait.Network(plait.onnx.load(tmp_path / "a.onnx")).evaluate(X, LABELS).loss
    assert loss == pytest.approx(network().evaluate(X, LABELS).loss, 1e-5)


@pytest.mark.parametrize(
    ("last", "target", "loss", "message"),
    [
        ([nn.Sigmoid()], LABELS, "cross_entropy", "ends in a sigmoid.*'binary_cross_entropy'"),
        ([nn.Softmax()], TAGS, "binary_cross_entropy", "ends in a softmax.*'cross_entropy'"),
        ([nn.Softmax(), nn.Dropout(keep=0.5)], LABELS, "cross_entropy", "would apply a second"),
        (
            [nn.Linear(3, 1)],
            TAGS[:, :1],
            "cross_entropy",
            "always 0.*'binary_cross_entropy'.*'mse'",
        ),
        (
            [lambda y: (ops.softmax(y) + ops.softmax(y * 2)) / 2],
            LABELS,
            "cross_entropy",
            "a second",
        ),
        (
            [lambda y: ops.maximum(1 - ops.sigmoid(y), 1e-6)],
            TAGS,
            "binary_cross_entropy",
            "a second",
        ),
        (SIGMOIDS[:1], LABELS, "cross_entropy", "ends in a sigmoid"),
        ([lambda y: shares(ops.exp(y) * TAGS)], LABELS, "cross_entropy", "a second"),
        ([lambda y: (ops.exp(y).T / ops.exp(y).sum(1)).T], LABELS, "cross_entropy", "a second"),
        ([lambda y: (1 + ops.tanh(y / 2)) / 2], TAGS, "binary_cross_entropy", "a second"),
        ([nn.Linear(3, 1)], TAGS[:, 0], "cross_entropy", "always 0"),
        ([nn.Linear(3, 1)], LABELS % 2, "cross_entropy", "always 0"),
        ([], TAGS, "cross_entropy", "add up to 2.*'binary_cross_entropy'"),
        ([], X[:, :3], "cross_entropy", "takes probabilities.*'mse'"),
        ([], TAGS * 255, "binary_cross_entropy", "run from 0 to 255"),
    ],
)
def test_a_pair_that_makes_no_sense_is_refused(last, target, loss, message):
    net = network(*last, loss=loss)
    with pytest.raises(plait.InvalidArgument, match=message):
        net.step(X, target)


def test_probabilities_stay_where_they_are_meant():
    net = network(nn.Sigmoid(), loss="mse")
    assert net.evaluate(X, TAGS).loss == pytest.approx(np.mean((net.predict(X) - TAGS) ** 2), 1e-5)
    assert network(lambda y: 30 * ops.sigmoid(y)).evaluate(X, LABELS).loss > 0
    soft, weighted = (
        network().evaluate(X, TAGS / 2),
        network(loss=nn.CrossEntropy()).evaluate(X, TAGS),
    )
    assert 2 * soft.loss == pytest.approx(weighted.loss)
