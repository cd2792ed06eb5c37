import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from composer_fx.fx.numerics import (
    PackedSavedTensor,
    Quantizer,
    cast,
    decode,
    encode,
    is_packable,
    parse_format,
    quantize,
    scratch,
)
from composer_fx.fx.utils import fake_tensor

from .oracles import DTYPES, FORMAT_SPECS, assert_same_bits, create_bit_patterns, create_edge_case_rows

parametrize_formats = pytest.mark.parametrize("fmt", [parse_format(spec) for spec in FORMAT_SPECS], ids=str)


@parametrize_formats
def test_gradient_passes_straight_through(fmt):
    x, gradient = torch.randn(3, 40, requires_grad=True), torch.randn(3, 40)
    before = x.detach().clone()
    quantize(x, fmt).mul_(2).backward(gradient)  # the next op may work in place
    assert torch.equal(x.grad, 2 * gradient)
    assert torch.equal(x, before)


@parametrize_formats
@pytest.mark.parametrize("dtype", DTYPES)
def test_decode_matches_cast_and_result_is_finite(fmt, dtype):
    for x in (
        create_edge_case_rows(dtype, extreme=True)[:, :53],
        create_edge_case_rows(dtype),
        torch.zeros(2, 32, dtype=dtype),
    ):
        for axis in (0, 1):
            result, encoded = cast(x, fmt, axis), encode(x, fmt, axis)
            assert result.isfinite().all()
            assert_same_bits(decode(encoded), result)
            assert torch.equal(cast(result, fmt, axis, scales=encoded.scales), result) or dtype != torch.float32


@parametrize_formats
def test_training_rounding_differs_only_in_sign_of_zero(fmt):
    for x in (create_edge_case_rows(torch.float32, extreme=True), create_bit_patterns(torch.float32).view(-1, 32)):
        assert_same_bits(Quantizer(fmt)(x, True) + 0.0, cast(x, fmt) + 0.0)


@parametrize_formats
def test_nan_and_infinity_propagate(fmt):
    x = torch.randn(2, 64)
    x[0, 3] = math.nan
    assert quantize(x, fmt)[0, 3].isnan()
    x[0, 3] = math.inf  # loss scaling must see an overflow; only fixed point has no way to show one
    assert not quantize(x, fmt)[0, 3].isfinite() or fmt.name == "fixed"


def test_scales_have_onnx_layout():
    weight = torch.randn(5, 40, 3, 3)
    encoded = encode(weight, parse_format({"format": "int4", "symmetric": False}), (1, 2, 3))
    scale, zero_point = (part.repeat_interleave(32, 1)[:, :40] for part in encoded.scales[:2])
    assert (encoded.scales.scale.shape, encoded.codes.dtype, encoded.axis) == ((5, 2, 3, 3), torch.int8, 1)
    assert (encoded.codes.min(), encoded.codes.max()) == (-8, 7)
    assert torch.equal((encoded.codes - zero_point) * scale, decode(encoded))
    assert encode(weight, parse_format("int8"), (1, 2, 3)).scales.scale.shape == (5, 1, 1, 1)


@parametrize_formats
def test_result_is_independent_of_axis_order_and_memory_format(fmt):
    x = torch.randn(3, 40, 2, 5)
    assert_same_bits(quantize(x, fmt, 1), quantize(x.movedim(1, -1).contiguous(), fmt).movedim(-1, 1))
    channels_last = quantize(x.contiguous(memory_format=torch.channels_last), fmt, (1, 2, 3))
    assert_same_bits(channels_last, quantize(x, fmt, (1, 2, 3)))
    assert channels_last.is_contiguous(memory_format=torch.channels_last)


def test_rows_span_all_reduced_axes_and_blocks_the_first():
    x = torch.randn(3, 40, 2, 5)
    assert torch.equal(quantize(x, "int8", (1, 2, 3)), quantize(x.flatten(1), "int8").view_as(x))
    assert torch.equal(quantize(x, "mxfp4", (1, 2, 3)), quantize(x, "mxfp4", 1))


@parametrize_formats
@pytest.mark.parametrize("axis", [0, 1])
def test_chunking_and_output_buffer_preserve_result(fmt, axis, monkeypatch):
    x, buffer = torch.randn(70, 64), torch.zeros(80, 128)
    expected = cast(x, fmt, axis)
    monkeypatch.setattr(scratch, "CHUNK_SIZE_PER_THREAD", 500)
    cast(x, fmt, axis, out=buffer[5:75, ::2])
    assert_same_bits(buffer[5:75, ::2], expected)
    assert buffer.count_nonzero() == expected.count_nonzero()
    assert_same_bits(cast(x, fmt, axis, out=torch.empty_like(x, dtype=torch.bfloat16)), expected.bfloat16())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name", ["int8", "mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6_e2m3", "mxfp4", "mxint8", "nvfp4", "q4_0", "q8_0"]
)
def test_packed_cast_restores_exactly(name, dtype, monkeypatch):
    monkeypatch.setattr(scratch, "CHUNK_SIZE_PER_THREAD", 1000)
    x, fmt = (
        create_edge_case_rows(dtype, extreme=True),
        parse_format(name, "activation" if name == "int8" else "weight"),
    )
    if name != "nvfp4":
        x[0, 0] = math.nan
    assert is_packable(fmt)
    for tensor, source_is_parameter in itertools.product((x, x[:, :53], x.t()), (False, True)):
        result = cast(tensor, fmt, packed=(packed := PackedSavedTensor(source_is_parameter)))
        assert_same_bits(packed.restore() + 0.0, result + 0.0)
        assert {codes.dtype for codes, _ in packed.chunks} == {dtype if packed.source_is_parameter else torch.int8}


