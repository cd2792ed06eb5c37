import copy
import json
import math
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from PIL import Image
from torch.nn import functional

from composer_fx import fx
from composer_fx.cli.training import create_task, load_trained
from composer_fx.configs import load_recipe

from .conftest import TINY_CHAT, TINY_LM, load_saved_state, read_metrics
from .test_train import FROM_SCRATCH, SMALL_IMAGES, TINY_BERT

INT4_ONLY = ["algorithms={}", "algorithms.aware_substitution.weights=int4"]
NO_CALIBRATION = "--calibration-batches=0"


@pytest.fixture
def evaluate(cli):
    """Runs `composer-fx eval`, and returns its results by variant."""
    return lambda *arguments: {row["variant"]: row for row in json.loads(cli("eval", *arguments, "--json"))["results"]}


@pytest.mark.slow
def test_run_rows_match_training_metrics_and_exports(cli, train, evaluate):
    pytest.importorskip("onnxruntime")
    run_directory = train(*TINY_CHAT, *INT4_ONLY, "algorithms.aware_substitution.start=2ba")
    exports = {"model.onnx": "onnx", "hf": "hf", "packed": "compressed-tensors"}
    for path, export_format in exports.items():
        cli("export", run_directory, "--format", export_format, "-o", path)
    results = evaluate(run_directory, *exports, NO_CALIBRATION)
    assert list(results) == ["float", "rounded to nearest", "as trained", *exports]
    expected = results["as trained"]["metrics"]
    assert expected["loss"] == pytest.approx(read_metrics(run_directory)["after"]["loss"], rel=1e-5)
    for path in exports:
        assert results[path]["metrics"] == pytest.approx(expected, rel=1e-2)
    assert results["model.onnx"]["size_bytes"] == Path("model.onnx").stat().st_size
    assert "an export is an .onnx file" in cli("eval", run_directory, "text.txt", NO_CALIBRATION, fails=True)


def test_float_row_has_weights_from_before_quantization(train, evaluate):
    arguments = [*TINY_LM, "scheduler=null"]
    float_run = train(*arguments, "algorithms={}", "trainer.max_duration=2ba")
    run_directory = train(*arguments, *INT4_ONLY, "algorithms.aware_substitution.start=2ba")
    saved_weights = torch.load(run_directory / "float_weights.pt")
    torch.testing.assert_close(dict(saved_weights), dict(load_saved_state(float_run)["model"]))
    expected = read_metrics(float_run)["after"] | {"kl_divergence": 0}
    assert evaluate(run_directory, NO_CALIBRATION)["float"]["metrics"] == pytest.approx(expected, rel=1e-5)


def test_formats_of_recipe_match_direct_computation(cli):
    output = cli("eval", *TINY_LM, "--formats", "q4_0,int8/int8", "--calibration-batches=2", "--json")
    float_row, rounded, *others = json.loads(output)["results"]
    assert [(row["variant"], row["detail"]) for row in others] == [
        ("calibrated", "q4_0"),
        ("rounded to nearest", "int8/int8"),
        ("calibrated", "int8/int8"),
    ]
    recipe = load_recipe(TINY_LM[0], TINY_LM[1:])
    task = create_task(recipe)
    input_ids = torch.stack(list(task.load_datasets().validation))
    torch.manual_seed(recipe.seed)
    module = task.build_model(None).model.eval()
    quantized = fx.apply_aware_substitution(copy.deepcopy(module), weights="q4_0")
    expected, actual = (
        torch.distributions.Categorical(logits=m(input_ids).logits[:, :-1]) for m in (module, quantized)
    )
    divergence = torch.distributions.kl_divergence(expected, actual).mean().item()
    loss = -actual.log_prob(input_ids[:, 1:]).mean().item()
    expected_metrics = {"loss": loss, "perplexity": math.exp(loss), "kl_divergence": divergence}
    assert rounded["metrics"] == pytest.approx(expected_metrics, rel=2e-2)
    assert others[0]["metrics"] != rounded["metrics"]
    # GGML stores a block of 32 weights in 18 bytes.
    weight_count = sum(weight.numel() for name, weight in module.named_parameters() if "_proj" in name)
    assert float_row["size_bytes"] - rounded["size_bytes"] == weight_count * (4 - 18 / 32)
    assert "--formats: " in cli("eval", *TINY_LM, "--formats", "int44x", fails=True)


def test_classifier_rows_and_predictions_agree(cli, train, evaluate):
    run_directory = train("text_classification", *TINY_BERT, "algorithms={}", "optimizer.lr=0.01")
    splits = create_task(load_trained(run_directory).recipe).load_datasets()
    splits.validation.select_columns(["text"]).to_csv("unlabeled.csv")
    predictions = [json.loads(line) for line in cli("predict", run_directory, "unlabeled.csv").splitlines()]
    assert [row["input"] for row in predictions] == list(splits.validation["text"])
    assert cli("predict", run_directory, "--prompt", predictions[0]["input"]) == f"{predictions[0]['label']}\n"

    labels, results = list(splits.validation["label"]), evaluate(run_directory)
    majority_label = results["majority class"]["detail"]
    assert list(splits.train["label"]).count(majority_label) == max(map(list(splits.train["label"]).count, "abc"))
    for variant, predicted in [
        ("majority class", [majority_label] * len(labels)),
        ("as trained", [row["label"] for row in predictions]),
    ]:
        correct = [label for label, other in zip(labels, predicted, strict=True) if label == other]
        scores = [2 * correct.count(name) / (labels + predicted).count(name) for name in {*labels, *predicted}]
        assert results[variant]["metrics"]["accuracy"] == pytest.approx(len(correct) / len(labels))
        assert results[variant]["metrics"]["macro_f1"] == pytest.approx(sum(scores) / len(scores))
    assert "macro F1" in cli("eval", run_directory)
    assert "Set --column" in cli("predict", run_directory, "chat.jsonl", fails=True)


