"""Rules for block formats, whose scales have a low-precision type of their own."""

import math
from dataclasses import dataclass
from typing import Literal

from ..dtypes import FLOAT32_SMALLEST_NORMAL, FLOATS, Element, Float
from ..ops import OpsBackend, Value
from .base import Scales, ScalingRule

_MIN_E8M0 = 2.0**-127


class PowerOfTwoScaling(ScalingRule):
    """The rule of the OCP Microscaling specification: 2**(floor(log2(absmax)) - max_exponent), stored as E8M0."""

    is_packable = True

    def choose_qparams(self, ops: OpsBackend, values: Value, dims: tuple[int, ...], element: Element) -> Scales:
        """Chooses the scale from the exponent of the absmax. Infinity counts as 2**128."""
        scale = ops.floor_to_power_of_two(ops.compute_absmax(values, dims))
        scale *= 2.0**-element.max_exponent
        max_scale = 2.0 ** (128 - element.max_exponent) if element.max_exponent > 0 else None
        return Scales(ops.clip_(scale, _MIN_E8M0, max_scale))

    def can_overflow(self, element: Element) -> bool:
        """With a symmetric element type, no result has a larger exponent than the absmax."""
        return -element.lowest > element.largest


class EvenPowerOfTwoScaling(PowerOfTwoScaling):
    """The OCP rule, applied after rounding the absmax to the element type's mantissa width, with ties rounded up."""

    def choose_qparams(self, ops: OpsBackend, values: Value, dims: tuple[int, ...], element: Element) -> Scales:
        """Doubles the OCP scale if the absmax rounds up to the next power of two."""
        assert isinstance(element, Float)
        absmax = ops.compute_absmax(values, dims)
        power = ops.floor_to_power_of_two(absmax)
        scale = power * 2.0**-element.max_exponent
        threshold = power * (2 - 2.0 ** -(element.mantissa_bits + 1))
        return Scales(ops.clip_(ops.where(absmax < threshold, scale, scale * 2.0), _MIN_E8M0))

    def can_overflow(self, element: Element) -> bool:
        """The absmax may round up to the next exponent."""
        return True


class CeilPowerOfTwoScaling(PowerOfTwoScaling):
    """The rule 2**ceil(log2(absmax / largest)), under which no element saturates."""

    def choose_qparams(self, ops: OpsBackend, values: Value, dims: tuple[int, ...], element: Element) -> Scales:
        """Rounds the exact scale up to a power of two."""
        exact_scale = ops.divide(ops.compute_absmax(values, dims), element.largest)
        scale = ops.clip_(ops.floor_to_power_of_two(exact_scale), _MIN_E8M0)
        # torchao's float32 log2 rounds to an integer just above a power of two. This sum does so on every backend.
        exponent = ops.round_(ops.log2(scale))
        logarithm = exponent + (ops.divide(exact_scale, scale) - 1.0) * math.log2(math.e)
        return Scales(ops.where(exponent < logarithm, scale * 2.0, scale))

    def can_overflow(self, element: Element) -> bool:
        """The absmax may round up to the next exponent."""
        return True


MX_SCALE_RULES = {"floor": PowerOfTwoScaling(), "even": EvenPowerOfTwoScaling(), "rceil": CeilPowerOfTwoScaling()}


@dataclass(frozen=True)
class ScaledBlockScaling(ScalingRule):
    """Scaled block floating point: values are divided by the exact scale, which is then stored as `scale_element`."""

    scale_element: Float | None

    def choose_qparams(self, ops: OpsBackend, values: Value, dims: tuple[int, ...], element: Element) -> Scales:
        """Maps the absmax to the element type's maximum."""
        return Scales(ops.divide(ops.compute_absmax(values, dims), element.largest))

    def normalize(self, ops: OpsBackend, values: Value, scales: Scales) -> Value:
        """Divides by the scale."""
        return ops.divide_input(values, ops.clip(scales.scale, FLOAT32_SMALLEST_NORMAL))


@dataclass(frozen=True)
class TwoLevelScaling(ScalingRule):
    """NVFP4's rule: E4M3 block scales, relative to a float32 scale per tensor or per row unless that is None."""

    tensor_scale: Literal["tensor", "row"] | None = "tensor"
    scale_element = FLOATS["fp8_e4m3"]
    is_packable = True

    def choose_qparams(self, ops: OpsBackend, values: Value, dims: tuple[int, ...], element: Element) -> Scales:
        """Returns the block scale before its division by the tensor scale and its rounding."""
        return Scales(ops.divide(ops.compute_absmax(values, dims), element.largest))

    def choose_static_qparams(self, ops: OpsBackend, low: Value, high: Value, element: Element) -> Scales:
        """Chooses the tensor scale, so that the block with the absmax gets the maximum block scale."""
        assert self.scale_element is not None
        tensor_scale = ops.divide(ops.maximum(-low, high), self.scale_element.largest * element.largest)
        # The lower bound keeps the reciprocal of the product of both scales finite, also for a tensor of zeros.
        return Scales(tensor_scale=ops.clip_(tensor_scale, 2.0**-120))

    def normalize(self, ops: OpsBackend, values: Value, scales: Scales) -> Value:
        """Multiplies by the reciprocal of both scales, in torchao's order of operations."""
        if scales.tensor_scale is None:
            return super().normalize(ops, values, scales)
        return ops.multiply_input(values, ops.divide(ops.reciprocal(scales.tensor_scale), scales.scale))

    def quantize_dynamic(
        self, ops: OpsBackend, values: Value, dims: tuple[int, ...], element: Element, tensor_scale: Value | None
    ) -> tuple[Value, Scales]:
        """Rounds the block scales first, and quantizes with the rounded ones."""
        assert self.scale_element is not None
        scale = self.choose_qparams(ops, values, dims, element).scale
        if tensor_scale is not None:
            scale = ops.divide(scale, tensor_scale)
        scale = ops.round_to_element_(ops.clip_(scale, self.scale_element.smallest_normal), self.scale_element)
        scales = Scales(scale, None, tensor_scale)
        return self.quantize(ops, values, scales, element), scales
