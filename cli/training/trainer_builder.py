"""Builds a Composer Trainer from a recipe."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
import torch
from composer import Callback, Trainer
from composer.models import ComposerModel
from composer.utils import FSDP2Config, reproducibility
from composer.utils.checkpoint import glob_filter
from torch import nn

from ...configs import Recipe
from ...configs.components import Component, is_transform
from ...configs.errors import wrap_config_errors
from ...configs.trainer import is_calibration_only
from .checkpoints import RunCheckpointSaver, resolve_checkpoint
from .composer_models import unwrap_module
from .data import build_dataloaders
from .models import check_model
from .run_metadata import RunMetadataCallback
from .tasks import create_task


@contextlib.contextmanager
def suppress_library_output() -> Iterator[None]:
    """Hides warnings and progress bars about the internals of Composer and `datasets`."""
    datasets.disable_progress_bars()
    logging.getLogger("composer.models.huggingface").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        for message in ("Cannot split tensor of length", "No batches were trained", ".* is not in the state_dict"):
            warnings.filterwarnings("ignore", message)
        warnings.filterwarnings("ignore", "The warmup duration is 0")  # a fraction of a run of a few steps
        warnings.filterwarnings("ignore", "DataloaderNumBatchesWarning")  # a limit on the batches exceeds the data
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        yield


def check_model_and_data(recipe: Recipe) -> None:
    """Validates the model's name and options and reads the data, without loading weights.

    Raises:
        RecipeError: If either is invalid.
    """
    check_model(recipe.model)
    create_task(recipe).load_tables()


def build_algorithms(recipe: Recipe, accept_changes: bool = False) -> list[Any]:
    """Builds the recipe's algorithms. With `accept_changes`, transforms load state saved under other settings."""
    return [
        component.build(**{"allow_settings_change": True} if accept_changes and is_transform(component) else {})
        for component in recipe.get_components("algorithms")
    ]


