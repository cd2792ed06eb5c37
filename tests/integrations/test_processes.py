import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .jobs import assert_identical

ROOT = Path(__file__).parents[2]
WITHOUT_COMPOSER = """
import sys
sys.modules["composer"] = None  # makes its import fail
from tests.integrations.jobs import create_trainer, get_logged_values
from tests.integrations.lightning_jobs import LanguageModel, fit_module

directory = sys.argv[1]
trainer = create_trainer(directory, f"{directory}/recipe.yaml", max_steps=1)
trainer.train()
assert get_logged_values(trainer, "aware_substitution/sites")
fit_module(LanguageModel(), directory, f"{directory}/recipe.yaml", max_steps=1)
"""


@pytest.mark.slow
def test_trainers_run_without_composer(tmp_path):
    pytest.importorskip("lightning")
    (tmp_path / "recipe.yaml").write_text("extends: pretrain_lm\nalgorithms:\n  AwareSubstitution: {start: 0ba}\n")
    subprocess.run([sys.executable, "-c", WITHOUT_COMPOSER, tmp_path], cwd=ROOT, check=True)


@pytest.mark.slow
def test_two_ranks_agree_and_resume_bit_identically(tmp_path):
    pytest.importorskip("lightning")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launcher, "-m", "tests.integrations.jobs", tmp_path], cwd=ROOT, check=True, timeout=600)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert_identical(first, second)
    for name in ("transformers", "lightning"):
        assert_identical(first[f"{name}_resumed"], first[name])
