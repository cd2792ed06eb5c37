"""Magnitude pruning. Among equal magnitudes the lower index is kept, and NaN is never pruned."""

import torch
from torch import Tensor

from .blocks import join_blocks, split_blocks


def _compute_structured_mask(magnitudes: Tensor, keep_count: int, block_size: int, axis: int) -> Tensor:
    # Comparing shifted copies ranks a short block several times faster than sorting it.
    members = split_blocks(magnitudes, axis, block_size).movedim(axis + 1, 0).contiguous()
    rank = torch.zeros_like(members, dtype=torch.uint8)
    for shift in range(1, members.shape[0]):
        is_first_larger = (members[:-shift] >= members[shift:]).to(torch.uint8)
        rank[shift:] += is_first_larger
        rank[:-shift] += 1 - is_first_larger
    return join_blocks((rank >= keep_count).movedim(0, axis + 1), axis, magnitudes.shape[axis])


def _compute_unstructured_mask(magnitudes: Tensor, fraction: float) -> Tensor:
    flattened = magnitudes.flatten()
    zero_count = int(fraction * flattened.numel() + 0.5)
    if zero_count == 0:
        return torch.zeros_like(magnitudes, dtype=torch.bool)
    threshold = flattened.kthvalue(zero_count).values
    is_tie = flattened == threshold
    kept_tie_count = (flattened <= threshold).sum() - zero_count
    return ((flattened < threshold) | (is_tie & (is_tie.cumsum(0) > kept_tie_count))).view(magnitudes.shape)


def prune_tensor(tensor: Tensor, sparsity: tuple[int, int] | float, axis: int) -> Tensor:
    """Returns a copy that keeps the n largest of every m values along `axis`, or has its smallest fraction zeroed."""
    if isinstance(sparsity, tuple):
        is_pruned = _compute_structured_mask(tensor.abs(), *sparsity, axis)
    else:
        is_pruned = _compute_unstructured_mask(tensor.abs(), sparsity)
    return tensor.masked_fill(is_pruned & ~tensor.isnan(), 0)
