"""Finding the linears that can share a matmul, and whether their users accept a strided view."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from ...adapters import ROTARY_FUNCTIONS, get_base_layer
from ...graph import COPY_OF, find_ancestors, get_called_module, get_node_metadata, get_op_name
from ...tracing import is_torch_operation, writes_in_place
from ...utils import Selection
from ..context import PassContext
from ..ops import LinearCall, get_data_inputs, get_parameter, iter_aliases, match_linear_call

_STRIDE_DEPENDENT_OPS = {"as_strided", "stride", "view_as_complex", "is_contiguous", "data_ptr", "unfold"}


def find_groups(context: PassContext, selection: Selection) -> tuple[list[list[LinearCall]], dict[Node, str]]:
    """Returns the groups to fuse, and the skip reason of each other linear that shares its input."""
    nodes_by_input: dict[Node, list[Node]] = defaultdict(list)
    for node in context.graph.nodes:
        if _calls_linear(node, context) and node.all_input_nodes:
            source = node.all_input_nodes[0]
            nodes_by_input[COPY_OF.get(source) or source].append(node)
    groups, skip_reasons = [], {}
    for nodes in nodes_by_input.values():
        calls_by_key: dict[Any, list[LinearCall]] = defaultdict(list)
        for node in nodes if len(nodes) > 1 else ():
            call = match_linear_call(node, context)
            if call is None:
                skip_reasons[node] = "has hooks or a wrapper, so it must be called separately"
            elif context.get_node_path(node) not in selection:
                skip_reasons[node] = "excluded"
            elif (key := _get_group_key(call, context)) is None:
                skip_reasons[node] = "its weight isn't a matrix that is independent of the inputs"
            else:
                calls_by_key[key].append(call)
        groups += [calls for calls in calls_by_key.values() if len(calls) > 1]
        reason = "the parallel linears differ in bias, dtype, format or samples, or can't be fused themselves"
        skip_reasons |= {calls[0].node: reason for calls in calls_by_key.values() if len(calls) == 1}
    return groups, skip_reasons


def _calls_linear(node: Node, context: PassContext) -> bool:
    """Also matches a linear that has hooks or an adapter."""
    module = get_called_module(node, context.gm) if node.op == "call_module" else None
    is_linear_module = module is not None and isinstance(get_base_layer(module), nn.Linear)
    return is_linear_module or match_linear_call(node, context) is not None


def _get_group_key(call: LinearCall, context: PassContext) -> Any:
    """Returns a key that is equal for linears that can be fused, or None if this one can't be."""
    if call.module is not None:
        weight: Any = call.module.weight
    else:
        operands = [operand for operand in call.create_operands(context) if operand is not None]
        for source in find_ancestors(operands):
            if source.op == "placeholder" or get_node_metadata(source).effect or get_node_metadata(source).mutates:
                return None
        weight = get_parameter(operands[0], context)
        weight = get_node_metadata(operands[0]) if weight is None else weight
        if weight.shape is not None and len(weight.shape) != 2:
            return None
    return call.input, call.has_bias, weight.dtype, weight.device, _count_preceding_writes(call, context)


def _count_preceding_writes(call: LinearCall, context: PassContext) -> int:
    """Counts the nodes between the input and the call that may write in place to the input or to a weight."""
    storage_id, aliases = get_node_metadata(call.input).storage_id, set(iter_aliases(call.input, context))
    count, node = 0, call.node.prev
    while node is not call.input:
        metadata = get_node_metadata(node)
        writes_alias = not aliases.isdisjoint(node.all_input_nodes[:1]) and writes_in_place(node, context.gm)
        count += writes_alias or storage_id in metadata.mutates or (metadata.effect and bool(metadata.mutates))
        node = node.prev
    return count


def adapt_users_to_view(node: Node, context: PassContext) -> bool:
    """Rewrites the users of `node` to accept a strided view. Returns False, without edits, if one needs a copy."""
    aliases = list(iter_aliases(node, context))
    if not all(_accepts_view(user, alias, context) for alias in aliases for user in alias.users):
        return False
    for alias in aliases:
        if alias.op == "call_method" and alias.target in ("view", "view_as"):
            alias.target = str(alias.target).replace("view", "reshape")
            alias.kwargs = {"shape" if name == "size" else name: value for name, value in alias.kwargs.items()}
    return True


def _accepts_view(user: Node, view: Node, context: PassContext) -> bool:
    name = get_op_name(user)
    changes_dtype = name == "view" and (
        "dtype" in user.kwargs or any(isinstance(arg, torch.dtype) for arg in user.args)
    )
    if name in _STRIDE_DEPENDENT_OPS or changes_dtype or user.op == "output":
        return False
    if view not in get_data_inputs(user):
        return True
    if get_node_metadata(user).from_object or (writes_in_place(user, context.gm) and user.all_input_nodes[0] is view):
        return False
    if user.op == "call_module":
        return context.get_leaf_module(user) is not None or user.target in context.helpers
    return is_torch_operation(user) or name in ROTARY_FUNCTIONS
