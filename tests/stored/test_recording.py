"""A recorded model gives the bits of its code, after a trip through JSON."""

import inspect
import json

import numpy as np
import pytest

import plait
from plait import nn, ops, optim
from plait.core.dtypes import FLOAT32
from plait.graph import vocabulary
from plait.graph.nodes import Type
from plait.stored import format
from plait.stored.heads import heads_of
from plait.stored.model import GraphModel
from plait.stored.recorder import PythonCodeError
from plait.stored.recording import recorded
from tests.support import normal

SHAPE = 2, 3, 8, 8
MASK = np.array([1, 0, 2, -np.inf], np.float32).reshape(4, 1, 1)


class Function(nn.Module):
    def __init__(self, function):
        self.conv, self.function = nn.Conv(3, 4, 3, stride=2), function

    def forward(self, x):
        self.last_shape = x.shape
        return self.function(x, self.conv(x))


def stored(model, change=lambda about: None):
    graph = recorded(model, [Type(SHAPE, FLOAT32)])
    about = json.loads(json.dumps(graph.as_json(), allow_nan=False))
    change(about)
    return GraphModel(format.parsed(about, graph.constants), model.state_dict())


@pytest.mark.parametrize(
    ("function", "takes_other_sizes"),
    [
        (lambda x, y: ops.resize(y, x.shape[2:]).reshape(x.shape[0], -1) / y.shape[2] ** 0.5, True),
        (lambda x, y: ops.maximum(y, MASK)[..., 1 : y.shape[3] - 1, None].astype(np.float64), True),
        (
            lambda x, y: {"a": y.reshape(len(y), -1), "b": (ops.where(y > 0, y, -np.inf), None)},
            True,
        ),
        (lambda x, y: y * 2 if x.shape[0] == 1 else y, True),
        (lambda x, y: y.reshape(-1, int(np.prod(y.shape[1:]))), False),
        (lambda x, y: y.reshape(x.shape[0], -1) * (2 if isinstance(y.shape[2], int) else 3), False),
    ],
)
def test_the_batch_is_free_and_so_are_the_sides_where_the_code_allows(function, takes_other_sizes):
    again = stored(model := Function(function))
    assert not hasattr(model, "last_shape")
    for shape in (1, 3, 8, 8), (7, 3, 8, 8), *[(2, 3, 11, 14)] * takes_other_sizes:
        np.testing.assert_equal(again(normal(0, shape)), model(normal(0, shape)))
    if not takes_other_sizes:
        with pytest.raises(plait.InvalidArgument, match="cannot take float32"):
            again(normal(0, (2, 3, 11, 14)))


class Busy(nn.Module):
    def __init__(self):
        self.body = nn.Sequential(nn.Conv(3, 4, 3), nn.BatchNorm(4), nn.Dropout(keep=0.7))
        self.fixed, self.noise = nn.BatchNorm(4), nn.Noise(0.1)
        self.scaled = nn.Scaled(nn.Conv(4, 4, 1), input_gradient=-1, parameter_gradients=0.5)
        self.attention, self.head = nn.MultiheadAttention(4, 2, keep=0.8), nn.Linear(4, 3)
        self.tied = self.head.weight

    def forward(self, x):
        y = self.scaled(self.fixed(self.body(x), training=False))
        y = self.noise(y, training=True).reshape(y.shape[0], 4, -1).swapaxes(1, 2)
        return self.head(self.attention(y).mean(1) + self.tied[0])


@pytest.mark.parametrize("frozen", [(), ("body.1",)])
def test_training_gives_the_same_bits(frozen):
    again = stored(model := Busy())
    nets = [plait.Network(own, optimizer=optim.Adam(0.01)) for own in (model, again)]
    nets[1].train_state.load_training_arrays(nets[0].train_state.training_arrays())
    for net in nets:
        net.model.freeze(*frozen, "head.bias")
        for step in range(2):
            net.step(normal(step, (5, 3, 8, 8)), np.arange(5) % 3)
    np.testing.assert_equal(again.state_dict(), model.state_dict())


