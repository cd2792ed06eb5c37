"""How long the plain model, timm's DropPath and stochastic residuals take to reach one quality.

All share three trials for the learning rate, and each then gets four of its own. Every run is a whole schedule, with
its own warm-up and decay, so a shorter run is not a longer one cut off.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from matplotlib.axes import Axes

from . import data
from .trials import (
    CLIPPING_ONLY,
    SEEDS,
    Result,
    Settings,
    Table,
    Trial,
    format_mean_and_std,
    get_validation_loss,
    select_best_trial,
)

PLAIN, TIMM, OURS = "plain", "timm DropPath", "composer-fx"
HALF_DEPTH, HALF_BATCH = "plain, half the layers", "plain, half the batch"  # other ways to make a step cheaper
RECOMMENDED = "rising to 0.9"  # the lowest validation loss over both tasks
LAYERS = 12
# Of the plain model's time.
LENGTHS = {PLAIN: (0.7, 1.0), TIMM: (1.0,), OURS: (0.7, 1.0), HALF_DEPTH: (0.7,), HALF_BATCH: (0.7,)}
BRANCH_TIME_FRACTION = (
    0.7  # the share of a step that falls with the work in the branches; the rest is Python and the optimizer
)
# Name: the options, and the share of the branches' work that is dropped over a run.
SCHEDULES: dict[str, tuple[Settings, float]] = {
    "constant, 0.45": ({"drop_rate": 0.45}, 0.225),
    "constant, 0.8": ({"drop_rate": 0.8}, 0.4),
    "rising to 0.9": ({"drop_rate": 0.9, "drop_warmup": "1dur"}, 0.225),
    "falling from 0.9": ({"drop_rate": 0.9, "drop_decay": "1dur"}, 0.225),
}


@dataclass(frozen=True)
class Task:
    title: str
    trial: Callable[[], Trial]
    depth_key: str
    learning_rates: tuple[float, ...]
    metric: str


def _build_image_trial() -> Trial:
    sizes = {"img_size": 28, "patch_size": 7, "embed_dim": 72, "depth": LAYERS}
    pooling = {"global_pool": "avg", "class_token": False}
    overrides = {
        "model": {"source": "timm", "name": "vit_tiny_patch16_224", "options": sizes | pooling},
        "data": {"path": data.prepare_fashion_mnist(), "image_size": 28, "augment": [], "batch_size": 128},
        **CLIPPING_ONLY,
    }
    return Trial("image_classification", overrides, steps=200)


def _build_text_trial() -> Trial:
    overrides = {
        "model.options.num_hidden_layers": LAYERS,
        "data": {"path": data.prepare_bible(), "max_length": 32, "batch_size": 64},
        **CLIPPING_ONLY,
    }
    return Trial("quickstart", overrides, steps=130)


IMAGES = Task("ViT on Fashion-MNIST", _build_image_trial, "model.options.depth", (1e-3, 2e-3, 4e-3), "accuracy")
TEXT = Task(
    "Llama on the Bible", _build_text_trial, "model.options.num_hidden_layers", (1e-3, 2e-3, 4e-3), "perplexity"
)


def scale_steps(trial: Trial, factor: float) -> Trial:
    return trial.copy_with_changes(steps=round(trial.steps * factor))


def rescale_to_equal_time(trial: Trial, overrides: Settings, dropped: float) -> Trial:
    """With as many more steps as the saved work pays for."""
    return scale_steps(trial.copy_with_changes(overrides), 1 / (1 - BRANCH_TIME_FRACTION * dropped))


def build_candidates(task: Task) -> dict[str, dict[str, Trial]]:
    """Each method's own trials, all of about the plain model's time."""
    base = select_best_trial(task.trial().copy_with_changes({"optimizer.lr": rate}) for rate in task.learning_rates)
    rate = base.overrides["optimizer.lr"]
    peer = {"_target_": f"{__package__}.peers.TimmDropPath"}
    return {
        PLAIN: {
            f"learning rate {rate * factor:.2g}, weight decay {decay}": base.copy_with_changes(
                {"optimizer.lr": rate * factor, "optimizer.weight_decay": decay}
            )
            for factor, decay in product((0.7, 1.4), (0, 0.2))
        }
        | {f"learning rate {rate:.2g}": base},
        TIMM: {
            f"{'linear' if linear else 'uniform'}, {drop_rate}": base.copy_with_changes(
                {"algorithms.peer": {**peer, "drop_rate": drop_rate, "linear": linear}}
            )
            for drop_rate, linear in product((0.05, 0.2), (False, True))
        },
        OURS: {
            name: rescale_to_equal_time(
                base, {"algorithms.stochastic_residual": {**options, "drop_distribution": "linear"}}, dropped
            )
            for name, (options, dropped) in SCHEDULES.items()
        },
    }


def interpolate_time_to_quality(target_quality: float, times: list[float], qualities: list[float]) -> float | None:
    """Where the line through the runs first reaches `goal`. Higher is better; if the shortest run does, its time."""
    for index, quality in enumerate(qualities):
        if quality >= target_quality:
            between = slice(max(0, index - 1), index + 1)
            return float(np.interp(target_quality, qualities[between], times[between]))
    return None


def run_study(task: Task, axes: Axes) -> list[Table]:
    candidate_trials = build_candidates(task)
    selected = {method: select_best_trial(trials.values()) for method, trials in candidate_trials.items()}
    selected[HALF_DEPTH] = scale_steps(selected[PLAIN].copy_with_changes({task.depth_key: LAYERS // 2}), 2)
    selected[HALF_BATCH] = rescale_to_equal_time(
        selected[PLAIN], {"data.batch_size": task.trial().overrides["data"]["batch_size"] // 2}, 0.5
    )
    lengths_by_method = dict(LENGTHS)
    if selected[OURS] != candidate_trials[OURS][RECOMMENDED]:
        selected[name := f"{OURS}, {RECOMMENDED}"], lengths_by_method[name] = (
            candidate_trials[OURS][RECOMMENDED],
            LENGTHS[OURS],
        )
    tuning = [
        [method, name, trial.steps, f"{get_validation_loss(trial):.3f}", "chosen" * (trial == selected[method])]
        for method, trials in candidate_trials.items()
        for name, trial in trials.items()
    ]
    # Seeds are outermost, so that a slow spell of the machine falls on every method.
    runs: dict[str, list[list[Result]]] = {
        method: [[] for _ in lengths] for method, lengths in lengths_by_method.items()
    }
    for seed, method in product(SEEDS, runs):
        for length, results in zip(lengths_by_method[method], runs[method], strict=True):
            results.append(scale_steps(selected[method], length).copy_with_changes({"seed": seed}).run())

    sign, digits = (1, 4) if task.metric == "accuracy" else (-1, 3)
    baseline_time = statistics.mean(run.cost for run in runs[PLAIN][-1])
    target_quality = statistics.mean(run.metrics[task.metric] for run in runs[PLAIN][-1])
    rows = []
    for method, lengths in runs.items():
        times = [statistics.mean(run.cost for run in seeds) / baseline_time for seeds in lengths]
        values = [[run.metrics[task.metric] for run in seeds] for seeds in lengths]
        means = [statistics.mean(scores) for scores in values]
        reached = interpolate_time_to_quality(sign * target_quality, times, [sign * mean for mean in means])
        needed = "not reached" if reached is None else "≤ " * (reached == times[0]) + f"{reached:.2f}"
        for seeds, time, scores in zip(lengths, times, values, strict=True):
            last = seeds is lengths[-1]
            rows.append(
                [method, len(seeds[0].step_seconds), f"{time:.2f}", format_mean_and_std(scores, digits), needed * last]
            )
        axes.errorbar(times, means, np.std(values, axis=1, ddof=1), marker="o", capsize=3, label=method)
    axes.axhline(target_quality, color="black", linewidth=0.6, linestyle=":")
    axes.set(title=task.title, xlabel="training time over the plain model's", ylabel=f"test {task.metric}")
    return [
        Table(["method", "settings", "steps", "validation loss", ""], tuning),
        Table(["method", "steps", "time", f"test {task.metric}", "time to plain quality"], rows),
    ]
