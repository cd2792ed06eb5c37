"""The transforms in transformers' Trainer and its subclasses, such as TRL's."""

import base64
import functools
import inspect
import io
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

from ..configs.merge import Source
from ..configs.passes import load_passes
from ..fx import GraphPass, TrainingProgress, TransformError, capture, report
from .driver import StepFunctionDriver
from .trl import FUSED_HEAD_KEYWORD, FusedHeadForward, find_bypassed_transforms, find_patched_module

logger = logging.getLogger(__name__)
STATE_FILE_NAME = "composer_fx_state.pt"
_STATE_KEY = "composer_fx"  # in the callback's entry of trainer_state.json: that file's name, or the state in base64
_ADAPTER_ATTRIBUTE = "_composer_fx_adapter"
_WRAPPED_METHODS = (
    "train",
    "save_model",
    "get_train_dataloader",
    "compute_loss",
    "evaluation_loop",
    "prediction_step",
    "log",
)


class TransformCallback(TrainerCallback, ExportableState):
    """Applies transforms to a Trainer's model, runs their schedules, and saves their state in its checkpoints.

    Pass it in the constructor's `callbacks`. The model is transformed in place at the first `train`, `evaluate` or
    `predict`.

    Args:
        algorithms: The `algorithms` mapping of a recipe, or a recipe's path.

    Raises:
        RecipeError: If `algorithms` is invalid.
    """

    def __init__(self, algorithms: Source) -> None:
        self._passes = load_passes(algorithms)
        self._adapter: _TrainerAdapter | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Connects to the Trainer."""
        trainer = _find_calling_trainer(state)
        if hasattr(trainer, _ADAPTER_ATTRIBUTE):
            raise TransformError("a Trainer takes one TransformCallback; list all transforms in its `algorithms`")
        self._adapter = vars(trainer)[_ADAPTER_ATTRIBUTE] = _TrainerAdapter(trainer, self._passes)

    def _get_driver(self, state: TrainerState) -> "_TrainerDriver":
        # With `restore_callback_states_from_checkpoint`, the Trainer replaces this callback with a new instance.
        if self._adapter is None or self._adapter.trainer.state is not state:
            self._adapter = getattr(_find_calling_trainer(state), _ADAPTER_ATTRIBUTE, None)
        if self._adapter is None or (self._passes and self._passes is not self._adapter.passes):
            raise TransformError("pass TransformCallback in the Trainer's `callbacks`; `add_callback` is too late")
        return self._adapter.get_driver()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Loads the state of a resumed run, and starts training."""
        driver = self._get_driver(state)
        if state.global_step and self._adapter and (saved_state := _read_state(self._adapter.resume_directory)):
            driver.load_state_dict(saved_state)
        state.stateful_callbacks.setdefault(type(self).__name__, {})  # the Trainer needs the key to save
        driver.start_training(_get_progress(state), kwargs["train_dataloader"], [kwargs["optimizer"]])

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Updates the schedules."""
        self._get_driver(state).start_step(_get_progress(state))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Commits the static scales, and calibrates if that is due."""
        self._get_driver(state).end_step(_get_progress(state))

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Raises `TransformError` if the Trainer is evaluating an untransformed model."""
        self._get_driver(state)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Loads the state that belongs to the best model, if the Trainer has loaded that."""
        if args.load_best_model_at_end and (saved_state := _read_state(state.best_model_checkpoint)):
            self._get_driver(state).load_state_dict(saved_state)
        state.stateful_callbacks[type(self).__name__] = self.state()  # for `Trainer.save_state`

    def state(self) -> dict[str, Any]:
        """Returns the callback's entry in trainer_state.json."""
        entry: dict[str, Any] = {"args": {"algorithms": {}}, "attributes": {}}
        if self._adapter and self._adapter.driver:
            entry[_STATE_KEY] = STATE_FILE_NAME
        return entry


