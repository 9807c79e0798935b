"""The branches of an If have names of their own. Renaming makes each name mean one thing."""

from collections.abc import Iterable, Iterator, Mapping

import onnx

from plait.core.notices import listed

_BRANCHES = "then_branch", "else_branch"


def branches(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    graphs = {attribute.name: attribute.g for attribute in node.attribute}
    return [graphs[name] for name in _BRANCHES] if node.op_type == "If" else []


def every(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield from every(inner for branch in branches(node) for inner in branch.node)
        yield node


def graphs_in(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(branch for node in every(graph.node) for branch in branches(node))]


def title(node: onnx.NodeProto) -> str:
    return f"node {node.name or node.output[0]!r} ({node.op_type})"


class UniqueNames:
    """The constructor renames tensors in the graph until no two share a name.

    `former` maps the new name of each renamed initializer to its name in the file.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.former: dict[str, str] = {}
        self._stored = {x.name for own in graphs_in(graph) for x in own.initializer}
        inputs = {value.name for value in graph.input}
        made = {name for node in every(graph.node) for name in node.output}
        self._taken = self._stored | inputs | made
        self._claimed = inputs - {x.name for x in graph.initializer}
        self._rename(graph, {name: name for name in ("", *inputs)}, "again")

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _claim(self, name: str, place: str, *, is_stored: bool) -> str:
        """In a clash an initializer keeps its name, since state dicts use that name."""
        if name and (name in self._claimed or (name in self._stored and not is_stored)):
            return self.fresh(f"{name}.{place}")
        self._claimed.add(name)
        return name

    def _rename(self, graph: onnx.GraphProto, outer: Mapping[str, str], place: str) -> None:
        scope = dict(outer)
        for tensor in graph.initializer:
            name = tensor.name
            tensor.name = scope[name] = self._claim(name, place, is_stored=True)
            if tensor.name != name:
                self.former[tensor.name] = name
        for node in graph.node:
            if missing := set(node.input) - scope.keys():
                raise ValueError(f"nothing before {title(node)} makes {listed(missing)}")
            node.input[:] = [scope[name] for name in node.input]
            # If both branches have a name, the second keeps it, as older state dicts expect.
            for branch, own in reversed(list(zip(branches(node), _BRANCHES, strict=False))):
                self._rename(branch, scope, own)
            for n, name in enumerate(node.output):
                node.output[n] = scope[name] = self._claim(name, place, is_stored=False)
        if missing := {value.name for value in graph.output} - scope.keys():
            raise ValueError(f"nothing makes the output {listed(missing)}")
        for value in graph.output:
            value.name = scope[value.name]
