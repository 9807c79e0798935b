"""The onnx package's own node tests and light models."""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import plait
from plait.graph import tree
from plait.onnx.reading.operators import READERS
from plait.onnx.reading.program import FIRST_OPSET
from tests.onnx.peer import run_in_onnxruntime
from tests.support import assert_close

TYPES = "BOOL FLOAT DOUBLE FLOAT16 BFLOAT16 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
# These dropout results are one generator's random numbers, these powers are of integers, and these
# scales are for blocks.
LEFT_OUT = re.compile(
    r"test_training_dropout(_default)?(_mask)?|test_pow_types_int.._.*|.*quantizelinear_blocked.*"
)
LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


@functools.cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        every = collect_testcases(None)
    return [
        case
        for case in every
        if case.model
        and len(case.model.graph.node) == 1
        and all(
            TensorProto.DataType.Name(value.type.tensor_type.elem_type) in TYPES.split()
            for value in (*case.model.graph.input, *case.model.graph.output)
        )
        and not LEFT_OUT.fullmatch(case.name)
    ]


def as_array(x):
    return numpy_helper.to_array(x) if isinstance(x, TensorProto) else x


def check_cases(operator, folder, chosen):
    cases = [case for case in node_cases() if case.model.graph.node[0].op_type == operator]
    assert cases
    for case in cases[chosen]:
        opset = case.model.opset_import[0]
        opset.version = max(opset.version, FIRST_OPSET)  # Not has been the same since opset 1.
        onnx.save(case.model, folder / "node.onnx")
        model = plait.onnx.load(folder / "node.onnx")
        for inputs, expected in case.data_sets:
            found = tree.leaves(model(*map(as_array, inputs)))
            for ours, theirs in zip(found, map(as_array, expected), strict=True):
                assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), case.name
                rtol = case.rtol
                if ours.dtype.name == "bfloat16":  # As in ONNX's own runner.
                    ours, theirs, rtol = ours.astype("f4"), theirs.astype("f4"), 2**-6
                np.testing.assert_allclose(ours, theirs, rtol, case.atol, err_msg=case.name)


@pytest.mark.parametrize("operator", READERS)
def test_some_node_cases(operator, tmp_path):
    check_cases(operator, tmp_path, slice(0, 21, 3))


@pytest.mark.full
@pytest.mark.parametrize("operator", READERS)
def test_all_node_cases(operator, tmp_path):
    check_cases(operator, tmp_path, slice(None))


def with_random_weights(model):
    """The light models make their weights with ConstantOfShape."""
    graph, random = model.graph, np.random.default_rng(0)
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    scales = {n.input[k] for n in graph.node if n.op_type == "BatchNormalization" for k in (1, 4)}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        (name,), shape = node.output, shapes[node.input[0]].tolist()
        values = random.standard_normal(shape, np.float32)
        if name in scales or name.endswith("_w_0") and len(shape) == 1:  # noqa: RUF021
            values = 1 + values / 10
        else:
            values *= np.float32((np.prod(shape[1:]) if len(shape) > 1 else 100) ** -0.5)
        graph.node.remove(node)
        graph.initializer.append(numpy_helper.from_array(values, name))
    # The probabilities would hide all but the largest logits.
    if graph.node[-1].op_type == "Softmax":
        graph.node[-1].op_type = "Identity"
        del graph.node[-1].attribute[:]
    model.ir_version = 4
    return model


@pytest.mark.parametrize(
    "name",
    [
        "squeezenet",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in (
                "bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50",
                "shufflenet", "vgg19", "zfnet512",
            )
        ),
    ],
)  # fmt: skip
def test_light_models_match_onnxruntime(name, tmp_path):
    onnx.save(with_random_weights(onnx.load(LIGHT / f"light_{name}.onnx")), tmp_path / "m.onnx")
    x = np.random.default_rng(1).standard_normal((1, 3, 224, 224), np.float32)
    (expected,) = run_in_onnxruntime(tmp_path / "m.onnx", x)
    assert expected.std() > 0
    assert_close(plait.onnx.load(tmp_path / "m.onnx")(x), expected, 1e-4)