class _TrainerAdapter:
    """Wraps the public methods of one Trainer for which its callbacks get no event, or neither batch nor loss."""

    def __init__(self, trainer: Any, passes: list[GraphPass[Any]]) -> None:
        self.trainer, self.passes = trainer, passes
        self.driver: _TrainerDriver | None = None
        self.resume_directory: Any = None
        for name in _WRAPPED_METHODS:
            method = getattr(trainer, name)
            setattr(trainer, name, functools.wraps(method)(functools.partial(getattr(self, name), method)))

    def get_driver(self) -> "_TrainerDriver":
        """Transforms the model after a subclass's constructor has patched it, and before Accelerate wraps it."""
        if self.driver is None or not any(module is self.driver.model for module in self.trainer.model.modules()):
            self.driver = _TrainerDriver(self.trainer, [type(item)(**item.config.to_options()) for item in self.passes])
        return self.driver

    def train(self, method: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_latest = resume_from_checkpoint is True and Path(self.trainer.args.output_dir).is_dir()
        self.resume_directory = (
            get_last_checkpoint(self.trainer.args.output_dir) if is_latest else resume_from_checkpoint
        )
        return method(resume_from_checkpoint, *args, **kwargs)

    def save_model(self, method: Callable[..., Any], output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        if self.driver and self.trainer.args.should_save:  # first, since `method` may upload the directory
            directory = Path(output_dir or self.trainer.args.output_dir)
            directory.mkdir(parents=True, exist_ok=True)
            torch.save(self.driver.state_dict(), directory / STATE_FILE_NAME)
        return method(output_dir, *args, **kwargs)

    def get_train_dataloader(self, method: Callable[..., Any]) -> Any:
        self.get_driver()
        return method()

    def compute_loss(self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        step, driver = functools.partial(method, model, inputs, *args, **kwargs), self.get_driver()
        if not driver.model.training or args or kwargs.get("return_outputs"):
            return step()
        batch = dict(inputs)  # `method` may remove the labels
        loss, adjust_loss = driver.run_microbatch(step, batch)
        if not driver.adjusts_loss:
            return loss
        scale = self._get_loss_scale(batch, kwargs.get("num_items_in_batch"))
        mean_loss = loss / scale
        return loss if (adjusted := adjust_loss(mean_loss)) is mean_loss else adjusted * scale

    def _get_loss_scale(self, batch: Mapping[str, Any], step_label_count: Any) -> Tensor | float:
        """Returns the factor between the microbatch's mean loss and the result of `compute_loss`."""
        trainer, model = self.trainer, self.trainer.model
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_scaled = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        if not is_scaled or step_label_count is None:
            return 1.0
        labels = batch.get("shift_labels", batch["labels"])
        is_causal = hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
        if is_causal and "shift_labels" not in batch:
            labels = labels[..., 1:]
        rank_count = trainer.accelerator.num_processes if trainer.args.average_tokens_across_devices else 1
        return (labels != -100).sum().clamp(min=1) * rank_count / torch.as_tensor(step_label_count).clamp(min=1)

    def evaluation_loop(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        driver = self.get_driver()
        try:
            return method(*args, **kwargs)
        finally:
            driver.clear_eval_cache()

    def prediction_step(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.get_driver().run_eval_step(functools.partial(method, *args, **kwargs))

    def log(self, method: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if self.driver and "loss" in logs:
            logs |= self.driver.get_float_metrics()
        return method(logs, *args, **kwargs)


class _TrainerDriver(StepFunctionDriver):
    """Drives the passes on one model of a Trainer."""

    def __init__(self, trainer: Any, passes: list[GraphPass[Any]]) -> None:
        if trainer.args.n_gpu > 1:
            raise TransformError("the transforms don't support DataParallel: launch with torchrun, or use one GPU")
        self._trainer, self._patched = trainer, find_patched_module(trainer.model)
        self._fused_head: FusedHeadForward | None = None
        if self._patched:
            if any(item.name == "fuse_linear_cross_entropy" for item in passes):
                logger.warning("fuse_linear_cross_entropy is omitted: this trainer already computes its loss in chunks")
            passes = [item for item in passes if item.name != "fuse_linear_cross_entropy"]
        fused_forward = self._patched and vars(self._patched[1]).pop("forward")
        try:
            super().__init__(trainer.model, passes, trainer.args.seed, trainer.accelerator.autocast)
        finally:
            if self._patched and fused_forward:
                is_supervised = any(base.__name__ == "SFTTrainer" for base in type(trainer).__mro__)
                self._fused_head = FusedHeadForward(self._patched[1], fused_forward, is_supervised)
                vars(self._patched[1])["forward"] = self._fused_head
        self._is_head_checked = self._fused_head is None or not self.passes
        self._bypassed_names: set[str] = set()
        if saved_state := _read_state(getattr(trainer.model, "name_or_path", None)):
            self.load_state_dict(saved_state, weights_only=True)

    def start_microbatch(self, batch: Any) -> dict[str, Any]:
        """Prepares a forward pass."""
        metrics = super().start_microbatch(batch)
        self._select_head()
        return metrics

    def run_eval_step(self, step: Callable[[], Any]) -> Any:
        """Runs `Trainer.prediction_step`."""
        if self._is_head_checked:
            self._select_head()
            return self.run_eval_batch(step)

        def capture_model(inputs: Any) -> None:
            capture(self.model, inputs)
            self._select_head()

        with self._intercept_next_call(capture_model, []):
            return self.run_eval_batch(step)

    def _select_head(self) -> None:
        if not (self._fused_head and self._patched):
            return
        if not self._is_head_checked:
            self._bypassed_names = find_bypassed_transforms(report(self.model), *self._patched)
            self._is_head_checked = True
        bypassed_passes = [item for item in self.passes if item.name in self._bypassed_names]
        is_bypassed = any(item.is_active(self.model.training) for item in bypassed_passes)
        self._fused_head.needs_logits = self.adjusts_loss or is_bypassed

    def to_model_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the arguments for the model's own `forward`."""
        return super().to_model_inputs(args, {key: value for key, value in kwargs.items() if key != FUSED_HEAD_KEYWORD})

    def create_training_step(self, batch: Any) -> Callable[[], Any]:
        """Returns the call of the Trainer's own `compute_loss`."""
        trainer = self._trainer
        return functools.partial(type(trainer).compute_loss, trainer, self.model, trainer._prepare_inputs(batch))


def _find_calling_trainer(state: TrainerState) -> Trainer:
    """Returns the Trainer that is calling a callback with `state`. It doesn't pass itself to its callbacks."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and getattr(caller, "state", None) is state:
            return caller
    raise TransformError("TransformCallback was called outside a transformers Trainer")


def _get_progress(state: TrainerState) -> TrainingProgress:
    return TrainingProgress(state.global_step, state.global_step / state.max_steps, state.epoch or 0)


def _read_state(directory: str | Path | None) -> dict[str, Any] | None:
    """Returns the state that belongs to the weights in `directory`, or None if it has none.

    Raises:
        TransformError: If its trainer_state.json names a state file that is missing.
    """
    if not directory:
        return None
    state_path, json_path = Path(directory, STATE_FILE_NAME), Path(directory, TRAINER_STATE_NAME)
    if state_path.is_file():
        return torch.load(state_path, map_location="cpu", weights_only=True)
    entries = json.loads(json_path.read_bytes()).get("stateful_callbacks") if json_path.is_file() else None
    for entry in (entries or {}).values():
        if isinstance(entry, dict) and _STATE_KEY in entry:
            if entry[_STATE_KEY] == STATE_FILE_NAME:
                raise TransformError(f"{state_path} is missing: it holds the scales that belong to these weights")
            return torch.load(io.BytesIO(base64.b64decode(entry[_STATE_KEY])), map_location="cpu", weights_only=True)
    return None
