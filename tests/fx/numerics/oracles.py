"""Scalar references, written from the formats' definitions, and inputs that are hard to round."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
NUMPY_DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "e3m4": ml_dtypes.float8_e3m4,
    "fp6_e3m2": ml_dtypes.float6_e3m2fn,
    "fp6_e2m3": ml_dtypes.float6_e2m3fn,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
}
FORMAT_SPECS = [
    "int8",
    "int4",
    {"format": "int3", "granularity": "token"},
    {"format": "int6", "granularity": "tensor", "symmetric": False},
    {"format": "int2", "group_size": 8, "symmetric": False},
    {"format": "int8", "granularity": "column"},
    {"format": "fp8_e4m3", "granularity": "token"},
    {"format": "int4", "sparsity": "2:4"},
    {"sparsity": 0.5},
    "fixed8.4",
    "bf16",
    "fp8_e4m3",
    "mxfp8_e5m2",
    "mxfp4",
    {"format": "mxfp4", "scale_rule": "even"},
    {"format": "mxfp8_e4m3", "scale_rule": "rceil"},
    "mxint8",
    "nvfp4",
    "q4_0",
    "q4_1",
    "q8_0",
    "bfp12a_16",
    "sbfp12_16",
]


def assert_same_bits(actual, expected):
    """Equal down to the sign of zero. Any NaN equals any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    same = ((actual == expected) & (actual.signbit() == expected.signbit())) | (actual.isnan() & expected.isnan())
    assert same.all(), f"{int((~same).sum())} differ: {actual[~same][:5].tolist()} != {expected[~same][:5].tolist()}"


def create_bit_patterns(dtype):
    """All 16-bit patterns; for float32, all of bfloat16's and float16's with both neighbours, and float16's ties."""
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    if dtype != torch.float32:
        return patterns.view(dtype)
    bits = torch.cat([patterns.view(half).float() for half in DTYPES[1:]]).view(torch.int32)
    return torch.cat([bits + offset for offset in (0, 1, -1, 2**12, 2**15)]).view(torch.float32)


def create_edge_case_rows(dtype, extreme=False):
    """Finite rows of 64: noise, ties, zeros, and maxima next to a power of two. `extreme` spans the dtype's range."""
    info = torch.finfo(dtype)
    edges = torch.rand(6, 64) * 2 - 1
    edges[:, ::16] = torch.tensor([1, -1, 1 - info.eps / 2, -1 + info.eps / 2, 1 + info.eps, 1.75])[:, None]
    ties = torch.cat([torch.randint(-top, top + 1, (2, 64)) / 2 for top in (12, 15, 255)])
    ties[:, ::16] = torch.tensor([6, -6, 7.5, -7.5, 127.5, -127.5])[:, None]
    spread = torch.randn(3, 64) * torch.exp2(torch.randint(-20, 1, (3, 64)))
    rows = torch.cat([torch.randn(6, 64), torch.rand(1, 64), -torch.rand(1, 64), edges, ties, spread])
    rows = torch.cat([rows, rows * 2.0**-9, torch.zeros(1, 64), -torch.zeros(1, 64)])
    if extreme:
        unit = edges.double().clamp(-1, 1)
        factors = (info.max, info.smallest_normal * 8, info.smallest_normal, info.smallest_normal * info.eps * 4)
        rows = torch.cat([rows, *(unit * factor for factor in factors)])
    return rows.to(dtype)


def create_scale_boundary_rows(largest, dtype):
    """Rows of 64 whose absmax is within 16 ulps of a value at which some MX scale rule changes the exponent."""
    thresholds = torch.tensor([1, 1.75, 1.875, 1.9375, largest])[:, None] * 2.0 ** torch.arange(-20, 12)
    bits = thresholds.to(dtype).view(torch.int32 if dtype == torch.float32 else torch.int16).view(-1, 1)
    absmax = (bits + torch.arange(-16, 17, dtype=bits.dtype)).view(dtype).view(-1, 1)
    rows = torch.rand(len(absmax), 64) * 2 - 1
    rows[:, ::32] = 1
    return rows.to(dtype) * absmax


def floor_log2(value):
    return math.frexp(value)[1] - 1


def round_float(value, mantissa_bits, min_exponent, largest):
    """Exact round-half-even of a finite number to a float type, saturating."""
    step = Fraction(2) ** (max(floor_log2(value), min_exponent) - mantissa_bits)
    return math.copysign(min(float(round(abs(Fraction(value)) / step) * step), largest), value)


def round_fixed(value, fraction_bits, lowest_code, highest_code):
    return min(max(round(value * 2.0**fraction_bits), lowest_code), highest_code) / 2.0**fraction_bits


def quantize_mx_block(block, max_exponent, round_element):
    """Section 6.3 of the OCP Microscaling specification, with the scale held to what E8M0 can store."""
    largest = max(map(abs, block))
    scale = 2.0 ** max(floor_log2(largest) - max_exponent if largest else -127, -127)
    return [round_element(value / scale) * scale for value in block]


def quantize_affine_block(block, bits, symmetric):
    """Integer quantization in float32 arithmetic, as torchao defines it."""
    f32, lowest, highest = np.float32, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    low, high = f32(min(*block, 0)), f32(max(*block, 0))
    scale = max(-low, high) / f32((highest - lowest) / 2) if symmetric else (high - low) / f32(highest - lowest)
    scale = max(scale, np.finfo(f32).smallest_normal)
    zero = 0 if symmetric else min(max(lowest - round(low / scale), lowest), highest)
    codes = [min(max(round(f32(value) * (f32(1) / scale)) + zero, lowest), highest) for value in block]
    return [float(f32(code - zero) * scale) for code in codes]


def map_blocks(tensor, size, function):
    rows = [
        [value for start in range(0, len(row), size) for value in function(row[start : start + size])]
        for row in tensor.tolist()
    ]
    limit = torch.finfo(tensor.dtype).max
    return torch.tensor(rows, dtype=torch.float64).clamp(-limit, limit).to(tensor.dtype)
