"""The integer cast of a single row on a CPU, such as the activations of one generated token.

The general cast is about 25 torch ops, whose dispatch is all that such a row costs. This one computes the qparams of
`RangeScaling` on float32 scalars, and gives the same bits.
"""

import numpy as np
import torch
from torch import Tensor

from ..utils import is_eager
from .dtypes import Integer
from .formats import Format
from .scaling import AsymmetricScaling, SymmetricScaling

_ZERO, _HALF, _ONE = np.float32([0, 0.5, 1])
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-30, 1e30  # between them, no scale is clamped and no value overflows


def supports_single_row_cast(fmt: Format) -> bool:
    """Returns whether `fmt` has integer elements, and a dynamic float32 scale per row."""
    rule, element = fmt.scaling_rule, fmt.element
    if type(rule) not in (SymmetricScaling, AsymmetricScaling) or not isinstance(element, Integer):
        return False
    is_dynamic = fmt.granularity == "row" and fmt.sparsity is None and not fmt.is_static
    return is_dynamic and not element.fraction_bits and getattr(rule, "scale_dtype", None) in (None, "fp32")


def cast_single_row(tensor: Tensor, fmt: Format) -> Tensor | None:
    """Returns `cast(tensor, fmt)` for a format of `supports_single_row_cast`, or None if `tensor` is not eligible."""
    if not (tensor.is_cpu and is_eager(tensor) and tensor.dtype is torch.float32) or tensor.requires_grad:
        return None
    if tensor.is_nested or not (shape := tensor.shape) or not 0 < shape[-1] == tensor.numel():
        return None
    values = tensor.numpy()
    low, high = min(np.minimum.reduce(values, None), _ZERO), max(np.maximum.reduce(values, None), _ZERO)
    if not _MIN_MAGNITUDE < (absmax := max(-low, high)) < _MAX_MAGNITUDE:  # also for NaN
        return None
    lowest, largest = fmt.element.lowest, fmt.element.largest  # pyright: ignore[reportOptionalMemberAccess]
    is_symmetric = fmt.scaling_rule.symmetric
    scale = (absmax if is_symmetric else high * _HALF - low * _HALF) / np.float32((largest - lowest) / 2)
    zero_point = 0 if is_symmetric else min(max(lowest - round(float(low / scale)), lowest), largest)
    result = values * (_ONE / scale)
    np.rint(result, out=result)
    np.maximum(result, lowest - zero_point, out=result)
    np.minimum(result, largest - zero_point, out=result)
    result *= scale
    result += _ZERO  # integers have no negative zero
    return torch.from_numpy(result)
