"""Computing the size of a projection from its input, so that reading the size doesn't force the projection to run.

T5 builds a position bias, which every later layer uses, from the length of its first layer's keys.
"""

import operator
from typing import Any

from torch import nn
from torch.fx import Node

from ...graph import WRAPPED_CALL, get_called_module, get_node_metadata, get_op_name
from ..slicing import create_number_node, find_exclusive_ancestors
from .residuals import Residual


def derive_escaping_sizes(residual: Residual, layers: list[Node], root: nn.Module) -> None:
    """Replaces each `size` call outside the branch on one of its `layers` with arithmetic on the layer's input."""
    branch_nodes = set(find_exclusive_ancestors(residual.add, residual.branch))
    if branch_nodes.issuperset(layers):
        return
    graph = residual.add.graph
    for node in list(graph.find_nodes(op="call_method", target="size")):
        tensor, axis = node.args
        if node not in branch_nodes and isinstance(tensor, Node) and isinstance(axis, int):
            with graph.inserting_before(node):
                size = _derive_size(tensor, axis, layers, root)
            if isinstance(size, Node):
                node.replace_all_uses_with(size)
                graph.erase_node(node)


def _derive_size(tensor: Node, axis: int, layers: list[Node], root: nn.Module) -> Any:
    """Returns a node for `tensor.size(axis)`, if `tensor` is a view of one of `layers`, optionally transposed."""
    name, ndim = get_op_name(tensor), len(get_node_metadata(tensor).shape or ())
    source = next(iter(tensor.all_input_nodes), None)
    arguments: Any = tensor.args[1:]
    if source is None or tensor.kwargs or tensor in WRAPPED_CALL:
        return None
    if name == "transpose" and all(isinstance(dim, int) for dim in arguments):
        first, second = (dim % ndim for dim in arguments)
        return _derive_size(source, {first: second, second: first}.get(axis, axis), layers, root)
    layer = get_called_module(source, root) if source in layers else None
    if name not in ("view", "reshape") or not isinstance(layer, nn.Linear):
        return None
    sizes = arguments[0] if isinstance(arguments[0], tuple | list) else arguments
    if len(sizes) != ndim or sizes[axis] != -1:
        return sizes[axis] if len(sizes) == ndim else None
    size = create_number_node(tensor.graph, "numel", source.all_input_nodes[0])
    size = create_number_node(tensor.graph, operator.mul, size, layer.out_features)
    for divisor in (layer.in_features, *sizes[:axis], *sizes[axis + 1 :]):
        size = create_number_node(tensor.graph, operator.floordiv, size, divisor)
    return size
