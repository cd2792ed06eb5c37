"""The loop of one sweep worker."""

import math
import warnings
from functools import partial
from pathlib import Path

import optuna
from composer.utils import dist
from optuna.trial import TrialState

from ...configs import RecipeError
from ...configs.errors import wrap_config_errors
from ...configs.merge import Values
from ...configs.sweep import format_choice
from ..training import check_model_and_data, format_metrics, suppress_library_output
from .isolation import Metrics, TrialFailedError, run_trial
from .results import write_results
from .space import SearchSpace
from .study import FAILURE_REASON_KEY, INDEX_KEY, TrialQueue


def run_sweep(layers: Values) -> Path:
    """Runs trials until the queue is empty, then writes the results.

    Args:
        layers: The merged recipe values, with interpolations unresolved.

    Returns:
        The sweep directory.

    Raises:
        RecipeError: If the recipe or the storage is invalid, or no trial completed.
    """
    if dist.get_world_size() > 1:
        raise RecipeError("a trial runs in one process. For parallel trials, start `composer-fx sweep` several times.")
    space = SearchSpace(layers)
    recipe = space.base_recipe.copy_with_absolute_paths()
    # An invalid model name or data path raises here, rather than being recorded as every trial's failure.
    with suppress_library_output():
        check_model_and_data(recipe)
    directory = Path(recipe.output_dir) / f"{recipe.name}-trials"
    with wrap_config_errors("output_dir"):
        directory.mkdir(parents=True, exist_ok=True)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        warnings.filterwarnings("ignore", "Heartbeat of storage")  # TrialQueue records the heartbeats
        with TrialQueue(space, directory) as queue:
            print(f"Sweep directory: {directory}", flush=True)
            while trial := queue.pop_trial():
                try:
                    state, values = _evaluate_trial(trial, queue, directory)
                    queue.study.tell(trial, values, state, skip_if_finished=True)
                except optuna.exceptions.UpdateFinishedTrialError:
                    print("  requeued by another worker, because this worker's heartbeat expired", flush=True)
    write_results(queue.study, space, directory)
    return directory


def _evaluate_trial(trial: optuna.Trial, queue: TrialQueue, directory: Path) -> tuple[TrialState, list[float] | None]:
    """Trains the trial's recipe. Returns its final state and objective values."""
    space, trial_index = queue.space, trial.user_attrs[INDEX_KEY]
    objectives = space.options.objectives
    settings = space.suggest_settings(trial) if trial_index else {}
    trial.set_user_attr("settings", settings)
    overrides = " ".join(f"{key}={format_choice(value)}" for key, value in settings.items())
    print(f"Trial {trial_index} of {space.trial_count}: {overrides}" if trial_index else "Baseline", flush=True)

    def prune_if_needed(step: int, metrics: Metrics) -> None:
        if space.options.pruner and objectives[0] in metrics:
            trial.report(metrics[objectives[0]], step)
            if trial_index and trial.should_prune():
                trial.set_user_attr("metrics", metrics)
                trial.set_user_attr(FAILURE_REASON_KEY, f"pruned at step {step}")
                raise optuna.TrialPruned(f"pruned at step {step}: {format_metrics(metrics)}")

    try:
        recipe = (
            space.build_trial_recipe(settings) if trial_index else space.build_baseline_recipe()
        ).copy_with_absolute_paths()
        trial_directory = directory / (f"trial-{trial_index}" if trial_index else "baseline")
        trial_directory.mkdir(exist_ok=True)
        (trial_directory / "recipe.yaml").write_text(recipe.to_yaml(), encoding="utf-8")
        metrics = run_trial(
            recipe, trial_directory / "log.txt", prune_if_needed, partial(queue.record_heartbeat, trial)
        )
        for name in (*objectives, space.options.quality_metric):
            if name not in metrics:
                raise TrialFailedError(f"the model has no validation metric named {name}")
            if math.isnan(metrics[name]):  # Optuna would fail the trial without a reason, which means a retry
                raise TrialFailedError(f"the validation {name} is NaN")
    except optuna.TrialPruned as pruned:
        print(f"  {pruned}", flush=True)
        return TrialState.PRUNED, None
    except (RecipeError, TrialFailedError) as error:
        trial.set_user_attr(FAILURE_REASON_KEY, str(error))
        print(f"  failed: {error}", flush=True)
        return TrialState.FAIL, None
    trial.set_user_attr("metrics", metrics)
    print(f"  {format_metrics(metrics)}", flush=True)
    return TrialState.COMPLETE, [metrics[name] for name in objectives]
