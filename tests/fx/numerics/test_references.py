"""Every format against ml_dtypes or a scalar oracle, bit for bit."""

import math
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from composer_fx.fx.numerics import quantize

from .oracles import (
    DTYPES,
    NUMPY_DTYPES,
    assert_same_bits,
    create_bit_patterns,
    create_edge_case_rows,
    floor_log2,
    map_blocks,
    quantize_affine_block,
    quantize_mx_block,
    round_fixed,
    round_float,
)

parametrize_dtypes = pytest.mark.parametrize("dtype", DTYPES)


def round_with_ml_dtypes(name, value):
    limit = float(ml_dtypes.finfo(NUMPY_DTYPES[name]).max)
    return float(NUMPY_DTYPES[name](np.float32(min(max(value, -limit), limit))))


@parametrize_dtypes
@pytest.mark.parametrize("name", NUMPY_DTYPES)
def test_small_floats_match_ml_dtypes(name, dtype):
    x = create_bit_patterns(dtype)
    limit = float(ml_dtypes.finfo(NUMPY_DTYPES[name]).max)
    saturated = torch.where(x.isfinite(), x.float().clamp(-limit, limit), x.float())
    with np.errstate(invalid="ignore"):
        expected = torch.from_numpy(saturated.numpy().astype(NUMPY_DTYPES[name]).astype(np.float32))
    expected[x.isnan()] = math.nan  # formats with no NaN must not hide one
    top = torch.finfo(dtype).max
    assert_same_bits(quantize(x, name), torch.where(expected.isinf(), expected, expected.clamp(-top, top)).to(dtype))


@given(st.integers(2, 7), st.integers(0, 12), st.integers(-3, 9), st.lists(st.floats(-(2.0**70), 2.0**70, width=32)))
def test_custom_float_matches_scalar_reference(exponent, mantissa, bias, values):
    spec = {"format": "float", "exponent_bits": exponent, "mantissa_bits": mantissa, "bias": bias, "specials": "ieee"}
    largest = (2 - 2.0**-mantissa) * 2.0 ** (2**exponent - 2 - bias)
    values = [*values, *torch.randn(20).tolist()]
    expected = [round_float(value, mantissa, 1 - bias, largest) for value in values]
    assert_same_bits(quantize(torch.tensor(values), spec), torch.tensor(expected))


def test_unsigned_floats_without_subnormals():
    x = torch.tensor([-3.0, 2**-6 * 0.99, 2**-6, 1.03125, 1.09375, 1e9])
    assert quantize(x, "FP[0|4|4,7](FN)").tolist() == [0, 0, 2**-6, 1, 1.125, 496]


@parametrize_dtypes
@pytest.mark.parametrize(
    ("spec", "fraction", "lowest", "highest"),
    [("fixed8.4", 4, -128, 127), ("XP[4,-1](CSN)", -1, -7, 7), ("fixed24.20", 20, -(2**23), 2**23 - 1)],
)
def test_fixed_point(spec, fraction, lowest, highest, dtype):
    x = create_edge_case_rows(dtype, extreme=True)
    expected = map_blocks(x, 1, lambda block: [round_fixed(block[0], fraction, lowest, highest)])
    assert_same_bits(quantize(x, spec), expected)


@parametrize_dtypes
@pytest.mark.parametrize("element", ["fp8_e4m3", "fp8_e5m2", "fp6_e3m2", "fp6_e2m3", "fp4_e2m1"])
def test_microscaling_floats(element, dtype):
    x = create_edge_case_rows(dtype, extreme=True)[:, :53]
    max_exponent = floor_log2(float(ml_dtypes.finfo(NUMPY_DTYPES[element]).max))
    expected = map_blocks(
        x, 32, lambda block: quantize_mx_block(block, max_exponent, partial(round_with_ml_dtypes, element))
    )
    assert_same_bits(quantize(x, f"mx{element}"), expected)


@parametrize_dtypes
@pytest.mark.parametrize(
    ("spec", "bits", "size", "narrow"),
    [("mxint8", 8, 32, True), ("MXINT4_K64", 4, 64, True), ("bfp14", 6, 16, True), ("BFP16A_32", 8, 32, False)],
)
def test_block_floating_point(spec, bits, size, narrow, dtype):
    x = create_edge_case_rows(dtype, extreme=True)[:, :53]
    top = 2 ** (bits - 1)
    element = partial(round_fixed, fraction_bits=bits - 2, lowest_code=narrow - top, highest_code=top - 1)
    assert_same_bits(quantize(x, spec), map_blocks(x, size, lambda block: quantize_mx_block(block, 0, element)))


@parametrize_dtypes
def test_scaled_block_floating_point(dtype):
    def quantize_block(block):
        exact = np.float32(max(map(abs, block))) / np.float32(7)
        if exact < 2**-6:
            return [0.0] * len(block)
        return [round(np.float32(value) / exact) * round_float(float(exact), 4, -6, 496) for value in block]

    x = create_edge_case_rows(dtype)
    assert torch.equal(quantize(x, "SBFP12_16"), map_blocks(x, 16, quantize_block))


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", range(2, 9))
def test_integers(bits, symmetric):
    x = create_edge_case_rows(torch.float32)[:, :53]
    spec, quantize_block = (
        {"format": f"int{bits}", "symmetric": symmetric},
        partial(quantize_affine_block, bits=bits, symmetric=symmetric),
    )
    assert_same_bits(quantize(x, {**spec, "group_size": 16}), map_blocks(x, 16, quantize_block))
    assert_same_bits(quantize(x, {**spec, "granularity": "token"}), map_blocks(x, 53, quantize_block))
    per_channel = quantize(x, {**spec, "granularity": "channel"}, role="activation")
    assert_same_bits(per_channel, map_blocks(x.t(), len(x), quantize_block).t())
    whole = map_blocks(x.reshape(1, -1), x.numel(), quantize_block).view(x.shape)
    assert_same_bits(quantize(x, {**spec, "granularity": "tensor"}), whole)


@parametrize_dtypes
def test_nvfp4(dtype):
    x = create_edge_case_rows(dtype)
    outer = np.float32(x.abs().max().item()) / np.float32(448 * 6)

    def quantize_block(block):
        inner = np.float32(
            round_with_ml_dtypes("fp8_e4m3", max(np.float32(max(map(abs, block))) / np.float32(6) / outer, 2**-6))
        )
        inverse = np.float32(1) / outer / inner
        return [
            float(np.float32(round_with_ml_dtypes("fp4_e2m1", np.float32(v) * inverse)) * (outer * inner))
            for v in block
        ]

    assert_same_bits(quantize(x, "nvfp4"), map_blocks(x, 16, quantize_block))


def test_scaled_fp8():
    x = create_edge_case_rows(torch.float32)[:20]
    scale = x.abs().amax(1, keepdim=True) / 448
    expected = (x * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    assert_same_bits(quantize(x, {"format": "fp8_e4m3", "granularity": "token"}), expected)
