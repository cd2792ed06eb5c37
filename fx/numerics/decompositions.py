"""The evaluation-mode cast as a sequence of `OpsBackend` operations, which every exporter and runtime supports."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..utils import ActivityContext, is_being_exported, pause_exporter
from .blocks import Axis, normalize_axes, unsqueeze_scales
from .formats import Format
from .ops import OpsBackend, Value
from .qparams import choose_tensor_scale, quantize_blocks
from .rotation import rotate_blocks
from .scaling import Scales, map_scales
from .sparsity import prune_tensor

CastOverride = Callable[[Any, Tensor, Axis], Tensor]

# While an override is active, every Quantizer returns `override(quantizer, tensor, axis)`.
CAST_OVERRIDE: ActivityContext[CastOverride | None] = ActivityContext()


def fake_quantize_value(
    ops: OpsBackend, values: Value, rank: int, fmt: Format, axes: tuple[int, ...], scales: Scales
) -> Value:
    """Computes `cast`, without pruning or rotation, in the operations of any backend.

    Args:
        ops: The backend to compute with.
        values: A float32 tensor of that backend.
        rank: The rank of `values`.
        fmt: The format.
        axes: The axes that the consuming op reduces over.
        scales: The result of `get_static_scales`, converted to the backend's tensors.
    """
    if fmt.element is None:
        return values
    if fmt.tensor_scale and scales.tensor_scale is None:
        scales = choose_tensor_scale(ops, values, rank, fmt, axes[0])
        scales = map_scales(lambda qparam: ops.split(qparam, axes[0], 1), scales)
    blocks = values if fmt.block_size is None else ops.split(values, axes[0], fmt.block_size)
    blocks = fmt.scaling_rule.dequantize_(*quantize_blocks(ops, blocks, rank, fmt, axes, scales))
    return blocks if fmt.block_size is None else ops.join(blocks, values, axes[0])


def get_static_scales(quantizer: Any, rank: int, axis: int, device: torch.device | str = "cpu") -> Scales:
    """Returns a Quantizer's static or stored qparams, shaped to broadcast over the blocks of a tensor of `rank`."""
    scales = None if quantizer.uses_dynamic_fallback else quantizer.get_scales(torch.empty([1] * rank, device=device))
    return unsqueeze_scales(scales or Scales(), quantizer.fmt, axis)


def decompose_cast(quantizer: Any, tensor: Tensor, axis: Axis) -> Tensor:
    """Computes a Quantizer's evaluation-mode result in torch ops that torch.export and torch.jit.trace can record."""
    fmt, ops = quantizer.eval_format, OpsBackend()
    if fmt.is_identity:
        return tensor
    ops.dtype = quantizer.source_dtype or tensor.dtype
    values = (tensor if tensor.ndim else tensor[None]).to(ops.dtype)
    rank, device = values.ndim, values.device
    axes = normalize_axes(axis, rank)
    if fmt.sparsity is not None and torch.jit.is_tracing():
        with pause_exporter():  # only weights are pruned, so the mask is a constant
            mask = prune_tensor(values.detach(), fmt.sparsity, axes[0]) != 0
        values = values * mask
    elif fmt.sparsity is not None:
        values = prune_tensor(values, fmt.sparsity, axes[0])
    with pause_exporter():
        scales = get_static_scales(quantizer, rank, axes[0], device)
    result = fake_quantize_value(ops, rotate_blocks(values.float(), fmt, axes[0]), rank, fmt, axes, scales)
    result = rotate_blocks(result, fmt, axes[0]).to(tensor.dtype)
    return result if tensor.ndim else result[0]


def get_cast_override(training: bool) -> CastOverride | None:
    """Returns the function that currently replaces a Quantizer's own cast, if there is one."""
    if torch.compiler.is_dynamo_compiling():
        return None
    return CAST_OVERRIDE.get_active() or (decompose_cast if not training and is_being_exported() else None)
