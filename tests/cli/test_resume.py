import os
import shutil
import signal
import zipfile
from pathlib import Path

import filelock
import pytest
import torch

from composer_fx.cli.training import load_trained
from composer_fx.configs import RecipeError, load_recipe

from .conftest import FAULT_INJECTION, TINY_LM, load_saved_state, read_metrics, start_command

LANGUAGE = [*TINY_LM, "model.options.attention_dropout=0.1", "algorithms.stochastic_residual.drop_warmup=0.5"]
IMAGES = [
    "image_classification",
    "model={source: timm, name: test_resnet}",
    "data={path: images, image_size: 16, batch_size: 4}",
    "algorithms.aware_substitution={weights: int8, activations: int8}",
]


@pytest.mark.parametrize(
    ("arguments", "kill_step"),
    [(LANGUAGE, 1), (LANGUAGE, 9), (IMAGES, 5), (IMAGES, 7)],
    ids=lambda value: str(value)[:9],
)
def test_killed_run_resumes_bit_identical(cli, train, arguments, kill_step):
    arguments = [*arguments, "trainer={max_duration: 10ba, save_interval: 2ba, eval_interval: 3ba}"]
    fault = f"callbacks.fault={{kind: kill, step: {kill_step}, marker_path: killed}}"
    process = start_command("train", *arguments, FAULT_INJECTION, fault)
    process.join(120)
    assert process.exitcode == -signal.SIGKILL
    (run_directory,) = Path("runs").resolve().iterdir()
    (run_directory / "checkpoints/ep1-ba10-rank0.pt").write_bytes(b"PK\3\4 cut short")

    output = cli("train", "--resume", run_directory)
    assert (f"Resuming at step {kill_step - 1}" in output) == (kill_step > 1)
    assert len(list(run_directory.glob("checkpoints/ep*.pt"))) == 1
    reference_directory = train(*arguments)
    torch.testing.assert_close(
        load_saved_state(run_directory)["model"], load_saved_state(reference_directory)["model"], rtol=0, atol=0
    )
    resumed, uninterrupted = (read_metrics(run) for run in (run_directory, reference_directory))
    assert (resumed["before"], resumed["after"]) == (uninterrupted["before"], uninterrupted["after"])


@pytest.fixture
def run_directory(train):
    return train(*TINY_LM)


def test_recipe_changes_require_accept_changes(cli, run_directory):
    resume_arguments = ["train", "--resume", run_directory, "trainer.max_duration=6ba"]
    changes = ["algorithms.aware_substitution=false", "algorithms.stochastic_residual.drop_rate=0.3"]
    recipe = (run_directory / "recipe.yaml").read_text()
    message = cli(*resume_arguments, *changes, fails=True)
    assert "algorithms.aware_substitution was dropped" in message and "--accept-changes" in message
    assert "algorithms.stochastic_residual.drop_rate was 0.1, and is now 0.3" in message
    assert "optimizer.lr was" in cli(*resume_arguments, "optimizer.lr=1", "--accept-changes", fails=True)
    assert (run_directory / "recipe.yaml").read_text() == recipe

    assert "Trained 6 steps" in cli(*resume_arguments, *changes, "--accept-changes")
    assert "aware_substitution" not in load_recipe(run_directory / "recipe.yaml").algorithms
    assert (run_directory / "recipe-until-step-4.yaml").read_text() == recipe
    assert "Trained 7 steps" in cli(*resume_arguments, "trainer.max_duration=7ba")


def test_resume_detects_changed_sample_count(cli, run_directory):
    Path("text.txt").write_text("more and more " * 99)
    assert "training_samples was" in cli("train", "--resume", run_directory, "trainer.max_duration=6ba", fails=True)


def test_equivalent_recipe_resumes(cli, run_directory):
    before = load_saved_state(run_directory)["model"]
    output = cli(
        "train", *TINY_LM, "algorithms.stochastic_residual.stochastic_method=sample", "--resume", run_directory
    )
    assert "Trained 4 steps" in output
    torch.testing.assert_close(load_saved_state(run_directory)["model"], before, rtol=0, atol=0)


