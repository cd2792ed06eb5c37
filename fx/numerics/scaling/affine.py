"""Rules that map the range of the values onto the range of the element type, by torchao's formulas."""

import math

from ..dtypes import FLOATS, HALF_PRECISION, Element, Float
from ..ops import OpsBackend, Value
from .base import Scales, ScalingRule


class RangeScaling(ScalingRule):
    """The base of the symmetric and asymmetric rules. A half-precision tensor gets scales in its own dtype.

    Attributes:
        scale_dtype: "bf16" or "fp16" rounds the scales to that type too. "fp32" keeps them in float32 for any tensor.
    """

    is_packable = True
    scale_dtype: str | None = None

    def __init__(self, scale_dtype: str | None = None) -> None:
        if scale_dtype is not None:  # equality compares the instance's attributes
            self.scale_dtype = scale_dtype

    def _compute_scale(self, ops: OpsBackend, half_range: Value, element: Element) -> Value:
        divisor = element.largest if isinstance(element, Float) else (element.largest - element.lowest) / 2
        scale, min_scale = ops.divide(half_range, divisor), FLOATS[self.scale_dtype or "fp32"].smallest_normal
        if self.scale_dtype == "fp32":
            return ops.clip_(scale, min_scale)
        if self.scale_dtype is not None:
            scale = ops.round_to_element_(scale, FLOATS[self.scale_dtype])
        min_scale = max(min_scale, HALF_PRECISION.get(ops.dtype, FLOATS["fp32"]).smallest_normal)
        return ops.clip_(ops.round_to_source_dtype(scale), min_scale)


class SymmetricScaling(RangeScaling):
    """The scale is the absmax over a float type's maximum, or over half of an integer type's range."""

    def choose_qparams(self, ops: OpsBackend, values: Value, dims: tuple[int, ...], element: Element) -> Scales:
        """Chooses the scale from the absmax."""
        return Scales(self._compute_scale(ops, ops.compute_absmax(values, dims), element))

    def choose_static_qparams(self, ops: OpsBackend, low: Value, high: Value, element: Element) -> Scales:
        """Chooses the scale from the bound with the larger magnitude."""
        return Scales(self._compute_scale(ops, ops.maximum(-low, high), element))


class AsymmetricScaling(RangeScaling):
    """A scale and an integer zero point map [min, max], extended to include zero, onto an integer type's range."""

    symmetric = False

    def choose_qparams(self, ops: OpsBackend, values: Value, dims: tuple[int, ...], element: Element) -> Scales:
        """Chooses the qparams from the minimum and maximum."""
        low, high = ops.compute_min_max(values, dims)
        return self.choose_static_qparams(ops, low, high, element)

    def choose_static_qparams(self, ops: OpsBackend, low: Value, high: Value, element: Element) -> Scales:
        """Chooses the qparams that cover [low, high]."""
        half_range = high * 0.5  # the full range may overflow
        half_range -= low * 0.5
        if ops.dtype in HALF_PRECISION:
            half_range = ops.where(high - low < math.inf, ops.round_to_source_dtype(high - low) * 0.5, half_range)
        scale = self._compute_scale(ops, half_range, element)
        zero_point = -ops.round_(ops.round_to_source_dtype(ops.divide(low, scale))) + element.lowest
        return Scales(scale, ops.clip_(zero_point, element.lowest, element.largest))
