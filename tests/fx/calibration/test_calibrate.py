"""Calibration against the float model, and against rounding to nearest."""

import copy

import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from composer_fx import fx
from composer_fx.fx.calibration.batches import Batch
from composer_fx.fx.calibration.float_model import create_float_model
from composer_fx.fx.calibration.smoothing import find_folds
from tests.toys import FunctionModule
from tests.zoo import ZOO

STATIC_INT8 = {"format": "int8", "observer": "minmax"}


@torch.no_grad()
def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def make_correlated_inputs(row_count, width=64):
    mixing = (
        torch.randn(width, width, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -2, width)[:, None]
    )
    return torch.randn(row_count, width) @ mixing


def build_mlp():
    return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16)).eval()


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "resnet")) for name in ZOO])
def test_lowers_output_error_on_every_architecture(name):
    architecture = ZOO[name]
    reference, model = (
        architecture.build_model().eval(),
        fx.apply_aware_substitution(architecture.build_model().eval(), "int4", "int8"),
    )
    batches = [architecture.make_batch(8, 16) for _ in range(4)]
    held_out = architecture.make_batch(32, 16, padded=False)
    expected = architecture.compute_logits(reference, held_out)
    error_before = compute_relative_error(architecture.compute_logits(model, held_out), expected)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    fx.calibrate_model(model, map(architecture.get_inputs, batches))
    assert compute_relative_error(architecture.compute_logits(model, held_out), expected) < error_before
    assert all(parameters[key] is value for key, value in model.named_parameters(remove_duplicate=False))


@pytest.mark.parametrize(
    "weights",
    [
        *("int4", "int3", "int8", "mxfp4", "nvfp4", "q4_0", "q4_1", "q8_0", "bfp12", "sbfp12"),
        {"format": "int4", "symmetric": False, "group_size": 24},
        {"format": "int4", "granularity": "tensor"},
        {"format": "fp8_e4m3", "granularity": "channel"},
        {"format": "int4", "sparsity": "2:4"},
    ],
    ids=str,
)
def test_weights_become_representable_and_lower_the_error(weights):
    reference, held_out = build_mlp(), make_correlated_inputs(256)
    model = fx.apply_aware_substitution(copy.deepcopy(reference), weights)
    error_before = compute_relative_error(model(held_out), reference(held_out))
    fx.calibrate_model(model, make_correlated_inputs(1024).split(256))
    assert compute_relative_error(model(held_out), reference(held_out)) < 0.7 * error_before
    torch.testing.assert_close(model(held_out), fx.restore(copy.deepcopy(model))(held_out))


@pytest.mark.parametrize(
    "build_layer",
    [
        lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1, padding_mode="reflect"),
        lambda: nn.Conv2d(4, 4, 3, groups=4, dilation=2, padding="same"),
        lambda: nn.Conv2d(4, 6, (1, 3), groups=2, bias=False).to(memory_format=torch.channels_last),
    ],
)
def test_convolutions_are_calibrated(build_layer):
    reference, images = nn.Sequential(build_layer()), torch.randn(16, 4, 12, 12).cumsum(2).cumsum(3)
    model = fx.apply_aware_substitution(copy.deepcopy(reference), {"format": "int4", "granularity": "channel"})
    error_before = compute_relative_error(model(images), reference(images))
    fx.calibrate_model(model, [images])
    assert compute_relative_error(model(images), reference(images)) < 0.8 * error_before


@pytest.mark.parametrize("name", ["llama", "bert", "mixtral"])
def test_padded_tokens_do_not_affect_the_result(name):
    batches, results = [ZOO[name].make_batch(8, 16) for _ in range(3)], []
    for padding_token in (5, 60):
        model = fx.apply_aware_substitution(ZOO[name].build_model().eval(), "int4", STATIC_INT8)
        for batch in batches:
            batch["input_ids"].masked_fill_(batch["attention_mask"] == 0, padding_token)
        results.append(fx.calibrate_model(model, batches).state_dict())
    changed = sum((results[0][key] - value).abs().gt(1e-5).sum() for key, value in results[1].items())
    assert changed == 0


def test_static_scales_need_no_training_step():
    model, x = fx.apply_aware_substitution(build_mlp(), "int8", STATIC_INT8), make_correlated_inputs(256)
    fx.calibrate_model(model, x.split(128))
    quantizer = fx.calibrations(model)[0]["1:linear.input"]
    normalized = model[0](x)
    torch.testing.assert_close(quantizer.min_max, torch.stack([-normalized.min(), normalized.max()]))


ACTIVATIONS = {
    "relu": (torch.relu, True),
    "gelu": (nn.functional.gelu, False),
    "relu6": (lambda x: (x * 9).clamp(0, 6), False),
}
ACTIVATIONS |= {"negate": (torch.neg, True), "square": (torch.square, False), "roll": (lambda x: x.roll(1, -1), False)}


