import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn import functional
from torchvision.transforms.functional import normalize

from composer_fx import fx
from composer_fx.cli.training import TrainerBuilder, load_trained
from composer_fx.cli.training.tasks import create_task
from composer_fx.configs import load_recipe
from composer_fx.configs.merge import get_shipped_recipes

from .conftest import FAULT_INJECTION, TEXT, TINY_CHAT, TINY_LM, TINY_TEXT, load_saved_state, read_metrics

FACTORIES = """
import torch
from torch import nn

class Bigram(nn.Module):
    def __init__(self, vocab_size, num_classes=None, width: int = 8):
        super().__init__()
        self.pooled = num_classes is not None
        self.embed, self.mix = nn.Embedding(vocab_size, width), nn.Linear(width, width)
        self.head = nn.Linear(width, num_classes or vocab_size)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + self.mix(x).relu()
        return self.head(x[:, 1] if self.pooled else x)
"""
FACTORY = ["model={source: factory, name: 'bigram.py:Bigram', options: null}", "algorithms.fuse_parallel_linears=false"]
SMALL_IMAGES = ["data={path: images, image_size: 16, batch_size: 4, holdout: 0.3}", "trainer.max_duration=2ba"]
FROM_SCRATCH = ["model={name: llama, pretrained: false, tokenizer: bytes}", *TINY_TEXT]
TINY_BERT = [
    "model={name: bert, pretrained: false}",
    "model.options={hidden_size: 32, intermediate_size: 64, num_hidden_layers: 2, num_attention_heads: 2}",
    "data={path: table.csv, batch_size: 4, holdout: 0.2}",
    "trainer.max_duration=4ba",
]
TINY_OVERRIDES = {
    "quickstart": [*TINY_TEXT, "trainer.eval_subset_num_batches=1"],
    "sweep": TINY_LM[1:],
    "pretrain_lm": [*FROM_SCRATCH, "data.path=text.txt"],
    "finetune_qat": [*FROM_SCRATCH, "data.path=text.txt"],
    "finetune_chat": [*FROM_SCRATCH, *TINY_CHAT[-1:]],
    "text_classification": TINY_BERT,
    "image_classification": SMALL_IMAGES,
}


@pytest.fixture
def factory_file(monkeypatch):
    Path("bigram.py").write_text(FACTORIES)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("bigram", None)


@pytest.mark.parametrize("name", get_shipped_recipes())
def test_every_shipped_recipe_trains_with_its_transforms(train, name):
    run_directory = train(name, *TINY_OVERRIDES[name])
    assert math.isfinite(read_metrics(run_directory)["after"]["loss"])
    transform_names = load_recipe(run_directory / "recipe.yaml").algorithms.keys() - {
        "gradient_clipping",
        "label_smoothing",
    }
    counts = json.loads((run_directory / "report.json").read_text())["counts"]
    assert transform_names and all(counts[algorithm] > 0 for algorithm in transform_names)
    shutil.rmtree(run_directory)


def test_run_reduces_loss_and_saved_recipe_reproduces_it(cli, train, tmp_path, monkeypatch):
    output = cli("train", *TINY_LM, "trainer.max_duration=12ba")
    (first,) = Path("runs").resolve().iterdir()
    metrics = read_metrics(first)
    assert metrics["after"]["loss"] < metrics["before"]["loss"] - 0.3
    for expected in ("stochastic_residual", f"before: loss {metrics['before']['loss']:.4f}", "ep2-ba12-rank0.pt"):
        assert expected in output

    monkeypatch.chdir(tmp_path / "images")
    second = train(first / "recipe.yaml")
    assert second != first and second.parent == first.parent
    torch.testing.assert_close(load_saved_state(second)["model"], load_saved_state(first)["model"], rtol=0, atol=0)


