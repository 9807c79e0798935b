import base64
import errno
import io
import json
import os
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import plait
from plait import nn, ops, optim
from plait.monitor.views import progress_of
from plait.train.log import events, recorder
from plait.train.log.layers import median_of
from plait.train.log.predictions import Findings
from plait.train.step import fused
from plait.train.step.fused import StepLook
from tests.monitor.support import latest, opened
from tests.support import normal

ZOO = "resnet9", "resnet18", "resnet50", "mobilenet_v2", "vit_small", "convnext_tiny"


@pytest.fixture(autouse=True)
def always_looking(monkeypatch):
    monkeypatch.setattr(recorder._Allowance, "is_due", True)


def model(dtype="float32"):
    plait.seed(0)
    conv = nn.Sequential(nn.Conv(4, 4, 3, padding=1, dtype=dtype), nn.Tanh())
    layers = nn.Conv(1, 4, 3, dtype=dtype), nn.Residual(conv), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, 3, dtype=dtype))


def dataset():
    images = np.random.default_rng(0).integers(256, size=(40, 1, 6, 6), dtype=np.uint8)
    train, held = (plait.data.Split(own, np.arange(20) % 3) for own in np.split(images, 2))
    return plait.data.Dataset(train, validation=held, classes=["a", "b", "c"])


def fitted(folder, lr=0.01, **options):
    net = plait.Network(model(), optimizer=optim.Adam(lr))
    options = {"epochs": 2, "batch_size": 8, "progress": False} | options
    return net, plait.fit(net, dataset(), out=folder, **options)


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(image["data"].split(",")[1]))))


def test_fit_logs_its_steps_its_validation_and_what_the_caller_adds(tmp_path):
    net, history = fitted(tmp_path, after_epoch=lambda epoch, log: log.scalar("own", epoch.epoch))
    run, held = opened(tmp_path), dataset().validation
    assert (
        progress_of(run).items()
        >= {"state": "finished", "step": 6, "steps": 6, "damaged": 0}.items()
    )
    assert run.scalars["loss"].y[3:] @ [8, 8, 4] / 20 == pytest.approx(history[1].loss)
    assert run.scalars["accuracy: validation"].y.tolist() == [
        e.validation.accuracy for e in history
    ]
    assert (run.scalars["own"].x.tolist(), run.scalars["own"].y.tolist()) == ([3, 6], [1, 2])

    logits = net.predict(dataset().preprocessing(held.images))
    expected = np.zeros((3, 3), int)
    np.add.at(expected, (held.labels, logits.argmax(1)), 1)
    assert latest(run, "confusion")["counts"] == expected.tolist()
    worst = np.argmax(logits.max(1) - logits[np.arange(20), held.labels])
    shown = latest(run, "images", "worst mistakes")["images"]
    assert len(shown) == 20 - expected.trace()
    assert shown[0]["caption"].endswith(f"is {'abc'[held.labels[worst]]}")
    np.testing.assert_array_equal(pixels(shown[0]), held.images[worst, 0])


def test_a_resumed_log_keeps_its_curves_and_its_count_of_steps(tmp_path):
    net, x = plait.Network(nn.Linear(2, 2), loss="mse", optimizer=optim.SGD(0.1)), normal(0, (3, 2))
    for sitting in range(3):
        log = plait.RunLog(tmp_path, resume=True)
        for _ in range(2):
            log.step(net, x, x)
        log.scalar("far", 1, step=100 + sitting)
        log.scalar("near", 1, step=sitting)
        log.close() if sitting else log.recorder.events.close()  # The first is killed.
    steps = {name: opened(tmp_path).scalars[name].x.tolist() for name in ("loss", "far", "near")}
    assert steps == {"loss": [1, 2, 3, 4, 5, 6], "far": [100, 101, 102], "near": [0, 1, 2]}


def test_fit_calls_and_logs_the_step_of_a_subclass(tmp_path):
    class InPhases(plait.Network):
        def step(self, x, target):
            self.forward(x, target), self.backward(), self.update()
            return 7.0

    net = InPhases(model(), optimizer=optim.SGD(0.1))
    (epoch,) = plait.fit(net, dataset(), epochs=1, batch_size=8, out=tmp_path, progress=False)
    assert (epoch.loss, opened(tmp_path).scalars["loss"].y.tolist()) == (7, [7, 7, 7])


