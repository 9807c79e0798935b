"""Which bfloat16 values need rounding only if they are stored.

Rounding costs more than most arithmetic, and mixed precision asks for it only to save memory. But
an operator that compares or picks values must see the same ones as the operator that made them.
"""

from plait.core.dtypes import FLOAT16, HALVES
from plait.graph.kinds import Narrow
from plait.graph.nodes import Dataflow, Value
from plait.graph.views import Alias, View


def loose_values(graph: Dataflow) -> tuple[set[Value], set[Value]]:
    """The bfloat16 values under mixed precision, and the values that must be rounded even so."""
    exact, loose = set[Value](), set[Value]()
    if not any(isinstance(node.op, Narrow) for node in graph.nodes):
        return loose, exact
    for node in reversed(graph.nodes):
        is_shown = isinstance(node.op, View | Alias) and node.outputs[0] not in exact
        if not (node.op.is_smooth or is_shown):
            exact.update(node.inputs)
        loose.update(y for y in node.outputs if y.dtype in HALVES and y.dtype != FLOAT16)
    return loose, exact
