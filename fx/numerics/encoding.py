"""A tensor as a format stores it: element codes and qparams."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .blocks import Axis, join_blocks, normalize_axes, split_blocks, unsqueeze_scales
from .dtypes import Integer
from .fake_quantize import prepare_tensor, quantize_prepared
from .formats import Format
from .qparams import dequantize_blocks_
from .rotation import rotate_blocks
from .scaling import Scales, map_scales


@dataclass(frozen=True)
class Encoded:
    """The result of `encode`.

    Attributes:
        codes: In the tensor's shape. Integer elements are int8 (int32 if that is too small), in units of
            `fmt.element.step`. Float elements are float32 values that convert exactly to their storage type.
            With `fmt.hadamard`, they encode the transformed blocks.
        scales: The qparams.
        fmt: The format.
        axis: The axis that blocks run along.
        dtype: The dtype of the tensor.
    """

    codes: Tensor
    scales: Scales
    fmt: Format
    axis: int
    dtype: torch.dtype


def encode(tensor: Tensor, fmt: Format, axis: Axis = -1, *, scales: Scales | None = None) -> Encoded:
    """Returns the codes and qparams of `cast(tensor, fmt, axis, scales=scales)`, with rounding to nearest.

    Integer codes cannot represent NaN, and store zero for it. A scale chosen from such values is NaN itself.
    """
    source, element = torch.atleast_1d(tensor.detach()), fmt.element
    axes = normalize_axes(axis, source.ndim)
    codes, scales = prepare_tensor(rotate_blocks(source, fmt, axes[0]), fmt, axes, scales)
    if element is None:
        codes = codes.to(torch.float32, copy=True)
    elif codes.numel():
        codes, scales = quantize_prepared(codes, replace(fmt, rounding="nearest"), axes, scales)
        if scales.zero_point is not None and fmt.scaling_rule.is_affine:
            codes += scales.zero_point
        if fmt.block_size is not None:
            codes = join_blocks(codes, axes[0], source.shape[axes[0]])
            scales = map_scales(lambda qparam: qparam.squeeze(axes[0] + 1), scales)
    if isinstance(element, Integer):
        code_dtype = torch.int8 if element.largest <= 127 * element.step else torch.int32
        codes = (codes / element.step).nan_to_num_().to(code_dtype)
    return Encoded(codes.reshape(tensor.shape).contiguous(), scales, fmt, axes[0], tensor.dtype)


def decode(encoded: Encoded) -> Tensor:
    """Returns the values of the codes, which are bit-identical to the result of `cast`."""
    fmt, axis = encoded.fmt, encoded.axis
    codes = torch.atleast_1d(encoded.codes)
    elements = split_blocks(codes.to(torch.float32, copy=True), axis, fmt.block_size)
    scales = unsqueeze_scales(encoded.scales, fmt, axis)
    if isinstance(fmt.element, Integer):
        elements.mul_(fmt.element.step)
    if scales.zero_point is not None and fmt.scaling_rule.is_affine:
        elements.sub_(scales.zero_point)
    dtype = torch.float32 if fmt.hadamard else encoded.dtype
    values = dequantize_blocks_(elements, fmt, scales, dtype) if elements.numel() else elements
    if fmt.block_size is not None:
        values = join_blocks(values, axis, codes.shape[axis])
    return rotate_blocks(values, fmt, axis).to(encoded.dtype).reshape(encoded.codes.shape)
