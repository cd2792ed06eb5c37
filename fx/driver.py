"""The connection between a training loop and the passes' schedules and checkpoint state."""

import copy
import inspect
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .adapters import is_pretrained_model, remove_trainer_wrappers
from .calibration import calibrate_model, sample_batches, select_formats
from .errors import TransformError
from .passes import GraphPass, TrainingHooks, TrainingProgress, get_pass_state, load_pass_state, load_weights_state
from .runtime import capture_on_all_ranks, get_pass_manager, register_pass, report, restore, to_call_arguments

logger = logging.getLogger(__name__)


class TrainingDriver:
    """Applies passes to a model, and forwards the events of a training loop to their `TrainingHooks`.

    Call `start_training` once. For each optimizer step, call `start_step`, then `start_microbatch` and `adjust_loss`
    per forward pass, then `end_step`. Save `state_dict` with each checkpoint.

    Args:
        model: The model, which is changed in place.
        passes: The passes, in any order.
        seed: The seed of the random draws that all ranks share.

    Attributes:
        passes: The instances in effect, in the order of the argument.
        progress: The progress at the start of the current step.
        batches: The training batches, if the loop has passed them.
        optimizers: The optimizers, if the loop has passed them.
        microbatch_index: The index of the current forward pass within its step.
        eval_cache: Values that passes keep for one evaluation loop.
        eval_method_name: The method of `model` that an evaluation loop calls.

    Raises:
        TransformError: If two instances of a pass select the same modules with different settings.
    """

    eval_method_name = "forward"

    def __init__(self, model: nn.Module, passes: Iterable[GraphPass[Any]], seed: int = 0) -> None:
        self.model, self.seed, passes = model, seed, list(passes)
        self.progress, self.microbatch_index = TrainingProgress(), -1
        self.batches: Iterable[Any] | None = None
        self.optimizers: list[Optimizer] = []
        self.eval_cache: dict[Any, Any] = {}
        self._is_captured = False
        for index, first in enumerate(passes):
            for second in passes[:index]:
                is_same = (
                    first.is_equivalent(second) and first.get_training_settings() == second.get_training_settings()
                )
                if first.get_replacement_key() == second.get_replacement_key() and not is_same:
                    raise TransformError(
                        f"two instances of {first.name} name the same modules; use include or exclude. "
                        f"Their settings are {second.get_training_settings()} and {first.get_training_settings()}"
                    )
        self.passes = [register_pass(model, graph_pass) for graph_pass in passes]
        self._hooks = {item: item.name for item in self.passes if isinstance(item, TrainingHooks)}
        for hooks in self._hooks:
            hooks.on_setup(self)

    def start_training(
        self, progress: TrainingProgress, batches: Iterable[Any] | None = None, optimizers: Iterable[Optimizer] = ()
    ) -> None:
        """Starts or resumes training at `progress`. Calibration samples `batches`, and rescales `optimizers`."""
        self.progress, self.batches, self.optimizers = progress, batches, list(optimizers)
        for hooks in self._hooks:
            hooks.on_train_start(self)

    def start_step(self, progress: TrainingProgress) -> dict[str, Any]:
        """Updates the schedules for the optimizer step that follows `progress`, and returns metrics to log."""
        self.progress, self.microbatch_index = progress, -1
        return self._collect_metrics("on_step_start")

    def start_microbatch(self, batch: Any) -> dict[str, Any]:
        """Prepares a forward pass on `batch`, and returns metrics to log. Call it under the autocast of that pass.

        The first call captures the model, and compares the transforms of all ranks.
        """
        metrics = {}
        if not self._is_captured:
            settings = {f"{item.name} {item.selection}": item.get_training_settings() for item in self.passes}
            capture_on_all_ranks(self.model, self.to_example_inputs(batch), settings)
            self._is_captured, model_report = True, report(self.model)
            logger.info("%s", model_report)
            metrics = {f"{name}/sites": count for name, count in model_report.counts.items()}
        self.microbatch_index += 1
        for hooks in self._hooks:
            hooks.on_microbatch_start(self)
        return metrics

    def adjust_loss(self, loss: Tensor, batch: Any, outputs: Any) -> Tensor:
        """Returns the loss to train on, from the task's `loss` and the model's `outputs` for `batch`."""
        for hooks in self._hooks:
            loss = hooks.adjust_loss(self, loss, batch, outputs)
        return loss

    def end_step(self, progress: TrainingProgress | None = None) -> dict[str, Any]:
        """Completes an optimizer step, and returns metrics to log. `progress` includes the step; `start=1` needs it."""
        self.progress = progress or self.progress
        return self._collect_metrics("on_step_end")

    def start_eval_batch(self) -> None:
        """Prepares one forward pass of an evaluation loop, during which the weights must not change."""
        for hooks in self._hooks:
            hooks.on_eval_batch_start(self)

    def clear_eval_cache(self) -> None:
        """Marks the start or the end of an evaluation loop."""
        self.eval_cache = {}

    def _collect_metrics(self, hook_name: str) -> dict[str, Any]:
        results = [(name, getattr(hooks, hook_name)(self) or {}) for hooks, name in self._hooks.items()]
        return {f"{name}/{key}": value for name, metrics in results for key, value in metrics.items()}

    def to_example_inputs(self, batch: Any) -> Any:
        """Returns the model's inputs for `capture`: a mapping as it is, or the first item of (inputs, targets)."""
        takes_batch = list(inspect.signature(self.model.forward).parameters) == ["batch"]
        return (batch[0],) if isinstance(batch, tuple | list) and not takes_batch else batch

    def call_model(self, model: nn.Module, batch: Any) -> Any:
        """Returns the outputs of `model`, which may be another model than the one in training, for `batch`."""
        parameters = inspect.signature(model.forward).parameters
        if isinstance(batch, tuple | list) and list(parameters) != ["batch"]:
            batch = batch[:1]
        elif isinstance(batch, Mapping) and is_pretrained_model(model):
            batch = {key: value for key, value in batch.items() if key in parameters}
        args, kwargs = to_call_arguments(batch, model)
        return model(*args, **kwargs)

    def _sample_inputs(self, batch_count: int) -> Iterable[Any]:
        if self.batches is None:
            raise TransformError("calibration_batches needs training data: pass `batches` to start_training")
        return map(self.to_example_inputs, sample_batches(self.batches, batch_count, self.seed))

    def calibrate_model(self, batch_count: int) -> None:
        """Runs `fx.calibrate_model` on `batch_count` training batches, or raises `TransformError` without any."""
        calibrate_model(self.model, self._sample_inputs(batch_count), optimizers=self.optimizers)

    def select_formats(self, batch_count: int, formats: Sequence[Any], average_bits: float) -> list[dict[str, Any]]:
        """Runs `fx.select_formats` on `batch_count` training batches."""
        return select_formats(self.model, self._sample_inputs(batch_count), formats, average_bits)

    def clear_graphs(self) -> None:
        """Makes the next forward pass rewrite the model's graphs again, after a pass has changed its own settings."""
        manager = get_pass_manager(self.model)
        manager.reset(manager.passes)

    def copy_original_model(self) -> nn.Module:
        """Returns a deep copy of the model, without transforms."""
        with remove_trainer_wrappers(self.model):
            return restore(copy.deepcopy(self.model))

    def read_weights(self, path: Path) -> dict[str, Tensor]:
        """Returns the state dict in the file `path`. A subclass reads its framework's checkpoints here."""
        return torch.load(path, map_location="cpu", weights_only=True)

    def state_dict(self) -> dict[str, Any]:
        """Returns the settings and state of each pass, by name, as tensors and plain values."""
        return {
            name: get_pass_state(self.get_passes(name)) for name in dict.fromkeys(item.name for item in self.passes)
        }

    def load_state_dict(self, state: Mapping[str, Any], *, weights_only: bool = False) -> None:
        """Restores the result of `state_dict`.

        Args:
            state: The saved state.
            weights_only: Whether a new run starts from the checkpoint's weights. Then only the state that belongs to
                the weights, such as static scales, is loaded, and only into passes with the same settings.

        Raises:
            TransformError: If a resumed run lacks a saved pass or has other settings, without `allow_settings_change`.
        """
        missing_names = sorted(state.keys() - {item.name for item in self.passes})
        if missing_names and not weights_only and not any(item.config.allow_settings_change for item in self.passes):
            raise TransformError(f"the checkpoint was trained with {missing_names[0]}, which this run doesn't apply")
        for name, pass_state in state.items():
            (load_weights_state if weights_only else load_pass_state)(self.get_passes(name), pass_state)

    def get_passes(self, name: str) -> list[GraphPass[Any]]:
        """Returns the instances of the pass `name`."""
        return [graph_pass for graph_pass in self.passes if graph_pass.name == name]
