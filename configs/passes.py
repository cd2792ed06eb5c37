"""The `algorithms` section as passes, for training loops other than Composer's. Reading it doesn't import Composer."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from ..fx import GraphPass
from .components import TARGET, Component, import_target
from .errors import RecipeError, format_suggestion
from .loader import read_algorithms
from .merge import Source
from .options import get_cached_options_model, validate_options

_GRADIENT_CLIPPING = "gradient_clipping"  # Composer's algorithm for what other trainers have as an option


def load_passes(source: Source) -> list[GraphPass[Any]]:
    """Constructs the passes that a recipe lists, for a `TrainingDriver`.

    Args:
        source: A recipe's file, a shipped recipe's name, a recipe as a mapping, or its `algorithms` mapping alone.

    Returns:
        The enabled passes, in the recipe's order.

    Raises:
        RecipeError: If the recipe cannot be read, an option is invalid, or an algorithm exists only in Composer.
    """
    modules: dict[str, nn.Module] = {}
    if isinstance(source, Mapping):
        source = _to_plain_values(
            source if source.keys() & {"algorithms", "extends"} else {"algorithms": source}, modules
        )
    elif not isinstance(source, str | os.PathLike):
        raise RecipeError(
            f"algorithms: should be a mapping of names to options, or a recipe's path, not {source!r:.80}"
        )
    entries = read_algorithms(source, lambda _, name: _resolve_name(name))
    if entries.pop(_GRADIENT_CLIPPING, None) is not None:
        warnings.warn(
            f"algorithms.{_GRADIENT_CLIPPING} has no effect outside Composer: set the trainer's own option "
            "(max_grad_norm in transformers, gradient_clip_val in Lightning)",
            stacklevel=2,
        )
    return [_build_pass(name, dict(options), modules) for name, options in entries.items()]


def _get_pass_classes() -> dict[str, type[GraphPass[Any]]]:
    """Returns the imported passes by name. If two have the same name, the first one defined is used."""
    classes = GraphPass.__subclasses__()
    for pass_class in classes:
        classes.extend(pass_class.__subclasses__())
    return {pass_class.name: pass_class for pass_class in reversed(classes) if "name" in vars(pass_class)}


def _resolve_name(name: Any) -> str:
    spelling = "".join(filter(str.isalnum, str(name))).lower()
    names = [*_get_pass_classes(), _GRADIENT_CLIPPING]
    return next((candidate for candidate in names if candidate.replace("_", "").lower() == spelling), str(name))


def _build_pass(name: str, options: dict[str, Any], modules: dict[str, nn.Module]) -> GraphPass[Any]:
    path, classes = ("algorithms", name), _get_pass_classes()
    target = str(options.pop(TARGET, ""))
    if target.startswith("composer_fx.algorithms"):  # importing it would import Composer
        pass_class = classes.get(_resolve_name(target.replace(":", ".").rpartition(".")[2]))
    elif target:
        factory = import_target(target, f"algorithms.{name}.{TARGET}")
        pass_class = getattr(factory, "pass_class", factory)
    else:
        pass_class = classes.get(name)
    if not (isinstance(pass_class, type) and issubclass(pass_class, GraphPass)):
        raise RecipeError(
            f"algorithms.{name}: not a transform; Composer's own algorithms need its Trainer. "
            + format_suggestion(name, classes)
        )
    validated = validate_options(get_cached_options_model(pass_class.config_class), options, path)
    with_modules = {key: _insert_modules(getattr(validated, key), modules) for key in validated.model_fields_set}
    return Component(path, pass_class, validated).build(**with_modules)


def _to_plain_values(value: Any, modules: dict[str, nn.Module]) -> Any:
    """Returns `value` as YAML could hold it. Each module, such as a teacher, becomes its key in `modules`."""
    if isinstance(value, nn.Module):
        modules[key := f"<module {len(modules)}>"] = value
        return key
    if isinstance(value, Mapping):
        return {key: _to_plain_values(item, modules) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _insert_modules(value: Any, modules: dict[str, nn.Module]) -> Any:
    if isinstance(value, dict):
        return {key: _insert_modules(item, modules) for key, item in value.items()}
    return modules.get(value, value) if isinstance(value, str) else value
