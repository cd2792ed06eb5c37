"""Keeps the last weights of a run that quantization has not affected, as the reference of `composer-fx eval`."""

from pathlib import Path
from typing import Any

import torch
from composer import State
from composer.models import ComposerModel
from composer.utils import dist

from ...algorithms import AwareSubstitution
from ...configs import Recipe
from ...configs.errors import wrap_config_errors
from ...configs.trainer import is_calibration_only
from ...fx import TrainingProgress
from .checkpoints import resolve_checkpoint
from .progress import get_quantization_passes
from .trained import TrainedModel

FLOAT_WEIGHTS_FILENAME = "float_weights.pt"


def get_quantization_options(recipe: Recipe) -> dict[str, Any] | None:
    """Returns the options that `recipe` sets for `AwareSubstitution`, or None if it has no such algorithm."""
    components = recipe.get_components("algorithms")
    return next(
        (component.get_explicit_options() for component in components if component.factory is AwareSubstitution), None
    )


def save_float_weights_at_start(state: State, run_directory: Path) -> None:
    """Arranges for the model's weights to be saved when quantization starts, unless that is before the first step."""
    path = run_directory / FLOAT_WEIGHTS_FILENAME

    def save_weights() -> None:
        if state.timestamp.batch.value > 0:
            weights = state.get_model_state_dict()  # every rank takes part under FSDP
            if dist.get_global_rank() == 0:
                staging_path = path.with_name(f".{path.name}.partial")
                torch.save(weights, staging_path)
                staging_path.replace(path)

    for graph_pass in get_quantization_passes(state)[:1]:
        graph_pass.start_listeners.append(save_weights)


def load_float_weights(model: ComposerModel, recipe: Recipe, trained: TrainedModel | None) -> str:
    """Loads the float reference into a newly built `model`, and returns a phrase that says which weights those are.

    Raises:
        RecipeError: If the file with the weights is missing or doesn't match the model.
    """
    load_path = recipe.trainer.get("load_path")
    if trained:
        path = trained.checkpoint.resolve().parent.parent / FLOAT_WEIGHTS_FILENAME
        if trained.is_quantized and path.is_file():
            with wrap_config_errors(str(path), RuntimeError):
                model.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
            return "the run's weights from just before quantization started"
        start = (get_quantization_options(recipe) or {}).get("start", 0)
        # A random initialization, or a new head, is no reference.
        has_trained_start = load_path or (recipe.model.pretrained and not trained.classes)
        is_quantized_from_start = trained.is_quantized and TrainingProgress().has_reached(start)
        if not (is_quantized_from_start and has_trained_start) and not is_calibration_only(recipe.trainer):
            model.load_state_dict(trained.model.state_dict())
            return "the run's last weights, not quantized"
    if load_path:
        with wrap_config_errors("trainer.load_path", RuntimeError):
            checkpoint = torch.load(resolve_checkpoint(Path(load_path)), map_location="cpu", weights_only=False)
            strict = recipe.trainer.get("load_strict_model_weights", True)
            model.load_state_dict(checkpoint["state"]["model"], strict=strict)
    return "the weights from before training"
