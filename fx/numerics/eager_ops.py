"""The backend for training: in-place ops and bit manipulation, with the same results as `OpsBackend`."""

from typing import Any

import torch
from torch import Tensor

from .dtypes import HALF_PRECISION, Float, Integer
from .formats import Format
from .ops import OpsBackend
from .scratch import get_scratch_buffer

_EXPONENT_MASK = 0x7F800000


def _mask_exponent(values: Tensor, out: Tensor | None = None) -> Tensor:
    """Clears the sign and mantissa bits, which gives 0 for a subnormal, and infinity for infinity and NaN."""
    return torch.bitwise_and(values.view(torch.int32), _EXPONENT_MASK, out=out).view(torch.float32)


def _needs_float64_division(x: Tensor) -> bool:
    """Triton's float32 division is approximate. A float64 quotient rounds to the correct float32 one."""
    return x.is_cuda and torch.compiler.is_compiling()


class EagerOps(OpsBackend):
    """The operations of one cast, which also run under torch.compile.

    Args:
        fmt: The format of the cast.
        dtype: The dtype of the tensor before its conversion to float32.
        out: Float32 memory in the shape of the tensor's blocks, for temporaries and then for the result.
    """

    def __init__(self, fmt: Format, dtype: torch.dtype = torch.float32, out: Tensor | None = None) -> None:
        self.fmt, self.dtype, self.out = fmt, dtype, out
        self.stochastic = fmt.rounding == "stochastic"

    def reciprocal(self, x: Tensor) -> Tensor:
        """Returns the correctly rounded reciprocal."""
        return x.double().reciprocal().float() if _needs_float64_division(x) else x.reciprocal()

    def clip_(self, x: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
        """Clamps in place."""
        return x.clamp_(low, high)

    def floor_(self, x: Tensor) -> Tensor:
        """Rounds down in place."""
        return x.floor_()

    def round_(self, x: Tensor, stochastic: bool = False) -> Tensor:
        """Rounds in place."""
        if not stochastic:
            return x.round_()
        # floor(x + noise) would round the sum, and so occasionally change a value that is already an integer.
        floor = x.floor()
        return x.sub_(floor).gt_(torch.rand(x.shape, dtype=x.dtype, device=x.device)).add_(floor)

    def divide(self, x: Tensor, divisor: Any) -> Tensor:
        """Divides exactly: a block's absmax often scales to a rounding tie, which the scale's last bit decides."""
        if isinstance(divisor, Tensor):
            return (x / divisor.double()).float() if _needs_float64_division(x) else x / divisor
        if x.is_cuda or torch.compiler.is_compiling():  # both multiply by the reciprocal of a constant
            return (x.double() / divisor).float()
        return x / divisor

    def copy(self, x: Tensor) -> Tensor:
        """Clones."""
        return x.clone()

    def copy_input(self, values: Tensor) -> Tensor:
        """Copies into `out`."""
        return values.clone() if self.out is None else self.out.copy_(values)

    def multiply_input(self, values: Tensor, factor: Tensor) -> Tensor:
        """Multiplies into `out`."""
        return torch.mul(values, factor, out=self.out)

    def divide_input(self, values: Tensor, divisor: Tensor) -> Tensor:
        """Divides into `out`."""
        return self.divide(values, divisor) if self.out is None else torch.div(values, divisor, out=self.out)

    def compute_absmax(self, x: Tensor, dims: tuple[int, ...]) -> Tensor:
        """Reduces short blocks as integers, which is faster. Magnitudes sort as their bits do, with NaN last."""
        if self.fmt.block_size is None:
            return super().compute_absmax(x, dims)
        out = self.out if self.out is not None and self.out.shape == x.shape else None
        return torch.abs(x, out=out).view(torch.int32).amax(dims, keepdim=True).view(torch.float32)

    def floor_to_power_of_two(self, magnitudes: Tensor) -> Tensor:
        """Masks the exponent. The minimum only restores NaN."""
        return torch.minimum(_mask_exponent(magnitudes), magnitudes)

    def round_to_source_dtype(self, x: Tensor) -> Tensor:
        """Converts to `dtype` and back, except under Inductor, which removes that pair of conversions."""
        if self.dtype not in HALF_PRECISION or torch.compiler.is_compiling():
            return super().round_to_source_dtype(x)
        return torch.where(x.abs() <= torch.finfo(self.dtype).max, x.to(self.dtype).float(), x)

    def _round_to_integer_(self, x: Tensor, element: Integer, stochastic: bool, zero_point: Tensor | None) -> Tensor:
        x = super()._round_to_integer_(x, element, stochastic, zero_point)
        return x.add_(0.0) if self.fmt.exact_zeros and zero_point is None else x  # integers have no negative zero

    def _round_mantissa_(self, x: Tensor, implicit_bit: Tensor, element: Float, stochastic: bool) -> Tensor:
        is_eligible = element.bits <= 16 and element.max_exponent < 100
        if self.fmt.exact_zeros or stochastic or torch.compiler.is_compiling() or not is_eligible:
            return super()._round_mantissa_(x, implicit_bit, element, stochastic)
        # At this magnitude the ulp of float32 equals the ulp of the element type, so the addition rounds.
        magic_number = 1.5 * 2.0 ** (23 - element.mantissa_bits)
        return x.add_(implicit_bit, alpha=magic_number).sub_(implicit_bit, alpha=magic_number)

    def _flush_to_zero_(self, x: Tensor, threshold: float) -> Tensor:
        return x.mul_(x.abs().ge_(threshold))

    def _get_implicit_bit(self, x: Tensor, element: Float) -> Tensor:
        return _mask_exponent(x, get_scratch_buffer(x)).clamp_(min=element.smallest_normal)
