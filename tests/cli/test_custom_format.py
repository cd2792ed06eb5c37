"""examples/custom_format.py through the function, an export, a Trainer, a recipe and resume."""

import json
import runpy
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from composer import Trainer
from composer.models import ComposerClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from composer_fx import fx
from composer_fx.algorithms import AwareSubstitution
from composer_fx.cli.training import load_trained
from composer_fx.configs import RecipeError, load_algorithms
from composer_fx.fx.numerics import parsing

from .conftest import TINY_LM, load_saved_state

EXAMPLE = Path(__file__).parents[2] / "examples/custom_format.py"


@pytest.fixture(autouse=True)
def unregister_formats(monkeypatch):
    """Starts each test without the example's format. Returns a function that unregisters it again."""
    monkeypatch.setattr(parsing, "_registered_formats", {})
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if Path(entry).resolve() != EXAMPLE.parent.resolve()])

    def unregister_formats():
        parsing._registered_formats.clear()
        sys.modules.pop(EXAMPLE.stem, None)

    unregister_formats()
    return unregister_formats


def compute_ternary_linear(x, linear):
    scale = linear.weight.abs().mean(1, keepdim=True)
    return F.linear(x, (linear.weight / scale).round().clamp(-1, 1) * scale, linear.bias)


def test_function_and_onnx_export(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "ternary" in capsys.readouterr().out
    model, x = nn.Sequential(nn.Linear(16, 8)), torch.randn(4, 16)
    fx.apply_aware_substitution(model, weights="ternary")
    torch.testing.assert_close(model(x), compute_ternary_linear(x, model[0]))
    model = nn.Sequential(nn.Linear(16, 8))
    fx.apply_aware_substitution(model, weights={"format": "Ternary", "per_tensor": True}, activations="ternary")
    session = onnxruntime.InferenceSession(fx.export_onnx(model, (x,), "model.onnx"))
    (actual,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), model(x))


def test_trainer_and_resume():
    runpy.run_path(str(EXAMPLE))
    x = torch.randn(8, 16)
    loader = DataLoader(TensorDataset(x, torch.arange(8) % 4), batch_size=4)

    def train_model(**options):
        model = ComposerClassifier(nn.Sequential(nn.Linear(16, 4)), num_classes=4)
        optimizer, algorithm = torch.optim.SGD(model.parameters(), 0.5), AwareSubstitution(weights="ternary")
        options |= {"max_duration": "2ep", "progress_bar": False, "device": "cpu"}
        Trainer(model=model, train_dataloader=loader, optimizers=optimizer, algorithms=algorithm, **options).fit()
        return model.module

    expected = train_model(save_folder="checkpoints", save_filename="ep{epoch}.pt")
    resumed = train_model(load_path="checkpoints/ep1.pt")
    assert torch.equal(resumed[0].weight, expected[0].weight)
    torch.testing.assert_close(resumed(x), compute_ternary_linear(x, resumed[0]))


def test_recipe_and_resume(cli, train, unregister_formats):
    overrides = [*TINY_LM, "algorithms={}", "algorithms.aware_substitution.weights=ternary"]
    assert "unknown format 'ternary'" in cli("train", *overrides, fails=True)
    Path(EXAMPLE.name).write_text(EXAMPLE.read_text())
    run_directory = train(*overrides, f"imports={EXAMPLE.name}")
    assert "ternary" in json.dumps(json.loads((run_directory / "report.json").read_text()))
    unregister_formats()
    assert "Resuming at step 4" in cli("train", "--resume", run_directory, "trainer.max_duration=6ba")
    assert load_saved_state(run_directory)["timestamp"]["Timestamp"]["batch"] == 6
    unregister_formats()
    trained = load_trained(run_directory)
    trained.module(**trained.example_inputs)
    assert "ternary" in str(fx.report(trained.module))


def test_load_algorithms_imports_modules():
    algorithms = {"aware_substitution": {"weights": "ternary"}}
    assert len(load_algorithms({"imports": [str(EXAMPLE)], "algorithms": algorithms})) == 1
    with pytest.raises(RecipeError, match=r"imports: can't import 'missing\.py'"):
        load_algorithms({"imports": ["missing.py"], "algorithms": algorithms})
