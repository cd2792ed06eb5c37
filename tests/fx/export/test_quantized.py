import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from torch import nn

from composer_fx import fx
from composer_fx.fx.numerics import decompose_cast
from tests.fx.export.helpers import compute_relative_error, count_ops, load_initializers, run_onnx
from tests.toys import WIDTH, FunctionModule, Gated

TYPES = onnx.TensorProto
DYNAMIC = [
    {"format": "int4", "scale_dtype": "bf16"},
    {"format": "int8", "symmetric": True, "narrow": True, "scale_dtype": "fp32"},
    *("int8", "int4", "int3", "fixed8.4", "fixed12.6", "fp16", "bf16", "fp32", "fp8_e4m3", "fp8_e5m2", "fp4_e2m1"),
    *("e3m4", "mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp4", "mxint8", "bfp12", "bfp24", "sbfp12"),
    *("q4_0", "q4_1", "q8_0", {"format": "mxfp4", "scale_rule": "even"}, {"format": "mxfp4", "scale_rule": "rceil"}),
    {"format": "nvfp4", "observer": "none"},
    {"format": "int8", "granularity": "tensor"},
    {"format": "int8", "granularity": "channel", "symmetric": False},
    {"format": "int4", "group_size": 16, "symmetric": False},
    {"format": "fp8_e4m3", "granularity": "row"},
    {"format": "e3m2", "subnormals": False},
]
STATIC = ["nvfp4", {"format": "int8", "observer": "minmax"}, {"format": "fp8_e4m3", "observer": "minmax"}]


def create_calibrated_quantizer(spec, x, axis=-1):
    quantizer = fx.Quantizer(fx.parse_format(spec, "activation"))
    quantizer(x, True, axis)
    quantizer.commit()
    return quantizer


@pytest.mark.parametrize("spec", DYNAMIC + STATIC, ids=str)
@given(
    shape=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    exponent=st.integers(-12, 12),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    seed=st.integers(0, 999),
)
def test_decomposed_cast_equals_quantizer(spec, shape, exponent, dtype, seed):
    x = (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent).to(dtype)
    axis = seed % len(shape)
    quantizer = create_calibrated_quantizer(spec, x * 0.7, axis)
    assert torch.equal(decompose_cast(quantizer, x, axis), quantizer(x, False, axis))


def build_quantizing_module(quantizers, weight=None):
    """Returns a module that applies each (quantizer, axis) pair to `weight`, or else to its input."""
    members = {} if weight is None else {"weight": nn.Parameter(weight)}

    def forward(self, x):
        if weight is not None:
            return [x, *(quantizer(self.weight, False, axis) for quantizer, axis in quantizers)]
        return [quantizer(x, False, axis) for quantizer, axis in quantizers]

    return FunctionModule(forward, **members)


def test_activation_quantization_is_bit_exact_in_onnxruntime(tmp_path):
    x = torch.randn(2, 9, 40)
    casts = [(create_calibrated_quantizer(spec, x), -1) for spec in DYNAMIC + STATIC]
    casts += [(create_calibrated_quantizer(spec, x), axis) for spec in ("mxfp4", "int8") for axis in (1, (1, 2))]
    model = build_quantizing_module(casts)
    path = fx.export_onnx(model, (x,), tmp_path / "model.onnx")
    x = torch.randn(3, 37, 40) * torch.logspace(-6, 3, 37)[:, None]
    x[0, 0], x[1, 1], x[2, 2] = 0, torch.arange(40) / 8, 2.0 ** torch.arange(-20, 20) * (1 - 2**-24)
    for (quantizer, axis), actual, expected in zip(casts, run_onnx(path, input_0=x), model(x), strict=True):
        assert torch.equal(actual, expected), (quantizer, axis)


@pytest.mark.parametrize("shape", [(7, 45), (3, 40, 5)])
def test_stored_weights_are_bit_exact(shape, tmp_path):
    specs = [*DYNAMIC, {"format": "int4", "sparsity": "2:4"}, {"sparsity": 0.5}]
    casts = [(fx.Quantizer(fx.parse_format(spec)), 1) for spec in specs]
    model, x = build_quantizing_module(casts, torch.randn(shape)), torch.randn(2, 3)
    path = fx.export_onnx(model, (x,), tmp_path / "model.onnx")
    for (quantizer, _), actual, expected in zip(casts, run_onnx(path, input_0=x)[1:], model(x)[1:], strict=True):
        assert torch.equal(actual, expected), quantizer


@pytest.mark.parametrize(
    ("fmt", "matmul_nbits", "stored_as"),
    [("int4", None, TYPES.UINT8), ("int4", False, TYPES.INT4), ("mxfp4", None, TYPES.UINT8)],
)
def test_four_bit_weights_are_packed_and_stay_fused(fmt, matmul_nbits, stored_as, tmp_path):
    model = FunctionModule(
        lambda self, x: self.q(x) * self.k(x), q=nn.Linear(256, 256, False), k=nn.Linear(256, 128 * 2, False)
    )
    fx.fuse_parallel_linears(fx.apply_aware_substitution(model, fmt))
    path = fx.export_onnx(model, (x := torch.randn(2, 3, 256),), tmp_path / "model.onnx", matmul_nbits=matmul_nbits)
    assert path.stat().st_size < 2 * 256 * 256 * 4 / 5
    expected_counts = [0, 0, 1] if (fmt, matmul_nbits) == ("int4", None) else [1, 1, 0]
    assert [count_ops(path)[name] for name in ("DequantizeLinear", "MatMul", "MatMulNBits")] == expected_counts
    assert load_initializers(path)["q+k.weight"].data_type == stored_as
    assert compute_relative_error(run_onnx(path, input_0=x)[0], model.eval()(x)) < 1e-6


