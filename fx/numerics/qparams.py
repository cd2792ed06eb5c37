"""The steps of a cast that training, encoding, packing and export share."""

from collections.abc import Callable

import torch
from torch import Tensor

from .blocks import get_reduction_dims, join_blocks, split_blocks
from .dtypes import FLOAT32_MAX
from .formats import Format
from .ops import OpsBackend, Value
from .scaling import Scales


def choose_tensor_scale(ops: OpsBackend, values: Value, rank: int, fmt: Format, axis: int) -> Scales:
    """Chooses the second scale of a two-level format from `values`, which are not split into blocks."""
    assert fmt.element is not None
    low, high = ops.compute_min_max(values, (axis,) if fmt.scaling_rule.tensor_scale == "row" else tuple(range(rank)))
    if isinstance(low, Tensor):
        low, high = low.float(), high.float()
    return fmt.scaling_rule.choose_static_qparams(ops, low, high, fmt.element)


def quantize_blocks(
    ops: OpsBackend, blocks: Value, rank: int, fmt: Format, axes: tuple[int, ...], scales: Scales
) -> tuple[Value, Scales]:
    """Quantizes float32 values.

    Args:
        ops: The backend to compute with.
        blocks: The values, split into blocks.
        rank: The tensor's rank before the split.
        fmt: A format with an element type.
        axes: The axes that the consuming op reduces over.
        scales: Qparams that broadcast over `blocks`. If `scales.scale` is None, they are chosen from the values.

    Returns:
        The elements minus their zero points, and the qparams.
    """
    rule, element = fmt.scaling_rule, fmt.element
    assert element is not None
    if scales.scale is not None:
        return rule.quantize(ops, blocks, scales, element), scales
    return rule.quantize_dynamic(ops, blocks, get_reduction_dims(fmt, axes, rank), element, scales.tensor_scale)


def dequantize_blocks_(elements: Tensor, fmt: Format, scales: Scales, dtype: torch.dtype) -> Tensor:
    """Dequantizes `elements`, which it may overwrite, to float32 values that saturate at the maximum of `dtype`."""
    values = fmt.scaling_rule.dequantize_(elements, scales)
    element, limit = fmt.element, min(torch.finfo(dtype).max, FLOAT32_MAX)
    if element is None or not fmt.scaling_rule.can_overflow(element):
        return values
    if fmt.is_scaled:
        return values.clamp_(-limit, limit)
    if max(element.largest, -element.lowest) <= limit:
        return values
    return torch.where(values.isinf(), values, values.clamp(-limit, limit))


def dequantize_into(
    out: Tensor, get_elements: Callable[[Tensor | None], tuple[Tensor, Scales]], fmt: Format, axis: int
) -> None:
    """Dequantizes the result of `get_elements` into `out`. Where possible, it passes `out` for use as a buffer."""
    size, length = fmt.block_size, out.shape[axis]
    is_padded = size is not None and length > size and length % size != 0
    in_place = out.dtype == torch.float32 and not is_padded and not torch.compiler.is_compiling()
    buffer = split_blocks(out, axis, size) if in_place else None
    elements, scales = get_elements(buffer)
    values = dequantize_blocks_(elements, fmt, scales, out.dtype)
    if buffer is None or values is not buffer:
        out.copy_(values if size is None else join_blocks(values, axis, length))