@pytest.mark.parametrize("extra", [[], FACTORY, ["model.lora={r: 2}"], ["algorithms.ema={half_life: 2ba}"]])
def test_language_metrics_equal_a_direct_computation(train, factory_file, extra):
    run_directory = train(*TINY_LM, *extra)
    Path("text.txt").unlink()
    trained = load_trained(run_directory)
    ids = [*trained.tokenizer(TEXT.rstrip(), add_special_tokens=False)["input_ids"], 2, 1]
    assert len(ids) == len(TEXT.rstrip().encode()) + 2
    sequences = torch.tensor(ids[: len(ids) // 16 * 16]).view(-1, 16)
    validation_sequences = sequences[-round(len(sequences) * 0.2) :]
    assert len(validation_sequences) % 4, "the last batch should be a short one"
    with torch.no_grad():
        outputs = [trained.module(batch) for batch in validation_sequences.split(4)]
    logits = torch.cat([getattr(output, "logits", output) for output in outputs])
    loss = functional.cross_entropy(logits[:, :-1].transpose(1, 2), validation_sequences[:, 1:]).item()
    assert read_metrics(run_directory)["after"] == pytest.approx({"loss": loss, "perplexity": math.exp(loss)}, rel=1e-4)
    assert fx.report(trained.module).counts["aware_substitution"] > 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["text_classification", *TINY_BERT],
        ["text_classification", *TINY_BERT, *FROM_SCRATCH],
        ["text_classification", *TINY_BERT, *FACTORY, "model.tokenizer=bytes", "algorithms.skip_padding=false"],
        [
            "image_classification",
            *SMALL_IMAGES,
            "model={source: timm, name: test_resnet}",
            "algorithms.rand_augment={}",
        ],
        ["image_classification", *SMALL_IMAGES, *TINY_BERT[:2], "model={source: transformers, name: vit}"],
    ],
    ids=["bert", "llama", "factory", "timm", "vit"],
)
def test_classification_metrics_equal_a_direct_computation(train, factory_file, arguments):
    run_directory = train(*arguments, "algorithms.aware_substitution=false")
    trained = load_trained(run_directory)
    splits = create_task(trained.recipe).load_datasets()
    losses, is_correct = [], []
    for sample in splits.validation:  # one at a time: no padding, and no batch means
        if trained.tokenizer:
            inputs, label = (
                trained.tokenizer(sample["text"], return_tensors="pt")["input_ids"],
                "abc".index(sample["label"]),
            )
        else:
            inputs, label = normalize(sample[0], *get_image_statistics(trained))[None], sample[1]
        output = trained.module(inputs)
        logits = getattr(output, "logits", output)[0]
        losses.append(-logits.log_softmax(0)[label].item())
        is_correct.append(logits.argmax().item() == label)
    assert len(is_correct) % 4, "the last batch should be a short one"
    expected = {"loss": sum(losses) / len(is_correct), "accuracy": sum(is_correct) / len(is_correct)}
    assert read_metrics(run_directory)["after"] == pytest.approx(expected, rel=1e-4)
    inputs = trained.example_inputs
    output = trained.module(**inputs) if isinstance(inputs, dict) else trained.module(*inputs)
    assert getattr(output, "logits", output).shape == (2, len(trained.classes))


def get_image_statistics(trained):
    published = getattr(trained.module, "pretrained_cfg", {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)})
    return published["mean"], published["std"]


def test_pretrained_weights_load_in_float32(cli, train):
    sizes = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, max_position_embeddings=16)
    published = transformers.LlamaForCausalLM(config).bfloat16()
    published.save_pretrained("published")
    create_task(load_recipe("quickstart")).tokenizer.save_pretrained("published")
    arguments = ["finetune_qat", "model.name=published", "data.path=text.txt", "data.max_length=16", "algorithms={}"]
    weights = load_saved_state(train(*arguments, "optimizer.lr=0", "trainer.max_duration=1ba"))["model"]
    expected = {f"model.{key}": value.float() for key, value in published.state_dict().items()}
    torch.testing.assert_close(dict(weights), expected, rtol=0, atol=0)
    assert "model.options" in cli("train", *arguments, "model.options.intermediate_size=8", fails=True)
    assert "model's 16 positions" in cli("train", *arguments, "data.max_length=32", fails=True)


def test_encoder_is_causal_under_causal_lm(train):
    module = load_trained(
        train("quickstart", "model.options=null", *TINY_BERT[:2], *TINY_LM[2:], "algorithms={}")
    ).module
    logits = module(torch.tensor([[5, 6, 7], [5, 6, 8]])).logits
    torch.testing.assert_close(logits[0, :2], logits[1, :2])


def test_lora_updates_only_adapters(train):
    runs = [load_saved_state(train(*TINY_LM, "model.lora=true", f"optimizer.lr={lr}"))["model"] for lr in (0, 0.01)]
    changed = {key for key in runs[0] if not torch.equal(runs[0][key], runs[1][key])}
    assert changed == {key for key in runs[0] if "lora_" in key} != set()


def test_activation_checkpointing_preserves_metrics(train):
    plain, changed = (train(*TINY_LM, f"model.activation_checkpointing={enabled}") for enabled in (False, True))
    assert load_trained(changed).module.is_gradient_checkpointing
    assert read_metrics(changed)["after"] == pytest.approx(read_metrics(plain)["after"], rel=1e-4)


