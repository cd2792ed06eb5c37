"""Rebuilds a trained model from its run directory or checkpoint."""

import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from composer import Trainer
from composer.models import ComposerModel
from torch import nn

from ...configs import Recipe, RecipeError
from ...configs.errors import wrap_config_errors
from ...configs.options import validate_options
from .checkpoints import resolve_checkpoint
from .composer_models import get_module_inputs, unwrap_module
from .progress import is_quantized
from .run_metadata import get_run_metadata
from .tasks import create_task
from .trainer_builder import build_algorithms, suppress_library_output


@dataclass(frozen=True)
class TrainedModel:
    """The result of `load_trained`.

    Attributes:
        module: The user's module (a PeftModel under LoRA), on the CPU in evaluation mode, with its transforms applied.
        example_inputs: Two held-out samples, as keyword or positional arguments of `module`.
        model: The ComposerModel that wraps `module`.
        example_batch: The same samples with their labels, as a batch for `model`.
        tokenizer: The tokenizer, or None for images.
        classes: The class names in the order of the head, or None for a language model.
        recipe: The recipe stored in the checkpoint, without loggers and callbacks.
        checkpoint: The file that was loaded.
        data_format: The `DatasetSplits.data_format` of the training data.
        is_quantized: Whether quantization had started at the checkpoint's step.
    """

    module: nn.Module
    example_inputs: dict[str, torch.Tensor] | tuple[Any, ...]
    model: ComposerModel
    example_batch: Any
    tokenizer: Any
    classes: list[str] | None
    recipe: Recipe
    checkpoint: Path
    data_format: str
    is_quantized: bool

    def build_preprocessor(self) -> Any:
        """Returns the tokenizer, or an image processor with the preprocessing of evaluation."""
        return self.tokenizer or create_task(self.recipe).build_preprocessor(self.model)


def load_trained(path: str | Path) -> TrainedModel:
    """Rebuilds a model that `composer-fx train` saved, without reading the training data.

    Args:
        path: A run directory or one of its checkpoints.

    Returns:
        The model in the state that evaluation saw at that step.

    Raises:
        RecipeError: If the checkpoint is missing, corrupt, or was not saved by `composer-fx train`.
    """
    checkpoint = resolve_checkpoint(Path(path))
    load_errors = (RuntimeError, pickle.UnpicklingError, AttributeError)
    with wrap_config_errors(f"{checkpoint}: not a Composer checkpoint", *load_errors):
        metadata = get_run_metadata(torch.load(checkpoint, map_location="cpu", mmap=True, weights_only=False))
    if metadata is None:
        raise RecipeError(f"{checkpoint}: holds no recipe, as it wasn't saved by `composer-fx train`")
    recipe, class_names, batch = (
        validate_options(Recipe, metadata["recipe"]),
        metadata["classes"],
        metadata["example_batch"],
    )

    with suppress_library_output():
        warnings.filterwarnings("ignore", "No optimizer was specified")
        task = create_task(recipe)
        model = task.build_model(class_names)
        # A Trainer applies the algorithms and restores their state, as it does for a resumed run.
        trainer = Trainer(
            model=model,
            algorithms=build_algorithms(recipe),
            max_duration=recipe.trainer["max_duration"],
            load_path=str(checkpoint),
            load_ignore_keys=["state/optimizers", "state/schedulers", "state/callbacks", "state/scaler", "rng"],
            device="cpu",
            seed=recipe.seed,
            progress_bar=False,
        )
        trainer.engine.close()
    inputs = get_module_inputs(model.eval(), batch)
    module, data_format = unwrap_module(model), metadata.get("data_format", "text")
    return TrainedModel(
        module,
        inputs,
        model,
        batch,
        task.tokenizer,
        class_names,
        recipe,
        checkpoint,
        data_format,
        is_quantized(trainer.state),
    )