def test_sample_predictions_cover_a_set_that_is_sorted_by_class():
    found, labels = Findings(list("abcdefgh"), lambda x: x), np.arange(400) // 50
    for part in np.split(labels, 10):
        found.add(lambda: np.zeros((40, 1, 2, 2), np.uint8), part, np.eye(8)[part])
    predictions, mistakes, _ = found.events()
    assert {image["caption"][0] for image in predictions["images"]} == set("abcdefgh")
    assert (len(predictions["images"]), mistakes["images"]) == (16, [])


def test_a_logged_step_has_the_bits_of_a_plain_one_and_shows_the_graph(tmp_path):
    x, labels = normal(0, (5, 1, 6, 6)), np.arange(5) % 3
    plain, logged = (plait.Network(model(), optimizer=optim.Adam(0.01)) for _ in range(2))
    with plait.RunLog(tmp_path) as log:
        accuracy = plain.evaluate(x, labels).accuracy
        for _ in range(3):
            assert log.step(logged, x, labels) == plain.step(x, labels)
    assert all(
        x.tobytes() == logged.state_dict()[n].tobytes() for n, x in plain.state_dict().items()
    )
    run = opened(tmp_path)
    assert run.scalars["accuracy"].y[0] == pytest.approx(accuracy)
    rows = latest(run, "model")["layers"]
    assert [(row["kind"], row["inputs"], row["shape"], row.get("parameters")) for row in rows] == [
        ("input", [], [1, 6, 6], None),
        ("Conv", [0], [4, 4, 4], 40),
        ("Conv", [1], [4, 4, 4], 148),
        ("Tanh", [2], [4, 4, 4], 0),
        ("add", [1, 3], [4, 4, 4], 0),
        ("Flatten", [4], [64], 0),
        ("Linear", [5], [3], 195),
    ]
    assert all(row["seconds"] > 0 for row in rows if row.get("parameters"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.SGD(0.1, groups={"0.*": {"lr": 0.01}}),
        optim.Adam,
        lambda: optim.Muon(0.01),
    ],
)
def test_the_gradients_that_are_logged_are_those_of_the_step(tmp_path, make):
    x, labels = normal(0, (5, 1, 6, 6), dtype="float64"), np.arange(5) % 3
    net = plait.Network(model("float64"), optimizer=make())
    net.model.freeze("3.bias")
    with plait.RunLog(tmp_path) as log:
        log.step(net, x, labels)
        net.forward(x, labels), net.backward()
        expected = net.gradients()
        net.discard_gradients()
        log.step(net, x, labels)
    for row in latest(opened(tmp_path), "statistics")["parameters"]:
        g, w = expected.get(row["name"]), net.state_dict()[row["name"]]
        assert row["weights"][:2] == pytest.approx([w.mean(), w.std()], rel=1e-6)
        figures = (
            None
            if g is None
            else pytest.approx([g.mean(), g.std(), g.min(), g.max(), 0], rel=1e-5, abs=1e-12)
        )
        assert row.get("gradients") == figures


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_masks_and_reconstructions(tmp_path, layout):
    x = np.random.default_rng(0).random((2, 3, 4, 5), np.float32)
    given, b = x if layout == "nchw" else x.transpose(0, 2, 3, 1), nn.Builder(layout=layout)
    with plait.RunLog(tmp_path) as log:
        log.evaluate(plait.Network(b.ReLU(), loss="mse"), given, given)
        log.evaluate(plait.Network(b.ReLU()), given, x.argmax(1))
    run = opened(tmp_path)
    target, output, *_ = latest(run, "images", "reconstructions")["images"]
    for image in target, output:
        np.testing.assert_array_equal(pixels(image), (255 * x[0].transpose(1, 2, 0)).round())
    _, true, predicted, *_ = latest(run, "images", "predictions")["images"]
    np.testing.assert_array_equal(pixels(true), pixels(predicted))
    assert np.trace(latest(run, "confusion")["counts"]) == 40


