"""Matching of operations in a graph, whether they are written as modules, functions or methods."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from ..graph import (
    NODE_METADATA,
    WRAPPED_CALL,
    NodeMetadata,
    fetch_attr,
    get_argument,
    get_forward_function,
    get_node_metadata,
    get_op_name,
)
from .context import PassContext, create_node_like

MASK_THRESHOLD = -5000.0  # additive attention masks hold -10,000 or less, which gives a key no weight
METADATA_READS = {"size", "dim", "ndimension", "numel", "stride", "len", "is_contiguous"}
# These read data only from their first argument, and a shape, dtype or device from the others.
_FIRST_ARGUMENT_OPS = {"type_as", "to", "view_as", "expand_as", "reshape_as"}
VIEWS = {
    "view", "view_as", "reshape", "reshape_as", "transpose", "permute", "t", "swapaxes", "movedim", "squeeze",
    "unsqueeze", "flatten", "unflatten", "expand", "expand_as", "narrow", "select", "getitem", "split", "chunk",
    "unbind", "detach", "to", "type", "type_as", "float", "half", "bfloat16", "getattr", "contiguous",
}  # fmt: skip


def get_data_inputs(node: Node) -> list[Node]:
    """Returns the inputs whose values affect the value of `node`, other than through a size, dtype or device."""
    name = get_op_name(node)
    if (
        name in METADATA_READS
        or name.endswith("_like")
        or name.startswith("new_")
        or get_node_metadata(node).kind == "number"
    ):
        return []
    if node.target is getattr and node.args[1] in ("shape", "dtype", "device", "ndim"):
        return []
    sources = node.all_input_nodes[:1] if name in _FIRST_ARGUMENT_OPS else node.all_input_nodes
    return [source for source in sources if get_node_metadata(source).kind != "number"]


def is_add(node: Node) -> bool:
    """Returns whether `node` adds two nodes."""
    is_plain_call = (
        node.op in ("call_function", "call_method") and node not in WRAPPED_CALL and "out" not in node.kwargs
    )
    has_node_operands = isinstance(get_argument(node, 0, "input"), Node) and isinstance(
        get_argument(node, 1, "other"), Node
    )
    return is_plain_call and has_node_operands and get_op_name(node) in ("add", "add_", "iadd")


def has_forward_of(module: nn.Module | None, *classes: type[nn.Module]) -> bool:
    """Returns whether `module` has the forward of one of `classes`, which a subclass may have overridden."""
    return module is not None and any(get_forward_function(module) is cls.forward for cls in classes)


def iter_aliases(node: Node, context: PassContext) -> Iterator[Node]:
    """Yields `node`, and the later nodes that may share its storage."""
    yield node
    for user in node.users:
        is_view = get_op_name(user) in VIEWS or get_op_name(user) == "dropout"
        is_view = is_view or has_forward_of(
            context.get_leaf_module(user), nn.Identity, nn.Dropout, nn.Flatten, nn.Unflatten
        )
        if is_view and get_data_inputs(user)[:1] == [node]:
            yield from iter_aliases(user, context)


def create_get_attr(context: PassContext, like: Node, target: str) -> Node:
    """Adds a node that reads the attribute `target` at each call, with the scope of `like`."""
    node = context.gm.graph.create_node("get_attr", target)
    NODE_METADATA[node] = NodeMetadata(scope=get_node_metadata(like).scope)
    return node


def create_getitem(context: PassContext, like: Node, sequence: Node, index: int) -> Node:
    """Adds the node `sequence[index]`, with the metadata of `like`."""
    return create_node_like(context, like, "call_function", operator.getitem, sequence, index)


@dataclass(frozen=True)
class LinearCall:
    """A linear layer, as a module or as `F.linear`."""

    node: Node
    input: Node
    module: nn.Module | None  # None for the function

    @property
    def has_bias(self) -> bool:
        """Whether the linear adds a bias."""
        return (get_argument(self.node, 2, "bias") if self.module is None else self.module.bias) is not None

    def create_operands(self, context: PassContext) -> tuple[Node, Node | None]:
        """Returns the nodes of the weight and the bias. A module's are added at the graph's insertion point."""
        if self.module is None:
            return get_argument(self.node, 1, "weight"), get_argument(self.node, 2, "bias")
        bias = create_get_attr(context, self.node, f"{self.node.target}.bias") if self.has_bias else None
        return create_get_attr(context, self.node, f"{self.node.target}.weight"), bias


def match_linear_call(node: Node, context: PassContext) -> LinearCall | None:
    """Returns the linear that `node` calls, if a pass may replace the call."""
    module = context.get_leaf_module(node)
    if node.target is F.linear or has_forward_of(module, nn.Linear):
        return LinearCall(node, get_argument(node, 0, "input"), module)
    return None


def get_parameter(node: Any, context: PassContext) -> nn.Parameter | None:
    """Returns the parameter that a `get_attr` node reads, or None."""
    if not isinstance(node, Node) or node.op != "get_attr" or str(node.target).partition(".")[0] in context.helpers:
        return None
    owner, _, name = str(node.target).rpartition(".")
    return getattr(fetch_attr(context.root, owner), "_parameters", {}).get(name)


class ModuleReplacement(nn.Module):
    """A pass's helper that computes what modules of `replaced_class` did, so that other passes can recognize it."""

    replaced_class: type[nn.Module] | None = None
