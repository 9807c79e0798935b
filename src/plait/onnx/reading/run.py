"""Recording a parsed graph's nodes in the current trace."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from plait.core.errors import Error, InvalidArgument, Unsupported
from plait.graph import trace, tree
from plait.onnx.reading.constants import folded
from plait.onnx.reading.operators import READERS
from plait.onnx.reading.program import ParsedGraph, ParsedNode
from plait.onnx.reading.scopes import title
from plait.onnx.reading.table import NodeContext

# Records one node, given its context and inputs: `as_written`, or `batching.batched`.
Caller: TypeAlias = Callable[[ParsedNode, NodeContext, list[Any]], Sequence[Any]]


def as_written(step: ParsedNode, site: NodeContext, inputs: list[Any]) -> Sequence[Any]:
    reader = READERS[step.node.op_type]
    arguments = [site, *inputs] if reader.takes_site else inputs
    return tree.several(reader.function(*arguments, **step.attributes or {}))


@dataclass(frozen=True)
class Replay:
    """`randoms` has the random layer of each Dropout node, by the name of its output."""

    program: ParsedGraph
    training: bool
    randoms: Mapping[str, Any]
    call: Caller = as_written

    def tensors(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Records the graph, and gives its tensors by name. Untaken branches of an If have none."""
        program = self.program
        known = {**program.constants, **program.states, **inputs}
        self._follow(program.steps, known, [value.name for value in program.outputs])
        return known

    def _follow(
        self, steps: Sequence[ParsedNode], known: dict[str, Any], outputs: list[str]
    ) -> None:
        needed = {*outputs, *(name for step in steps for name in step.node.input)}
        now = trace.current()
        for step in steps:
            path = ".".join(filter(None, [now.layer, step.node.name or step.node.output[0]]))
            with _naming(step), now.in_layer(path):
                results = self._results(step, known)
                known |= zip(step.node.output, results, strict=False)
                for name in needed.intersection(filter(None, step.node.output)):
                    if known.get(name) is None:
                        raise Unsupported(f"Plait does not give its output {name!r}")

    def _results(self, step: ParsedNode, known: dict[str, Any]) -> Sequence[Any]:
        node, opset = step.node, self.program.opset
        if step.attributes is None:
            return folded(node, opset, {name: known[name] for name in node.input if name})
        if step.branches:
            steps, outputs = step.branches[not known[node.input[0]].item()]
            self._follow(steps, known, outputs)
            return [known[name] for name in outputs]
        random = self.randoms.get(node.output[0])
        site = NodeContext(title(node), opset, len(node.output), self.training, random)
        return self.call(step, site, [known[name] if name else None for name in node.input])


@contextmanager
def _naming(step: ParsedNode) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{title(step.node)}: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as e:
        raise InvalidArgument(
            f"{title(step.node)}: its inputs and attributes do not fit ({e})"
        ) from e
