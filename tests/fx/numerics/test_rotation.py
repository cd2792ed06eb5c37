"""`hadamard=True` against a dense rotation by compressed-tensors' matrix."""

import copy

import pytest
import torch
import transformers
from compressed_tensors.transform.utils.hadamard import deterministic_hadamard_matrix
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from composer_fx import fx
from composer_fx.fx.export import describe_serving
from composer_fx.fx.numerics import decode, encode, parse_format, quantize
from tests.fx.export.helpers import compute_relative_error
from tests.fx.export.test_packed import export_packed
from tests.fx.targets.helpers import INPUTS, build_model

ROTATED = {"format": "mxfp4", "hadamard": True}
MATRIX = deterministic_hadamard_matrix(32, torch.float32) / 32**0.5


@given(st.integers(1, 100), st.sampled_from([0, 1]), st.sampled_from([torch.float32, torch.bfloat16]))
def test_rounds_whole_blocks_in_the_rotated_basis(length, axis, dtype):
    rows = torch.randn(3, length).to(dtype)
    rotation = torch.block_diag(*[MATRIX] * (length // 32), torch.eye(length % 32))
    expected = (quantize(rows.float() @ rotation, "mxfp4") @ rotation).to(dtype).movedim(1, axis)
    tensor = rows.movedim(1, axis)
    actual = quantize(tensor, ROTATED, axis)
    assert compute_relative_error(actual.float(), expected.float()) < 0.03  # a tie may round either way
    assert torch.equal(decode(encode(tensor, parse_format(ROTATED), axis)), actual)


@pytest.mark.parametrize("build_layer", [lambda: nn.Linear(64, 64), lambda: nn.Conv1d(64, 64, 3, padding=1)])
def test_lowers_the_calibrated_error_for_inputs_with_outliers(build_layer):
    reference, errors = nn.Sequential(build_layer()), []
    inputs = torch.randn(2, 64, 64, 64) * (1 + 30 * (torch.rand(2, 64, 64, 64) < 0.03))
    for spec in ("mxfp4", ROTATED):
        model = fx.calibrate_model(fx.apply_aware_substitution(copy.deepcopy(reference), spec, spec), [inputs[0]])
        errors.append(compute_relative_error(model(inputs[1]), reference(inputs[1])))
        torch.testing.assert_close(quantize(model[0].weight, spec, 1), model[0].weight, rtol=0, atol=0.05)
    assert errors[1] < 0.95 * errors[0]


def test_compiled_training_step_matches_eager():
    model, inputs = fx.apply_aware_substitution(nn.Sequential(nn.Linear(80, 8)), ROTATED, ROTATED), torch.randn(4, 80)
    compiled = torch.compile(fx.capture(model, (inputs,)), backend="aot_eager", fullgraph=True)
    results = [torch.autograd.grad(module(inputs).square().sum(), model[0].weight) for module in (compiled, model)]
    torch.testing.assert_close(*results)


def test_packed_export_is_verified_with_the_transform_of_compressed_tensors(tmp_path):
    export_packed(tmp_path, ROTATED, ROTATED, target="vllm:b200")
    config = transformers.AutoConfig.from_pretrained(tmp_path).quantization_config
    (scheme,) = config["transform_config"]["config_groups"].values()
    assert scheme["head_dim"] == 32 and len(scheme["apply"][0]["targets"]) == 7
    assert "Don't load it in transformers" in describe_serving(tmp_path)


def test_unpacked_export_reloads_exactly(tmp_path):
    model = fx.apply_aware_substitution(build_model().eval(), ROTATED, ROTATED)
    loaded = fx.load_pretrained(fx.export_pretrained(model, INPUTS, tmp_path))
    assert torch.equal(loaded(**INPUTS).logits, model(**INPUTS).logits)


@pytest.mark.parametrize(
    ("target", "activations"),
    [("transformers", ROTATED), ("llama.cpp", None), ("onnxruntime", ROTATED), ("vllm:b200", "mxfp4")],
)
def test_target_without_the_transform_refuses_it(target, activations):
    with pytest.raises(ValueError, match="Hadamard"):
        fx.apply_aware_substitution(build_model(), ROTATED, activations, target=target)


def test_export_without_the_transform_is_refused(tmp_path):
    with pytest.raises(fx.ExportError, match="hadamard=True"):
        export_packed(tmp_path / "packed", ROTATED, ROTATED)
    with pytest.raises(fx.ExportError, match="hadamard=True"):
        fx.export_onnx(fx.apply_aware_substitution(build_model(), ROTATED), INPUTS, tmp_path / "model.onnx")
