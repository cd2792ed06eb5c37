import base64
import copy
import shutil

import pytest
import torch
import transformers

from composer_fx import fx
from composer_fx.integrations.transformers import STATE_FILE_NAME, TransformCallback

from .jobs import (
    EXACT,
    SCHEDULED,
    STATIC_INT8,
    assert_identical,
    create_model,
    create_rows,
    create_sft_trainer,
    create_trainer,
    get_logged_values,
    get_trained_state,
)

INT4 = {"weights": "int4", "activations": None}


@pytest.fixture(params=["Trainer", "SFTTrainer"])
def factory(request):
    if request.param == "Trainer":
        return create_trainer
    pytest.importorskip("trl")
    return create_sft_trainer


def train_losses(trainer):
    trainer.train()
    return get_logged_values(trainer, "loss")


@pytest.mark.parametrize(
    "options", [{}, {"bf16": True, "restore_callback_states_from_checkpoint": True}], ids=["float", "bf16_restore"]
)
def test_resume_is_bit_identical(factory, options, tmp_path):
    trainer = factory(tmp_path, SCHEDULED, save_strategy="steps", save_steps=2, **options)
    trainer.train()
    assert get_logged_values(trainer, "stochastic_residual/drop_rate") == pytest.approx([0.4 * n / 6 for n in range(6)])
    assert get_logged_values(trainer, "aware_substitution/sites")[0] >= 7
    resumed = factory(tmp_path, SCHEDULED, **options)
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert_identical(get_trained_state(resumed.model), get_trained_state(trainer.model))


def test_start_delays_quantization(factory, tmp_path):
    expected = train_losses(factory(tmp_path, None, max_steps=4))
    actual = train_losses(factory(tmp_path, {"aware_substitution": INT4 | {"start": 0.5}}, max_steps=4))
    assert actual[:2] == pytest.approx(expected[:2], rel=1e-6)
    assert actual[2] != pytest.approx(expected[2], rel=1e-4)


def test_freeze_stops_static_scale_updates(tmp_path):
    ranges = []
    for max_steps in (2, 3, 5):
        algorithms = {"aware_substitution": {"activations": STATIC_INT8, "freeze": "1ep"}}
        trainer = create_trainer(tmp_path, algorithms, max_steps=max_steps, lr_scheduler_type="constant")
        trainer.train()
        ranges.append(get_trained_state(trainer.model)["model.layers.0.mlp.down_proj:linear.input"])
    assert not torch.equal(ranges[0], ranges[1])
    assert torch.equal(ranges[1], ranges[2])


@pytest.mark.parametrize("options", [INT4, INT4 | {"include": "lm_head"}], ids=["blocks", "head"])
def test_evaluation_and_training_match_transformed_model(factory, options, tmp_path):
    reference = create_trainer(tmp_path, None, fx.apply_aware_substitution(create_model(), **options), max_steps=2)
    trainer = factory(tmp_path, {"aware_substitution": options}, max_steps=2)
    expected = reference.evaluate()["eval_loss"]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert train_losses(trainer) == pytest.approx(train_losses(reference), rel=1e-4)


def test_distillation_matches_reference_under_accumulation(factory, tmp_path):
    teacher, student = create_model(1), fx.apply_aware_substitution(create_model(), **INT4)
    batch = torch.utils.data.default_collate(create_rows())
    outputs, mask = student(**batch), batch["labels"][:, 1:] != -100
    log_probs, targets = (logits[:, :-1][mask].log_softmax(-1) for logits in (outputs.logits, teacher(**batch).logits))
    divergence = torch.nn.functional.kl_div(log_probs, targets, reduction="batchmean", log_target=True)
    (0.75 * outputs.loss + 0.25 * divergence).backward()
    torch.optim.SGD(student.parameters(), lr=1).step()

    torch.save(teacher.state_dict(), tmp_path / "teacher.pt")
    source = teacher if factory is create_trainer else tmp_path / "teacher.pt"
    algorithms = {"aware_substitution": INT4 | {"distill": {"teacher": source, "weight": 0.25}}}
    options = {"max_steps": 1, "gradient_accumulation_steps": 6, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0}
    trainer = factory(tmp_path, algorithms, **options)
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), student.state_dict())
    assert get_logged_values(trainer, "aware_substitution/distillation")[0] > 0


def test_checkpoint_weights_keep_their_static_scales(tmp_path):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = create_trainer(tmp_path, SCHEDULED, **options, **best)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    expected = get_logged_values(trainer, "eval_loss")[0]
    assert trainer.evaluate()["eval_loss"] == expected
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    assert create_trainer(tmp_path, SCHEDULED, model).evaluate()["eval_loss"] == expected
    with pytest.raises(fx.TransformError, match="trained with stochastic_residual"):
        create_trainer(tmp_path, {"aware_substitution": INT4}).train(str(tmp_path / "checkpoint-2"))


