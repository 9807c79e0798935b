"""A label that the loss ignores is in no score."""

import json

import numpy as np
import pytest

import plait
from plait import nn, ops, optim
from tests.support import normal


def network(ignored):
    plait.seed(0)
    loss = nn.CrossEntropy(ignore_index=ignored)
    return plait.Network(nn.Conv(1, 3, 1), loss=loss, optimizer=optim.SGD(0.1))


def confusion_in(folder):
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return [event for event in events if event.get("kind") == "confusion"][-1]


def test_validation_is_over_the_counted_pixels_however_batches_share_them(tmp_path):
    random, net = np.random.default_rng(0), network(0)
    images, labels = normal(0, (6, 1, 4, 4)), random.integers(3, size=(6, 4, 4))
    labels[:2], labels[2, :3] = 0, 0
    split = plait.data.Split(images, labels)
    data = plait.data.Dataset(split, validation=split)
    (epoch,) = plait.fit(net, data, epochs=1, batch_size=2, out=tmp_path, progress=False)
    logits = net.predict(data.preprocessing(images))
    assert epoch.validation.accuracy == pytest.approx(
        (logits.argmax(1) == labels)[labels > 0].mean()
    )
    assert epoch.validation.loss == pytest.approx(ops.cross_entropy(logits, labels, ignore_index=0))
    assert np.sum(confusion_in(tmp_path)["counts"]) == (labels > 0).sum()


@pytest.mark.parametrize("loss", ["cross_entropy", ops.cross_entropy, nn.CrossEntropy()])
def test_fit_ignores_what_the_data_set_does(loss):
    labels = np.random.default_rng(0).choice([0, 1, 2, 255], (6, 4, 4))
    split = plait.data.Split(normal(0, (6, 1, 4, 4)), labels)
    data, records = plait.data.Dataset(split, validation=split, ignore_index=255), []
    for own in loss, nn.CrossEntropy(ignore_index=255):
        net = plait.Network(network(None).model, loss=own, optimizer=optim.SGD(0.1))
        records += plait.fit(net, data, epochs=1, progress=False)
    assert (records[0].loss, records[0].validation) == (records[1].loss, records[1].validation)
    assert (data.classes, getattr(loss, "ignore_index", None)) == (("0", "1", "2"), None)
    with pytest.raises(plait.InvalidArgument, match="the loss ignores the label 0"):
        plait.fit(network(0), data, epochs=1)


@pytest.mark.parametrize("shape", [(5, 1, 1, 1), (5, 1, 3, 2)])
def test_a_label_beyond_the_classes_is_left_out_of_a_batchs_scores_and_its_log(tmp_path, shape):
    x, labels = normal(0, shape), np.arange(np.prod(shape)).reshape(5, *shape[2:]) % 3
    net = network(255)
    if labels.size == 5:
        net = plait.Network(
            nn.Sequential(net.model, nn.Flatten()), loss=net.train_state.losses.each[0]
        )
        labels = labels.ravel()
    labels[1], labels[4] = 255, 255
    with plait.RunLog(tmp_path) as log:
        found = log.evaluate(net, x, labels)
    expected = net.evaluate(x[[0, 2, 3]], labels[[0, 2, 3]])
    assert (found.loss, found.accuracy) == pytest.approx((expected.loss, expected.accuracy))
    assert np.sum(confusion_in(tmp_path)["counts"]) == (labels < 255).sum()
    nothing = net.evaluate(x, np.full_like(labels, 255))
    assert (nothing.loss, nothing.accuracy) == (0, None)
