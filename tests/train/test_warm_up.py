"""`fit` warms up batch-norm statistics that are untouched, and no others."""

import numpy as np
import pytest

import plait
from plait import nn, optim
from plait.train.loop import starting
from tests.train.test_observers import Notes, fitted, network


def state_after(net, **options):
    fitted(net, **options)
    return {name: x.tobytes() for name, x in net.state_dict().items()}


def test_fit_warms_up_by_default():
    on, off = (state_after(network(warm_up_batch_norm=x)) for x in (True, False))
    assert state_after(network()) == on != off


@pytest.mark.parametrize("name", ["running_mean", "running_var", "num_batches_tracked"])
def test_statistics_that_are_loaded_later_are_kept(name):
    nets = network(), network(warm_up_batch_norm=False)
    for net in nets:
        state = net.state_dict()
        net.load_state_dict(state | {f"0.{name}": np.asarray(state[f"0.{name}"] + 2)})
    assert state_after(nets[0]) == state_after(nets[1])


@pytest.mark.parametrize(
    ("momentum", "count", "warms_up"), [(0.1, 0, False), (0.1, 500, True), (0, 500, False)]
)
def test_a_fresh_layer_warms_up_only_if_that_spares_the_others(momentum, count, warms_up):
    def mixed(chosen):
        old = nn.BatchNorm(1, momentum=momentum)
        old.running_mean.load(np.float32([3]))
        old.num_batches_tracked.load(np.array(count))
        model = nn.Sequential(old, network().model)
        return plait.Network(model, optimizer=optim.Adam(0.01), warm_up_batch_norm=chosen)

    assert state_after(mixed(None)) == state_after(mixed(warms_up))


def test_a_step_after_fit_follows_pytorch():
    net = network()
    fresh, x = net.state_dict(), np.ones((8, 1, 4, 4), np.float32)
    fitted(net)
    net.load_state_dict(fresh)
    net.step_in_full(x, np.arange(8) % 3)
    assert net.state_dict()["0.running_mean"] == pytest.approx(0.1)


@pytest.mark.parametrize(("began", "is_recorded"), [(None, True), (False, True), (False, False)])
def test_a_resumed_run_goes_on_as_it_began(tmp_path, monkeypatch, began, is_recorded):
    def older(*arguments, settings=starting._settings, **more):
        return {k: x for k, x in settings(*arguments, **more).items() if "warm-up" not in k}

    with monkeypatch.context() as patch:
        if not is_recorded:
            patch.setattr(starting, "_settings", older)
        fitted(network(warm_up_batch_norm=began), out=tmp_path, observers=[Notes(stop_at=2)])
    whole = state_after(network(warm_up_batch_norm=began))
    assert state_after(network(), out=tmp_path, resume=True) == whole