def test_a_resumed_run_continues_its_curve_and_an_overwritten_one_goes_with_its_first_save(
    tmp_path,
):
    fitted(tmp_path, epochs=1)
    with (tmp_path / "events.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 99}\n{"step": 5, "lo')
    fitted(tmp_path, resume=True)
    before = opened(tmp_path).scalars["loss"]
    assert (before.x.tolist(), before.y.max() < 99) == ([1, 2, 3, 4, 5, 6], True)
    with pytest.raises(plait.NonFiniteError):
        fitted(tmp_path, lr=1e38, overwrite=True)
    assert opened(tmp_path).scalars["loss"].y.tolist() == before.y.tolist()
    fitted(tmp_path, epochs=1, overwrite=True)
    assert progress_of(opened(tmp_path)).items() >= {"step": 3, "damaged": 0}.items()
    assert not list(tmp_path.glob(".*"))


def test_a_run_that_diverges_before_it_saves_leaves_the_reason(tmp_path):
    with pytest.raises(plait.NonFiniteError):
        fitted(tmp_path, lr=1e38)
    run = opened(tmp_path)
    assert (progress_of(run)["state"], "diverged" in progress_of(run)["message"]) == (
        "failed",
        True,
    )
    assert not np.isfinite(run.scalars["loss"].y[-1])


def test_a_full_disk_loses_events_and_stops_nothing(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(events, "os", SimpleNamespace(**vars(os) | {"write": full}))
    assert len(fitted(tmp_path)[1]) == 2
    assert caplog.text.count("some events are lost: No space") == 1


def test_a_log_is_resumed_or_overwritten_only_when_asked(tmp_path):
    for options, step in ({}, 7), ({"resume": True}, None):
        with plait.RunLog(tmp_path, **options) as log:
            log.recorder.step += 7
            log.scalar("a", 1, step=step)
    assert opened(tmp_path).scalars["a"].x.tolist() == [7, 14]
    with pytest.raises(plait.DataError, match="already holds a run"):
        fitted(tmp_path)
    assert opened(tmp_path).scalars["a"].x.tolist() == [7, 14]
    plait.RunLog(tmp_path, overwrite=True).close()
    assert not opened(tmp_path).scalars


def test_a_resumed_run_gets_back_the_events_that_a_killed_overwrite_set_aside(tmp_path):
    fitted(tmp_path, epochs=1)
    (tmp_path / "events.jsonl").rename(tmp_path / ".events.jsonl.overwritten")
    (tmp_path / "events.jsonl").write_text('{"step": 1, "loss": 99}\n')
    fitted(tmp_path, resume=True)
    loss = opened(tmp_path).scalars["loss"]
    assert (loss.x.tolist(), loss.y.max() < 99) == ([1, 2, 3, 4, 5, 6], True)


def test_integers_that_are_no_classes_of_the_output_are_not_shown_as_such(tmp_path, caplog):
    def loss(y, labels):
        return ops.binary_cross_entropy(y[:, 0], ops.cast(labels, "float32"))

    net = plait.Network(nn.Sequential(nn.Flatten(), nn.Linear(36, 1)), loss=loss)
    with plait.RunLog(tmp_path) as log:
        for labels in np.zeros(4, int), np.arange(4) % 2:
            log.evaluate(net, normal(0, (4, 1, 6, 6)), labels)
    assert (opened(tmp_path).histories, caplog.text) == ({}, "")


def test_predictions_are_those_of_the_head_that_is_scored(tmp_path, caplog):
    heads = nn.Parallel(nn.Apply(lambda x: -x), nn.Identity())
    net, x = plait.Network(heads, loss=(None, "cross_entropy")), normal(0, (2, 3, 4, 4))
    with plait.RunLog(tmp_path) as log:
        log.evaluate(net, x, (None, x.argmax(1).astype(np.uint8)))
    assert (np.trace(latest(opened(tmp_path), "confusion")["counts"]), caplog.text) == (32, "")


def test_a_look_that_fails_is_named_once_and_stops_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "layers_of", None)
    monkeypatch.setattr(Findings, "add", None)
    assert len(fitted(tmp_path)[1]) == 2
    assert caplog.text.count("the log leaves out the") == 2


@pytest.mark.parametrize("form", ["debug", "nhwc", "onnx"])
def test_other_kinds_of_model_have_a_graph_too(tmp_path, form):
    b = nn.Builder(layout="nhwc" if form == "nhwc" else "nchw")
    layers = nn.Sequential(b.Conv(4, 2, 3), b.Tanh(), b.Conv(2, 4, 1))
    if form == "onnx":
        plait.onnx.save(layers, tmp_path / "model.onnx", (4, 4, 4))
        layers = plait.onnx.load(tmp_path / "model.onnx")
    net = plait.Network(layers, loss="mse", optimizer=optim.Adam(), debug=form == "debug")
    with plait.RunLog(tmp_path) as log:
        for _ in range(2):
            log.step(net, x := normal(0, (2, 4, 4, 4)), net.predict(x) + 1)
    rows = latest(opened(tmp_path), "model")["layers"]
    assert [(row["kind"].lower(), row["inputs"], row.get("parameters")) for row in rows] == [
        ("input", [], None),
        ("conv", [0], 74),
        ("tanh", [1], 0),
        ("conv", [2], 12),
    ]


def test_a_large_gradient_is_sampled_over_all_classes_however_small_its_update(tmp_path):
    net = plait.Network(nn.Linear(4096, 3, bias=False), loss="mse", optimizer=optim.SGD(1e-20))
    x = normal(0, (1, 4096))
    with plait.RunLog(tmp_path) as log:
        for _ in range(2):
            log.step(net, x, net.predict(x) + np.float32([0, 0, 1.5]))
    (row,) = latest(opened(tmp_path), "statistics")["parameters"]
    assert (row["gradients"][1], row["update"]) == (pytest.approx(3**-0.5, rel=0.1), 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("small", {}),
        ("small", {"precision": "bfloat16"}),
        ("small", {"precision": "float16", "clip_norm": 0.1}),
        ("small", {"accumulate": 2}),
        *(pytest.param(name, {}, marks=pytest.mark.full) for name in ZOO),
        *(pytest.param(name, {"precision": "bfloat16"}, marks=pytest.mark.full) for name in ZOO),
    ],
)
def test_a_step_that_gives_its_gradients_has_the_bits_of_a_plain_one(name, options):
    x, labels, states = normal(0, (6, 3, 32, 32)), np.arange(6), []
    for look in StepLook(), StepLook(gradients=True):
        plait.seed(0)
        made = plait.models.create(name, channels=3, size=32, classes=10)
        net = plait.Network(made, optimizer=optim.SGD(0.1), **options)
        results = [net.step_in_full(x, labels, look) for _ in range(2)]
        states.append(
            [[x.loss for x in results], *(x.tobytes() for x in net.state_dict().values())]
        )
    assert results[0].gradients.keys() == net.model.parameters().keys()
    assert states[0] == states[1]


