"""Small ONNX files, made node by node."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def node(operator, inputs, outputs, **attributes):
    """The names are separated by spaces, and - is one that is left out."""
    names = [name.strip("-") for name in inputs.split()]
    return helper.make_node(operator, names, outputs.split(), **attributes)


def graph(nodes, inputs, outputs, stored):
    """`inputs` maps names to shapes, and `stored` to the initializers' values."""
    return helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items()],
    )


def saved(folder, nodes, shape, stored=None, *, outputs="y", opset=19, name="m.onnx"):
    """`shape` is that of the input x, or a dict of several."""
    inputs = shape if isinstance(shape, dict) else {"x": shape}
    model = helper.make_model(
        graph(nodes, inputs, outputs, stored or {}),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=9,
    )
    onnx.save(model, folder / name)
    return folder / name


def by_batch(single, several, output="y"):
    """Nodes that take one of two graphs: the first if x has one sample."""
    return [
        node("Shape", "x", f"{output}_n", end=1),
        node("Constant", "", f"{output}_1", value_ints=[1]),
        node("Equal", f"{output}_n {output}_1", f"{output}_is_single"),
        node("If", f"{output}_is_single", output, then_branch=single, else_branch=several),
    ]
