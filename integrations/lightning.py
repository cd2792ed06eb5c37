"""The transforms in Lightning's Trainer."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from ..configs.merge import Source
from ..configs.passes import load_passes
from ..fx import GraphPass, TrainingProgress, TransformError
from .driver import StepFunctionDriver

_STATE_KEY = "composer_fx"  # at the top level of a checkpoint


class TransformCallback(Callback):
    """Applies transforms to a LightningModule's model, runs their schedules, and saves their state in checkpoints.

    The model is transformed in place at the first `fit`, `validate`, `test` or `predict`.

    Args:
        algorithms: The `algorithms` mapping of a recipe, or a recipe's path.
        module: The path of the submodule to transform, which `training_step` must call; "" is the LightningModule.
            By default, its only child with trainable parameters, or the LightningModule if it has several.

    Raises:
        RecipeError: If `algorithms` is invalid.
    """

    def __init__(self, algorithms: Source, module: str | None = None) -> None:
        self._passes, self._module_path = load_passes(algorithms), module
        self._driver: _LightningDriver | None = None
        self._strategy: Any = None
        self._is_in_step = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Wraps the methods of the strategy, since callbacks can't change the loss and miss weights-only files."""
        strategy = trainer.strategy
        if sum(isinstance(callback, TransformCallback) for callback in vars(trainer)["callbacks"]) > 1:
            raise TransformError("a Trainer takes one TransformCallback; list all transforms in its `algorithms`")
        is_subprocess = getattr(strategy, "_start_method", "popen") != "popen"
        if is_subprocess and any(item.changes_predictions for item in self._passes):
            raise TransformError("this strategy returns only the weights from its processes; use strategy='ddp'")
        if self._strategy is not strategy:
            self._strategy = strategy
            wrappers = dict.fromkeys(("validation_step", "test_step", "predict_step"), self._run_eval_step)
            wrappers |= {
                "training_step": self._run_training_step,
                "save_checkpoint": self._save_checkpoint,
                "load_checkpoint": self._load_checkpoint,
            }
            for name, wrapper in wrappers.items():
                method = getattr(strategy, name)
                setattr(strategy, name, functools.wraps(method)(functools.partial(wrapper, method)))
        if not is_overridden("configure_model", pl_module):  # which runs after this hook
            self._get_driver()

    def _get_driver(self) -> "_LightningDriver":
        pl_module = self._strategy.lightning_module
        if self._driver is None or self._driver.pl_module is not pl_module:
            passes = [type(item)(**item.config.to_options()) for item in self._passes]
            self._driver = _LightningDriver(pl_module, _select_model(pl_module, self._module_path), passes)
        return self._driver

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Starts or resumes training."""
        driver, self._is_in_step = self._get_driver(), False
        if driver.adjusts_loss and not pl_module.automatic_optimization:
            raise TransformError("`distill` changes the loss, which needs automatic_optimization")
        epoch = (driver.progress.epoch or trainer.current_epoch) if trainer.global_step else 0
        driver.start_training(_get_progress(trainer, epoch), trainer.train_dataloader, trainer.optimizers)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Updates the schedules before the first microbatch of an optimizer step."""
        if not self._is_in_step:
            self._is_in_step = True
            self._get_driver().start_step(_get_progress(trainer, _get_epoch(trainer, batch_idx)))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Commits the static scales and logs the metrics, after the last microbatch of an optimizer step."""
        driver = self._get_driver()
        if trainer.global_step != driver.progress.step:
            self._is_in_step = False
            metrics = driver.end_step(_get_progress(trainer, _get_epoch(trainer, batch_idx + 1)))
            pl_module.log_dict({name: value for name, value in metrics.items() if value is not None})

    def _clear_eval_cache(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._get_driver().clear_eval_cache()

    on_validation_start = on_test_start = on_predict_start = _clear_eval_cache
    on_validation_end = on_test_end = on_predict_end = _clear_eval_cache

    def _run_training_step(self, method: Callable[..., Any], batch: Any, *args: Any) -> Any:
        driver = self._get_driver()
        result, adjust_loss = driver.run_microbatch(functools.partial(method, batch, *args), batch)
        if result is None or not driver.adjusts_loss:
            return result
        return {**result, "loss": adjust_loss(result["loss"])} if isinstance(result, Mapping) else adjust_loss(result)

    def _run_eval_step(self, method: Callable[..., Any], *args: Any) -> Any:
        return self._get_driver().run_eval_batch(functools.partial(method, *args))

    def _save_checkpoint(
        self, method: Callable[..., Any], checkpoint: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        return method(checkpoint | {_STATE_KEY: self._get_driver().state_dict()}, *args, **kwargs)

    def _load_checkpoint(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        checkpoint = method(*args, **kwargs)
        if _STATE_KEY in checkpoint:
            self._get_driver().load_state_dict(checkpoint[_STATE_KEY])
        return checkpoint


class _LightningDriver(StepFunctionDriver):
    """Drives the passes on the model of one LightningModule."""

    def __init__(self, pl_module: LightningModule, model: nn.Module, passes: list[GraphPass[Any]]) -> None:
        self.pl_module = pl_module
        seed = pl_module.trainer.strategy.broadcast(torch.initial_seed())
        super().__init__(model, passes, seed, lambda: pl_module.trainer.precision_plugin.forward_context())

    def create_training_step(self, batch: Any) -> Callable[[], Any]:
        """Returns the call of `training_step`, after the batch transfer hooks."""
        pl_module, trainer = self.pl_module, self.pl_module.trainer
        batch = pl_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
        takes_index = len(inspect.signature(pl_module.training_step).parameters) > 1
        return functools.partial(pl_module.training_step, trainer.strategy.batch_to_device(batch), *[0] * takes_index)

    def calibrate_model(self, batch_count: int) -> None:
        """Calibrates the model, or raises `TransformError` if training combines several data loaders."""
        if isinstance(self.batches, Mapping | list | tuple | CombinedLoader):
            raise TransformError("calibration_batches needs a single training data loader")
        super().calibrate_model(batch_count)

    def read_weights(self, path: Path) -> dict[str, Tensor]:
        """Returns the model's weights from a Lightning checkpoint or a saved state dict."""
        weights: dict[str, Any] = super().read_weights(path)
        if "state_dict" not in weights:
            return weights
        module_path = next(name for name, module in self.pl_module.named_modules() if module is self.model)
        prefix = module_path and f"{module_path}."
        return {
            key.removeprefix(prefix): value for key, value in weights["state_dict"].items() if key.startswith(prefix)
        }

    def _make_not_called_error(self) -> TransformError:
        return TransformError(
            f"training_step didn't call the transformed {type(self.model).__name__}; "
            "set TransformCallback's `module` to the path of the submodule that it calls"
        )


def _select_model(pl_module: LightningModule, path: str | None) -> nn.Module:
    if path is not None:
        return pl_module.get_submodule(path)
    children = [child for child in pl_module.children() if any(weight.requires_grad for weight in child.parameters())]
    has_own_parameters = any(True for _ in pl_module.parameters(recurse=False))
    is_callable = len(children) == 1 and type(children[0]).forward is not nn.Module.forward
    return children[0] if is_callable and not has_own_parameters else pl_module


def _get_progress(trainer: Trainer, epoch: float | None) -> TrainingProgress:
    step, step_count = trainer.global_step, trainer.estimated_stepping_batches
    fraction = step / step_count if 0 < step_count < math.inf else None
    return TrainingProgress(step, fraction, epoch)


def _get_epoch(trainer: Trainer, batch_count: int) -> float:
    return trainer.current_epoch + batch_count / trainer.num_training_batches
