"""Outlining of node sequences into local functions, with one function for all identical sequences."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ..signature import make_unique_name


@dataclass(frozen=True)
class Scope:
    """One call of a module or an op."""

    call: str  # unique per call, and the name of its node
    kind: Any  # the module class or op name; only calls of one kind share a function
    domain: str


def _iter_nodes_recursive(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        yield node
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                yield from _iter_nodes_recursive(attribute.as_graph())


def _find_shape_computations(graph: ir.Graph) -> tuple[set[ir.Node], set[ir.Node]]:
    """Returns the Shape nodes of the graph inputs, and the nodes that depend only on those and on constants.

    The exporter emits them at their first use, which would make the first block differ from the others.
    """
    shape_nodes, derived_nodes = set(), set()
    for node in graph:
        sources = [value for value in node.inputs if value is not None]
        if node.op_type == "Shape" and sources[0].is_graph_input():
            shape_nodes.add(node)
        elif all(value.producer() in shape_nodes or value.producer() in derived_nodes for value in sources):
            is_random = node.op_type.startswith(("Random", "Bernoulli", "Multinomial", "Dropout"))
            if not (is_random or node.domain or len(list(_iter_nodes_recursive([node]))) > 1):
                derived_nodes.add(node)
    return shape_nodes, derived_nodes


class Outliner:
    """Moves nodes of the main graph of `model` into local functions, which `get_name` names."""

    def __init__(self, model: ir.Model, get_name: Callable[[Scope], str]) -> None:
        self.model, self.get_name = model, get_name
        self._function_cache: dict[tuple[Any, bytes], ir.Function] = model.meta.setdefault("composer_fx.functions", {})

    def outline_scopes(self, get_scopes: Callable[[ir.Node], tuple[Scope, ...]]) -> None:
        """Outlines every scope. `get_scopes` returns the scopes that contain a node, outermost first."""
        graph = self.model.graph
        shape_nodes, derived_nodes = _find_shape_computations(graph)
        hoisted_nodes = [node for node in graph if node in shape_nodes or node in derived_nodes]
        scopes = {node: get_scopes(node) for node in graph if node not in shape_nodes and node not in derived_nodes}
        if not any(scopes.values()):
            return
        graph.insert_before(next(iter(scopes)), hoisted_nodes)
        for depth in range(max(map(len, scopes.values())), 0, -1):
            nodes = [node for node in graph if node in scopes]
            for path, sequence in groupby(nodes, lambda node, depth=depth: scopes[node][:depth]):
                if len(path) == depth and (call := self.outline_nodes(list(sequence), path[-1], derived_nodes)):
                    scopes[call] = path[:-1]
        RemoveUnusedNodesPass()(self.model)

    def outline_nodes(
        self, sequence: Sequence[ir.Node], scope: Scope, duplicated_nodes: Any = (), results: Any = ()
    ) -> ir.Node | None:
        """Replaces consecutive nodes with a call node. Producers in `duplicated_nodes` are copied into the function."""
        body: dict[ir.Node, None] = {}
        inputs: dict[ir.Value, None] = {}
        graph, outlined_nodes = self.model.graph, set(_iter_nodes_recursive(sequence))

        def add_to_body(node: ir.Node) -> None:
            for value in (
                value for inner in _iter_nodes_recursive([node]) for value in inner.inputs if value is not None
            ):
                producer = value.producer()
                if producer in duplicated_nodes and producer not in outlined_nodes:
                    if producer not in body:
                        add_to_body(producer)  # pyright: ignore[reportArgumentType]
                elif producer not in outlined_nodes and value.graph is graph:
                    inputs[value] = None
            body[node] = None

        for node in sequence:
            add_to_body(node)
        outputs = list(results) or [
            value
            for node in sequence
            for value in node.outputs
            if value.is_graph_output() or any(user not in outlined_nodes for user in value.consumers())
        ]
        if not outputs:
            return None
        function = self._get_or_create_function(ir.GraphView(list(inputs), outputs, nodes=list(body)).clone(), scope)
        call = ir.Node(function.domain, function.name, list(inputs), num_outputs=len(outputs), name=scope.call)
        ir.convenience.replace_nodes_and_values(graph, sequence[-1], sequence, [call], outputs, call.outputs)
        self.model.opset_imports[function.domain] = 1
        return call

    def _get_or_create_function(self, body: ir.Graph, scope: Scope) -> ir.Function:
        body.name = "body"
        values = [*body.inputs, *(value for node in body for value in node.outputs)]
        for index, value in enumerate(values):
            value.name, value.const_value = f"v{index}", None
            value.metadata_props.clear()
        for index, node in enumerate(body):
            node.name = f"n{index}"
            node.metadata_props.clear()
        domains = {"", *(node.domain for node in _iter_nodes_recursive(body))}
        body.opset_imports.update({domain: self.model.opset_imports[domain] for domain in sorted(domains)})
        key = scope.kind, ir.to_proto(body).SerializeToString()
        if key not in self._function_cache:
            used_names = {name for domain, name, _ in self.model.functions if domain == scope.domain}
            function = ir.Function(
                scope.domain, make_unique_name(self.get_name(scope), used_names), graph=body, attributes=()
            )
            self._function_cache[key] = self.model.functions[function.identifier()] = function
        return self._function_cache[key]
