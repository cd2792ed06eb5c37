"""The rules of llama.cpp's block formats, in the order of operations of the `gguf` package.

Values are normalized with the exact qparams, which are then stored as float16.
"""

from ..dtypes import FLOATS, Element
from ..ops import OpsBackend, Value
from .base import Scales, ScalingRule


def _round_half_up_(ops: OpsBackend, x: Value, element: Element) -> Value:
    """Rounds by truncating the unsigned code plus 0.5."""
    if ops.stochastic:
        return ops.round_to_element_(x, element, stochastic=True)
    # Clamping before the addition also keeps a compiler from fusing it with the preceding multiplication.
    x = ops.clip_(x, element.lowest, element.largest)
    x += 0.5 - element.lowest
    x = ops.floor_(x)
    x += element.lowest
    return x


class SignedAbsmaxScaling(ScalingRule):
    """Q4_0: the value with the largest magnitude gets the most negative code, so the scale may be negative."""

    scale_element = FLOATS["fp16"]
    is_packable = True

    def choose_qparams(self, ops: OpsBackend, values: Value, dims: tuple[int, ...], element: Element) -> Scales:
        """Divides the signed absmax by the most negative code."""
        return Scales(ops.divide(ops.compute_signed_absmax(values, dims), element.lowest))

    def quantize(self, ops: OpsBackend, values: Value, scales: Scales, element: Element) -> Value:
        """Rounds ties up."""
        return _round_half_up_(ops, self.normalize(ops, values, scales), element)


class MinOffsetScaling(ScalingRule):
    """Q4_1: a value is code * scale + minimum. `Scales.zero_point` holds that minimum, in the units of the values."""

    symmetric = False
    scale_element = FLOATS["fp16"]

    def choose_qparams(self, ops: OpsBackend, values: Value, dims: tuple[int, ...], element: Element) -> Scales:
        """Maps [min, max] onto the unsigned codes."""
        low, high = ops.amin(values, dims), ops.amax(values, dims)
        return Scales(ops.divide(high * 0.5 - low * 0.5, element.largest / 2), low)  # the full range may overflow

    def quantize(self, ops: OpsBackend, values: Value, scales: Scales, element: Element) -> Value:
        """Subtracts the minimum, and rounds ties up."""
        return _round_half_up_(ops, self.normalize(ops, values - scales.zero_point, scales), element)

    def dequantize_(self, elements: Value, scales: Scales) -> Value:
        """Multiplies by the scale, and adds the minimum."""
        elements *= scales.scale
        elements += scales.zero_point
        return elements


class AbsmaxScaling(ScalingRule):
    """Q8_0: the absmax gets the largest code."""

    scale_element = FLOATS["fp16"]
    is_packable = True

    def choose_qparams(self, ops: OpsBackend, values: Value, dims: tuple[int, ...], element: Element) -> Scales:
        """Divides the absmax by the largest code."""
        return Scales(ops.divide(ops.compute_absmax(values, dims), element.largest))

    def quantize(self, ops: OpsBackend, values: Value, scales: Scales, element: Element) -> Value:
        """Rounds ties away from zero, as C's `roundf` does."""
        x = self.normalize(ops, values, scales)
        if not ops.stochastic:
            magnitudes = ops.abs(x)
            magnitudes += 0.5 - 2.0**-25  # adding 0.5 would round the predecessor of 0.5 up to 1
            x *= 4.0
            x = ops.clip_(x, -1.0, 1.0)  # the sign, wherever the rounded magnitude is not zero
            x *= ops.floor_(magnitudes)
        return ops.round_to_element_(x, element, ops.stochastic)