def test_a_stored_model_can_be_a_part_of_another():
    model = nn.Sequential(stored(Busy()), nn.Linear(3, 2))
    again = stored(model)
    assert [head.bias for head in heads_of(again.graph)] == ["1.bias"]
    assert list(again.state_dict()) == list(model.state_dict())
    assert again(normal(0, (3, 3, 9, 9))).shape == (3, 2)


@pytest.mark.parametrize("name", ["small", "resnet9", "autoencoder", "unet", "mobilenet_v2"])
def test_a_ready_made_network_has_one_routine_for_each_mode(name):
    model = plait.models.create(name, channels=3, size=65)
    graph = recorded(model, [Type((2, 3, 65, 65), FLOAT32)])
    assert (len(graph.training), len(graph.inference)) == (1, 1)


def test_python_code_is_named():
    class Own(nn.NumpyLayer):
        def forward(self, x):
            return x

    with pytest.raises(PythonCodeError, match=r"the layer 1\.0 is Python code \(Own\)"):
        stored(nn.Sequential(nn.ReLU(), nn.Sequential(Own())))
    with pytest.raises(PythonCodeError, match="depends on the batch size"):
        stored(Function(lambda x, y: y + np.arange(len(y), dtype="f").reshape(-1, 1, 1, 1)))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (["eval", ["1"], {}, ""], "unknown operator 'eval'"),
        (["relu", json.loads("[" * 20 + "]" * 20), {}, ""], "nested more than 12"),
        (["relu", [{"step": 99}], {}, ""], "relu: its arguments do not fit"),
        (["relu", [{"part": "absent"}], {}, ""], "relu: its arguments do not fit"),
        (["**", [2**100, 60], {}, ""], r"over 2\*\*128"),
        (["*", ["text", 10**12], {}, ""], "no number"),
        (["padded", [{"step": 0}, [0, 0, [-9, 0], 0], "constant", 0], {}, ""], "at least 0"),
        (["resampled", [{"step": 0}, [[[8, [1]]], [[0, [1]]]]], {}, ""], "at most 7"),
        (["relu", [{"list": {"range": [0, 10**15, 1]}}], {}, ""], "a range has over"),
        (["return", ["text"], {}, ""], "returns no tensor"),
        (["assign", [{"part": "conv.bias"}, {"step": 0}], {}, ""], "cannot take the place"),
    ],
)
def test_a_damaged_graph_is_refused(step, message):
    with pytest.raises(ValueError, match=message):
        stored(
            Function(lambda x, y: y), lambda about: about["training"][0].insert(-1, step)
        ).check()


def test_an_oversized_or_newer_graph_is_refused():
    model, step = Function(lambda x, y: y), ["end", [], {}, ""]
    with pytest.raises(ValueError, match="at most 200000"):
        stored(model, lambda about: about["training"].append([step] * format.MAX_STEPS))
    with pytest.raises(plait.DataError, match="so upgrade Plait"):
        stored(model, lambda about: about.update(vocabulary=vocabulary.VERSION + 1))


def test_the_words_beside_the_public_operators_keep_their_names_and_options():
    """Stored graphs call them, so each may only gain options."""
    own = vocabulary.WORDS.keys() - set(ops.__all__)
    assert {
        name: " ".join(inspect.signature(vocabulary.WORDS[name]).parameters) for name in own
    } == {
        "astype": "x dtype",
        "checked_indices": "indices size who subject",
        "constant": "number dtype",
        "interpolated": "x size factors mode align_corners antialias",
        "learning_batch_norm": "x scale bias running counter momentum eps mode",
        "next_draw": "layer",
        "padded": "x pairs mode fill into",
        "resampled": "x mixes",
        "scale_gradient": "x factor",
        "subscript": "x index",
    }
