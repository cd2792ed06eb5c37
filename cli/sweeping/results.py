"""The outputs of a sweep: a table, a CSV file, a plot and the best recipe."""

import csv
import math
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

import filelock
import optuna
from matplotlib.figure import Figure
from optuna.trial import TrialState
from tabulate import tabulate

from ...configs import RecipeError
from ...configs.sweep import format_choice
from .isolation import Metrics
from .space import SearchSpace, Settings
from .study import FAILURE_REASON_KEY, get_trials_by_index

MAX_ANNOTATED_POINTS = 30
_STATE_NAMES = {TrialState.COMPLETE: "done", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


@dataclass(frozen=True)
class TrialResult:
    """One row of the results. Index 0 is the baseline."""

    index: int
    state: str
    settings: Settings
    metrics: Metrics
    failure_reason: str

    @property
    def name(self) -> str:
        """The trial's label in the table and the plot."""
        return str(self.index or "baseline")

    def get_cost(self, metric: str) -> float:
        """Returns `metric`, negated if higher is better."""
        return -self.metrics[metric] if metric == "accuracy" else self.metrics[metric]


def write_results(study: optuna.Study, space: SearchSpace, directory: Path) -> None:
    """Prints the results table, and writes results.csv, results.png and best.yaml to `directory`.

    Raises:
        RecipeError: If no trial besides the baseline completed, and none is running.
    """
    with filelock.FileLock(directory / ".results.lock"):  # workers that share the directory may finish concurrently
        results = [
            TrialResult(
                index,
                _STATE_NAMES.get(trial.state, "running"),
                trial.user_attrs.get("settings", {}),
                trial.user_attrs.get("metrics", {}),
                trial.user_attrs.get(FAILURE_REASON_KEY, ""),
            )
            for index, trial in get_trials_by_index(study).items()
        ]
        quality_metric, objectives = space.options.quality_metric, space.options.objectives
        ranking_metric = "time" if objectives == ["time"] else quality_metric
        completed = [result for result in results if result.state == "done"]
        best = min(
            (result for result in completed if result.index),
            key=lambda result: (result.get_cost(ranking_metric), result.metrics.get("loss", math.inf)),
            default=None,
        )
        pareto_front = _find_pareto_front(completed, quality_metric) if len(objectives) == 2 else []

        _write_csv(results, space, directory / "results.csv")
        print(f"\n{_format_table(results, space, best, pareto_front)}\n\nResults: {directory / 'results.csv'}")
        if running_count := sum(result.state == "running" for result in results):
            print(f"Other workers still have {running_count} running. The last worker prints the full results.")
        if best is None:
            if running_count:
                return
            raise RecipeError(f"no trial finished. Their logs are in {directory}; name=NEW_NAME starts a new sweep.")
        _plot_results(completed, best, pareto_front, quality_metric).savefig(directory / "results.png", dpi=150)
        best_recipe = space.build_trial_recipe(best.settings).copy_with_absolute_paths()
        (directory / "best.yaml").write_text(best_recipe.to_yaml(), encoding="utf-8")
    baseline = "".join(f" (baseline {result.metrics[ranking_metric]:.4f})" for result in completed if not result.index)
    print(f"Plot: {directory / 'results.png'}")
    print(f"Best: trial {best.index}, {ranking_metric} {best.metrics[ranking_metric]:.4f}{baseline}")
    print(f"Train it with: composer-fx train {shlex.quote(str(directory / 'best.yaml'))}")


def _find_pareto_front(results: list[TrialResult], metric: str) -> list[TrialResult]:
    """Returns the results whose `metric` is better than that of every faster result, in order of time."""
    front: list[TrialResult] = []
    for result in sorted(results, key=lambda result: (result.metrics["time"], result.get_cost(metric))):
        if not front or result.get_cost(metric) < front[-1].get_cost(metric):
            front.append(result)
    return front


def _format_settings(result: TrialResult, space: SearchSpace) -> list[str]:
    return [format_choice(result.settings[key]) if key in result.settings else "" for key in space.parameters]


def _format_table(
    results: list[TrialResult], space: SearchSpace, best: TrialResult | None, pareto_front: list[TrialResult]
) -> str:
    metric = space.options.quality_metric
    rows = []
    for result in results:
        numbers = [f"{result.metrics[metric]:.4f}", f"{result.metrics['time']:.1f}"] if result.metrics else ["", ""]
        tags = ["best" * (result is best), "Pareto" * (result in pareto_front)]
        note = ", ".join(filter(None, [*tags, textwrap.shorten(result.failure_reason, 70)]))
        rows.append([result.name, result.state, *numbers, *_format_settings(result, space), note])
    keys = [key.removeprefix("algorithms.").replace(".", "\n.", 1) for key in space.parameters]
    return tabulate(rows, ["trial", "state", metric, "time (s)", *keys, "note"], disable_numparse=True)


def _write_csv(results: list[TrialResult], space: SearchSpace, path: Path) -> None:
    metric_names = list(dict.fromkeys(name for result in results for name in result.metrics))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_escape_formula, ["trial", "state", *metric_names, *space.parameters, "cause"]))
        for result in results:
            numbers = [result.metrics.get(name, "") for name in metric_names]
            texts = map(_escape_formula, [*_format_settings(result, space), result.failure_reason])
            writer.writerow([result.name, result.state, *numbers, *texts])


def _escape_formula(cell: str) -> str:
    """Prefixes a quote to a non-numeric cell that a spreadsheet would evaluate as a formula."""
    try:
        float(cell)
    except ValueError:
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
    return cell


def _plot_results(
    completed: list[TrialResult], best: TrialResult, pareto_front: list[TrialResult], metric: str
) -> Figure:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()

    def get_coordinates(results: list[TrialResult]) -> tuple[list[float], list[float]]:
        return [result.metrics["time"] for result in results], [result.metrics[metric] for result in results]

    if len(pareto_front) > 1:
        axes.step(*get_coordinates(pareto_front), where="post", color="0.6", lw=1, zorder=1, label="Pareto front")
    if other_trials := [result for result in completed if result.index and result is not best]:
        axes.scatter(*get_coordinates(other_trials), color="tab:blue", label="trial")
    if baseline := [result for result in completed if not result.index]:
        axes.scatter(*get_coordinates(baseline), color="black", marker="D", label="baseline, no transforms")
        axes.axhline(baseline[0].metrics[metric], color="black", linewidth=0.6, linestyle=":", zorder=1)
    axes.scatter(*get_coordinates([best]), color="tab:orange", marker="*", s=180, label="best trial")
    for result in completed if len(completed) <= MAX_ANNOTATED_POINTS else [best, *pareto_front]:
        if result.index:
            point = (result.metrics["time"], result.metrics[metric])
            axes.annotate(result.name, point, xytext=(6, 4), textcoords="offset points", fontsize=8)
    direction = "higher" if metric == "accuracy" else "lower"
    axes.set(xlabel="training time (s)", ylabel=f"validation {metric} ({direction} is better)")
    axes.margins(0.1)
    axes.grid(alpha=0.2)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure
