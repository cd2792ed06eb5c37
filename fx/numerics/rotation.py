"""The block Hadamard transform, which spreads an outlier over its block before the block is rounded."""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ..utils import is_eager
from .formats import Format


def create_hadamard_matrix(size: int, device: torch.device | str = "cpu") -> Tensor:
    """Returns Sylvester's matrix of ±1 in float32. `size` is a power of two."""
    matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix


def _create_rotation(size: int, device: torch.device) -> Tensor:
    return create_hadamard_matrix(size, device) / math.sqrt(size)


_get_cached_rotation = cache(torch.inference_mode(False)(_create_rotation))


def rotate_blocks(tensor: Tensor, fmt: Format, axis: int) -> Tensor:
    """Returns `tensor` in the basis in which `fmt` rounds it. The transform is its own inverse.

    If `fmt.hadamard`, each whole block along `axis` is transformed, in float32. A short last block is unchanged.
    """
    size = fmt.block_size
    if not fmt.hadamard or size is None:
        return tensor
    rows = tensor.float().movedim(axis, -1)
    block_count = rows.shape[-1] // size
    matrix = (_get_cached_rotation if is_eager(tensor) else _create_rotation)(size, tensor.device)
    blocks = rows[..., : block_count * size].unflatten(-1, (block_count, size))
    with torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False):
        rotated = (blocks.contiguous() @ matrix).flatten(-2)  # the order of the sums depends on the strides
    if rows.shape[-1] % size:
        rotated = torch.cat([rotated, rows[..., block_count * size :]], -1)
    return rotated.movedim(-1, axis)


def remove_rotation(fmt: Format) -> Format:
    """Returns the format that rounds the result of `rotate_blocks`."""
    return replace(fmt, hadamard=False) if fmt.hadamard else fmt