def test_a_plan_that_would_add_up_otherwise_gives_no_gradients(monkeypatch):
    monkeypatch.setattr(fused, "_sums_of", id)
    net = plait.Network(model(), optimizer=optim.SGD(0.1))
    assert (
        net.step_in_full(
            normal(0, (5, 1, 6, 6)), np.arange(5) % 3, StepLook(gradients=True)
        ).gradients
        is None
    )


def test_one_slow_step_does_not_move_a_layers_time():
    def timed(*seconds):
        rows = [{"name": str(n), "shape": [], "seconds": own} for n, own in enumerate(seconds)]
        return {"layers": rows, "other_seconds": 0}

    found = median_of([timed(9), timed(1, 2), timed(1, 3), timed(50, 2)])
    assert ([row["seconds"] for row in found["layers"]], found["samples"]) == ([1, 2], 3)


def test_bad_entries_are_refused(tmp_path):
    with plait.RunLog(tmp_path) as log:
        for call, message in [
            (lambda: log.scalar("a", "1"), "a is '1'; expected a number"),
            (lambda: log.scalar("a", np.ones(2)), "expected a number"),
            (lambda: log.scalar("time", 1), "are taken"),
            (lambda: log.scalar(None, 1), "name is None"),
            (lambda: log.scalar("a", 1, step=-1), "step is -1"),
            (lambda: log.images("a", np.ones((2, 2, 4, 4))), "1 or 3"),
            (lambda: log.images("a", np.ones((2, 1, 4, 4)), captions=["x"]), "list of 2 texts"),
            (lambda: log.step(model(), None, None), "expected a Network"),
        ]:
            with pytest.raises(plait.InvalidArgument, match=message):
                call()
        log.text("lone \udc80", "\udc80")
    with pytest.raises(plait.InvalidArgument, match="the log is closed"):
        log.text("a", "b")
    with pytest.raises(plait.DataError, match="already holds a log"):
        plait.RunLog(tmp_path)
    assert list(opened(tmp_path).histories) == [("text", "lone ?", "")]
    with pytest.raises(plait.DataError, match="cannot write there"):
        plait.RunLog(tmp_path / "events.jsonl")


def test_an_epochs_figures_are_in_the_log_once_its_checkpoint_is_there(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "_FLUSH_SECONDS", 600)
    seen = []
    fitted(tmp_path, after_epoch=lambda *_: seen.append(opened(tmp_path).epochs.y.tolist()))
    assert seen == [[1], [1, 2]]


def test_a_files_name_loses_only_the_folder_of_the_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n, image in enumerate(dataset().train.images):
        (folder := tmp_path / "cats" / ("big cats", "other")[n % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image[0]).save(folder / f"{n}.png")
    net = plait.Network(model(), optimizer=optim.Adam())
    plait.fit(net, plait.data.load("cats"), epochs=1, out="run", progress=False)
    rows = json.loads((tmp_path / "run/monitor-training.json").read_text())["rows"]
    assert {row["name"].partition("/")[0] for row in rows} == {"big cats", "other"}
