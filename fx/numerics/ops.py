"""The operations in which the quantization formulas are written, so that training and export share them."""

from typing import Any

import torch
import torch.nn.functional as F

from .dtypes import FLOAT32_MAX, FLOAT32_SMALLEST_NORMAL, HALF_PRECISION, Element, Float, Integer

Value = Any  # a float32 tensor or ONNX value: both support `-x`, and `+ - * / <` with a Value on the left


class OpsBackend:
    """Float32 operations beyond Python's operators, in torch ops that every exporter supports.

    The ONNX exporter overrides the primitives to build nodes, and `EagerOps` overrides derived operations with faster
    equivalents. A method whose name ends in an underscore may overwrite its first argument. Reductions keep `dims`
    with length 1.

    Attributes:
        dtype: The dtype that the quantized tensor had before its conversion to float32.
        stochastic: Whether elements are rounded stochastically, and not to nearest.
    """

    dtype = torch.float32
    stochastic = False

    abs: Any = staticmethod(torch.abs)
    round: Any = staticmethod(torch.round)
    floor: Any = staticmethod(torch.floor)
    log2: Any = staticmethod(torch.log2)
    maximum: Any = staticmethod(torch.maximum)
    where: Any = staticmethod(torch.where)
    reciprocal: Any = staticmethod(torch.reciprocal)

    def exp2(self, x: Value) -> Value:
        """Returns 2**x."""
        return torch.pow(2.0, x)

    def clip(self, x: Value, low: float | None = None, high: float | None = None) -> Value:
        """Clamps `x` to [low, high], and propagates NaN."""
        return x.clamp(low, high)

    def amax(self, x: Value, dims: tuple[int, ...]) -> Value:
        """Returns the maximum over `dims`."""
        return x.amax(dims, keepdim=True)

    def amin(self, x: Value, dims: tuple[int, ...]) -> Value:
        """Returns the minimum over `dims`."""
        return x.amin(dims, keepdim=True)

    def mean(self, x: Value, dims: tuple[int, ...]) -> Value:
        """Returns the mean over `dims`."""
        return x.mean(dims, keepdim=True)

    def compute_signed_absmax(self, x: Value, dims: tuple[int, ...]) -> Value:
        """Returns the first value with the maximum magnitude along the single dimension in `dims`."""
        return x.gather(dims[0], x.abs().argmax(dims[0], keepdim=True))

    def split(self, x: Value, axis: int, size: int) -> Value:
        """Splits `axis` into (block count, `size`), and pads the last block with zeros."""
        length = x.shape[axis]
        size = max(1, min(size, length)) if type(length) is int else size
        block_count = (length + (size - 1)) // size
        padded = F.pad(x, (0, 0) * (x.ndim - 1 - axis) + (0, block_count * size - length))
        return padded.reshape(*x.shape[:axis], block_count, size, *x.shape[axis + 1 :])

    def join(self, blocks: Value, like: Value, axis: int) -> Value:
        """Inverts `split`, which was applied to `like`."""
        return blocks.flatten(axis, axis + 1).index_select(axis, torch.arange(like.shape[axis], device=like.device))

    def clip_(self, x: Value, low: float | None = None, high: float | None = None) -> Value:
        """Clamps `x` to [low, high]."""
        return self.clip(x, low, high)

    def floor_(self, x: Value) -> Value:
        """Rounds `x` down to an integer."""
        return self.floor(x)

    def round_(self, x: Value, stochastic: bool = False) -> Value:
        """Rounds `x` to an integer, with ties to even."""
        return self.round(x)

    def divide(self, x: Value, divisor: Value | float) -> Value:
        """Returns the correctly rounded quotient, which `/` does not guarantee on a GPU."""
        return x / divisor

    def copy(self, x: Value) -> Value:
        """Returns a copy that may be overwritten."""
        return x * 1.0

    def copy_input(self, values: Value) -> Value:
        """Like `multiply_input`, for a copy."""
        return self.copy(values)

    def multiply_input(self, values: Value, factor: Value) -> Value:
        """Multiplies the tensor being quantized. Call it once: the result may be stored in the output buffer."""
        return values * factor

    def divide_input(self, values: Value, divisor: Value) -> Value:
        """Like `multiply_input`, for a correctly rounded division."""
        return values / divisor

    def compute_min_max(self, x: Value, dims: tuple[int, ...]) -> tuple[Value, Value]:
        """Returns the minimum and maximum over `dims`, extended to include zero."""
        if not dims:
            return self.clip(x, high=0.0), self.clip(x, 0.0)
        # On a CPU, `aminmax` along an axis is not vectorized, and takes 20 times as long as two reductions.
        return self.clip_(self.amin(x, dims), high=0.0), self.clip_(self.amax(x, dims), 0.0)

    def compute_absmax(self, x: Value, dims: tuple[int, ...]) -> Value:
        """Returns the maximum magnitude over `dims`."""
        return self.maximum(-self.amin(x, dims), self.amax(x, dims)) if dims else self.abs(x)

    def floor_to_power_of_two(self, magnitudes: Value) -> Value:
        """Returns the largest power of two not above each magnitude, and 0 for a subnormal magnitude."""
        power = self._estimate_power_of_two(self.clip(magnitudes, FLOAT32_SMALLEST_NORMAL))
        power = self.where(magnitudes < power, power * 0.5, power)  # the logarithm may have been rounded either way
        power = self.where(magnitudes * 0.5 < power, power, power * 2.0)
        return self.where(magnitudes < FLOAT32_SMALLEST_NORMAL, magnitudes * 0.0, power)

    def round_to_source_dtype(self, x: Value) -> Value:
        """Rounds `x` as arithmetic in `dtype` would, but keeps a value that would overflow."""
        element = HALF_PRECISION.get(self.dtype)
        if element is None:
            return x
        return self.where(self.abs(x) < element.largest, self.round_to_element_(self.copy(x), element), x)

    def round_to_element_(
        self, x: Value, element: Element, stochastic: bool = False, zero_point: Value | None = None
    ) -> Value:
        """Rounds `x` to a value that `element` represents. It saturates, and propagates NaN.

        Args:
            x: The values to round.
            element: The element type.
            stochastic: Whether to round stochastically, and not to nearest with ties to even.
            zero_point: Shifts an integer type's range. It is not added to the result.
        """
        if isinstance(element, Integer):
            return self._round_to_integer_(x, element, stochastic, zero_point)
        x = self.clip_(x, element.lowest, element.largest)
        if not element.subnormals:
            x = self._flush_to_zero_(x, element.smallest_normal)
        return self._round_mantissa_(x, self._get_implicit_bit(x, element), element, stochastic)

    def convert_to_element(self, x: Value, output: Value, element: Element, stochastic: bool = False) -> Value:
        """Rounds `output`, a copy of `x`, to `element`. Infinity stays, or becomes NaN, if the type encodes that."""
        output = self.round_to_element_(output, element, stochastic)
        if isinstance(element, Float) and element.specials != "none":
            # The difference is +0 for a finite value, and subtracting +0 preserves the sign of a zero.
            difference = self.clip(x, -FLOAT32_MAX, FLOAT32_MAX) if element.specials == "ieee" else self.copy(x)
            difference -= x
            output -= difference
        return output

    def _round_to_integer_(self, x: Value, element: Integer, stochastic: bool, zero_point: Value | None) -> Value:
        if element.fraction_bits:
            x *= 1 / element.step
        x = self.round_(x, stochastic)
        if element.fraction_bits:
            x *= element.step
        if zero_point is None:
            return self.clip_(x, element.lowest, element.largest)
        x += zero_point
        x = self.clip_(x, element.lowest, element.largest)
        x -= zero_point
        return x

    def _round_mantissa_(self, x: Value, implicit_bit: Value, element: Float, stochastic: bool) -> Value:
        step_count = 2.0**element.mantissa_bits
        has_subnormal_step = element.step < FLOAT32_SMALLEST_NORMAL  # which the hardware may flush to zero
        if not has_subnormal_step:
            implicit_bit *= 1 / step_count
        x /= implicit_bit
        if has_subnormal_step:
            x *= step_count
        x = self.round_(x, stochastic)
        if has_subnormal_step:
            x *= 1 / step_count
        x *= implicit_bit
        return x

    def _flush_to_zero_(self, x: Value, threshold: float) -> Value:
        return self.where(self.abs(x) < threshold, x * 0.0, x)

    def _get_implicit_bit(self, x: Value, element: Float) -> Value:
        """Returns the value of the implicit mantissa bit of `x` in `element`."""
        magnitudes = self.clip(self.abs(x), element.smallest_normal)
        # Near a power of two, a short mantissa rounds to the same value under either exponent.
        is_short = element.mantissa_bits <= 10
        return self._estimate_power_of_two(magnitudes) if is_short else self.floor_to_power_of_two(magnitudes)

    def _estimate_power_of_two(self, magnitudes: Value) -> Value:
        return self.exp2(self.clip(self.floor(self.log2(magnitudes)), high=127.0))