def test_image_predictions_equal_those_from_exported_processor(cli, train):
    model = "model={source: transformers, name: vit, options: {patch_size: 4}}"
    run_directory = train(
        "image_classification", *SMALL_IMAGES, *TINY_BERT[:2], model, "algorithms={}", "data.image_size=20"
    )
    predictions = [json.loads(line) for line in cli("predict", run_directory, "images").splitlines()]
    assert len(predictions) == 16
    trained = load_trained(run_directory)
    inputs = trained.build_preprocessor()([Image.open(row["input"]) for row in predictions], return_tensors="pt")
    expected = functional.softmax(trained.module(**inputs).logits, -1).amax(-1).tolist()
    assert [row["probability"] for row in predictions] == pytest.approx(expected, abs=1e-3)


def test_predict_answers_in_chat_template_and_stops(cli, train):
    rows = [{"prompt": f"{number}?", "completion": "yes"} for number in range(20)]
    Path("chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ["data.format=chat", "algorithms={}", "optimizer.lr=0.02", "trainer.max_duration=24ba"]
    run_directory = train(*TINY_CHAT, *arguments, "trainer.eval_interval=0")
    assert cli("predict", run_directory, "--prompt", "7?") == "yes\n"
    first_line = cli("predict", run_directory, "chat.jsonl", "--max-new-tokens=2").splitlines()[0]
    assert json.loads(first_line) == {"input": "0?", "completion": "ye"}


@pytest.mark.parametrize("key", ["data.pth", "trainer.max_duraton", "algorithms.aware_substitution.weigts"])
def test_misspelled_key_is_reported_without_importing_torch(key):
    code = "import sys; sys.modules['torch'] = None; from composer_fx.cli import main; sys.exit(main(sys.argv[1:]))"
    result = subprocess.run(
        [sys.executable, "-c", code, "train", "quickstart", f"{key}=1"], text=True, capture_output=True
    )
    assert result.stderr.startswith(f"error: {key}: unknown key. Did you mean")


def test_zero_duration_calibrates_and_leaves_exportable_run(cli, train, evaluate):
    arguments = [*TINY_LM, *INT4_ONLY, "trainer.max_duration=0ba"]
    assert "unless aware_substitution has calibration_batches" in cli("train", *arguments, fails=True)
    run_directory = train(*arguments, "algorithms.aware_substitution.calibration_batches=2")
    metrics = read_metrics(run_directory)
    assert (metrics["steps"], metrics["quantized_after"]) == (0, True)
    cli("export", run_directory, "--format", "hf")
    with patch.object(fx, "calibrate_model", side_effect=AssertionError("the run is already calibrated")):
        results = evaluate(run_directory, run_directory / "hf")
    assert evaluate(run_directory, "--calibration-batches=2")["calibrated"] == results["calibrated"]
    assert results["rounded to nearest"]["metrics"]["loss"] == pytest.approx(metrics["before"]["loss"], rel=1e-6)
    for variant in ("calibrated", "as trained", str(run_directory / "hf")):
        assert results[variant]["metrics"]["loss"] == pytest.approx(metrics["after"]["loss"], rel=1e-6)
    cli("train", "--resume", run_directory)
    assert read_metrics(run_directory)["after"] == pytest.approx(metrics["after"], rel=1e-6)


@pytest.mark.slow
def test_finetune_chat_trains_like_untransformed_model_then_quantizes(cli, train, evaluate):
    arguments = ["finetune_chat", *FROM_SCRATCH, TINY_CHAT[-1], "optimizer={name: sgd, lr: 0.5}"]
    output = cli("train", *arguments, "algorithms.aware_substitution.calibration_batches=2")
    (run_directory,) = Path("runs").iterdir()
    disabled_names = ("skip_padding", "fuse_linear_cross_entropy", "aware_substitution")
    plain_run = train(*arguments, *(f"algorithms.{name}=false" for name in disabled_names))
    actual = torch.load(run_directory / "float_weights.pt")
    torch.testing.assert_close(dict(actual), dict(load_saved_state(plain_run)["model"]))
    for pattern in (
        r"step 0: .*\(quantized\)",
        r"after: .*\(quantized\)",
        r"\d+% of the positions were padding",
        r"Time saved: about [\d.]+ s",
        "tokens/s",
    ):
        assert re.search(pattern, output)
    assert re.search(r"after: .*\(float\)", cli("train", "--resume", plain_run))
    cli("train", "--resume", run_directory, "trainer.max_duration=6ba")
    assert read_metrics(run_directory)["quantized_after"]
    pytest.importorskip("gguf")
    cli("export", run_directory, "-o", "model.gguf")
    results = evaluate(run_directory, "model.gguf", NO_CALIBRATION)
    assert results["model.gguf"]["metrics"]["loss"] == pytest.approx(results["as trained"]["metrics"]["loss"], rel=0.01)
