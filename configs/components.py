"""Classes that a recipe names: algorithms, callbacks, loggers, optimizers and schedulers."""

import functools
import inspect
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from .errors import RecipeError, format_suggestion, wrap_config_errors
from .imports import import_user_module, make_module_name_absolute
from .options import get_cached_options_model, validate_options
from .reading import KeyPath, format_key_path

MAPPING_SECTIONS = ("algorithms", "callbacks", "loggers")  # sections of the form {name: options}
SINGLE_COMPONENT_SECTIONS = ("optimizer", "scheduler")  # sections of the form {name: ..., option: ...}
TARGET = "_target_"

_ACRONYMS = re.compile(r"NaN|ML(?:Flow|Perf)|(?<=[a-z])ML|WandB|[ANR]?(?:AdamW?|SGDW?)|RMSprop")
_FOUNDRY_NAMES = {
    "cosinewithwarmup": "cosine_annealing_with_warmup",
    "lineardecaywithwarmup": "linear_with_warmup",
}


@functools.cache
def get_catalog(section: str) -> dict[str, type]:
    """Returns the classes that a section can name, by their names in recipes."""
    import composer
    import torch
    from composer import algorithms, callbacks, loggers, optim

    from .. import algorithms as fx_algorithms

    modules, base = {
        "algorithms": ([algorithms, fx_algorithms], composer.Algorithm),
        "callbacks": ([callbacks, fx_algorithms], composer.Callback),
        "loggers": ([loggers], loggers.LoggerDestination),
        "optimizer": ([torch.optim, optim], torch.optim.Optimizer),
        "scheduler": ([optim], optim.ComposerScheduler),
    }[section]
    classes = [cls for module in modules for _, cls in inspect.getmembers(module, inspect.isclass)]
    return {
        _to_recipe_name(cls.__name__): cls
        for cls in classes
        if base in cls.__mro__[1:] and not inspect.isabstract(cls) and cls.__name__ != "TransformAlgorithm"
    }


def _to_recipe_name(class_name: str) -> str:
    name = re.sub(r"(Scheduler|Logger)$", "", class_name)
    name = _ACRONYMS.sub(lambda word: word[0].lower() if word[0] == "ML" else word[0].capitalize(), name)
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def get_canonical_name(section: str, name: Any) -> str:
    """Returns the catalog name for any spelling of it, such as `StochasticResidual`, or else `name`."""
    normalized_name = _normalize_name(str(name))
    for catalog_name, cls in get_catalog(section).items():
        if (
            normalized_name in (_normalize_name(catalog_name), _normalize_name(cls.__name__))
            or _FOUNDRY_NAMES.get(normalized_name) == catalog_name
        ):
            return catalog_name
    return str(name)


def import_target(target: str, config_key: str) -> Callable[..., Any]:
    """Imports the callable `package.module.name`, `package.module:name` or `file.py:name`.

    Raises:
        RecipeError: If the import fails, or the result is not callable. The message starts with `config_key`.
    """
    module_name, _, name = target.rpartition(":")
    with wrap_config_errors(f"{config_key}: can't import {target!r}", AttributeError):
        if module_name.endswith(".py"):
            attribute = getattr(import_user_module(module_name), name)
        else:
            import_user_module(re.split("[.:]", target)[0])  # also searches the working directory
            attribute = pkgutil.resolve_name(target)
    if not callable(attribute):
        raise RecipeError(f"{config_key}: {target!r} is not a class or a function")
    return attribute


def make_target_absolute(target: str) -> str:
    """Returns `target` in a form that imports from any working directory."""
    module_name, _, name = target.rpartition(":" if ":" in target else ".")
    absolute_name = make_module_name_absolute(module_name)
    return target if absolute_name == module_name else f"{absolute_name}:{name}"


@dataclass(frozen=True)
class Component:
    """A class with validated options."""

    path: KeyPath
    factory: Callable[..., Any]
    options: BaseModel

    @classmethod
    def parse(cls, section: str, entry: dict[str, Any], name: str | None = None) -> "Component":
        """Validates `entry`. `name` is its key in one of `MAPPING_SECTIONS`; any other entry has a "name"."""
        path = (section,) if name is None else (section, name)
        options = dict(entry)
        if name is None:
            name = options.pop("name", None)
        if TARGET in options:
            factory = import_target(str(options.pop(TARGET)), format_key_path((*path, TARGET)))
        elif name in get_catalog(section):
            factory = get_catalog(section)[name]
        else:
            config_key = format_key_path(path) if section in MAPPING_SECTIONS else f"{section}.name"
            message = "needs a value" if name is None else f"unknown name {name!r}"
            raise RecipeError(f"{config_key}: {message}. {format_suggestion(name, get_catalog(section))}")
        return cls(path, factory, validate_options(get_options_model(section, factory), options, path))

    def get_explicit_options(self) -> dict[str, Any]:
        """Returns the options that the recipe sets, as plain values."""
        return self.options.model_dump(mode="json", exclude_unset=True, warnings=False)

    def get_settings(self) -> dict[str, Any]:
        """Returns the options, with the scalar defaults added."""
        defaults = {name: value for name, value in self.options if isinstance(value, int | float | str | None)}
        return defaults | self.get_explicit_options()

    def build(self, *arguments: Any, **overrides: Any) -> Any:
        """Calls the factory with `arguments` and the options, or raises `RecipeError` with the option's key."""
        options = {name: value for name, value in self.options if name in self.options.model_fields_set}
        try:
            return self.factory(*arguments, **options | overrides)
        except (ValueError, TypeError, AssertionError, ImportError, NotImplementedError) as error:
            # Our algorithms start their messages with the option's name, which completes the key's path.
            first_word = re.match(r"\w*", str(error))
            separator = "." if first_word and first_word[0] in type(self.options).model_fields else ": "
            raise RecipeError(f"{format_key_path(self.path)}{separator}{error}") from error


def get_options_model(section: str, factory: Callable[..., Any]) -> type[BaseModel]:
    """Returns the model that validates the options of `factory` in `section`."""
    return get_cached_options_model(factory, ("params",) if section == "optimizer" else ())


def is_transform(component: Component) -> bool:
    """Returns whether `component` is a `TransformAlgorithm`."""
    from ..algorithms import TransformAlgorithm

    return isinstance(component.factory, type) and issubclass(component.factory, TransformAlgorithm)
