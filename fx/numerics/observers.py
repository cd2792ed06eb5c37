"""Observers: the range that a static scale should cover for one tensor."""

import torch
from torch import Tensor

from .blocks import get_reduction_dims, split_blocks
from .dtypes import FLOAT32_MAX
from .eager_ops import EagerOps
from .formats import Format

_BIN_COUNT = 2048
_CANDIDATE_COUNT = 96  # clipping ranges to search, each smaller than the previous by a factor of 2**(1/16)


def _observe_min_max(values: Tensor, fmt: Format, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    ops = EagerOps(fmt)
    if fmt.tensor_scale:
        return ops.compute_min_max(values, tuple(range(values.ndim)))
    blocks = split_blocks(values, axes[0], fmt.block_size)
    low, high = ops.compute_min_max(blocks, get_reduction_dims(fmt, axes, values.ndim))
    return (low, high) if fmt.block_size is None else (low.squeeze(axes[0] + 1), high.squeeze(axes[0] + 1))


def _observe_percentile(values: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    assert fmt.percentile is not None
    outlier_count = values.numel() * round((100 - fmt.percentile) * 10**6) // 10**8
    high = (values.abs() if fmt.symmetric else values).topk(outlier_count + 1, sorted=False).values.amin()
    low = -high if fmt.symmetric else values.topk(outlier_count + 1, largest=False, sorted=False).values.amax()
    return low.clamp(max=0), high.clamp(min=0)


def _search_mse_range(values: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    """Returns the clipping range with the least squared error on a histogram of the values."""
    assert fmt.element is not None
    ops, rule, device = EagerOps(fmt), fmt.scaling_rule, values.device
    low, high = ops.compute_min_max(values, (0,))
    absmax = torch.maximum(-low, high).clamp(min=1 / FLOAT32_MAX * 4)
    bins = (values / absmax).add_(1).mul_(_BIN_COUNT / 2).nan_to_num_().clamp_(0, _BIN_COUNT - 1).long()
    counts = bins.new_zeros(_BIN_COUNT).scatter_add_(0, bins, bins.new_ones(()).expand_as(bins))
    centers = (torch.arange(_BIN_COUNT, device=device, dtype=torch.float32) + 0.5) * (2 / _BIN_COUNT) - 1
    limits = torch.exp2(torch.arange(_CANDIDATE_COUNT, device=device, dtype=torch.float32) / -16)[:, None]
    if fmt.tensor_scale:  # block scales adapt below the limit, so only the clipping error depends on it
        rounded = centers.clamp(-limits, limits)
    else:
        lows, highs = torch.maximum(low / absmax, -limits), torch.minimum(high / absmax, limits)
        scales = rule.choose_static_qparams(ops, lows, highs, fmt.element)
        rounded = rule.dequantize_(rule.quantize(ops, centers, scales, fmt.element), scales)
    best_index = ((rounded - centers).square() * counts).sum(1).argmin(0, keepdim=True)
    limit = limits[:, 0].gather(0, best_index) * absmax
    return torch.maximum(low, -limit), torch.minimum(high, limit)


def observe_range(tensor: Tensor, fmt: Format, axes: tuple[int, ...]) -> Tensor:
    """Returns the stack of -low and high, each in the shape of the scale.

    Both are magnitudes, so an elementwise maximum merges observations, and merging one twice has no effect.
    """
    if fmt.observer == "minmax":
        low, high = _observe_min_max(tensor, fmt, axes)
    else:
        estimate_range = _observe_percentile if fmt.observer == "percentile" else _search_mse_range
        low, high = estimate_range(tensor.flatten().float(), fmt)
    min_max = torch.stack([-low, high]).float()
    return min_max.reshape(2) if fmt.granularity == "tensor" or fmt.tensor_scale else min_max
