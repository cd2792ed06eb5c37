"""The progress output of a run, and the check for a diverged loss."""

import math
import sys
from typing import Any

from composer import Callback, Logger, State, TimeUnit
from composer.core import Precision
from composer.utils import dist
from tqdm import tqdm

from ...algorithms import AwareSubstitution
from ...configs import RecipeError

MAX_FP16_OVERFLOW_STEPS = 20
"""In float16 the gradient scaler skips a step with a non-finite loss. This many in a row count as divergence."""


class DivergedError(RecipeError):
    """The loss, the weights or the optimizer state are not finite."""


def print_rank_zero(text: str) -> None:
    """Prints `text` above the progress bar, on global rank 0 only."""
    if dist.get_global_rank() == 0:
        tqdm.write(text, file=sys.stdout)
        sys.stdout.flush()


def format_metrics(metrics: dict[str, float]) -> str:
    """Formats `metrics` as one line, such as `loss 0.6931, accuracy 0.5000`."""
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())


def get_eval_metrics(state: State) -> dict[str, float]:
    """Returns the scalar metrics of the last evaluation."""
    values: dict[str, Any] = state.eval_metric_values
    return {name: float(value) for name, value in values.items() if getattr(value, "ndim", 0) == 0}


def get_quantization_passes(state: State) -> list[Any]:
    """Returns the pass of each `AwareSubstitution` in `state`."""
    return [algorithm.transform for algorithm in state.algorithms if isinstance(algorithm, AwareSubstitution)]


def is_quantized(state: State) -> bool:
    """Returns whether the model of `state` currently runs with quantization."""
    return any(graph_pass.enabled for graph_pass in get_quantization_passes(state))


class ProgressCallback(Callback):
    """Shows one progress bar for the run, prints each evaluation, and raises `DivergedError` on a non-finite loss.

    Args:
        show_bar: Whether to show the progress bar.

    Attributes:
        evaluations: The held-out metrics by step.
    """

    def __init__(self, show_bar: bool) -> None:
        self.show_bar = show_bar and dist.get_global_rank() == 0
        self.progress_bar: Any = None
        self.evaluations: dict[int, dict[str, float]] = {}
        self.non_finite_step_count = 0

    def fit_start(self, state: State, logger: Logger) -> None:
        """Creates the progress bar."""
        assert state.max_duration is not None and state.dataloader_len is not None
        self.time_unit, total = state.max_duration.unit, state.max_duration.value
        if self.time_unit == TimeUnit.EPOCH:
            self.time_unit, total = TimeUnit.BATCH, total * state.dataloader_len.value
        self.start_timestamp = state.timestamp
        self.progress_bar = tqdm(
            desc="training",
            total=total,
            initial=state.timestamp.get(self.time_unit).value,
            unit=self.time_unit.value,
            disable=not self.show_bar or total == 0,
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )

    def batch_end(self, state: State, logger: Logger) -> None:
        """Checks the loss and advances the progress bar."""
        loss = state.total_loss_dict["loss/train/total"]  # Composer has already copied it to the host
        self.non_finite_step_count = 0 if math.isfinite(loss) else self.non_finite_step_count + 1
        if self.non_finite_step_count >= (MAX_FP16_OVERFLOW_STEPS if state.precision == Precision.AMP_FP16 else 1):
            raise DivergedError(f"training diverged: the loss is {loss} at step {state.timestamp.batch.value}")
        token_count = (state.timestamp.token - self.start_timestamp.token).value
        seconds = (state.timestamp.total_wct - self.start_timestamp.total_wct).total_seconds()
        speed = f", {token_count / seconds:,.0f} tokens/s" if token_count and seconds else ""
        self.progress_bar.set_postfix_str(f"loss {loss:.4f}{speed}", refresh=False)
        self.progress_bar.update(state.timestamp.get(self.time_unit).value - self.progress_bar.n)

    def eval_end(self, state: State, logger: Logger) -> None:
        """Checks, records and prints the held-out metrics."""
        step, metrics = state.timestamp.batch.value, get_eval_metrics(state)
        if not math.isfinite(metrics.get("loss", 0)):
            raise DivergedError(f"training diverged: the held-out loss is {metrics['loss']} at step {step}")
        self.evaluations[step] = metrics
        print_rank_zero(
            f"step {step}: held-out {format_metrics(metrics)}{' (quantized)' if is_quantized(state) else ''}"
        )

    def fit_end(self, state: State, logger: Logger) -> None:
        """Closes the progress bar."""
        self.close(state, logger)

    def close(self, state: State, logger: Logger) -> None:
        """Closes the progress bar, also after an error."""
        if self.progress_bar is not None:
            self.progress_bar.close()
