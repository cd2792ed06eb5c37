"""Finds the linear ops of a graph, and follows their results to the ops that read them.

The result decides where deferring is useful. It doesn't affect correctness: deferred logits serve every op.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from ...graph import find_ancestors, get_argument, get_called_module, get_node_metadata, get_op_name
from ..context import PassContext
from ..ops import VIEWS, get_data_inputs, has_forward_of, match_linear_call

_ARITHMETIC_OPS = {"add", "sub", "mul", "div", "truediv", "iadd", "isub", "imul", "itruediv", "clamp"}
_DEFERRED_OPS = VIEWS | {"neg", "tanh", "sigmoid", "clone", "double", "log_softmax", "index_select"}
_DEFERRED_MODULES = (nn.Identity, nn.Flatten, nn.Unflatten, nn.Tanh, nn.LogSoftmax)


@dataclass
class LogitUses:
    """Where the result of a linear op goes, through ops that deferred logits record.

    Attributes:
        losses: The cross-entropy nodes that read it.
        readers: The nodes that need all its values.
        escapes: Whether code outside the graph receives it.
    """

    losses: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    escapes: bool = False


def is_weight_matmul(node: Node) -> bool:
    """Returns whether `node` is `x @ w`, for a matrix `w` that doesn't depend on the graph's inputs."""
    if node.op == "call_module" or get_op_name(node) not in ("matmul", "mm") or len(node.args) != 2 or node.kwargs:
        return False
    weight = node.args[1]
    if not isinstance(weight, Node) or len(get_node_metadata(weight).shape or (0, 0)) != 2:
        return False
    return all(source.op != "placeholder" for source in find_ancestors([weight], get_data_inputs))


def get_weight_owners(node: Node, context: PassContext) -> set[str]:
    """Returns the paths of the modules that hold the weight of the linear op `node`."""
    weight = get_argument(node, 1, "weight")
    sources = find_ancestors([weight], get_data_inputs) if isinstance(weight, Node) else ()
    targets = [str(source.target) for source in sources if source.op == "get_attr"]
    return {context.get_node_path(node), *(context.get_full_path(target.rpartition(".")[0]) for target in targets)}


def find_linear_nodes(context: PassContext) -> list[Node]:
    """Returns the nodes that apply a weight matrix, as `nn.Linear`, `F.linear` or a matmul."""
    return [node for node in context.graph.nodes if match_linear_call(node, context) or is_weight_matmul(node)]


def is_loss(node: Node, context: PassContext) -> bool:
    """Returns whether `node` is a cross-entropy or a negative log-likelihood."""
    is_loss_module = has_forward_of(_get_model_module(node, context), nn.CrossEntropyLoss, nn.NLLLoss)
    return is_loss_module or get_op_name(node) in (F.cross_entropy.__name__, F.nll_loss.__name__)


def _get_model_module(node: Node, context: PassContext) -> Any:
    return (
        None if node.op == "call_module" and node.target in context.helpers else get_called_module(node, context.root)
    )


def _is_deferred_op(node: Node, logits: Node, context: PassContext) -> bool:
    name, shape = get_op_name(node).rstrip("_"), get_node_metadata(logits).shape
    if name not in _ARITHMETIC_OPS:
        return name in _DEFERRED_OPS or has_forward_of(_get_model_module(node, context), *_DEFERRED_MODULES)
    for operand in set(get_data_inputs(node)) - {logits}:
        operand_shape = get_node_metadata(operand).shape
        if shape is None or operand_shape is None:
            return operand.op == "get_attr"
        if math.prod(operand_shape) != 1 and not math.prod(operand_shape) == operand_shape[-1] == shape[-1]:
            return False
    return True


def _passes_to_other_code(node: Node) -> bool:
    """Returns whether `node` is the output, builds an output object, or calls a module with its own graph."""
    is_constructor = isinstance(node.target, type) or get_op_name(node) == "rebuild_object"
    return node.op == "output" or is_constructor or get_node_metadata(node).opaque


def find_logit_uses(linear: Node, context: PassContext) -> LogitUses:
    """Returns the uses of the result of `linear`."""
    uses, pending = LogitUses(), [linear]
    for logits in pending:
        for user in logits.users:
            is_type_guard = get_op_name(user) == "assert_type_signature"
            if user in pending or logits not in get_data_inputs(user) or is_type_guard or get_op_name(user) == "argmax":
                continue
            if is_loss(user, context) and get_argument(user, 0, "input") is logits:
                uses.losses.append(user)
            elif _is_deferred_op(user, logits, context):
                pending.append(user)
            elif _passes_to_other_code(user):
                uses.escapes = True
            else:
                uses.readers.append(user)
    return uses
