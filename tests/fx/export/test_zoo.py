import copy

import onnx
import pytest
import torch
import transformers

from composer_fx import fx
from tests.fx.export.helpers import compute_relative_error, count_ops, make_example_inputs, run_onnx
from tests.zoo import ZOO

FORMATS = {
    "plain": None,
    "int4": ("int4", None),
    "int8": ("int8", "int8"),
    "mxfp8": ("mxfp8_e4m3", "mxfp8_e4m3"),
    "mxfp4": ("mxfp4", "mxfp4"),
}
FAST_CASES = {("llama", "int8"), ("gpt2", "int4"), ("hf-resnet", "mxfp4"), ("torchvision-vit", "mxfp8")}


def make_case(name, fmt):
    marks = [] if (name, fmt) in FAST_CASES else [pytest.mark.slow]
    if name == "mixtral" and transformers.__version__.startswith("4."):
        marks.append(pytest.mark.xfail(raises=fx.ExportError, reason="it loops over the experts that the data chose"))
    return pytest.param(name, fmt, marks=marks)


# In this order, an interrupted run has still covered every architecture and every format.
CASES = [
    make_case(name, [*FORMATS][(offset + row) % len(FORMATS)]) for offset in range(5) for row, name in enumerate(ZOO)
]


@pytest.mark.parametrize(("name", "fmt"), CASES)
def test_transformed_model_runs_in_onnxruntime_at_another_size(name, fmt, tmp_path):
    architecture = ZOO[name]
    model = architecture.build_model()
    float_model = copy.deepcopy(model).eval()
    if FORMATS[fmt]:
        fx.apply_aware_substitution(model, *FORMATS[fmt])
        fx.fuse_parallel_linears(model, allow_no_match=True)
        fx.apply_stochastic_residual(model)
    path = fx.export_onnx(
        model, architecture.get_inputs(make_example_inputs(architecture, 2, 10)), tmp_path / "model.onnx"
    )

    onnx.checker.check_model(path, full_check=True)
    assert bool({"DequantizeLinear", "MatMulNBits"} & count_ops(path).keys()) == (fmt != "plain")
    batch = make_example_inputs(architecture, 5, 13)
    names = [value.name for value in onnx.load(path).graph.input]
    actual = run_onnx(path, **dict(zip(names, batch.values(), strict=True)))[0]
    with torch.no_grad():
        expected, float_logits = (architecture.compute_logits(module, batch) for module in (model.eval(), float_model))
    errors = torch.tensor(list(map(compute_relative_error, actual, expected)))
    if fmt in ("plain", "int4"):
        assert errors.max() < 1e-4
    else:
        # An activation at a rounding boundary can change its sample, but by less than quantization itself does.
        assert errors.median() < 1e-4
        assert (errors < torch.tensor(list(map(compute_relative_error, float_logits, expected)))).all()
