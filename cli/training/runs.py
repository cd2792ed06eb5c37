"""Executes a training run in its own directory."""

import contextlib
import itertools
import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock
from composer import Event, Trainer
from composer.utils import dist, get_device

from ... import fx
from ...configs import Recipe, RecipeError
from ...configs.components import is_transform
from ...configs.errors import wrap_config_errors
from ..reports import format_report
from .checkpoints import RunCheckpointSaver, find_resume_checkpoint
from .float_weights import save_float_weights_at_start
from .progress import ProgressCallback, get_quantization_passes, is_quantized, print_rank_zero
from .savings import Savings, SavingsCallback
from .summary import format_summary
from .trainer_builder import TrainerBuilder, suppress_library_output


@dataclass(frozen=True)
class RunResult:
    """The result of `train`.

    Attributes:
        run_directory: The directory with the run's recipe, checkpoints, metrics and report.
        metrics: The held-out metrics of the final weights.
        seconds: The wall-clock time of the training steps, without evaluation.
    """

    run_directory: Path
    metrics: dict[str, float]
    seconds: float


def train(recipe: Recipe, resume: str | Path | None = None, accept_changes: bool = False) -> RunResult:
    """Trains a recipe in a new run directory, or resumes a run.

    Args:
        recipe: The recipe to train.
        resume: The directory of a run to resume from its last checkpoint.
        accept_changes: Whether to resume although the algorithms, data or schedule differ from the checkpoint's.

    Returns:
        The run directory and the final metrics.

    Raises:
        RecipeError: If the recipe, its data or the checkpoint is invalid, or training diverges.
    """
    recipe = recipe.copy_with_absolute_paths()
    directory = Path(resume).resolve() if resume else None
    if set("{}") & set(str(directory or recipe.output_dir)):
        raise RecipeError(f"{directory or recipe.output_dir}: Composer can't save to a path with braces in it")
    if dist.get_world_size() > 1 or recipe.fsdp:
        advice = "several processes need Composer's launcher: composer -n 2 -m composer_fx.cli"
        with wrap_config_errors(advice, RuntimeError):
            dist.initialize_dist(get_device(recipe.trainer.get("device")), recipe.trainer.get("dist_timeout", 300.0))

    with suppress_library_output(), contextlib.ExitStack() as stack:
        results, checkpoint = _call_on_rank_zero(_open_run_directory, directory, stack) if directory else ({}, None)
        builder = TrainerBuilder(recipe, accept_changes, resolve_load_path=checkpoint is None)
        if directory is None:  # created last, so that an invalid recipe leaves no directory
            directory = _call_on_rank_zero(_create_run_directory, Path(recipe.output_dir), recipe.name)
            results, _ = _call_on_rank_zero(_open_run_directory, directory, stack)
        checkpoint_directory, results_path = directory / "checkpoints", directory / "metrics.json"
        progress = ProgressCallback(recipe.trainer.get("progress_bar", True))
        savings_callback = SavingsCallback()
        trainer = builder.build_trainer(directory.name, [progress, savings_callback], checkpoint_directory, checkpoint)
        stack.callback(trainer.engine.close)  # Trainer.close() would wait for ranks that an error has stopped
        save_float_weights_at_start(trainer.state, directory)

        start_step = trainer.state.timestamp.batch.value
        _call_on_rank_zero(_save_recipe, directory, recipe, start_step)
        print_rank_zero(f"Run directory: {directory}\nData: {builder.splits}")
        if checkpoint:
            print_rank_zero(f"Resuming at step {start_step}")
        else:
            trainer.eval()
            results |= {"before": progress.evaluations[start_step], "quantized_before": is_quantized(trainer.state)}
            _write_atomically(results_path, json.dumps(results, indent=2))
        try:
            metrics = fit_and_evaluate(trainer, progress)
        except (KeyboardInterrupt, SystemExit):
            print_rank_zero(f"\nStopped. Resume with: composer-fx train --resume {shlex.quote(str(directory))}")
            raise

        step_count, seconds = trainer.state.timestamp.batch.value, trainer.state.timestamp.total_wct.total_seconds()
        results |= {
            "after": metrics,
            "quantized_after": is_quantized(trainer.state),
            "steps": step_count,
            "seconds": seconds,
        }
        _write_atomically(results_path, json.dumps(results, indent=2))
        report, savings = None, Savings({}, 0.0)
        if (step_count > start_step or not checkpoint) and any(map(is_transform, recipe.get_components("algorithms"))):
            report = fx.report(builder.model)
            _write_atomically(directory / "report.json", json.dumps(report.to_dict(), indent=2))
            _write_atomically(directory / "report.txt", f"{format_report(report)}\n")
            example = trainer.state.device.batch_to_device(builder.splits.get_example_batch())
            savings = savings_callback.estimate_savings(builder.model, report, None if recipe.fsdp else (example,))
        print_rank_zero(f"\n{format_summary(directory, results, trainer.state, report, savings)}")
    return RunResult(directory, metrics, seconds)


