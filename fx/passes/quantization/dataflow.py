"""Classification of a graph's tensors as weights or activations."""

import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from ...graph import find_ancestors, get_call_target, get_node_metadata, get_op_name
from ..context import PassContext
from ..ops import VIEWS, get_data_inputs, get_parameter
from .attention import get_value_inputs
from .operations import MATMULS, may_be_float

_LAYER_FUNCTIONS = {"linear", "embedding", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"}


def get_base_op_name(node: Node) -> str:
    """Returns the op name without overload or outer underscores: `relu` for `relu_`, `matmul` for `__matmul__`."""
    return get_op_name(node).strip("_").partition(".")[0]


class DataflowAnalysis:
    """Finds the `activations` of a graph: the nodes that depend on input values, and not only on input sizes."""

    def __init__(self, context: PassContext) -> None:
        self.context = context
        self.activations: set[Node] = set()
        for node in context.gm.graph.nodes:
            if node.op == "placeholder":
                is_source = may_be_float(node) or get_node_metadata(node).kind == "object"
            else:
                is_source = self.is_layer(node) and get_base_op_name(node) not in MATMULS
            reads_activation = not self.activations.isdisjoint(get_data_inputs(node))
            if is_source or (reads_activation and not self._is_parameter_view(node)):
                self.activations.add(node)

    def is_layer(self, node: Node) -> bool:
        """Returns whether `node` is a matmul, a layer function, or a call of a module that may have parameters."""
        if get_call_target(node)[0] != "call_module":
            return get_base_op_name(node) in _LAYER_FUNCTIONS or get_base_op_name(node) in MATMULS
        module = self.context.get_leaf_module(node)
        return node.target not in self.context.helpers and (module is None or any(True for _ in module.parameters()))

    def _is_parameter_view(self, node: Node) -> bool:
        while get_op_name(node) in VIEWS and node.all_input_nodes:
            node = node.all_input_nodes[0]
        return get_parameter(node, self.context) is not None

    def is_weight(self, node: Node) -> bool:
        """Returns whether `node` is computed from a parameter and is not an activation."""
        return node not in self.activations and any(
            get_parameter(ancestor, self.context) is not None for ancestor in find_ancestors([node], get_data_inputs)
        )

    def find_nodes_since_layer(self, node: Node) -> set[Node]:
        """Returns `node` and its ancestors, up to and including the nearest layers."""
        return find_ancestors([node], lambda ancestor: [] if self.is_layer(ancestor) else get_value_inputs(ancestor))

    def is_activation_matmul(self, node: Node) -> bool:
        """Returns whether `node` is a matmul without a weight operand."""
        return get_base_op_name(node) in MATMULS and not any(map(self.is_weight, get_data_inputs(node)))


def _get_transposed_dims(node: Node) -> list[int]:
    """Returns the two negative dimensions that `node` swaps, or an empty list."""
    op_name, rank = get_op_name(node), len(get_node_metadata(node).shape or ())
    if op_name == "t" or (node.target is getattr and node.args[1] in ("T", "mT")):
        return [-1, -2]
    dims: Any = node.args[1:]
    if op_name != "transpose" or len(dims) != 2 or not all(isinstance(dim, int) and (dim < 0 or rank) for dim in dims):
        return []
    return [dim if dim < 0 else dim - rank for dim in dims]


def iter_matrix_sources(node: Node, dim: int) -> Iterator[tuple[Node, int]]:
    """Yields `node`, then its sources through transposes and expert indexing, with the dimension `dim` maps to."""
    while True:
        yield node, dim
        if swapped_dims := _get_transposed_dims(node):
            dim = sum(swapped_dims) - dim if dim in swapped_dims else dim
        elif (
            node.target is not operator.getitem
            or not isinstance(node.args[1], int | Node)
            or (isinstance(node.args[0], Node) and len(get_node_metadata(node.args[0]).shape or ()) < 3)
        ):
            return
        node = node.all_input_nodes[0]
