"""Translation of Composer's events into calls of a `TrainingDriver`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from composer.algorithms import EMA, SWA
from composer.core import Event, State, TimeUnit, get_precision_context
from composer.models import ComposerModel
from composer.utils.checkpoint import safe_torch_load
from torch import Tensor, nn

from ..fx import GraphPass, TrainingDriver, TrainingProgress, TransformError


def get_progress(state: State) -> TrainingProgress:
    """Returns the progress of `state`, with the completed fraction of the current epoch."""
    time, duration = state.timestamp, state.max_duration
    epoch = int(time.epoch) + (int(time.batch_in_epoch) / int(state.dataloader_len) if state.dataloader_len else 0)
    fraction = 0.0 if duration is None else 1.0
    if duration is not None and duration.value:
        fraction = (epoch if duration.unit == TimeUnit.EPOCH else time.get(duration.unit).value) / duration.value
    return TrainingProgress(int(time.batch), fraction, epoch, int(time.sample), int(time.token), int(time.iteration))


class ComposerDriver(TrainingDriver):
    """Drives the passes of all `TransformAlgorithm`s of one Trainer."""

    eval_method_name = "eval_forward"

    def __init__(self, state: State, passes: list[GraphPass[Any]]) -> None:
        self._precision = state.precision, state.precision_config
        averages_weights = any(isinstance(algorithm, EMA | SWA) for algorithm in state.algorithms)
        if averages_weights and any(getattr(graph_pass.config, "calibration_batches", 0) for graph_pass in passes):
            raise TransformError(
                "calibration_batches can't be combined with EMA or SWA, which would average the weights from before "
                "and after calibration: call fx.calibrate_model on the averaged model instead"
            )
        super().__init__(state.model, passes, state.rank_zero_seed)

    def handle_event(self, event: Event, state: State) -> dict[str, Any]:
        """Forwards `event` to the passes, and returns the metrics to log."""
        match event:
            case Event.FIT_START:
                self._precision = state.precision, state.precision_config
                self.start_training(get_progress(state), state.train_dataloader, state.optimizers)
            case Event.BATCH_START:
                self.seed = state.rank_zero_seed  # a checkpoint may have replaced it
                return self.start_step(get_progress(state))
            case Event.BEFORE_TRAIN_BATCH:  # also when automatic microbatching retries a step
                self.microbatch_index = -1
            case Event.BEFORE_FORWARD:
                with get_precision_context(*self._precision):
                    return self.start_microbatch(state.batch)
            case Event.AFTER_LOSS:
                state.loss = self._adjust_composer_loss(state.loss, state)
            case Event.BATCH_END:
                return self.end_step(get_progress(state))
            case Event.EVAL_START | Event.EVAL_END:
                self.clear_eval_cache()
            case Event.EVAL_BEFORE_FORWARD:
                self.start_eval_batch()
            case _:
                pass
        return {}

    def _adjust_composer_loss(self, loss: Any, state: State) -> Any:
        """Composer trains on the "total" of a dict if it has one, and otherwise on the sum of the parts' means."""
        if isinstance(loss, Tensor):
            return self.adjust_loss(loss, state.batch, state.outputs)
        parts = dict(loss) if isinstance(loss, Mapping) else {f"loss{index}": part for index, part in enumerate(loss)}
        total: Any = parts["total"] if "total" in parts else sum(part.mean() for part in parts.values())
        adjusted = self.adjust_loss(total, state.batch, state.outputs)
        return loss if adjusted is total else {**parts, "total": adjusted}

    def to_example_inputs(self, batch: Any) -> Any:
        """Returns `batch` as the only argument."""
        return (batch,)

    def call_model(self, model: nn.Module, batch: Any) -> Any:
        """Returns the outputs of `model` for `batch`, at the Trainer's precision."""
        with get_precision_context(*self._precision):
            return model(batch) if isinstance(model, ComposerModel) else super().call_model(model, batch)

    def read_weights(self, path: Path) -> dict[str, Tensor]:
        """Returns the model's weights from a Composer checkpoint or a saved state dict."""
        checkpoint = safe_torch_load(path)
        return checkpoint["state"]["model"] if "state" in checkpoint else checkpoint
