import copy

import pytest
import torch
from torch import nn

from composer_fx import fx
from composer_fx.fx.calibration import sample_batches

lightning = pytest.importorskip("lightning")

from .jobs import EXACT, SCHEDULED, assert_identical, get_trained_state  # noqa: E402
from .lightning_jobs import LanguageModel, create_loader, create_trainer, fit_module  # noqa: E402

INT4 = {"weights": "int4", "activations": None}


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(32, 32), nn.Linear(32, 4)

    def forward(self, features):
        return self.head(self.hidden(features).relu())

    def training_step(self, batch):
        return {"loss": nn.functional.cross_entropy(self.forward(batch[0].abs()), batch[1])}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_resume_is_bit_identical(precision, tmp_path):
    trainer = fit_module(module := LanguageModel(), tmp_path, SCHEDULED, precision=precision)
    assert trainer.callback_metrics["stochastic_residual/drop_rate"].item() == pytest.approx(0.4 * 5 / 6)
    fit_module(resumed := LanguageModel(), tmp_path, SCHEDULED, tmp_path / "step=2.ckpt", precision=precision)
    assert_identical(get_trained_state(resumed.model), get_trained_state(module.model))


@pytest.mark.parametrize("start", [0.5, "1ep", "2ba", "8sp"])
def test_start_delays_quantization(start, tmp_path):
    fit_module(LanguageModel(), tmp_path / "float", None, max_steps=4)
    fit_module(LanguageModel(), tmp_path / "int4", {"aware_substitution": INT4 | {"start": start}}, max_steps=4)
    for step in (2, 4):
        actual, expected = (
            torch.load(tmp_path / name / f"step={step}.ckpt")["state_dict"] for name in ("int4", "float")
        )
        assert all(map(torch.equal, actual.values(), expected.values())) == (step == 2)


def test_validation_before_training_is_quantized(tmp_path):
    (metrics,) = create_trainer(tmp_path, {"aware_substitution": INT4}).validate(LanguageModel(), create_loader(2))
    reference = fx.apply_aware_substitution(LanguageModel().model.eval(), **INT4)
    assert metrics["loss"] == pytest.approx(reference(**next(iter(create_loader(2)))).loss.item())


def test_weights_only_checkpoint_keeps_static_scales(tmp_path):
    trainer = fit_module(module := LanguageModel(), tmp_path, SCHEDULED, max_steps=3)
    trainer.save_checkpoint(path := tmp_path / "weights.ckpt", weights_only=True)
    actual = create_trainer(tmp_path, SCHEDULED).validate(LanguageModel(), create_loader(2), path)
    assert actual == trainer.validate(module, create_loader(2))


def test_distillation_matches_reference_under_accumulation(tmp_path):
    module, teacher, features, labels = Classifier(), Classifier(), torch.randn(8, 32), torch.randint(4, (8,))
    reference = fx.apply_aware_substitution(copy.deepcopy(module), **INT4)
    log_probs, targets = (model(features.abs()).log_softmax(-1) for model in (reference, teacher))
    divergence = nn.functional.kl_div(log_probs, targets, reduction="batchmean", log_target=True)
    ((nn.functional.nll_loss(log_probs, labels) + divergence) / 2).backward()
    reference.configure_optimizers().step()

    torch.save({"state_dict": teacher.state_dict()}, tmp_path / "teacher.ckpt")
    algorithms = {"aware_substitution": INT4 | {"distill": tmp_path / "teacher.ckpt"}}
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(features, labels), 4)
    create_trainer(tmp_path, algorithms, max_steps=1).fit(module, loader)
    torch.testing.assert_close(module.state_dict(), reference.state_dict())


def test_uncalled_module_is_rejected(tmp_path):
    with pytest.raises(fx.TransformError, match="didn't call the transformed LanguageModel"):
        create_trainer(tmp_path, {"aware_substitution": INT4}, module="").fit(LanguageModel(), create_loader())


def test_exact_transforms_match_plain_training(tmp_path):
    fit_module(expected := LanguageModel(), tmp_path, None, max_steps=2)
    trainer = fit_module(actual := LanguageModel(), tmp_path, EXACT, max_steps=2)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    assert trainer.callback_metrics["skip_padding/skipped_fraction"] > 0


def test_calibration_uses_the_inputs_of_training_step(tmp_path):
    module, features, labels = Classifier(), torch.randn(64, 32), torch.randint(4, (64,))
    expected, loader = copy.deepcopy(module), torch.utils.data.DataLoader(list(zip(features, labels, strict=True)), 64)
    create_trainer(tmp_path, None, max_steps=1).fit(expected, loader)
    ((sampled, _),) = sample_batches(loader, 1, seed=0)
    fx.calibrate_model(fx.apply_aware_substitution(expected, weights="int4", activations="int8"), [sampled.abs()])
    algorithms = {
        "aware_substitution": {"weights": "int4", "activations": "int8", "start": 1, "calibration_batches": 1}
    }
    create_trainer(tmp_path, algorithms, max_steps=1).fit(module, loader)
    torch.testing.assert_close(module.state_dict(), expected.state_dict())