def test_int8_uses_matmul_integer_for_each_scale_granularity(tmp_path):
    kinds = [
        {"format": "int8", "symmetric": symmetric, **options}
        for symmetric in (True, False)
        for options in ({"granularity": "token"}, {"granularity": "tensor"}, {"observer": "minmax"})
    ]
    model = FunctionModule(
        lambda self, x: [layer(x) for layer in self.net], net=nn.ModuleList(nn.Linear(64, 9) for _ in kinds)
    )
    rules = [{"modules": f"net.{index}", "input": kind} for index, kind in enumerate(kinds)]
    fx.apply_aware_substitution(model, "int8", rules=rules)(x := torch.randn(2, 5, 64) + 1)
    for calibration in fx.calibrations(model):
        calibration.commit()
    path = fx.export_onnx(model, (x,), tmp_path / "model.onnx")
    assert count_ops(path)["MatMulInteger"] == len(kinds) and "MatMul" not in count_ops(path)
    x = torch.randn(3, 4, 64) * 2
    torch.testing.assert_close(run_onnx(path, input_0=x), model.eval()(x), atol=2e-5, rtol=0)


@pytest.mark.parametrize("preserved_modules", [None, pytest.param({nn.Linear}, marks=pytest.mark.slow)])
def test_four_bit_integer_weights_use_matmul_nbits_without_rounding_inputs(tmp_path, preserved_modules):
    formats = [
        "int4",
        "q4_0",
        "mxint4",
        {"format": "int3", "granularity": "tensor"},
        {"format": "int4", "granularity": "row", "symmetric": False},
        {"format": "int4", "block_size": 48, "symmetric": False},
        {"format": "int4", "block_size": 8},  # the operator has no block of this size
    ]
    model = nn.Sequential(*(nn.Linear(100, 100, bias=index % 2) for index in range(len(formats))))
    rules = [{"modules": str(index), "weight": fmt} for index, fmt in enumerate(formats)]
    fx.apply_aware_substitution(model, rules=rules).eval()
    x = torch.randn(2, 5, 100)
    path = fx.export_onnx(model, (x,), tmp_path / "model.onnx", preserved_modules=preserved_modules)
    assert preserved_modules or (count_ops(path)["MatMulNBits"], count_ops(path)["MatMul"]) == (6, 1)
    assert compute_relative_error(run_onnx(path, input=x)[0], model(x)) < 2e-6


def test_matmul_nbits_fusion_is_opt_in(tmp_path):
    model = fx.apply_aware_substitution(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), "int8").eval()
    x = torch.randn(2, 5, 64)
    exact = fx.export_onnx(model, (x,), tmp_path / "exact.onnx")
    fused = fx.export_onnx(model, (x,), tmp_path / "fused.onnx", matmul_nbits=True)
    assert compute_relative_error(run_onnx(exact, input=x)[0], model(x)) < 1e-6
    assert "Flatten" not in count_ops(fused) and compute_relative_error(run_onnx(fused, input=x)[0], model(x)) < 0.03


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 24, reason="this onnx has no E8M0")
def test_native_types_give_the_same_numbers_in_the_reference_runtime(tmp_path):
    model = nn.Sequential(nn.Linear(64, 40), nn.Linear(40, 8))
    fx.apply_aware_substitution(model, "mxfp4", "mxfp4", rules=[{"modules": "1", "input": "int8"}]).eval()
    path = fx.export_onnx(model, (x := torch.randn(2, 5, 64),), tmp_path / "model.onnx", native_types=True)
    stored = load_initializers(path)
    assert (stored["0.weight"].data_type, stored["0.weight_scale"].data_type) == (TYPES.FLOAT4E2M1, TYPES.FLOAT8E8M0)
    assert count_ops(path)["QuantizeLinear"] == 2 and onnx.load(path).ir_version >= 12
    (actual,) = ReferenceEvaluator(str(path)).run(None, {"input": x.numpy()})
    assert compute_relative_error(torch.from_numpy(actual), model(x)) < 1e-5


def test_bfloat16_model_keeps_its_trained_codes(tmp_path):
    model = fx.apply_aware_substitution(nn.Sequential(nn.Linear(64, 8, bias=False)).bfloat16(), "int4")
    path = fx.export_onnx(model, (torch.randn(2, 64).bfloat16(),), tmp_path / "model.onnx")
    weight = run_onnx(path, input=torch.eye(64))[0].T
    assert torch.equal(weight.bfloat16(), fx.quantize(model[0].weight, "int4"))


def test_quantized_attention_and_graph_module_export(tmp_path):
    model = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
    fx.apply_aware_substitution(model, "int8", rules=[{"ops": "attention", "input": "mxfp8_e4m3"}])
    traced = fx.apply_stochastic_residual(fx.apply_aware_substitution(torch.fx.symbolic_trace(Gated()), "int4"))
    for module, name in ((model, "src"), (traced, "x")):
        path = fx.export_onnx(module, (torch.randn(2, 5, WIDTH),), tmp_path / "model.onnx")
        x = torch.randn(3, 35, WIDTH)
        expected = module.eval()(x)
        assert compute_relative_error(run_onnx(path, **{name: x})[0], expected) < 0.1 * compute_relative_error(
            fx.restore(module)(x), expected
        )


def test_uncalibrated_site_exports_its_dynamic_fallback(tmp_path):
    model, x = fx.apply_aware_substitution(Gated(), "int8", STATIC[1]).eval(), torch.randn(2, WIDTH)
    path = fx.export_onnx(model, (x,), tmp_path / "model.onnx")
    assert compute_relative_error(run_onnx(path, x=x)[0], model(x)) < 1e-5
