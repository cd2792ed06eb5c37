"""Builds a recipe's model on the meta device, in its state at the first training step."""

from typing import Any

import torch
from composer import Event, Logger, State
from composer.devices import DeviceCPU
from composer.models import ComposerModel

from ...configs import Recipe, RecipeError
from ...configs.components import is_transform
from .models import check_model, is_architecture
from .tasks import create_task
from .trainer_builder import suppress_library_output


def build_meta_model(recipe: Recipe) -> tuple[ComposerModel, Any]:
    """Returns the transformed model and a small batch. Composer's algorithms are omitted, as they may need weights.

    Raises:
        RecipeError: If the recipe has no transform, or its model cannot be built.
    """
    algorithms = [component.build() for component in recipe.get_components("algorithms") if is_transform(component)]
    if not algorithms:
        raise RecipeError("algorithms: the recipe has none of composer-fx's, so there is nothing to inspect")
    check_model(recipe.model)
    task = create_task(recipe)
    if not is_architecture(recipe.model) and recipe.model.source != "factory":
        task.tokenizer = None  # the config has the vocabulary size, so no tokenizer is downloaded
    class_names = ["first", "second"] if "label" in task.column_roles else None
    with suppress_library_output():
        with torch.device("meta"):
            model = task.build_model(class_names, load_weights=False).to("meta").train()
        state = State(model, recipe.seed, recipe.name, DeviceCPU(), algorithms=algorithms)
        algorithms[0].apply(Event.INIT, state, Logger(state))  # applies the passes of all
    return model, task.create_dummy_batch()
