"""The data types of single elements: integers, fixed-point numbers and binary floats."""

from dataclasses import dataclass
from typing import Literal

import torch

FLOAT32_MAX = torch.finfo(torch.float32).max
FLOAT32_SMALLEST_NORMAL = torch.finfo(torch.float32).smallest_normal


@dataclass(frozen=True)
class Integer:
    """An integer or fixed-point element type.

    Attributes:
        bits: The total bit width.
        fraction_bits: The number of bits after the binary point.
        narrow: Whether the most negative code is unused, so that the range is symmetric.
        signed: Whether the codes are in two's complement, or start at zero.
    """

    bits: int
    fraction_bits: int = 0
    narrow: bool = False
    signed: bool = True

    @property
    def step(self) -> float:
        """The distance between adjacent values."""
        return 2.0**-self.fraction_bits

    @property
    def largest(self) -> float:
        """The maximum value."""
        return (2 ** (self.bits - self.signed) - 1) * self.step

    @property
    def lowest(self) -> float:
        """The minimum value."""
        if not self.signed:
            return 0.0
        return -self.largest if self.narrow else -self.largest - self.step

    @property
    def max_exponent(self) -> int:
        """The floor of log2(`largest`)."""
        return self.bits - self.signed - 1 - self.fraction_bits


@dataclass(frozen=True)
class Float:
    """A binary floating-point element type.

    Attributes:
        exponent_bits: The width of the exponent.
        mantissa_bits: The width of the mantissa, without the implicit bit.
        bias: The exponent bias.
        specials: What the maximum exponent encodes: infinity and NaN ("ieee"), numbers and one NaN code as in FP8
            E4M3 ("nan"), or only numbers ("none").
        subnormals: Whether subnormal values are representable, or flushed to zero.
        signed: Whether there is a sign bit.
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Literal["ieee", "nan", "none"] = "ieee"
    subnormals: bool = True
    signed: bool = True

    @property
    def bits(self) -> int:
        """The total bit width."""
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def max_exponent(self) -> int:
        """The floor of log2(`largest`)."""
        is_reserved = self.specials == "ieee" or (self.specials == "nan" and self.mantissa_bits == 0)
        return 2**self.exponent_bits - 1 - self.bias - is_reserved

    @property
    def largest(self) -> float:
        """The maximum finite value."""
        ulp_count = 2 if self.specials == "nan" and self.mantissa_bits else 1
        return (2 - ulp_count * 2.0**-self.mantissa_bits) * 2.0**self.max_exponent

    @property
    def lowest(self) -> float:
        """The minimum finite value."""
        return -self.largest if self.signed else 0.0

    @property
    def smallest_normal(self) -> float:
        """The minimum positive normal value."""
        return 2.0 ** (1 - self.bias)

    @property
    def step(self) -> float:
        """The distance between adjacent subnormal values, of which every value is a multiple."""
        return self.smallest_normal * 2.0**-self.mantissa_bits


Element = Integer | Float

FLOATS = {
    "fp32": Float(8, 23, 127),
    "bf16": Float(8, 7, 127),
    "fp16": Float(5, 10, 15),
    "fp8_e5m2": Float(5, 2, 15),
    "fp8_e4m3": Float(4, 3, 7, "nan"),
    "fp6_e3m2": Float(3, 2, 3, "none"),
    "fp6_e2m3": Float(2, 3, 1, "none"),
    "fp4_e2m1": Float(2, 1, 1, "none"),
}
HALF_PRECISION = {torch.bfloat16: FLOATS["bf16"], torch.float16: FLOATS["fp16"]}
