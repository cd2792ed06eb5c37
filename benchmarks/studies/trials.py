"""One run of a shipped recipe, in a process of its own and on one thread. A finished run is read back from disk."""

import hashlib
import json
import math
import os
import statistics
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from composer import Logger, State

from composer_fx.cli.sweeping.isolation import get_process_context
from composer_fx.cli.training import (
    ProgressCallback,
    TrainerBuilder,
    get_eval_metrics,
    suppress_library_output,
    unwrap_module,
)
from composer_fx.configs import load_recipe

from ..timing import measure_seconds

ROOT = Path("runs/studies")
SEEDS = (1, 2, 3)  # settings are chosen under seed 0
Settings = Mapping[str, Any]
CLIPPING_ONLY = {"algorithms": {}, "algorithms.gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1}}


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[Any]]


@dataclass(frozen=True)
class Result:
    metrics: dict[str, float]
    step_seconds: list[float]
    reference_seconds: list[float]
    losses: list[float]
    token_counts: list[int]  # of real tokens, for batches that have an attention mask

    @property
    def step_costs(self) -> list[float]:
        """Each step's time as a multiple of the reference workload's, which cancels variation in CPU speed."""
        return [duration / statistics.mean(self.reference_seconds) for duration in self.step_seconds]

    @property
    def cost(self) -> float:
        return sum(self.step_costs)


@dataclass(frozen=True)
class Trial:
    recipe: str
    overrides: Settings = field(default_factory=dict)
    steps: int = 0
    split: str | None = "test"
    keeps_model: bool = False

    def copy_with_changes(self, overrides: Settings | None = None, **changes: Any) -> "Trial":
        return replace(self, overrides={**self.overrides, **(overrides or {})}, **changes)

    @property
    def directory(self) -> Path:
        return ROOT / "trials" / hashlib.sha256(json.dumps(vars(self), sort_keys=True).encode()).hexdigest()[:16]

    def run(self) -> Result:
        file = self.directory / "result.json"
        if not file.exists():
            self.directory.mkdir(parents=True, exist_ok=True)
            with ProcessPoolExecutor(1, get_process_context()) as pool:
                result = pool.submit(_run_trial, self).result()
            file.with_suffix(".partial").write_text(json.dumps({"trial": vars(self), "result": vars(result)}))
            file.with_suffix(".partial").replace(file)
        return Result(**json.loads(file.read_text())["result"])


class _StepTimer(ProgressCallback):
    """Times each step in CPU time, and after it a fixed piece of work. Loading data and evaluating don't count."""

    def __init__(self) -> None:
        super().__init__(show_bar=False)
        self.seconds: list[float] = []
        self.reference_seconds: list[float] = []
        self.losses: list[float] = []
        self.token_counts: list[int] = []
        with torch.random.fork_rng():
            self.layer, self.tokens = torch.nn.TransformerEncoderLayer(96, 4, 256, 0.0), torch.randn(32, 8, 96)

    def run_reference_workload(self) -> None:
        self.layer(self.tokens).sum().backward()

    def batch_start(self, state: State, logger: Logger) -> None:
        self.start = time.process_time()

    def batch_end(self, state: State, logger: Logger) -> None:
        self.seconds.append(time.process_time() - self.start)
        self.losses.append(state.total_loss_dict["loss/train/total"])
        if isinstance(state.batch, Mapping) and "attention_mask" in state.batch:
            self.token_counts.append(int(state.batch["attention_mask"].sum()))
        self.run_reference_workload()  # warms the caches
        repeats = math.ceil(self.seconds[-1] * 3)  # a long step gets a longer sample
        self.reference_seconds.append(
            statistics.mean(measure_seconds(self.run_reference_workload) for _ in range(repeats))
        )


def _run_trial(trial: Trial) -> Result:
    torch.set_num_threads(1)
    with (trial.directory / "log.txt").open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    overrides = {
        "trainer.max_duration": f"{max(1, trial.steps)}ba",
        "trainer.eval_interval": 0,
        "trainer.device": "cpu",
        "optimizer.fused": True,
        "data.eval_split": trial.split or "test",
        **trial.overrides,
    }
    recipe = load_recipe(trial.recipe, [f"{key}={json.dumps(value)}" for key, value in overrides.items()])
    with suppress_library_output():
        builder, step_timer = TrainerBuilder(recipe), _StepTimer()
        trainer = builder.build_trainer(trial.directory.name, [step_timer])
        if trial.steps:
            trainer.fit()
        if trial.split:
            trainer.eval()
    metrics = get_eval_metrics(trainer.state)
    if trial.keeps_model:
        unwrap_module(builder.model).save_pretrained(trial.directory / "model")
    return Result(metrics, step_timer.seconds, step_timer.reference_seconds, step_timer.losses, step_timer.token_counts)


def select_best_trial(trials: Iterable[Trial]) -> Trial:
    """The one with the lowest loss on the validation split."""
    return min(trials, key=get_validation_loss)


def get_validation_loss(trial: Trial) -> float:
    return trial.copy_with_changes({"seed": 0}, split="validation").run().metrics["loss"]


def format_mean_and_std(values: Iterable[float], digits: int) -> str:
    """The mean, and the standard deviation if there are several."""
    values = list(values)
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{deviation}"
