"""Run directories that commit 3eda4ae saved, with all three transforms and static activation scales."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from composer_fx import fx
from composer_fx.cli.training import load_trained

from .conftest import read_metrics

STORED_RUNS = Path(__file__).parents[1] / "fixtures/3eda4ae/runs"


@pytest.fixture(params=["causal_lm", "text_classification"])
def run_directory(request):
    return Path(shutil.copytree(STORED_RUNS / request.param, request.param, symlinks=True))


def test_stored_run_loads_and_exports_with_identical_logits(cli, run_directory):
    expected = torch.tensor(json.loads((run_directory / "expected_logits.json").read_text()))
    trained = load_trained(run_directory)
    cli("export", run_directory, "--format", "hf")
    for module in (trained.module, fx.load_pretrained(run_directory / "hf")):
        logits = module(**trained.example_inputs).logits
        actual = logits[:, -1, :8] if logits.ndim == 3 else logits
        torch.testing.assert_close(actual.flatten(), expected, atol=1e-4, rtol=0)


def test_stored_run_resumes(cli, run_directory):
    stored_metrics = read_metrics(run_directory)
    cli("train", "--resume", run_directory)
    assert read_metrics(run_directory)["after"] == pytest.approx(stored_metrics["after"], rel=1e-4)
    output = cli("train", "--resume", run_directory, "trainer.max_duration=6ba")
    assert "Resuming at step 4" in output and "Trained 6 steps" in output
    assert read_metrics(run_directory)["before"] == stored_metrics["before"]
