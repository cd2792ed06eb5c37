"""`calibration_batches` and `distill: self` in a Trainer."""

import pytest
import torch
from composer.algorithms import EMA

from composer_fx import fx
from composer_fx.algorithms import AwareSubstitution
from composer_fx.fx.functions import get_quantized_weights
from tests.algorithms.cases import build_dataloader, build_trainer, get_weights, run_trainer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(("start", "distill"), [(0, None), ("2ba", "self")])
def test_resume_before_or_after_calibration_is_bit_identical(start, distill, tmp_path):
    def train(**options):
        activations = {"format": "int8", "observer": "minmax"}
        algorithm = AwareSubstitution("int4", activations, start=start, calibration_batches=3, distill=distill)
        return run_trainer("llama", [algorithm], **options)

    expected = get_weights(train(save_folder=str(tmp_path), save_interval="1ba"))
    for step in (1, 3):
        resumed = train(load_path=str(tmp_path / f"ep0-ba{step}-rank0.pt"))
        torch.testing.assert_close(get_weights(resumed), expected, rtol=0, atol=0)
        assert "calibrated" in str(fx.report(resumed.state.model))


def test_start_at_the_end_calibrates_the_float_result():
    model = run_trainer("llama", [AwareSubstitution("int4", start=1.0, calibration_batches=4)]).state.model.eval()
    reference, batch = run_trainer("llama", []).state.model.eval(), next(iter(build_dataloader("llama", seed=1)))
    expected = reference(batch).logits
    nearest_error = (fx.apply_aware_substitution(reference, "int4")(batch).logits - expected).norm()
    assert 0 < (model(batch).logits - expected).norm() < 0.8 * nearest_error


def test_self_teacher_is_the_float_model_at_start():
    algorithm = AwareSubstitution("int4", start="2ba", calibration_batches=2, distill={"teacher": "self", "weight": 1})
    run_trainer("llama", [algorithm])
    expected = run_trainer("llama", [], max_duration="2ba").state.model
    torch.testing.assert_close(algorithm.transform.distillation.teacher.state_dict(), expected.state_dict())


def test_calibration_beside_weight_averaging_is_rejected():
    with pytest.raises(fx.TransformError, match="EMA or SWA"):
        build_trainer("llama", [EMA(), AwareSubstitution("int4", calibration_batches=2)])


def test_selected_formats_meet_the_budget_and_survive_a_resume_and_an_export(tmp_path):
    def train(**options):
        budget = {"formats": ["int8"], "average_bits": 5}
        algorithm = AwareSubstitution("int4", start="2ba", calibration_batches=2, select_formats=budget)
        return run_trainer("llama", [algorithm], **options)

    trainer = train(save_folder=str(tmp_path), save_interval="1ba")
    weights = get_quantized_weights(trainer.state.model)
    bit_count = sum(weight.format.element.bits * weight.parameter.numel() for weight in weights)
    assert 4.5 < bit_count / sum(weight.parameter.numel() for weight in weights) <= 5
    for step in (1, 3):
        resumed = train(load_path=str(tmp_path / f"ep0-ba{step}-rank0.pt"))
        torch.testing.assert_close(get_weights(resumed), get_weights(trainer), rtol=0, atol=0)
    model, inputs = trainer.state.model.model.eval(), {"input_ids": torch.arange(12).view(2, 6)}
    loaded = fx.load_pretrained(fx.export_pretrained(model, inputs, tmp_path / "export"))
    assert torch.equal(loaded(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select_formats": {}, "calibration_batches": 0}, "needs calibration_batches"),
        ({"select_formats": {"average_bit": 5}}, "did you mean 'average_bits'"),
        ({"select_formats": {"average_bits": 3}}, "a number from 4"),
        ({"select_formats": {}, "weights": None}, "needs `weights`"),
        ({"select_formats": {"formats": "q8_0"}, "target": "vllm"}, "can't serve"),
    ],
)
def test_invalid_format_budget_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        AwareSubstitution(**{"weights": "int4", "calibration_batches": 2} | options)
