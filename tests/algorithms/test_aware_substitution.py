"""AwareSubstitution's schedules, saved scales and distillation, through Composer's Trainer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from composer import Callback, Trainer
from composer.models import ComposerClassifier, HuggingFaceModel
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

from composer_fx import fx
from composer_fx.algorithms import AwareSubstitution
from tests.zoo import ZOO

STATIC = {"format": "int4", "observer": "percentile", "percentile": 95}


def build_classifier(seed=0):
    torch.manual_seed(seed)
    return ComposerClassifier(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)), 3)


def create_samples():
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(8, generator=generator), index % 3) for index in range(24)]


class RecordingCallback(Callback):
    def __init__(self):
        self.losses, self.ranges = [], []

    def after_loss(self, state, logger):
        self.losses.append(float(state.loss.detach()))

    def batch_end(self, state, logger):
        if state.algorithms:
            ranges = [
                quantizer.min_max
                for quantizer in fx.calibrations(state.model)[0].values()
                if quantizer.min_max is not None
            ]
            self.ranges.append([min_max.tolist() for min_max in ranges])


def run_training(*algorithms, model=None, data=None, duration="6ba", **options):
    model, recorder = model or build_classifier(), RecordingCallback()
    trainer = Trainer(
        model=model,
        train_dataloader=DataLoader(data or create_samples(), 4),
        optimizers=torch.optim.SGD(model.parameters(), 0.1),
        max_duration=duration,
        algorithms=list(algorithms),
        callbacks=recorder,
        seed=1,
        progress_bar=False,
        **options,
    )
    trainer.fit()
    return recorder


def test_quantization_starts_and_scales_freeze_as_scheduled():
    plain = run_training()
    evaluation = {"eval_dataloader": DataLoader(create_samples(), 4), "eval_interval": "1ba"}
    recorder = run_training(AwareSubstitution("int4", STATIC, start="2ba", freeze="0.6dur"), **evaluation)
    assert recorder.losses[:2] == plain.losses[:2]
    assert recorder.losses[2] != plain.losses[2]
    assert (
        [] == recorder.ranges[1] != recorder.ranges[2] != recorder.ranges[3] == recorder.ranges[4] == recorder.ranges[5]
    )


@pytest.mark.parametrize("stop", [1, 2, 3, 5])
def test_a_resumed_run_matches_the_uninterrupted_run(stop, tmp_path):
    def create_algorithm():
        weights = {"format": "int4", "rounding": "stochastic"}
        return AwareSubstitution(weights, STATIC, start="2ba", freeze="4ba", distill=build_classifier(7))

    uninterrupted = run_training(
        create_algorithm(), save_folder=str(tmp_path), save_interval="1ba", save_filename="{batch}.pt"
    )
    resumed = run_training(create_algorithm(), load_path=str(tmp_path / f"{stop}.pt"))
    assert (resumed.losses, resumed.ranges) == (uninterrupted.losses[stop:], uninterrupted.ranges[stop:])


def test_another_teacher_is_refused_on_resume(tmp_path):
    run_training(
        AwareSubstitution("int8", distill=build_classifier(7)),
        duration="1ba",
        save_folder=str(tmp_path),
        save_filename="a.pt",
    )
    with pytest.raises(fx.TransformError, match="teacher has other weights"):
        run_training(AwareSubstitution("int8", distill=build_classifier(8)), load_path=str(tmp_path / "a.pt"))


def test_resume_without_the_algorithm_fails_unless_it_is_excluded(tmp_path):
    run_training(AwareSubstitution("int4"), duration="1ba", save_folder=str(tmp_path), save_filename="a.pt")
    load_path = str(tmp_path / "a.pt")
    with pytest.raises(fx.TransformError, match=r"trained with AwareSubstitution.*load_exclude_algorithms"):
        run_training(load_path=load_path)
    assert len(run_training(load_path=load_path, load_exclude_algorithms=["AwareSubstitution"]).losses) == 5
    assert len(run_training(load_path=load_path, load_weights_only=True).losses) == 6


@pytest.mark.parametrize("save_weights_only", [False, True])
def test_weights_only_load_keeps_static_scales_of_the_same_formats(save_weights_only, tmp_path):
    model, x = build_classifier(), 3 * torch.randn(5, 8)
    save_options = {"save_folder": str(tmp_path), "save_filename": "a.pt", "save_weights_only": save_weights_only}
    run_training(AwareSubstitution("int4", STATIC, freeze="1ba"), model=model, duration="2ba", **save_options)
    same, other = build_classifier(1), build_classifier(1)
    for module, activations in ((same, STATIC), (other, STATIC | {"format": "int8"})):
        options = {"load_path": str(tmp_path / "a.pt"), "load_weights_only": True, "progress_bar": False}
        Trainer(model=module, algorithms=AwareSubstitution("int4", activations), **options).close()
    assert torch.equal(same.module.eval()(x), model.module.eval()(x))
    assert not any(quantizer.frozen for quantizer in fx.calibrations(same)[0].values())
    assert not fx.calibrations(other)[0].state_dict()["sites"]
    assert same.state_dict().keys() == build_classifier().state_dict().keys()


def test_named_teacher_without_its_head_is_rejected(tmp_path):
    llama = ZOO["llama"]
    llama.build_model(tie_word_embeddings=False).model.save_pretrained(tmp_path)
    with pytest.raises(fx.TransformError, match=r"no weights for lm_head\.weight"):
        run_training(AwareSubstitution(distill=str(tmp_path)), model=HuggingFaceModel(llama.build_model()))


def test_copy_of_the_model_does_not_include_the_teacher():
    model, teacher = build_classifier(), build_classifier(7)
    run_training(AwareSubstitution("int4", distill=teacher), model=model, duration="1ba")
    copy.deepcopy(model, memo := {})
    assert id(teacher) not in memo


@pytest.mark.parametrize("form", ["model", "module", "composer", "state_dict", "safetensors"])
def test_the_distillation_loss(form, tmp_path):
    teacher, (x, labels) = build_classifier(7), next(iter(DataLoader(create_samples(), 4)))
    if form == "composer":
        run_training(model=teacher, duration="1ba", save_folder=str(tmp_path), save_filename="composer")
    torch.save(teacher.state_dict(), tmp_path / "state_dict")
    save_file(teacher.module.state_dict(), tmp_path / "a.safetensors")
    forms = {"model": teacher, "module": teacher.module, "safetensors": str(tmp_path / "a.safetensors")}
    before = copy.deepcopy(teacher.state_dict())

    logits = fx.apply_aware_substitution(build_classifier().module, "int4")(x)
    soft = F.kl_div((logits / 2).log_softmax(1), (teacher.module(x) / 2).softmax(1), reduction="batchmean")
    distill = {"teacher": forms.get(form, tmp_path / form), "weight": 0.75, "temperature": 2}
    recorder = run_training(AwareSubstitution("int4", distill=distill), duration="2ba")
    assert recorder.losses[0] == pytest.approx((0.25 * F.cross_entropy(logits, labels) + 0.75 * 4 * soft).item())
    torch.testing.assert_close(teacher.state_dict(), before)


def test_a_language_model_distills_from_a_directory_at_the_labeled_positions(tmp_path):
    llama = ZOO["llama"]
    teacher, batch = llama.build_model(num_hidden_layers=1).eval(), llama.make_batch()
    teacher.save_pretrained(tmp_path)
    loss_mask = batch["labels"][:, 1:] != -100
    student_logits, teacher_logits = (
        module(**batch).logits[:, :-1][loss_mask] for module in (llama.build_model(), teacher)
    )
    data = [{key: value[row] for key, value in batch.items()} for row in range(4)]
    algorithm = AwareSubstitution(distill={"teacher": str(tmp_path), "weight": 1})
    recorder = run_training(algorithm, model=HuggingFaceModel(llama.build_model()), data=data, duration="1ba")
    expected = F.kl_div(student_logits.log_softmax(1), teacher_logits.softmax(1), reduction="batchmean")
    assert recorder.losses == [pytest.approx(expected.item(), rel=1e-3)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": "soon"}, "start must be"),
        ({"freeze": 2}, "freeze must be"),
        ({"distill": True}, "needs a teacher"),
        ({"distill": {"teacher": "a.pt", "temprature": 2}}, "did you mean 'temperature'"),
        ({"distill": {"teacher": "a.pt", "weight": 2}}, "at most 1"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        AwareSubstitution("int8", **options)


def test_invalid_teachers(tmp_path):
    model = build_classifier()
    with pytest.raises(fx.TransformError, match="shares parameters"):
        run_training(AwareSubstitution("int8", distill=model), model=model)
    with pytest.raises(FileNotFoundError, match=r"missing\.pt"):
        run_training(AwareSubstitution("int8", distill=tmp_path / "missing.pt"))
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "other.pt")
    with pytest.raises(fx.TransformError, match="doesn't hold this model's weights"):
        run_training(AwareSubstitution("int8", distill=tmp_path / "other.pt"))