@parametrize_formats
def test_empty_scalar_fake_and_autocast_tensors(fmt):
    for x in (torch.empty(0, 8), torch.empty(4, 0), torch.tensor(0.3), torch.randn(1).expand(2, 40).double()):
        assert_same_bits(quantize(x, fmt), decode(encode(x, fmt)))
    for x in (fake_tensor(4, 40), fake_tensor(4, 40, use_meta=True)):
        result = quantize(x, fmt)
        assert (result.shape, result.device, type(result)) == (x.shape, x.device, type(x))
    x = torch.randn(4, 40)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = quantize(x, fmt)
    assert_same_bits(under_autocast, quantize(x, fmt))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_all_formats_compile_into_one_graph(dtype):
    formats = [*(parse_format(spec) for spec in FORMAT_SPECS), "mxfp4", {"format": "int4", "group_size": 16}]

    def cast_all(x):
        return torch.stack([quantize(x, fmt) for fmt in formats])

    x = torch.randn(4, 40, dtype=dtype, requires_grad=True)
    backend = "aot_eager" if dtype == torch.float32 else "eager"
    result = torch.compile(cast_all, fullgraph=True, backend=backend)(x)
    assert_same_bits(result, cast_all(x))
    assert (torch.autograd.grad(result.sum(), x)[0] == len(formats)).all()


def test_inductor_preserves_ragged_blocks_ties_and_half_precision_scales():
    def cast_all(x):
        return quantize(x, "mxfp4"), quantize(x, "int8"), quantize(x.float(), "int4")

    x = torch.randn(8, 53, dtype=torch.bfloat16)
    assert all(map(torch.equal, torch.compile(cast_all, fullgraph=True)(x), cast_all(x)))


@pytest.mark.parametrize("name", ["int4", "mxfp4", "fp8_e4m3", "fixed8.4", "nvfp4", "q4_0"])
def test_stochastic_rounding_is_unbiased_and_follows_the_global_seed(name):
    fmt, row = {"format": name, "rounding": "stochastic"}, torch.linspace(-4, 4, 16)
    row[0] = -6  # sets the scale, so that no other value saturates
    torch.manual_seed(1)
    draws = quantize(row.expand(4000, 16), fmt)
    assert torch.allclose(draws.mean(0)[1:], row[1:], atol=0.04)
    assert max(len(column.unique()) for column in draws.t()) == 2
    torch.manual_seed(1)
    assert torch.equal(quantize(row.expand(4000, 16), fmt), draws)


def test_stochastic_rounding_preserves_representable_values():
    x = torch.arange(-(2.0**23), 2.0**23, 1021)
    assert torch.equal(quantize(x, "XP[24,0](C_S)"), x)


@given(st.integers(1, 7), st.integers(1, 7), st.lists(st.integers(-4, 4), min_size=1, max_size=30))
def test_n_of_m_sparsity(keep, more, values):
    expected, every = [0] * len(values), keep + more
    for start in range(0, len(values), every):
        for index in sorted(range(len(values))[start : start + every], key=lambda i: -abs(values[i]))[:keep]:
            expected[index] = values[index]
    assert quantize(torch.tensor(values).float(), {"sparsity": f"{keep}:{every}"}).tolist() == expected


@given(st.integers(0, 11), st.lists(st.integers(-4, 4), min_size=12, max_size=12))
def test_top_k_sparsity(zeros, values):
    kept = sorted(range(12), key=lambda i: -abs(values[i]))[: 12 - zeros]
    result = quantize(torch.tensor(values).float().view(3, 4), {"sparsity": zeros / 12})
    assert result.flatten().tolist() == [value if index in kept else 0 for index, value in enumerate(values)]


def test_invalid_arguments_raise_errors():
    with pytest.raises(TypeError, match="floating-point"):
        quantize(torch.arange(3), "int8")
    for axis in (2, (0, -2), ()):
        with pytest.raises(ValueError, match="distinct axes"):
            quantize(torch.ones(2, 2), "int8", axis)
    with pytest.raises(ValueError, match="use a Quantizer"):
        quantize(torch.ones(2), "nvfp4", role="activation")
    with pytest.raises(ValueError, match="`out` has shape"):
        cast(torch.ones(2), parse_format("int8"), out=torch.ones(3))