@given(st.sampled_from(list(ACTIVATIONS)), st.booleans())
def test_fold_is_found_only_through_commuting_ops_and_without_other_users(name, has_other_user):
    def forward(self, x):
        hidden = ACTIVATIONS[name][0](self.first(x))
        return self.second(hidden) + (hidden if has_other_user else 0)

    model = FunctionModule(forward, first=nn.Linear(16, 16), second=nn.Linear(16, 16))
    folds = find_folds(create_float_model(model), Batch(torch.randn(8, 16), model))
    expected = [("first", ["second.weight"])] * (ACTIVATIONS[name][1] and not has_other_user)
    assert [(fold.path, list(fold.consumers)) for fold in folds if fold.consumers] == expected


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_smoothing_reaches_every_linear_and_keeps_the_float_output(name):
    architecture, batch = ZOO[name], ZOO[name].make_batch(8, 16, padded=False)
    model = fx.apply_aware_substitution(architecture.build_model().eval(), "fp32")
    fx.calibrate_model(model, [batch])
    assert all("smoothed into" in site.detail for site in fx.report(model).sites if site.changed)
    torch.testing.assert_close(
        model(**batch).logits, architecture.build_model().eval()(**batch).logits, atol=1e-4, rtol=1e-4
    )


def test_optimizer_moments_match_the_gradients_of_the_smoothed_model():
    def accumulate_moments():
        optimizer = torch.optim.Adam(model.parameters(), lr=0)
        model.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        return optimizer

    model, x = fx.apply_aware_substitution(build_mlp(), "fp32"), make_correlated_inputs(256)
    optimizer = accumulate_moments()
    fx.calibrate_model(model, [x], optimizers=[optimizer])
    assert not torch.equal(model[0].weight, torch.ones(64))
    torch.testing.assert_close(
        optimizer.state_dict()["state"], accumulate_moments().state_dict()["state"], atol=1e-8, rtol=1e-2
    )


def test_too_few_rows_and_tied_weights_fall_back_and_are_reported():
    model = ZOO["gpt2"].build_model()
    embedding = model.lm_head.weight.detach().clone()
    fx.apply_aware_substitution(model, "int4", rules=[{"modules": "lm_head", "weight": "int8"}])
    fx.calibrate_model(model, [{"input_ids": torch.tensor([[3, 4, 5]])}])
    report = str(fx.report(model))
    assert "3 calibration rows for 32 input channels" in report and "tied to another" in report
    assert torch.equal(model.lm_head.weight, embedding) and model.training


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ValueError, "is empty"),
        (torch.ones(2, 64), TypeError, "iterable of batches"),
        ([torch.full((2, 64), torch.nan)], fx.TransformError, "non-finite"),
        ([torch.ones(2, 64)] * 8 + [torch.ones(2, 3)], fx.TransformError, "had changed some parameters"),
    ],
)
def test_invalid_batches_leave_the_weights_or_say_otherwise(batches, error, message):
    model = fx.apply_aware_substitution(build_mlp(), "int4")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        fx.calibrate_model(model, batches)
    if "had changed" not in message:
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("activations", "has_negative_scales"),
    [(None, True), ("int8", True), ({"format": "int8", "symmetric": True}, False)],
)
def test_negative_scales_are_used_except_with_symmetric_integer_inputs(activations, has_negative_scales, tmp_path):
    model, inputs = fx.apply_aware_substitution(build_mlp(), "int4", activations), make_correlated_inputs(256)
    fx.calibrate_model(model, [inputs])
    assert bool((fx.calibrations(model)[0]["1:linear.weight"].stored_scales.scale < 0).any()) == has_negative_scales
    session = onnxruntime.InferenceSession(fx.export_onnx(model, (inputs[:2],), tmp_path / "model.onnx"))
    (actual,) = session.run(None, {session.get_inputs()[0].name: inputs.numpy()})
    assert compute_relative_error(torch.from_numpy(actual), model(inputs)) < 2e-3


def test_outsized_rows_do_not_decide_the_correction():
    def forward(self, x):
        stream = x + self.first(x)
        return stream + self.second(self.norm(stream))

    reference = FunctionModule(forward, first=nn.Linear(64, 64), norm=nn.LayerNorm(64), second=nn.Linear(64, 64))
    inputs, held_out, errors = make_correlated_inputs(1024), make_correlated_inputs(512), []
    for factor in (1, 1000):
        inputs[::128] *= factor
        model = fx.calibrate_model(fx.apply_aware_substitution(copy.deepcopy(reference), "int4"), [inputs])
        errors.append(compute_relative_error(model(held_out), reference(held_out)))
    assert errors[1] < 1.5 * errors[0]
