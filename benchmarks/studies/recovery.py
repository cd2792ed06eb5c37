"""How much of the quality that quantization costs a fine-tuned model is won back by training with it.

Every row starts from the pretrained weights. Ours takes as many steps as the full-precision run, and torchao and
distillation as many as fit in the time that ours took. All three start quantizing at the same share of their run.
"""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from ..quantization import FORMATS
from . import data
from .trials import (
    CLIPPING_ONLY,
    SEEDS,
    Result,
    Table,
    Trial,
    format_mean_and_std,
    get_validation_loss,
    select_best_trial,
)

POST_TRAINING, TORCHAO, OURS, DISTILLED = "quantized afterwards", "torchao QAT", "composer-fx", "with distillation"
FROM_FIRST_STEP = "composer-fx, from the first step"
STUDY_FORMATS = ("int4/int8", "mxfp4")
PROBE_STEPS = 6  # the first half only warms up


@dataclass(frozen=True)
class Task:
    title: str
    trial: Callable[[], Trial]
    learning_rates: tuple[float, ...]
    starts: tuple[float, ...]
    seeds: tuple[int, ...]
    metric: str


def _build_smollm2_trial() -> Trial:
    overrides = {
        "model.tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data.path": data.prepare_bible(),
        "trainer.eval_subset_num_batches": 8,
        **CLIPPING_ONLY,
    }
    return Trial("finetune_qat", overrides, steps=32)


SMOLLM2 = Task("SmolLM2-135M on the Bible", _build_smollm2_trial, (2e-4, 5e-4), (0, 0.5), SEEDS[:1], "perplexity")


def add_aware_substitution(trial: Trial, formats: str, start: float) -> Trial:
    weights, activations = FORMATS[formats]
    aware = {"weights": weights, "activations": activations}
    aware |= {"start": f"{start}dur"} if start else {}
    return trial.copy_with_changes({"algorithms.aware_substitution": aware, "algorithms.fuse_parallel_linears": True})


def apply_torchao(trial: Trial, formats: str, start: float) -> Trial:
    peer = {"_target_": f"{__package__}.peers.TorchaoQat", "formats": formats}
    return trial.copy_with_changes({"algorithms.peer": peer | {"start": start} if start else peer})


def fit_to_time_budget(method: Callable[[float], Trial], start: float, full: Result, cost: float) -> Trial:
    """The method's trial with as many steps as fit, going by a short run that quantizes from its first step."""
    probe = method(0).copy_with_changes({"seed": 0}, steps=PROBE_STEPS, split=None).run()
    step = statistics.median(probe.step_costs[PROBE_STEPS // 2 :])
    warm_up = probe.cost - PROBE_STEPS * step
    mean_step = start * statistics.mean(full.step_costs) + (1 - start) * step
    return method(start).copy_with_changes(steps=round((cost - warm_up) / mean_step))


def build_method_trials(full: Trial, formats: str, start: float) -> dict[str, Trial]:
    """Runs `full` and ours, since the other rows depend on the first's weights and the second's time."""
    reference, tuned, without_saving = (
        full.run(),
        str(full.directory / "model"),
        full.copy_with_changes(keeps_model=False),
    )
    ours = partial(add_aware_substitution, without_saving, formats)
    cost = ours(start).run().cost

    def add_distillation(start: float) -> Trial:
        return ours(start).copy_with_changes({"algorithms.aware_substitution.distill": tuned})

    return {
        POST_TRAINING: ours(0).copy_with_changes({"model.name": tuned}, steps=0),
        TORCHAO: fit_to_time_budget(partial(apply_torchao, without_saving, formats), start, reference, cost),
        OURS: ours(start),
        DISTILLED: fit_to_time_budget(add_distillation, start, reference, cost),
        **({FROM_FIRST_STEP: ours(0)} if start else {}),
    }


def format_recovered_fraction(full: list[float], post_training: list[float], trained: list[float]) -> str:
    gaps = np.subtract(full, post_training)
    if len(gaps) > 1 and abs(gaps.mean()) < gaps.std(ddof=1):
        return "no clear gap"
    return f"{np.subtract(trained, post_training).mean() / gaps.mean():.0%}"


def run_study(task: Task, axes: Axes) -> list[Table]:
    base = select_best_trial(task.trial().copy_with_changes({"optimizer.lr": rate}) for rate in task.learning_rates)
    losses = {
        start: get_validation_loss(add_aware_substitution(base, STUDY_FORMATS[0], start)) for start in task.starts
    }
    start = min(losses, key=losses.__getitem__)
    full = [base.copy_with_changes({"seed": seed}, keeps_model=True) for seed in task.seeds]
    reference = [trial.run() for trial in full]

    def get_scores(runs: list[Result]) -> list[float]:
        return [run.metrics[task.metric] for run in runs]

    def format_cells(runs: list[Result]) -> list[object]:
        steps, cost = np.mean([(len(run.step_seconds), run.cost) for run in runs], axis=0)
        time = cost / statistics.mean(run.cost for run in reference)
        return [f"{steps:.0f}", f"{time:.2f}", format_mean_and_std(get_scores(runs), 2)]

    rows = [["float32", f"learning rate {base.overrides['optimizer.lr']:g}", *format_cells(reference), ""]]
    means: dict[str, list[float]] = {}
    for formats in STUDY_FORMATS:
        seeds = [build_method_trials(trial, formats, start) for trial in full]
        runs = {method: [trials[method].run() for trials in seeds] for method in seeds[0]}
        for method, results in runs.items():
            share = format_recovered_fraction(
                get_scores(reference), get_scores(runs[POST_TRAINING]), get_scores(results)
            )
            rows.append([formats, method, *format_cells(results), "" if method == POST_TRAINING else share])
            means.setdefault(method, []).append(statistics.mean(get_scores(results)))
    tables = [
        Table(
            ["start", f"validation loss, {STUDY_FORMATS[0]}"],
            [[fraction, f"{loss:.3f}"] for fraction, loss in losses.items()],
        ),
        Table(["formats", "method", "steps", "time", f"test {task.metric}", "gap recovered"], rows),
    ]

    for index, (method, values) in enumerate(means.items()):
        axes.plot(np.arange(len(STUDY_FORMATS)) + (index - (len(means) - 1) / 2) * 0.12, values, "o", label=method)
    axes.axhline(statistics.mean(get_scores(reference)), color="black", linewidth=0.8, linestyle=":", label="float32")
    axes.set(
        title=task.title, ylabel=f"test {task.metric}", xticks=range(len(STUDY_FORMATS)), xticklabels=STUDY_FORMATS
    )
    return tables
