"""Integers, Microscaling and NVFP4 against torchao, bit for bit."""

import math

import pytest
import torch

from composer_fx.fx.numerics import encode, parse_format, quantize

from .oracles import DTYPES, assert_same_bits, create_edge_case_rows, create_scale_boundary_rows

pytest.importorskip("torchao", minversion="0.18", reason="torchao 0.18 needs a newer torch than the pinned one")

from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization.qat import IntxFakeQuantizeConfig, IntxFakeQuantizer


def append_non_finite_rows(x):
    rows = x[:3].clone()
    rows[:, 5] = torch.tensor([math.inf, -math.inf, math.nan])
    return torch.cat([x, rows])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "role", "options"),
    [
        ("int8", "weight", {"granularity": "per_channel"}),
        ("int6", "weight", {"granularity": "per_channel"}),
        ("int4", "weight", {"group_size": 32}),
        ("int2", "weight", {"group_size": 32}),
        ("int8", "activation", {"granularity": "per_token", "is_symmetric": False}),
        ("int4", "activation", {"granularity": "per_token", "is_symmetric": False}),
    ],
)
def test_default_integer_formats(name, role, options, dtype):
    x = torch.cat(
        [create_edge_case_rows(dtype), torch.randn(500, 64).to(dtype), create_edge_case_rows(dtype, extreme=True)[-18:]]
    )
    x = append_non_finite_rows(x)
    expected = IntxFakeQuantizer(IntxFakeQuantizeConfig(getattr(torch, name), **options))(x)
    actual = quantize(x, name, role=role)
    assert_same_bits(actual[:-3], expected[:-3])
    assert torch.equal(actual.isfinite(), expected.isfinite())


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("scale_rule", ["floor", "even", "rceil"])
@pytest.mark.parametrize(
    ("name", "element"),
    [
        ("mxfp8_e4m3", torch.float8_e4m3fn),
        ("mxfp8_e5m2", torch.float8_e5m2),
        ("mxfp6_e3m2", "fp6_e3m2"),
        ("mxfp6_e2m3", "fp6_e2m3"),
        ("mxfp4", getattr(torch, "float4_e2m1fn_x2", None)),
    ],
)
def test_microscaling(name, element, scale_rule, dtype):
    fmt = parse_format({"format": name, "scale_rule": scale_rule})
    x = torch.cat([create_edge_case_rows(dtype), create_scale_boundary_rows(fmt.element.largest, dtype)])
    x = append_non_finite_rows(x) if scale_rule == "floor" else x
    reference = MXTensor.to_mx(x, element, 32, ScaleCalculationMode(scale_rule))
    assert_same_bits(quantize(x, fmt), reference.dequantize(torch.float32).to(dtype))
    assert_same_bits(encode(x, fmt).scales.scale, reference.scale.float().view(len(x), 2))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("two_level", [True, False])
def test_nvfp4(two_level, dtype):
    x = torch.cat([create_edge_case_rows(dtype), torch.randn(500, 64).to(dtype)])
    outer = per_tensor_amax_to_scale(x.abs().max()) if two_level else None
    expected = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=outer).dequantize(dtype)
    assert_same_bits(quantize(x, {"format": "nvfp4", "tensor_scale": two_level}), expected)