def test_sft_omits_the_fused_loss_with_a_warning(tmp_path, caplog):
    pytest.importorskip("trl")
    actual = train_losses(create_sft_trainer(tmp_path, {"fuse_linear_cross_entropy": {}}, max_steps=1))
    assert actual == train_losses(create_sft_trainer(tmp_path, None, max_steps=1))
    assert "fuse_linear_cross_entropy is omitted" in caplog.text


def test_sft_with_lora_trains_and_copies(tmp_path):
    pytest.importorskip("trl")
    peft_config = pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM")
    trainer = create_sft_trainer(tmp_path, {"aware_substitution": INT4}, peft_config=peft_config, max_steps=2)
    trainer.train()
    token_ids = create_rows()[0]["input_ids"][None]
    model_copy = copy.deepcopy(trainer.model.eval())
    assert_identical(model_copy(token_ids).logits, trainer.model(token_ids).logits)
    assert not torch.equal(fx.restore(model_copy)(token_ids).logits, trainer.model(token_ids).logits)


@pytest.mark.parametrize("method", ["train", "evaluate"])
def test_add_callback_is_rejected(method, tmp_path):
    trainer = create_trainer(tmp_path, None)
    trainer.add_callback(TransformCallback({"aware_substitution": INT4}))
    with pytest.raises(fx.TransformError, match="add_callback"):
        getattr(trainer, method)()


def test_exact_transforms_match_plain_training(factory, tmp_path):
    trainer = factory(tmp_path, EXACT, max_steps=3)
    assert train_losses(trainer) == pytest.approx(train_losses(factory(tmp_path, None, max_steps=3)), rel=1e-5)
    assert max(get_logged_values(trainer, "skip_padding/skipped_fraction")) > 0


def test_calibration_at_the_end_matches_calibrate_model(factory, tmp_path):
    options = {"max_steps": 2, "per_device_train_batch_size": 12, "bf16": True}
    reference = factory(tmp_path, {"aware_substitution": INT4 | {"start": "3ba"}}, **options)
    trainer = factory(tmp_path, {"aware_substitution": INT4 | {"start": 1.0, "calibration_batches": 1}}, **options)
    assert train_losses(trainer) == train_losses(reference)
    expected = fx.apply_aware_substitution(create_model(), **INT4)
    expected.load_state_dict(reference.model.state_dict())
    fx.calibrate_model(expected, [torch.utils.data.default_collate(create_rows())])
    torch.testing.assert_close(trainer.model.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 3])
def test_resume_around_calibration_is_bit_identical(factory, step, tmp_path):
    algorithms = {"aware_substitution": INT4 | {"start": "2ba", "calibration_batches": 2, "distill": "self"}}
    trainer = factory(tmp_path, algorithms, max_steps=4, save_strategy="steps", save_steps=1)
    trainer.train()
    resumed = factory(tmp_path, algorithms, max_steps=4)
    resumed.train(str(tmp_path / f"checkpoint-{step}"))
    assert_identical(resumed.model.state_dict(), trainer.model.state_dict())


def test_state_has_its_own_file_and_is_also_read_from_trainer_state_json(tmp_path):
    algorithms = {"aware_substitution": INT4 | {"calibration_batches": 2, "distill": "self"}}
    trainer = create_trainer(tmp_path, algorithms, max_steps=2, save_strategy="steps", save_steps=1)
    trainer.train()
    shutil.rmtree(tmp_path / "checkpoint-2")
    state_path, json_path = (tmp_path / "checkpoint-1" / name for name in (STATE_FILE_NAME, "trainer_state.json"))
    assert json_path.stat().st_size < 10_000 < state_path.stat().st_size
    encoded_state = base64.b64encode(state_path.read_bytes()).decode()
    state_path.unlink()
    with pytest.raises(fx.TransformError, match=f"{STATE_FILE_NAME} is missing"):
        create_trainer(tmp_path, algorithms, max_steps=2).train(resume_from_checkpoint=True)
    json_path.write_text(json_path.read_text().replace(STATE_FILE_NAME, encoded_state))
    resumed = create_trainer(tmp_path, algorithms, max_steps=2)
    resumed.train(resume_from_checkpoint=True)
    assert_identical(resumed.model.state_dict(), trainer.model.state_dict())


def test_export_after_mixed_precision_training(factory, tmp_path):
    pytest.importorskip("compressed_tensors")
    trainer = factory(tmp_path, {"aware_substitution": INT4}, max_steps=1, bf16=True)
    trainer.train()
    token_ids = create_rows()[0]["input_ids"][None]
    fx.export_pretrained(trainer.model, {"input_ids": token_ids}, tmp_path / "export")
    expected = fx.apply_aware_substitution(create_model().eval(), **INT4)
    expected.load_state_dict(trainer.model.state_dict())
    torch.testing.assert_close(fx.load_pretrained(tmp_path / "export")(token_ids).logits, expected(token_ids).logits)
