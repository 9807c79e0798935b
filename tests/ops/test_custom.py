import numpy as np
import pytest

import plait
from plait import ops
from tests.support import check_gradients, normal, python, run

sine = plait.custom_op(lambda x: x, np.sin, lambda y, dy, x: dy * np.cos(x))


def top_forward(x, k):
    return x.max(1) * k, x.argmax(1)


def top_backward(y, dy, x, k):
    dx = np.zeros_like(x)
    dx[np.arange(len(x)), y[1]] = dy[0] * k
    return dx, None


top = plait.custom_op(
    lambda x, k: (x.shape[:1], plait.spec(x.shape[:1], "int64")), top_forward, top_backward
)


def test_it_runs_eagerly_with_out_and_blend_and_inside_a_plan():
    x, out = normal(0, (3, 4)), np.ones((3, 4), np.float32)
    np.testing.assert_array_equal(sine(x), np.sin(x))
    np.testing.assert_allclose(sine(x, out=out, blend=(2, 1)), 2 * np.sin(x) + 1, atol=1e-6)
    y = run(lambda x: sine(ops.relu(x)[:, ::2]) * 2, x)
    np.testing.assert_array_equal(y, np.sin(np.maximum(x, 0)[:, ::2]) * 2)


def test_gradients_flow_through_it_and_a_second_result_serves_as_saved_state():
    x, k = normal(0, (6, 5), dtype="float64"), np.arange(6)
    check_gradients(lambda x, k: top(sine(ops.tanh(x)), k)[0] * 3, x, k)
    assert top(x, k)[1].tolist() == x.argmax(1).tolist()


def test_what_it_is_given_may_be_kept_and_changed():
    code = """
        import gc, numpy as np, plait
        kept = []
        def keep(x):
            kept.append(x)
            x += 1
            return x
        op = plait.custom_op(lambda x: x, keep)
        x = np.ones(5_000_000, np.float32)
        print(plait.plan(lambda x: op(x * 2) + op(x), x)(x)[0], x[0])
        gc.collect()
        print(kept[0].sum(dtype=float) / len(x))
    """
    assert python(code) == "5.0 1.0\n3.0\n"


def test_an_empty_input_works():
    assert sine(np.zeros((0, 3))).shape == (0, 3)


def test_mistakes_are_named():
    x = normal(0, (2, 3))

    def same(x):
        return x

    def pull(op):
        return plait.vjp(op, x)[1](x)

    make = plait.custom_op
    for attempt, message in [
        (lambda: make(same, "sin"), "forward is 'sin'"),
        (lambda: make(lambda x: None, same)(x), "same: the shape rule's result is None"),
        (lambda: make(same, np.ravel)(x), r"ravel: result 0 is float32 \(6,\); .* of \(2, 3\)"),
        (lambda: make(same, lambda x: None, name="f")(x), "f: result 0 is None"),
        (lambda: make(same, lambda x: (x, x))(x), "forward returned 2 arrays; it must return 1"),
        (lambda: pull(make(same, same, lambda y, dy, x: dy[0])), r"same_backward: .* \(3,\)"),
        (lambda: pull(make(same, same)), "same: it has no backward function"),
    ]:
        with pytest.raises(plait.Error, match=message):
            attempt()
