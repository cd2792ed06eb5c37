"""Casts as single kernels. Without a GPU, Dynamo alone shows that reshaping and tracing preserve the values."""

import math
from functools import partial

import pytest
import torch

from composer_fx.fx.numerics import PackedSavedTensor, Quantizer, cast, kernels, parse_format

from .oracles import DTYPES, FORMAT_SPECS, assert_same_bits, create_bit_patterns, create_edge_case_rows

parametrize_formats = pytest.mark.parametrize("fmt", [parse_format(spec) for spec in FORMAT_SPECS], ids=str)


@pytest.fixture
def enable_cpu_kernels(monkeypatch):
    """Returns a function that enables the GPU code path for CPU tensors."""

    def enable_kernels(calls=0, backend="aot_eager"):
        monkeypatch.setattr("composer_fx.fx.utils.kernels.DEVICE_TYPE", "cpu")
        monkeypatch.setattr(kernels, "CALLS_BEFORE_COMPILING", calls)
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))

    monkeypatch.setattr(kernels, "_kernels", {})
    return enable_kernels


@parametrize_formats
def test_kernel_reshape_preserves_values(fmt, enable_cpu_kernels):
    x = torch.randn(3, 64, 2, 32)
    layouts = x, x.contiguous(memory_format=torch.channels_last), x.permute(3, 1, 0, 2), x[:, :40], x[:, :8].clone()
    cases = [(tensor, axes) for tensor in layouts for axes in (-1, 0, 1, (1, 2, 3), (0, 2), (2, 1))]
    expected = [cast(tensor, fmt, axes) for tensor, axes in cases]
    enable_cpu_kernels(calls=math.inf)
    for (tensor, axes), result in zip(cases, expected, strict=True):
        assert_same_bits(cast(tensor, fmt, axes), result)
    assert kernels._kernels or fmt.element is None or fmt.granularity == "column"


@pytest.mark.filterwarnings("error:.*op by op")
@pytest.mark.parametrize(
    ("name", "source_is_parameter"), [("int4", False), ("mxfp8_e4m3", False), ("mxfp8_e4m3", True)]
)
def test_kernel_compiles_once_for_any_row_count(name, source_is_parameter, enable_cpu_kernels):
    tensors, fmt, graphs = [torch.randn(rows, 5, 64) for rows in (2, 3, 7, 4)], parse_format(name), []
    expected = [cast(x, fmt) for x in tensors]
    enable_cpu_kernels(calls=1, backend=lambda graph, _: graphs.append(graph) or graph)
    for x, result in zip(tensors, expected, strict=True):
        assert torch.equal(cast(x, fmt, packed=(packed := PackedSavedTensor(source_is_parameter))), result)
        assert torch.equal(packed.restore(), result)
    assert len(graphs) == 1


@pytest.mark.parametrize("backend", [lambda *_: 1 / 0, lambda graph, _: lambda *inputs: ()], ids=["fails", "is wrong"])
def test_faulty_kernel_falls_back_to_eager_mode(backend, enable_cpu_kernels):
    x, fmt = torch.randn(4, 64), parse_format("int4")
    expected = cast(x, fmt)
    enable_cpu_kernels(backend=backend)
    with pytest.warns(UserWarning, match="op by op") as caught:
        assert all(torch.equal(cast(x, fmt, out=torch.zeros_like(x)), expected) for _ in range(2))
    assert len(caught) == 1


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:.*op by op")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("calls", [0, math.inf], ids=["compiled", "op by op"])
@parametrize_formats
def test_gpu_matches_cpu(fmt, calls, dtype, monkeypatch):
    monkeypatch.setattr(kernels, "_kernels", {})
    monkeypatch.setattr(kernels, "CALLS_BEFORE_COMPILING", calls)
    noise = torch.randn(20_000, 64).mul(torch.randn(20_000, 1).exp()).to(dtype)
    for x in (
        noise,
        create_edge_case_rows(dtype),
        create_edge_case_rows(dtype, extreme=True),
        create_bit_patterns(dtype).view(-1, 64),
    ):
        assert_same_bits(cast(x.cuda(), fmt).cpu() + 0.0, cast(x, fmt) + 0.0)


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:.*op by op")
@pytest.mark.parametrize("spec", [{"format": "int8", "observer": "minmax"}, "nvfp4", "int8", "mxfp4"], ids=str)
def test_gpu_matches_cpu_for_images_and_static_scales(spec):
    cpu_quantizer, gpu_quantizer = (Quantizer(parse_format(spec, "activation")) for _ in range(2))
    for step in range(kernels.CALLS_BEFORE_COMPILING + 4):
        x = torch.randn(2 + step, 64, 17, 17)
        assert torch.equal(gpu_quantizer(x.cuda(), True, (1, 2, 3)).cpu(), cpu_quantizer(x, True, (1, 2, 3)))
        cpu_quantizer.commit(), gpu_quantizer.commit()
