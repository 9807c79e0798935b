import signal

import numpy as np
import pytest

import plait
from plait import nn, optim
from plait.monitor.views import progress_of
from tests.monitor.support import opened


def dataset():
    images = np.random.default_rng(0).integers(256, size=(40, 1, 4, 4), dtype=np.uint8)
    train, held = (plait.data.Split(own, np.arange(20) % 3) for own in np.split(images, 2))
    return plait.data.Dataset(train, validation=held)


def network(**options):
    plait.seed(0)
    layers = nn.BatchNorm(1), nn.Flatten(), nn.Dropout(keep=0.8), nn.Linear(16, 3)
    return plait.Network(nn.Sequential(*layers), optimizer=optim.Adam(0.01), **options)


def fitted(net=None, **options):
    usual = {"epochs": 2, "batch_size": 8, "schedule": optim.one_cycle(), "progress": False}
    return plait.fit(net or network(), dataset(), **usual | options)


class Notes(plait.Observer):
    def __init__(self, stop_at=None):
        self.calls, self.results, self.stop_at = [], [], stop_at

    def before_run(self, run):
        self.calls.append(f"start at {run.step}")

    def after_step(self, run, result):
        self.calls.append(run.step)
        self.results.append(result)
        if run.step == self.stop_at:
            run.stop()

    def after_epoch(self, run, epoch):
        self.calls.append(f"epoch {epoch.epoch}")

    def after_run(self, run, error):
        self.calls.append(type(error).__name__ if error else "end")


def test_an_observer_gets_every_result_in_order_and_changes_no_bit():
    watched, plain, notes = network(clip_norm=1), network(clip_norm=1), Notes()
    epochs = fitted(watched, observers=[notes])
    assert notes.calls == ["start at 0", 1, 2, 3, "epoch 1", 4, 5, 6, "epoch 2", "end"]
    assert [result.samples for result in notes.results] == [8, 8, 4] * 2
    assert sum(x.loss * x.samples for x in notes.results[:3]) / 20 == epochs[0].loss
    last = notes.results[-1]
    assert (last.losses, last.gradient_norm) == ((last.loss,), watched.gradient_norm)
    assert last.accuracy in (0, 0.25, 0.5, 0.75, 1)
    fitted(plain)
    np.testing.assert_equal(watched.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("step", "ending"), [(2, [2, "end"]), (3, [3, "epoch 1", "end"]), (4, [4, "end"])]
)
def test_a_stopped_run_resumes_to_the_bytes_of_an_unbroken_one(tmp_path, step, ending):
    fitted(network(accumulate=2), out=tmp_path / "whole")
    first, second, net = Notes(step), Notes(), network(accumulate=2)
    assert len(fitted(net, out=tmp_path / "cut", observers=[first])) == step // 3
    assert (first.calls[-len(ending) :], net.optimizer.lr_factor) == (ending, 1)
    fitted(network(accumulate=2), out=tmp_path / "cut", resume=True, observers=[second])
    assert second.calls[:2] == [f"start at {step}", step + 1]
    for name in "last.safetensors", "best.safetensors":
        assert (tmp_path / "cut" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.parametrize(("step", "is_finished"), [(1, False), (3, False), (6, True)])
def test_a_stopped_run_is_unfinished_and_keeps_the_one_that_it_overwrites(
    tmp_path, step, is_finished
):
    fitted(out=tmp_path)
    fitted(out=tmp_path, overwrite=True, observers=[Notes(stop_at=step)])
    assert (tmp_path / "overwritten/best.safetensors").exists() != is_finished
    assert progress_of(opened(tmp_path))["state"] == ("finished" if is_finished else "interrupted")


@pytest.mark.parametrize("is_saved", [False, True])
def test_ctrl_c_reaches_observers_as_itself(tmp_path, is_saved):
    class Pressing(plait.Observer):
        def after_step(self, run, result):
            signal.raise_signal(signal.SIGINT) if run.step == 1 else None

        def after_run(self, run, error):
            self.error = error

    with pytest.raises(KeyboardInterrupt):
        fitted(out=tmp_path if is_saved else None, observers=[pressing := Pressing()])
    assert isinstance(pressing.error, KeyboardInterrupt)


def test_accumulated_gradients_go_through_the_update_of_a_subclass():
    class Counting(plait.Network):
        updates = 0

        def update(self):
            self.updates += 1
            super().update()

    net = Counting(network().model, optimizer=optim.SGD(0.1), accumulate=2, clip_norm=1)
    fitted(net, epochs=1, observers=[notes := Notes()])
    assert net.updates == 2
    assert [x.gradient_norm is None for x in notes.results] == [True, False, False]


def test_an_observer_that_fails_ends_the_run_and_the_others_hear_of_it(tmp_path):
    class Failing(plait.Observer):
        def after_epoch(self, run, epoch):
            raise KeyError("mine")

    with pytest.raises(KeyError):
        fitted(out=tmp_path, observers=[Failing(), notes := Notes()])
    assert notes.calls[-2:] == [3, "KeyError"]
    assert progress_of(opened(tmp_path))["state"] == "failed"
    assert plait.load_checkpoint(tmp_path).epoch == 1


def test_an_open_folder_is_held_and_serves_one_run(tmp_path):
    with plait.RunFolder(tmp_path, resume=True) as folder:
        with pytest.raises(plait.DataError, match="another process is training"):
            fitted(out=tmp_path)
        assert folder.saved is None
        fitted(out=folder, epochs=1, notes={"mine": (1, 2)})
        with pytest.raises(plait.InvalidArgument, match="serves one call"):
            fitted(out=folder)
    with plait.RunFolder(tmp_path, resume=True) as folder:
        assert folder.saved.epoch == 1
        assert len(fitted(out=folder)) == 1
    assert plait.load_checkpoint(tmp_path / "last.safetensors").notes == {"mine": [1, 2]}
    assert not list(tmp_path.glob(".*"))


def test_wrong_options_are_refused_before_anything_is_written(tmp_path):
    for options, message in [
        ({"observers": Notes()}, "expected a list of plait.Observer"),
        ({"observers": [print]}, "expected a list of plait.Observer"),
        ({"notes": {"a": object()}}, "JSON can hold"),
        ({"notes": "text"}, "JSON can hold"),
        ({"notes": {"plait train": "--epochs 3"}}, "'plait train' is Plait's own"),
        ({"notes": {"a": "x" * 10**6}}, "the limit is 1,000,000"),
        ({"task": "tags"}, "task is 'tags'"),
        ({"task": "segmentation"}, "one label for each image, which the task"),
        ({"out": plait.RunFolder(tmp_path / "run")}, "inside its `with` block"),
        ({"out": plait.RunFolder(tmp_path / "run"), "resume": True}, "takes its own"),
    ]:
        with pytest.raises(plait.InvalidArgument, match=message):
            fitted(**{"out": tmp_path / "run"} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("warms_up", [None, False, True])
def test_a_step_warms_batch_norm_up_only_when_asked(warms_up):
    net, expected = network(warm_up_batch_norm=warms_up), 0.0
    for n in range(1, 14):
        net.step(np.full((2, 1, 4, 4), n, np.float32), np.arange(2))
        expected += (n - expected) * (max(1 / n, 0.1) if warms_up else 0.1)
        assert net.state_dict()["0.running_mean"] == pytest.approx(expected, rel=1e-6)
