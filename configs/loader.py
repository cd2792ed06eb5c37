"""Loading a validated Recipe, or only its algorithms."""

import difflib
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .components import MAPPING_SECTIONS, SINGLE_COMPONENT_SECTIONS, TARGET, Component, get_canonical_name
from .errors import RecipeError, require_packages
from .merge import NameResolver, Source, Values, canonicalize_entries, merge_layers, read_layers, read_unmerged_layers
from .options import get_cached_options_model, validate_options
from .precheck import check_own_keys
from .reading import ENVIRONMENT_REFERENCE, flatten_mapping, resolve_references
from .schema import Imports, Recipe
from .trainer import check_trainer, is_calibration_only

if TYPE_CHECKING:
    from composer import Algorithm


def load_recipe(source: Source, overrides: Iterable[str] = ()) -> Recipe:
    """Reads and validates a recipe.

    Args:
        source: A file, a shipped recipe's name, or a mapping.
        overrides: Settings of the form `dotted.key=value`, applied in order.

    Returns:
        The recipe, with its references resolved and its defaults filled in.

    Raises:
        RecipeError: If the recipe cannot be read or is invalid.
    """
    layers, settings = read_unmerged_layers(source, overrides)
    check_own_keys(merge_layers(layers, settings, only="model"))  # canonical component names need Composer
    return build_recipe(merge_layers(layers, settings))


def load_algorithms(source: Source) -> "list[Algorithm]":
    """Constructs the algorithms of any YAML recipe, including one for LLM Foundry or Hydra.

    Args:
        source: A file, a shipped recipe's name, or a mapping. Only `algorithms` and `imports` are validated.

    Returns:
        The enabled algorithms, in the recipe's order.

    Raises:
        RecipeError: If the recipe cannot be read or an algorithm is invalid.
    """
    return [Component.parse("algorithms", entry, name).build() for name, entry in read_algorithms(source).items()]


def read_algorithms(source: Source, resolve_name: NameResolver = get_canonical_name) -> Values:
    """Returns the options of each enabled algorithm of a recipe, by name, and imports the recipe's `imports`."""
    values = read_layers(source, only="algorithms", resolve_name=resolve_name)
    if "algorithms" not in values:
        for misspelled_key in difflib.get_close_matches("algorithms", map(str, values), n=1, cutoff=0.8):
            raise RecipeError(f"{misspelled_key}: unknown key. Did you mean 'algorithms'?")
        return {}
    if "imports" in values:
        validate_options(Imports, {"imports": resolve_references(values, "imports")}).import_modules()
    return _get_enabled_entries("algorithms", resolve_references(values, "algorithms"), resolve_name)


def build_recipe(layers: Values) -> Recipe:
    """Resolves and validates merged `layers`, as far as is possible without loading a model or data."""
    values = resolve_references(layers)
    if str(values.get("version", 1)) != "1":
        raise RecipeError(f"version: this release reads recipes of version 1, not {values['version']!r}")
    values["version"] = 1
    values |= {section: _get_enabled_entries(section, values.get(section)) for section in MAPPING_SECTIONS}
    values |= {
        section: _normalize_single_section(section, values[section])
        for section in SINGLE_COMPONENT_SECTIONS
        if section in values
    }
    values["optimizer"] = values.get("optimizer") or {"name": "adamw"}
    if isinstance(sweep := values.get("sweep"), dict) and isinstance(sweep.get("parameters"), dict):
        sweep["parameters"] = {key: value for key, value in sweep["parameters"].items() if value is not None}

    recipe = validate_options(Recipe, values)
    recipe.trainer = check_trainer(recipe.trainer)
    for section in (*MAPPING_SECTIONS, *SINGLE_COMPONENT_SECTIONS):
        for component in recipe.get_components(section):
            entry = (
                getattr(recipe, section)[component.path[1]] if section in MAPPING_SECTIONS else getattr(recipe, section)
            )
            entry.update(component.get_explicit_options())
            _validate_constructor(section, component)
    calibrates = any(entry.get("calibration_batches") for entry in recipe.algorithms.values())
    if is_calibration_only(recipe.trainer) and not calibrates:
        raise RecipeError(
            "trainer.max_duration: should be above zero, unless aware_substitution has calibration_batches"
        )
    if recipe.model.lora is not None:
        recipe.model.lora = parse_lora_component(recipe.model.lora).get_explicit_options()
    recipe._environment_references = {
        path: text
        for path, text in flatten_mapping(layers).items()
        if path[0] in ("loggers", "callbacks") and isinstance(text, str) and ENVIRONMENT_REFERENCE.search(text)
    }
    return recipe


def parse_lora_component(options: dict[str, Any]) -> Component:
    """Validates the options of `model.lora` against PEFT's LoraConfig."""
    require_packages("peft", extra="lora")
    from peft import LoraConfig

    path = ("model", "lora")
    return Component(
        path, LoraConfig, validate_options(get_cached_options_model(LoraConfig, ("task_type",)), options, path)
    )


def _get_enabled_entries(section: str, entries: Any, resolve_name: NameResolver = get_canonical_name) -> dict[str, Any]:
    entries = canonicalize_entries(section, entries, resolve_name)
    for name, options in entries.items():
        if options is not False and not isinstance(options, dict):
            raise RecipeError(f"{section}.{name}: should hold options, or be true or false, not {options!r:.80}")
    return {name: options for name, options in entries.items() if options is not False}


def _normalize_single_section(section: str, entry: Any) -> Any:
    """Canonicalizes an optimizer or scheduler entry. A null value removes an inherited option."""
    if not isinstance(entry, dict):
        return entry or None
    entry = {key: value for key, value in entry.items() if value is not None}
    if TARGET in entry:
        entry.pop("name", None)
    elif "name" in entry:
        entry["name"] = get_canonical_name(section, entry["name"])
    elif section == "optimizer":
        entry = {"name": "adamw", **entry}
    return entry or None


def _validate_constructor(section: str, component: Component) -> None:
    """Runs the constructor's own checks, except for loggers and callbacks, which may open connections."""
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the construction for training emits them
        if section == "optimizer":
            component.build([torch.nn.Parameter(torch.zeros(2, 2))])
        elif section in ("algorithms", "scheduler"):
            component.build()
