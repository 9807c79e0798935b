import re

import numpy as np
import pytest

import plait
from plait import ops
from tests.support import assert_close, normal, with_gradients

X, C = plait.spec((4, 3, 6, 6)), plait.spec((3,))


def block(x, c):
    y = ops.name(ops.batch_norm(x, c, c)[0], 'the "norm"')
    return ops.dropout(ops.max_pool(y, 2), keep=0.5, seed=1)


@pytest.fixture(scope="module")
def graph():
    return plait.plan(with_gradients(block), X, C, plait.spec((4, 3, 3, 3))).graph


def test_gradient_nodes_know_their_forward_node_and_saved_state(graph):
    nodes = {node.op: node for node in graph.nodes}
    for name in "batch_norm", "max_pool", "dropout":
        assert nodes[name].forward is None
        assert nodes[f"{name}_backward"].forward is nodes[name]
    assert [value.role for value in nodes["max_pool_backward"].saved] == ["argmax"]
    assert [value.role for value in nodes["batch_norm_backward"].saved] == [
        "",
        "",
        "mean",
        "variance",
    ]
    assert nodes["dropout_backward"].saved == nodes["dropout"].inputs[1:]
    assert nodes["dropout"].options["keep"] == 0.5
    assert "(argmax): uint8[4x3x3x3] = max_pool(" in str(graph)


def test_the_graphviz_export_has_every_node_and_edge(graph):
    dot = graph.to_dot()
    text = r'"(?:[^"\\]|\\.)*"'
    statement = rf"  \w+( -> \w+)? \[(\w+=(\w+|{text}) ?)+\]\n"
    assert re.fullmatch(rf"digraph plait \{{\n({statement})+\}}\n", dot)
    assert len(re.findall(r"^  op\d+ \[", dot, re.MULTILINE)) == len(graph.nodes)
    assert dot.count("->") == sum(len(node.inputs) for node in graph.nodes) + len(graph.outputs)
    assert dot.count("dashed") == sum(len(node.saved) for node in graph.nodes)


def test_named_values_and_their_gradients_are_returned_when_asked_for():
    function = with_gradients(lambda x: ops.name(x * x, "square") * 3)
    x, dy = normal(0, 1000, 1000)
    assert plait.plan(function, x, dy).workspace_bytes < x.nbytes
    (y, dx), named = plait.plan(function, x, dy, named=["square", "square.grad"])(x, dy)
    np.testing.assert_array_equal(
        [named["square"], named["square.grad"], y], [x * x, 3 * dy, x * x * 3]
    )
    assert_close(dx, 6 * x * dy)
    with pytest.raises(plait.InvalidArgument, match=r"0 values are named 'cube'.*'square'"):
        plait.plan(function, x, dy, named=["cube"])


def test_stop_gradient_ends_the_walk():
    x, dy = normal(0, 5, 5)
    # The operator behind it has no gradient, so reaching it would be an error.
    _, pullback = plait.vjp(lambda x: x * ops.stop_gradient(ops.relu_backward(x, x)), x)
    np.testing.assert_array_equal(pullback(dy)[0], dy * np.maximum(x, 0))
