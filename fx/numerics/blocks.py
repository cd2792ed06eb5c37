"""The layout of a tensor's scales: which elements share one."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import Format
from .scaling import Scales, map_scales

Axis = int | Sequence[int]


def normalize_axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """Returns `axis` as non-negative indices. A scalar counts as one-dimensional.

    Raises:
        ValueError: If `axis` is empty, out of range or has duplicates.
    """
    indices = (axis,) if isinstance(axis, int) else tuple(axis)
    ndim = max(ndim, 1)
    axes = tuple(index % ndim for index in indices if -ndim <= index < ndim)
    if not axes or len(set(axes)) != len(indices):
        raise ValueError(f"axis={axis} does not name distinct axes of a tensor with {ndim} dimensions")
    return axes


def split_blocks(tensor: Tensor, axis: int, block_size: int | None) -> Tensor:
    """Splits `axis` into (block count, `block_size`), unless that is None. A short last block is padded with zeros."""
    if block_size is None:
        return tensor
    length = tensor.shape[axis]
    if length <= block_size:
        return tensor.unsqueeze(axis)
    if length % block_size:
        tensor = F.pad(tensor, (0, 0) * (tensor.ndim - 1 - axis) + (0, -length % block_size))
    return tensor.unflatten(axis, (tensor.shape[axis] // block_size, block_size))


def join_blocks(blocks: Tensor, axis: int, length: int) -> Tensor:
    """Inverts `split_blocks` for an axis that had `length` elements."""
    count, size = blocks.shape[axis : axis + 2]
    if torch.compiler.is_compiling() and count * size != length:
        # On a CPU, Inductor splits a loop over a truncated axis by the block size, and never writes the remainder.
        full, last = blocks.narrow(axis, 0, count - 1), blocks.select(axis, count - 1)
        return torch.cat([full.flatten(axis, axis + 1), last.narrow(axis, 0, length - (count - 1) * size)], axis)
    return blocks.flatten(axis, axis + 1).narrow(axis, 0, length)


def unsqueeze_scales(scales: Scales, fmt: Format, axis: int) -> Scales:
    """Reshapes qparams so that they broadcast over the result of `split_blocks`."""
    if fmt.block_size is None or (scales.scale is None and scales.tensor_scale is None):
        return scales
    return map_scales(lambda qparam: qparam.unsqueeze(axis + 1), scales)


def get_reduction_dims(fmt: Format, axes: tuple[int, ...], ndim: int) -> tuple[int, ...]:
    """Returns the dimensions that one scale spans, after `split_blocks`, in a tensor of rank `ndim`."""
    if fmt.granularity == "group":
        return (axes[0] + 1,)
    if fmt.granularity == "row":
        return axes
    return tuple(index for index in range(ndim) if fmt.granularity == "tensor" or index != axes[0])