class TrainerBuilder:
    """Builds the components of a run, cheapest first so that errors are reported early.

    Args:
        recipe: The run's recipe.
        accept_changes: Whether a checkpoint that was saved under another recipe may be resumed.
        resolve_load_path: False if `trainer.load_path` will not be read, and so need not exist any more.

    Attributes:
        model: The ComposerModel.
        splits: The training and validation datasets.
        evaluator: The evaluator of the validation dataset.
    """

    def __init__(self, recipe: Recipe, accept_changes: bool = False, resolve_load_path: bool = True) -> None:
        self.recipe, self.accept_changes = recipe, accept_changes
        self.arguments: dict[str, Any] = recipe.trainer | {"progress_bar": False}  # ProgressCallback shows it
        if resolve_load_path and (load_path := self.arguments.get("load_path")) and "://" not in load_path:
            self.arguments["load_path"] = str(resolve_checkpoint(Path(load_path)))
        self.algorithms = build_algorithms(recipe, accept_changes)
        self.callbacks = [component.build() for component in recipe.get_components("callbacks")]
        self.loggers = [component.build() for component in recipe.get_components("loggers")]
        check_model(recipe.model)
        task = create_task(recipe)
        self.splits = task.load_datasets()
        self.train_dataloader, self.evaluator = build_dataloaders(self.splits, recipe)
        if self.splits.is_padded:  # every target has the same weight, in whichever microbatch or rank it is
            self.arguments.setdefault("accumulate_train_batch_on_tokens", True)
        reproducibility.seed_all(recipe.seed)  # every process starts from the same weights
        self.model = task.build_model(self.splits.class_names)
        task.finalize_datasets(self.splits, self.model)

    def build_trainer(
        self,
        run_name: str,
        callbacks: Sequence[Callback],
        checkpoint_directory: Path | None = None,
        resume_checkpoint: Path | None = None,
    ) -> Trainer:
        """Builds the Trainer, which applies the algorithms and loads any checkpoint.

        Args:
            run_name: The name that loggers show.
            callbacks: Callbacks to run before the recipe's own.
            checkpoint_directory: Where to save checkpoints, or None to save none.
            resume_checkpoint: A verified checkpoint, which replaces the recipe's `trainer.load_*` options.

        Raises:
            RecipeError: If Composer rejects the `trainer` section, or the checkpoint doesn't match the recipe.
        """
        recipe, arguments = self.recipe, dict(self.arguments)
        arguments["precision"] = arguments.get("precision") or _get_default_precision(arguments.get("device"))
        save_interval, keep_count = arguments.pop("save_interval"), arguments.pop("save_num_checkpoints_to_keep")
        metadata_callback = RunMetadataCallback(recipe, self.splits)
        callbacks = [metadata_callback, *callbacks]
        if checkpoint_directory:
            callbacks.append(RunCheckpointSaver(checkpoint_directory, save_interval, keep_count))
        if resume_checkpoint:
            arguments = {key: value for key, value in arguments.items() if not key.startswith("load_")}
            arguments["load_path"] = str(resume_checkpoint)
        if arguments.get("load_path") and not arguments.get("load_weights_only"):
            remove_ignored_keys = glob_filter(arguments.get("load_ignore_keys") or [])

            def check_checkpoint(checkpoint: dict[str, Any]) -> None:
                metadata_callback.check_resume(checkpoint, self.algorithms, self.accept_changes)
                remove_ignored_keys(checkpoint)
                if saved_states := checkpoint.get("state", {}).get("algorithms"):  # dropped ones are accepted by now
                    names = {type(algorithm).__qualname__ for algorithm in self.algorithms}
                    checkpoint["state"]["algorithms"] = [
                        (name, saved) for name, saved in saved_states if name in names or "instances" not in saved
                    ]

            arguments["load_ignore_keys"] = check_checkpoint  # the only hook that receives the whole checkpoint
        if recipe.fsdp:
            _shard_by_block(self.model)
            arguments["parallelism_config"] = {"fsdp": FSDP2Config(state_dict_type="full", **recipe.fsdp.model_dump())}

        schedulers = [] if is_calibration_only(recipe.trainer) else recipe.get_components("scheduler")
        (optimizer,) = recipe.get_components("optimizer")
        parameters = [weight for weight in self.model.parameters() if weight.requires_grad]
        optimizer_options = {"fused": True} if not recipe.fsdp and _should_fuse(optimizer, parameters) else {}
        with wrap_config_errors("trainer", RuntimeError):
            return Trainer(
                model=self.model,
                train_dataloader=self.train_dataloader,
                eval_dataloader=self.evaluator,
                optimizers=optimizer.build(parameters, **optimizer_options),
                schedulers=[component.build() for component in schedulers] or None,
                algorithms=self.algorithms,
                callbacks=[*callbacks, *self.callbacks],
                loggers=self.loggers,
                run_name=run_name,
                seed=recipe.seed,
                **arguments,
            )


def _should_fuse(optimizer: Component, parameters: list[nn.Parameter]) -> bool:
    """Returns whether to replace Adam's default on a CPU, a Python loop that takes a tenth of a small model's step."""
    if optimizer.factory not in (torch.optim.Adam, torch.optim.AdamW) or torch.cuda.is_available():
        return False
    # The fused kernel misreads moments whose strides aren't the parameter's, as when a resumed run adds channels_last.
    has_fixed_strides = all(weight.ndim < 4 and weight.is_floating_point() for weight in parameters)
    return has_fixed_strides and not {"fused", "foreach", "differentiable"} & optimizer.get_explicit_options().keys()


def _get_default_precision(device: str | None) -> str | None:
    """Returns bfloat16 on a GPU that supports it, or None for Composer's default: float16 on a GPU, else float32."""
    is_gpu = device in (None, "gpu") and torch.cuda.is_available()
    return "amp_bf16" if is_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else None


def _shard_by_block(model: ComposerModel) -> None:
    """Makes each repeated block an FSDP unit. By default the model is one unit, which gathers all weights at once."""

    def find_blocks(module: nn.Module) -> list[nn.Module]:
        children = list(module.children())
        is_repeated = isinstance(module, nn.ModuleList | nn.Sequential) and len(set(map(type, children))) == 1
        return children if is_repeated else [block for child in children for block in find_blocks(child)]

    module: Any = unwrap_module(model)
    if not hasattr(module, "fsdp_wrap_fn"):
        module.fsdp_wrap_fn = set(find_blocks(module)).__contains__
