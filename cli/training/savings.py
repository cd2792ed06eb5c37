"""The work that a run's transforms skipped, and an estimate of the time that this saved."""

import statistics
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from composer import Callback, Logger, State
from torch import nn

from ... import fx
from ...algorithms import StochasticResidual
from ...fx.passes import find_head_paths
from .data import IGNORE_INDEX


class Savings(NamedTuple):
    """The result of `SavingsCallback.estimate_savings`.

    Attributes:
        descriptions: The work that each transform skipped, by its name.
        seconds: The time that the skipped matmuls would have taken at the speed of the others.
    """

    descriptions: dict[str, str]
    seconds: float


class SavingsCallback(Callback):
    """Counts the token positions of this rank's batches, and times their forward and backward passes."""

    def __init__(self) -> None:
        self._position_counts: Counter[str] = Counter()
        self._step_seconds: list[float] = []
        self._rate_factors: list[float] = []

    def before_train_batch(self, state: State, logger: Logger) -> None:
        """Starts the timer of a step."""
        self._start_time = time.perf_counter()
        self._step_seconds.append(0.0)
        passes: list[Any] = [item.transform for item in state.algorithms if isinstance(item, StochasticResidual)]
        self._rate_factors += [graph_pass.rate_factor for graph_pass in passes]
        if isinstance(batch := state.batch, Mapping) and "attention_mask" in batch:
            mask, labels = batch["attention_mask"], batch["labels"]
            labeled_count = int((labels != IGNORE_INDEX).sum()) if labels.shape == mask.shape else 0
            self._position_counts.update(total=mask.numel(), padding=int((mask == 0).sum()), labeled=labeled_count)

    def after_backward(self, state: State, logger: Logger) -> None:
        """Reads the timer, so that it excludes the optimizer."""
        self._step_seconds[-1] = time.perf_counter() - self._start_time

    def estimate_savings(self, model: nn.Module, report: fx.Report, example_inputs: Any) -> Savings:
        """Returns the savings of the transforms in `report`. Stochastic residuals count only with `example_inputs`."""
        counts, descriptions = self._position_counts, {}
        body_fraction = head_fraction = branch_fraction = 1.0  # of the work that ran
        if counts["padding"] and report.counts.get("skip_padding"):
            body_fraction = head_fraction = 1 - counts["padding"] / counts["total"]
            descriptions["skip_padding"] = f"{1 - body_fraction:.0%} of the positions were padding"
        if counts["labeled"] and report.counts.get("fuse_linear_cross_entropy"):
            head_fraction = counts["labeled"] / counts["total"]
            descriptions["fuse_linear_cross_entropy"] = f"{head_fraction:.0%} of the positions had a target"
        if self._rate_factors and example_inputs is not None:
            share = fx.estimate_savings(model, example_inputs).share
            branch_fraction = 1 - share * statistics.fmean(self._rate_factors)
            descriptions["stochastic_residual"] = f"saves {share:.0%} of the FLOPs at its full drop rate"
        head_share = _get_head_share(model)
        work_fraction = branch_fraction * (head_share * head_fraction + (1 - head_share) * body_fraction)
        # The first step also traces the model.
        seconds = statistics.fmean(self._step_seconds[1:] or [0.0]) * len(self._step_seconds)
        return Savings(descriptions, seconds * (1 / work_fraction - 1))


def _get_head_share(model: nn.Module) -> float:
    """Returns the output head's share of the weights that each token is multiplied with."""
    sizes = {
        path: sum(weight.numel() for weight in module.parameters(recurse=False))
        for path, module in model.named_modules()
        if not isinstance(module, nn.Embedding)
    }
    return sum(sizes.get(path, 0) for path in find_head_paths(model)) / max(1, sum(sizes.values()))