def fit_and_evaluate(trainer: Trainer, progress: ProgressCallback) -> dict[str, float]:
    """Trains for the remaining duration, and returns the held-out metrics of the final weights."""
    state = trainer.state
    assert state.max_duration is not None
    if state.timestamp < state.max_duration:
        trainer.fit()
    elif state.max_duration.value == 0 and not any(item.has_started for item in get_quantization_passes(state)):
        _calibrate_without_training(trainer)
    if state.timestamp.batch.value not in progress.evaluations:
        trainer.eval()
    return progress.evaluations[state.timestamp.batch.value]


def _calibrate_without_training(trainer: Trainer) -> None:
    """`Trainer.fit` refuses a duration of zero, so this sends the event on which the algorithm calibrates."""
    trainer.engine.run_event(Event.FIT_START)
    if not is_quantized(trainer.state):
        raise RecipeError("algorithms.aware_substitution.start: is never reached, as trainer.max_duration is zero")
    trainer.eval()
    for callback in trainer.state.callbacks:
        if isinstance(callback, RunCheckpointSaver):
            callback.save_checkpoint(trainer.state, trainer.logger)
    trainer.engine.run_event(Event.FIT_END)


def _call_on_rank_zero(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` on global rank 0, and returns its result on every rank."""
    results = [function(*arguments) if dist.get_global_rank() == 0 else None]
    dist.broadcast_object_list(results)
    return results[0]


def _create_run_directory(parent: Path, name: str) -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    with wrap_config_errors("output_dir"):
        parent.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            directory = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
            with contextlib.suppress(FileExistsError):
                directory.mkdir()
                return directory
    raise AssertionError("unreachable")


def _open_run_directory(directory: Path, stack: contextlib.ExitStack) -> tuple[dict[str, Any], Path | None]:
    """Locks `directory` until `stack` closes, and returns its results and the checkpoint to resume from."""
    try:
        stack.enter_context(filelock.FileLock(directory / ".lock").acquire(blocking=False))
    except filelock.Timeout:
        raise RecipeError(f"{directory}: another process is still training in this directory") from None
    results_path = directory / "metrics.json"
    with wrap_config_errors(str(results_path)):
        results = json.loads(results_path.read_text()) if results_path.exists() else {"format_version": 1}
    return results, find_resume_checkpoint(directory / "checkpoints", has_results="after" in results)


def _save_recipe(directory: Path, recipe: Recipe, step: int) -> None:
    """Writes recipe.yaml, and keeps a previous version that differs."""
    path, backup_path, text = directory / "recipe.yaml", directory / f"recipe-until-step-{step}.yaml", recipe.to_yaml()
    if path.exists() and (previous_text := path.read_text(encoding="utf-8")) != text and not backup_path.exists():
        _write_atomically(backup_path, previous_text)
    _write_atomically(path, text)


def _write_atomically(path: Path, text: str) -> None:
    if dist.get_global_rank() == 0:
        staging_path = path.with_name(f".{path.name}.partial")
        staging_path.write_text(text, encoding="utf-8")
        staging_path.replace(path)
