"""Finding a subgraph that may run on fewer indices, and rewriting its inputs."""

from collections.abc import Collection
from typing import Any

from torch.fx import Graph, Node

from ...graph import COPY_OF, NODE_METADATA, NodeMetadata, get_node_metadata
from ..context import PassContext, create_node_like
from .gather_scatter import gather_slices
from .independence import IndependenceResult


def find_exclusive_ancestors(consumer: Node, operand: Node, excluded_names: Collection[str] = ()) -> list[Node]:
    """Returns the nodes whose values reach nothing but `operand` of `consumer`, in graph order.

    Args:
        consumer: The node that ends the subgraph.
        operand: The input of `consumer` to start from.
        excluded_names: Nodes to leave out with their ancestors, in addition to inputs and nodes with side effects.
    """
    excluded = set(consumer.all_input_nodes) - {operand}
    while True:
        subgraph, stack = {consumer}, [operand]
        while stack:
            node = stack.pop()
            is_fixed = node.op in ("placeholder", "get_attr") or get_node_metadata(node).effect
            is_excluded = node in excluded or node.name in excluded_names
            if not is_fixed and not is_excluded and node not in subgraph and subgraph.issuperset(node.users):
                subgraph.add(node)
                stack += node.all_input_nodes
        subgraph.remove(consumer)
        # Only tensors can be gathered, so a tuple from outside the subgraph is also unpacked outside it.
        unpacking = {node for node in subgraph if any(map(_is_container, set(node.all_input_nodes) - subgraph))}
        if not unpacking:
            return sorted(subgraph)
        excluded |= unpacking


def _is_container(node: Node) -> bool:
    return node.op != "get_attr" and get_node_metadata(node).kind in ("other", "object")


def find_conflicting_mutation(nodes: list[Node], consumer: Node) -> Node | None:
    """Returns an in-place op that forbids running `nodes` on gathered copies, or delaying them until `consumer`."""
    subgraph = set(nodes)
    storage_ids = {get_node_metadata(value).storage_id for node in nodes for value in (node, *node.all_input_nodes)}
    node = nodes[0]
    while node is not consumer:
        if node not in subgraph and not get_node_metadata(node).mutates.isdisjoint(storage_ids):
            return node
        node = node.next
    return None


def create_number_node(graph: Graph, target: Any, *args: Any) -> Node:
    """Inserts a call of a function, or of the method named `target`, that returns a Python number."""
    node = graph.create_node("call_method" if isinstance(target, str) else "call_function", target, args)
    NODE_METADATA[node] = NodeMetadata("number")
    return node


class InputGatherer:
    """Rewrites subgraphs of one graph to read gathered inputs. Rewrite a subgraph before those nested in it."""

    def __init__(self, context: PassContext) -> None:
        self.context = context
        self.original_names: dict[Node, str] = {}  # for each inserted node, its name in an `IndependenceResult`

    def gather_inputs(self, nodes: list[Node], selection: Node, result: IndependenceResult) -> None:
        """Replaces each external input of `nodes` with its gathered slices, or with a size recomputed from them.

        Args:
            nodes: The subgraph, in graph order. None of them may be in `result.failures`.
            selection: A node, before `nodes`, whose value is an `IndexSelection`.
            result: The layouts of the inputs.
        """
        replacements = {node: node for node in nodes}
        for node in nodes:
            with node.graph.inserting_before(node):
                for source in node.all_input_nodes:
                    if (replacement := self._gather_input(source, selection, result, replacements)) is not source:
                        node.replace_input_with(source, replacement)

    def _gather_input(
        self, source: Node, selection: Node, result: IndependenceResult, replacements: dict[Node, Node]
    ) -> Node:
        if source in replacements:
            return replacements[source]
        name = self.original_names.get(source, source.name)
        if name in result.layouts:
            arguments = source, selection, result.layouts[name]
            node = create_node_like(self.context, source, "call_function", gather_slices, *arguments)
            COPY_OF[node] = COPY_OF.get(source) or source
        elif name in result.dependent_sizes:
            inputs = {arg: self._gather_input(arg, selection, result, replacements) for arg in source.all_input_nodes}
            node = source.graph.node_copy(source, inputs.__getitem__)
        else:
            return source
        replacements[source], self.original_names[node] = node, name
        return node
