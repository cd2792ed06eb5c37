"""Calibration of a model with LoRA adapters."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from composer import Trainer
from composer.models import HuggingFaceModel
from torch.utils.data import DataLoader

from composer_fx import fx
from composer_fx.algorithms import AwareSubstitution
from tests.fx.passes.test_aware_lora import add_lora, build_language_model, peft

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def build_gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2))


def compute_error(model, reference, batch):
    expected = reference(**batch).logits
    return float((model(**batch).logits - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("build_model", "options"),
    [(build_language_model, {}), (build_language_model, {"use_dora": True}), (build_gpt2, {"lora_bias": True})],
)
@torch.no_grad()
def test_calibration_equals_that_of_the_merged_model(build_model, options):
    model, batches = (
        add_lora(build_model(), "all-linear", **options).eval(),
        [{"input_ids": torch.randint(1, 64, (8, 16))}],
    )
    merged = copy.deepcopy(model).merge_and_unload()
    for candidate in (model, merged):
        fx.calibrate_model(fx.apply_aware_substitution(candidate, weights="int4"), batches)
    assert "smoothed into" in str(fx.report(model))
    assert compute_error(model, merged, batches[0]) < 1e-4


@torch.no_grad()
def test_smoothing_rescales_inactive_adapters_and_the_base_model():
    reference = add_lora(add_lora(build_language_model(), "all-linear"), "all-linear", name="second").eval()
    for name, parameter in reference.named_parameters():
        parameter.mul_(0.1 if "lora_B" in name else 1)  # the adapters then have the magnitude of the weights
    model, batch = copy.deepcopy(reference), {"input_ids": torch.randint(1, 64, (8, 16))}
    fx.calibrate_model(fx.apply_aware_substitution(model, weights="int8", exclude="mlp.gate_proj"), [batch])
    for candidate in (model, reference):
        candidate.set_adapter("second")
    assert compute_error(fx.restore(model), reference, batch) < 0.01
    with model.disable_adapter(), reference.disable_adapter():
        assert compute_error(model, reference, batch) < 0.01


def test_inactive_dora_adapter_is_refused():
    model = add_lora(add_lora(build_language_model(), ["q_proj"]), ["q_proj"], name="second", use_dora=True)
    with pytest.raises(fx.TransformError, match="DoRA adapter 'second' is not active"):
        fx.calibrate_model(fx.apply_aware_substitution(model, "int4"), [{"input_ids": torch.randint(1, 64, (2, 8))}])


def create_trainer(directory, **options):
    """Returns a run that calibrates after its first step, and whose checkpoints hold no base weights of their own."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "down_proj"], task_type="CAUSAL_LM")
    model = HuggingFaceModel(build_language_model(), peft_config=config, should_save_peft_only=True)
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(1, 64, (16, 8))]
    return Trainer(
        model=model,
        train_dataloader=DataLoader(samples, 4),
        optimizers=torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-2),
        algorithms=[AwareSubstitution(weights="int4", start="1ba", calibration_batches=2)],
        max_duration="4ba",
        save_folder=str(directory),
        save_interval="2ba",
        progress_bar=False,
        device="cpu",
        seed=0,
        **options,
    )


def resume_and_export(checkpoint, directory):
    trainer = create_trainer(f"{directory}/resumed", load_path=checkpoint, load_strict_model_weights=False)
    trainer.fit()
    fx.export_pretrained(trainer.state.model, {"input_ids": torch.ones(2, 4, dtype=torch.long)}, f"{directory}/export")


@pytest.mark.slow
def test_calibrate_train_resume_and_export_in_a_new_process(tmp_path):
    trainer, batch = create_trainer(tmp_path / "first"), {"input_ids": torch.randint(1, 64, (2, 8))}
    trainer.fit()
    checkpoint = str(tmp_path / "first" / "ep0-ba2-rank0.pt")
    assert all("lora_" in name for name in torch.load(checkpoint, weights_only=False)["state"]["model"])
    code = f"import sys; from {__name__} import resume_and_export; resume_and_export(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", code, checkpoint, tmp_path], check=True)
    expected = trainer.state.model.model.eval()(**batch).logits
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(exported(**batch).logits, expected)