def test_dropped_algorithm_is_detected_without_run_metadata(cli, run_directory):
    checkpoint = torch.load(run_directory / "checkpoints/latest-rank0.pt", weights_only=False)
    del checkpoint["state"]["callbacks"]["RunRecord"]
    torch.save(checkpoint, "plain.pt")
    arguments = [*TINY_LM, "trainer.load_path=plain.pt", "algorithms.aware_substitution=false"]
    assert "AwareSubstitution was dropped" in cli("train", *arguments, fails=True)
    with pytest.raises(RecipeError, match="holds no recipe"):
        load_trained("plain.pt")


def test_weights_only_load_allows_other_algorithms(train, run_directory):
    load_arguments = [
        f"trainer.load_path={run_directory}",
        "trainer.load_weights_only=true",
        "trainer.max_duration=1ba",
    ]
    second = load_saved_state(train(*TINY_LM, *load_arguments, "algorithms={}", "optimizer.lr=0", "seed=3"))
    assert second["timestamp"]["Timestamp"]["batch"] == 1
    torch.testing.assert_close(second["model"], load_saved_state(run_directory)["model"], rtol=0, atol=0)


def test_run_directory_is_locked(cli, run_directory):
    with filelock.FileLock(run_directory / ".lock"):
        assert "still training" in cli("train", "--resume", run_directory, fails=True)
    assert "--resume" in cli("train", run_directory, fails=True)
    assert "not a run directory" in cli("train", "--resume", "images", fails=True)


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def corrupt_tensor_data(path):
    with zipfile.ZipFile(path) as archive:
        entry = max(
            (entry for entry in archive.infolist() if "/data/" in entry.filename), key=lambda info: info.file_size
        )
    with path.open("r+b") as file:
        file.seek(entry.header_offset + 1024)
        file.write(b"\xff" * 64)


@pytest.mark.parametrize("damage_file", [truncate_file, corrupt_tensor_data, Path.unlink])
def test_damaged_checkpoint_is_rejected_and_results_are_kept(cli, train, damage_file):
    run_directory = train(*TINY_LM, "algorithms={}")
    (checkpoint,) = run_directory.glob("checkpoints/ep*")
    damage_file(checkpoint)
    expected_metrics = read_metrics(run_directory)
    expected_message = f"{checkpoint} is truncated or corrupt" if checkpoint.exists() else "has no checkpoint"
    assert expected_message in cli("train", "--resume", run_directory, fails=True)
    (run_directory / "checkpoints/latest-rank0.pt").unlink()  # as in a copy without symbolic links
    assert expected_message in cli("train", "--resume", run_directory, fails=True)
    assert read_metrics(run_directory) == expected_metrics
    with pytest.raises(RecipeError, match=r"truncated or corrupt|no such file"):
        load_trained(checkpoint)


def test_resume_falls_back_to_previous_checkpoint_but_export_does_not(cli, train):
    run_directory = train(*TINY_LM, "algorithms={}", "trainer={save_interval: 2ba, save_num_checkpoints_to_keep: 2}")
    expected_weights = load_saved_state(run_directory)["model"]
    corrupt_tensor_data(run_directory / "checkpoints/ep0-ba4-rank0.pt")
    with pytest.raises(RecipeError, match=r"ba4-rank0.pt: .* corrupt. The newest intact one is .*ba2-rank0.pt"):
        load_trained(run_directory)
    output = cli("train", "--resume", run_directory)
    assert "ep0-ba4-rank0.pt.corrupt" in output and "Resuming at step 2" in output
    torch.testing.assert_close(load_saved_state(run_directory)["model"], expected_weights, rtol=0, atol=0)

    moved_directory = shutil.move(run_directory, "moved")
    cli("train", "--resume", moved_directory, "trainer.max_duration=5ba")
    assert {path.name for path in Path("moved").glob("checkpoints/ep*.pt")} == {"ep0-ba4-rank0.pt", "ep0-ba5-rank0.pt"}


@pytest.mark.parametrize("kind", ["nan_gradient", "huge_gradient"])  # the second overflows only Adam's state
def test_non_finite_state_does_not_replace_last_checkpoint(cli, kind):
    arguments = [
        *TINY_LM,
        "algorithms={}",
        "trainer.save_interval=1ba",
        FAULT_INJECTION,
        f"callbacks.fault.kind={kind}",
    ]
    assert "not finite at step 2" in cli("train", *arguments, fails=True)
    assert [path.name for path in Path("runs").glob("*/checkpoints/ep*")] == ["ep0-ba1-rank0.pt"]
