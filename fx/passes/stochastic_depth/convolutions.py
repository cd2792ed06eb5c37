"""Keeping 1x1 convolutions on oneDNN when a branch runs on few samples.

On one CPU thread, which is torchrun's default, torch dispatches such a convolution of fewer than 16 samples to a kernel
that is slow on small or channels-last feature maps, unless it is dilated. Dilation has no effect on a 1x1 kernel.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..._torch_compat import CONV2D_FORWARD
from ...graph import get_node_metadata, get_run_conditions
from ..context import PassContext
from ..ops import create_get_attr, has_forward_of

_MIN_BATCH_SIZE, _MIN_PIXEL_COUNT = 16, 64


def run_pointwise_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, groups: int
) -> Tensor:
    """Returns the 2-D convolution of `x` with a 1x1 `weight`."""
    dilation = 1
    if not torch.compiler.is_compiling() and len(x) < _MIN_BATCH_SIZE and torch.get_num_threads() == 1:
        dilation = 2 if x.shape[-2] * x.shape[-1] < _MIN_PIXEL_COUNT or x.stride(-3) == 1 else 1
    return torch.conv2d(x, weight, bias, stride, padding, dilation, groups)


def replace_pointwise_convs(context: PassContext) -> None:
    """Routes the 1x1 `nn.Conv2d` calls in skipped branches on the CPU to `run_pointwise_conv`."""
    for node, conditions in get_run_conditions(context.gm.graph).items():
        conv: Any = context.get_leaf_module(node)
        if (
            not conditions
            or not has_forward_of(conv, nn.Conv2d)
            or get_node_metadata(node).device != torch.device("cpu")
        ):
            continue
        if conv.kernel_size == (1, 1) and conv.padding_mode == "zeros" and type(conv)._conv_forward is CONV2D_FORWARD:
            with node.graph.inserting_before(node):
                weight = create_get_attr(context, node, f"{node.target}.weight")
                bias = None if conv.bias is None else create_get_attr(context, node, f"{node.target}.bias")
            node.args, node.kwargs = (node.all_input_nodes[0], weight, bias, conv.stride, conv.padding, conv.groups), {}
            node.op, node.target = "call_function", run_pointwise_conv
