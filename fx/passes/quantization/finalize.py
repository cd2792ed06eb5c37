"""Optimizations of the `FakeQuantize` nodes, applied after all passes have run."""

from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from ...graph import WRAPPED_CALL, get_node_metadata
from ...numerics import RangeScaling, is_packable
from ..context import PassContext, create_node_like
from ..ops import ModuleReplacement, create_getitem
from .fake_quantize import FakeQuantize, FusedFakeQuantize
from .lowering import conv
from .rules import has_default_formats
from .saved_tensors import SavePacked
from .substitution import OP_KIND


def _get_operand_quantizer(node: Node, context: PassContext) -> FakeQuantize | None:
    """Returns the module that `node` calls, if that quantizes an input or a weight."""
    module = context.helpers.get(str(node.target)) if node.op == "call_module" else None
    return module if isinstance(module, FakeQuantize) and module.role in ("input", "weight") else None


def _get_fused_linear(node: Node, context: PassContext) -> nn.Module | None:
    helper = context.helpers.get(str(node.target)) if node.op == "call_module" else None
    is_linear = isinstance(helper, ModuleReplacement) and helper.replaced_class is nn.Linear
    return helper if is_linear and not isinstance(helper, SavePacked) else None


def _is_autocast_op(node: Node, context: PassContext) -> bool:
    """Returns whether autocast converts the operands of `node` before any other op reads them."""
    if node.target is conv:
        module = context.gm.get_submodule(node.args[3].target)  # pyright: ignore
        return type(module)._conv_forward.__module__ == nn.Conv2d.__module__  # pyright: ignore
    return node.target is F.linear or _get_fused_linear(node, context) is not None


def _fuse_weight_quantizers(node: Node, context: PassContext) -> None:
    weights: Any = node.args[1]
    modules = [module for weight in weights if (module := _get_operand_quantizer(weight, context))]
    if not len(modules) == len(weights) == len(set(weights)) or any(len(weight.users) > 1 for weight in weights):
        return
    target = context.add_submodule(FusedFakeQuantize(modules))
    with context.gm.graph.inserting_before(node):
        fused = create_node_like(context, node, "call_module", target, *(weight.args[0] for weight in weights))
        node.update_arg(1, [create_getitem(context, weight, fused, index) for index, weight in enumerate(weights)])
    for weight in weights:
        context.gm.graph.erase_node(weight)


def optimize_fake_quantize_nodes(context: PassContext, pack_integers: bool) -> None:
    """Quantizes into autocast's dtype and into fused buffers, and makes training matmuls save packed operands.

    Args:
        context: The graph.
        pack_integers: Whether to pack integer formats too. Packing is a large part of their cost.
    """
    is_traced = context.trace is not None
    for node in context.gm.graph.nodes:
        if is_traced and (module := _get_operand_quantizer(node, context)):
            module.follows_autocast = all(_is_autocast_op(user, context) for user in node.users)
    for node in list(context.gm.graph.nodes):
        fused_linear = _get_fused_linear(node, context)
        is_layer = node.target is F.linear or (node in OP_KIND and has_default_formats(OP_KIND[node]))
        if fused_linear is None and not (node.op == "call_function" and is_layer):
            continue
        packable_modules = [
            module
            for source in node.all_input_nodes
            if (module := _get_operand_quantizer(source, context))
            and is_packable(module.quantizer.fmt)
            and (pack_integers or not isinstance(module.quantizer.fmt.scaling_rule, RangeScaling))
        ]
        if fused_linear is not None:
            _fuse_weight_quantizers(node, context)
        if packable_modules and is_traced and get_node_metadata(node).training and node not in WRAPPED_CALL:
            for module in packable_modules:
                module.saves_packed = True
            if fused_linear is None:
                WRAPPED_CALL[node] = node.op, node.target
            function: Any = fused_linear.forward if fused_linear else node.target
            node.op, node.target = "call_module", context.add_submodule(SavePacked(function))