def test_a_recipe_compiles_its_model(train, factory_file):
    # At drop rate 0, because compiled code draws other rows.
    arguments = [*TINY_LM, *FACTORY, "algorithms.stochastic_residual.drop_rate=0"]
    plain = read_metrics(train(*arguments))["after"]
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = read_metrics(train(*arguments, "trainer.compile_config={backend: eager}"))["after"]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert compiled == pytest.approx(plain, rel=1e-4)


def test_composer_callbacks_and_loggers_work_with_transforms(train):
    train(*TINY_LM, "callbacks.lr_monitor={}", "loggers.file={filename: log.txt}")
    log = Path("log.txt").read_text()
    for logged in ("lr-AdamW", "metrics/eval/loss", "drop_rate"):
        assert logged in log


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.name=lama", "Did you mean 'llama'?"),
        ("model.options.hiden_size=8", "model.options.hiden_size: unknown key. Did you mean 'hidden_size'?"),
        ("model={source: factory, name: 'nowhere.py:f'}", "model.name: can't import"),
        ("data.batch_size=400", "data.batch_size: 400 is more than"),
        ("data.path=missing.txt", "data.path: missing.txt doesn't exist"),
        ("trainer.load_path=images", "holds no checkpoint"),
    ],
)
def test_invalid_recipe_creates_no_run_directory(cli, override, message):
    assert message in cli("train", *TINY_LM, override, fails=True)
    assert not Path("runs").exists()


@pytest.mark.parametrize(("source", "name"), [("torchvision", "resnet_18"), ("timm", "resnet_18")])
def test_unknown_image_model_error_suggests_name(cli, source, name):
    arguments = ["image_classification", *SMALL_IMAGES, f"model={{source: {source}, name: {name}}}"]
    assert "Did you mean 'resnet18'?" in cli("train", *arguments, fails=True)


def test_a_transform_that_matches_nothing_is_an_error_without_a_traceback(cli):
    assert "fuse_parallel_linears" in cli(
        "train", "image_classification", *SMALL_IMAGES, "model={source: timm, name: test_resnet}",
        "algorithms.fuse_parallel_linears={}", fails=True,
    )  # fmt: skip


def test_diverged_run_keeps_last_finite_checkpoint(cli):
    arguments = [*TINY_LM, "trainer.save_interval=2ba", FAULT_INJECTION, "callbacks.fault={kind: diverge, step: 3}"]
    assert "diverged: the loss is nan at step 4" in cli("train", *arguments, fails=True)
    (run_directory,) = Path("runs").iterdir()
    assert all(weight.isfinite().all() for weight in load_saved_state(run_directory)["model"].values())


@pytest.mark.parametrize(
    "activations", ["nvfp4", *(f"{{format: int8, observer: {name}}}" for name in ("minmax", "percentile", "histogram"))]
)
def test_static_scales_train_and_reload(train, activations):
    run_directory = train(*TINY_LM, "algorithms={}", f"algorithms.aware_substitution.activations={activations}")
    metrics = read_metrics(run_directory)
    assert metrics["after"]["loss"] < metrics["before"]["loss"]
    trained = load_trained(run_directory)
    assert trained.module(**trained.example_inputs).logits.isfinite().all()


@pytest.mark.parametrize("key", ["trainer.max_duration", "trainer.save_interval", "scheduler.t_warmup"])
def test_token_durations_are_rejected_for_images(cli, key):
    message = cli("train", "image_classification", *SMALL_IMAGES, f"{key}=1e3tok", fails=True)
    assert f"{key} is 1e3tok, but images have no tokens" in message


@pytest.mark.filterwarnings("ignore:Setting `device_eval_microbatch_size")
def test_automatic_microbatching_applies_to_evaluation():
    recipe = load_recipe(TINY_LM[0], [*TINY_LM[1:], "trainer.device_train_microbatch_size=auto"])
    assert TrainerBuilder(recipe).evaluator.auto_microbatching


@pytest.mark.parametrize(
    ("overrides", "supports_bf16", "expected"),
    [
        ([], True, "amp_bf16"),
        ([], False, None),
        (["trainer.device=cpu"], True, None),
        (["trainer.precision=fp32"], True, "fp32"),
    ],
)
def test_default_gpu_precision_is_bf16_if_supported(monkeypatch, overrides, supports_bf16, expected):
    builder = TrainerBuilder(load_recipe(TINY_LM[0], [*TINY_LM[1:], *overrides]))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: supports_bf16)
    monkeypatch.setattr("composer_fx.cli.training.trainer_builder.Trainer", dict)
    assert builder.build_trainer("run", [])["precision"] == expected
