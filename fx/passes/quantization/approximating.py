"""Replacement of an op's value with a registered approximation."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from ...numerics import approximate, get_approximation
from ..context import PassContext, create_node_like
from .dataflow import get_base_op_name
from .decomposed_patterns import find_square_roots
from .op_matching import get_softmax_dim
from .operations import ArgumentRef, Operation


class Approximate(nn.Module):
    """Computes the approximation `name` of the op `kind`, with the gradient of the exact op."""

    def __init__(self, kind: str, name: str) -> None:
        super().__init__()
        self.kind, self.name, self.function = kind, name, get_approximation(kind, name)

    def extra_repr(self) -> str:
        """Returns the op kind and the name of the approximation."""
        return f"{self.kind}: {self.name}"

    def forward(self, exact: Tensor, x: Tensor, *args: Any) -> Tensor:
        """Returns the approximation at `x`, with the gradient of `exact`."""
        if self.kind.endswith("norm"):
            shape, *affine, eps = args
            args = (x.shape[-1:] if shape is None else shape, *affine, torch.finfo(x.dtype).eps if eps is None else eps)
        return approximate(self.function, exact, x, *args)


def _match_normalization(operation: Operation) -> tuple[Node, tuple[Any, ...]] | None:
    """Matches `x * rsqrt(mean + eps)` over the last axis in a decomposed norm, without the affine transform."""
    square_root = find_square_roots(operation.inner_nodes)[0]
    users, variance = list(square_root.users), square_root.all_input_nodes[0]
    if len(users) != 1 or get_base_op_name(variance) != "add" or operation.output_axes.dims != (-1,):
        return None
    inputs = [node for node in users[0].all_input_nodes if node is not square_root]
    eps = ArgumentRef(variance, 1, "other").get_value()
    if len(inputs) != 1 or isinstance(eps, Node) or get_base_op_name(users[0]) not in ("mul", "truediv", "div"):
        return None
    return users[0], (inputs[0], None, *([None] if operation.kind == "rms_norm" else [None, None]), eps)


def _match_arguments(operation: Operation, context: PassContext) -> tuple[Node, tuple[Any, ...]] | None:
    """Returns the node whose value is replaced, and the arguments of the approximation."""
    node, module, x = operation.node, operation.module, operation.operands[0].source
    if operation.kind == "gelu":
        return node, (x,)
    if operation.kind == "softmax":
        return node, (x, get_softmax_dim(node, context.get_leaf_module(node)))
    if operation.inner_nodes:
        return _match_normalization(operation)
    size_keyword = "num_groups" if operation.kind == "group_norm" else "normalized_shape"
    affine, default_eps = (("weight",), None) if operation.kind == "rms_norm" else (("weight", "bias"), 1e-5)
    if module is not None:  # the call has been lowered
        return node, (x, getattr(module, size_keyword), *node.args[1 : 1 + len(affine)], module.eps)
    args = [ArgumentRef(node, index, name).get_value() for index, name in enumerate((size_keyword, *affine), 1)]
    return node, (x, *args, ArgumentRef(node, 2 + len(affine), "eps").get_value(default_eps))


def insert_approximation(operation: Operation, name: str, context: PassContext) -> bool:
    """Inserts the approximation `name` after `operation`. Returns False for an unsupported decomposition."""
    if (match := _match_arguments(operation, context)) is None:
        return False
    exact, args = match
    target = context.add_submodule(Approximate(operation.kind, name))
    with context.gm.graph.inserting_after(exact):
        approximation = create_node_like(context, exact, "call_module", target, exact, *args)
    exact.replace_all_uses_with(approximation, lambda user: user is not approximation)
    if exact is operation.node:
        operation.node = approximation
    return True
