"""Finds a recipe's commonest mistakes without importing torch or Composer, which takes several seconds."""

import json
from pathlib import Path
from typing import Any

from .components import MAPPING_SECTIONS, SINGLE_COMPONENT_SECTIONS, TARGET
from .errors import RecipeError, format_suggestion
from .merge import Values
from .options import validate_options
from .reading import resolve_references
from .schema import Recipe
from .trainer import RESERVED_ARGUMENTS


def check_own_keys(values: Values) -> None:
    """Validates the sections that this package defines, and the option names of `trainer` and `algorithms`.

    Args:
        values: The merged layers, whose component names need not be canonical.

    Raises:
        RecipeError: Only where `build_recipe` would raise it too.
    """
    own_values = {
        key: value
        for key, value in values.items()
        if key not in (*MAPPING_SECTIONS, *SINGLE_COMPONENT_SECTIONS, "sweep")
    }
    if str(own_values.pop("version", 1)) != "1":
        return
    try:
        own_values = resolve_references(own_values)
    except RecipeError:
        if "${" in repr(own_values):  # it may refer to an omitted section
            return
        raise
    recipe = validate_options(Recipe, own_values)

    # The shipped JSON Schema lists the options of the supported Composer release and of this package's algorithms.
    schema = json.loads(Path(__file__).with_name("recipe.schema.json").read_text(encoding="utf-8"))
    trainer_options = recipe.trainer.keys() - RESERVED_ARGUMENTS.keys()
    _check_option_names(
        dict.fromkeys(trainer_options), _get_properties(schema["properties"]["trainer"], schema), "trainer"
    )
    algorithm_schemas = _get_properties(schema["properties"]["algorithms"], schema)
    for name, options in values["algorithms"].items() if isinstance(values.get("algorithms"), dict) else ():
        if name in algorithm_schemas and isinstance(options, dict) and TARGET not in options:
            _check_option_names(options, _get_properties(algorithm_schemas[name], schema), f"algorithms.{name}")


def _get_properties(node: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """Returns the properties of a node of `schema`, through its references and alternatives."""
    if "$ref" in node:
        return _get_properties(schema["$defs"][node["$ref"].rpartition("/")[2]], schema)
    alternatives = [_get_properties(item, schema) for item in node.get("anyOf", ())]
    return {name: value for items in (node.get("properties", {}), *alternatives) for name, value in items.items()}


def _check_option_names(options: dict[str, Any], properties: dict[str, Any], config_key: str) -> None:
    valid_names = properties.keys() - {TARGET}
    messages = [
        f"{config_key}.{name}: unknown key. {format_suggestion(name, valid_names)}"
        for name in sorted(options.keys() - valid_names, key=str)
    ]
    if valid_names and messages:
        raise RecipeError("\n".join(messages))
