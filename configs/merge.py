"""Merging a recipe's layers (the recipes that it extends, itself, and overrides) into one unresolved mapping."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from .components import MAPPING_SECTIONS, SINGLE_COMPONENT_SECTIONS, TARGET, get_canonical_name
from .errors import RecipeError, format_suggestion
from .reading import MAX_DEPTH, read_file, read_value

Source = str | Path | Mapping[str, Any]
Values = dict[str, Any]
NameResolver = Callable[[str, Any], str]  # maps a section and a component's name to the canonical name


def get_shipped_recipes() -> dict[str, Path]:
    """Returns the paths of the recipes in this package, by name."""
    return {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}


def find_recipe_file(name: str | Path, directory: Path = Path()) -> Path:
    """Returns the file `name` relative to `directory`, or else the shipped recipe with that name."""
    path = directory / Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    if shipped := get_shipped_recipes().get(str(name).replace("-", "_")):
        return shipped
    if (path / "recipe.yaml").is_file():
        raise RecipeError(f"{path} is a run directory. Resume it with --resume {path}, or pass its recipe.yaml.")
    sibling_files = [str(Path(name).with_name(file.name)) for file in path.parent.glob("*.y*ml") if Path(name).name]
    raise RecipeError(
        f"{path}: no such file or shipped recipe. {format_suggestion(name, [*get_shipped_recipes(), *sibling_files])}"
    )


def read_layers(
    source: Source,
    overrides: Iterable[str] = (),
    only: str | None = None,
    resolve_name: NameResolver = get_canonical_name,
) -> Values:
    """Reads and merges a recipe's layers. For `only`, see `merge_layers`."""
    return merge_layers(*read_unmerged_layers(source, overrides), only, resolve_name)


def read_unmerged_layers(source: Source, overrides: Iterable[str]) -> tuple[list[Values], list[tuple[str, Any]]]:
    """Returns the recipes that `source` extends followed by itself, and the key and value of each override."""
    if isinstance(source, Mapping):
        mapping: Any = OmegaConf.to_container(source, resolve=True) if OmegaConf.is_config(source) else dict(source)
        layers, default_name = _read_parent_layers(mapping, Path(), []), "run"
    else:
        path = find_recipe_file(source)
        layers = _read_parent_layers(read_file(path), path.parent, [path.resolve()])
        default_name = re.sub(r"[{}\\]", "_", path.stem)
    settings = [_parse_override(override) for override in overrides]
    layers[-1].setdefault("name", default_name)  # an inherited name would mix the runs and sweeps of two recipes
    return layers, settings


def merge_layers(
    layers: list[Values],
    settings: list[tuple[str, Any]],
    only: str | None = None,
    resolve_name: NameResolver = get_canonical_name,
) -> Values:
    """Merges `layers` and `settings`. If `only` names a section, no other's component names are canonicalized."""
    values: Values = {}
    for layer in layers:
        values = _merge_layer(values, _canonicalize_layer(layer, only, resolve_name))
    for key, value in settings:
        values = copy_with_setting(values, key, value, only)
    return values


def _read_parent_layers(values: Values, directory: Path, child_paths: list[Path]) -> list[Values]:
    parent = values.pop("extends", None)
    if parent is None:
        return [values]
    location = f"{child_paths[-1]}: extends" if child_paths else "extends"
    if not isinstance(parent, str):
        raise RecipeError(f"{location}: should name one recipe")
    try:
        path = find_recipe_file(parent, directory)
    except RecipeError as error:
        raise RecipeError(f"{location}: {error}") from None
    if path.resolve() in child_paths or len(child_paths) >= MAX_DEPTH:
        raise RecipeError(f"{location}: recipes extend each other in a cycle, or more than {MAX_DEPTH} deep")
    return [*_read_parent_layers(read_file(path), path.parent, [*child_paths, path.resolve()]), values]


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not all(key.strip().split(".")) or key.count(".") >= MAX_DEPTH:
        raise RecipeError(f"{override!r:.80} is not of the form key=value, as in optimizer.lr=1e-3")
    return key.strip(), read_value(text, key)


def canonicalize_key(key: str) -> str:
    """Returns a dotted key with the canonical spelling of its component name."""
    section, *rest = key.split(".")
    if section in MAPPING_SECTIONS and rest:
        rest[0] = get_canonical_name(section, rest[0])
    return ".".join([section, *rest])


def copy_with_setting(values: Values, key: str, value: Any, only: str | None = None) -> Values:
    """Returns a copy of `values` with the dotted `key` set to `value`."""
    parts = key.split(".", 2) if key.startswith("sweep.parameters.") else key.split(".")
    if parts[0] == "extends":
        raise RecipeError("extends: can be set only in a recipe's file")
    if parts[0] in MAPPING_SECTIONS and len(parts) == 2 and value is None:
        raise RecipeError(f"{key}: set it to false to turn it off, or to true to turn it on")
    for part in reversed(parts):
        value = {part: value}
    return _merge_layer(values, _canonicalize_layer(value, only))


def _canonicalize_layer(
    layer: Values, only: str | None = None, resolve_name: NameResolver = get_canonical_name
) -> Values:
    """Returns `layer` with canonical component names, so that layers with different spellings merge."""
    layer = dict(layer)
    for section in MAPPING_SECTIONS:
        if section in layer and only in (None, section):
            layer[section] = canonicalize_entries(section, layer[section], resolve_name)
    if only:
        return layer
    for section in SINGLE_COMPONENT_SECTIONS:
        entry = layer.get(section)
        if isinstance(entry, str) and "${" not in entry:
            entry = layer[section] = {"name": entry}
        if isinstance(entry, dict) and entry.get("name") is not None:
            layer[section] = {TARGET: None, **entry, "name": get_canonical_name(section, entry["name"])}
    if isinstance(sweep := layer.get("sweep"), dict) and isinstance(parameters := sweep.get("parameters"), dict):
        renamed = {canonicalize_key(str(key)): value for key, value in parameters.items()}
        if len(renamed) < len(parameters):
            raise RecipeError("sweep.parameters: one key is listed twice, in two spellings")
        layer["sweep"] = {**sweep, "parameters": renamed}
    return layer


def canonicalize_entries(section: str, entries: Any, resolve_name: NameResolver = get_canonical_name) -> Any:
    """Converts a section's mapping, or its Hydra-style list, to {canonical name: options or False}."""
    if isinstance(entries, str) and "${" in entries:
        return entries
    if isinstance(entries, dict):
        pairs = list(entries.items())
    elif isinstance(entries, list):
        pairs = [pair for item in entries for pair in _parse_list_item(section, item)]
    else:
        pairs = _parse_list_item(section, entries) if entries else []
    result = {}
    for raw_name, options in pairs:
        name = resolve_name(section, raw_name)
        if name in result:
            raise RecipeError(f"{section}.{raw_name}: {name} is listed twice")
        result[name] = {} if options is None or options is True else options
    return result


def _parse_list_item(section: str, item: Any) -> list[tuple[Any, Any]]:
    if isinstance(item, str):
        return [(item, None)]
    if not isinstance(item, dict):
        raise RecipeError(f"{section}: should hold 'name: options' lines, not {item!r:.80}")
    return [(re.split("[.:]", str(item[TARGET]))[-1], item)] if TARGET in item else list(item.items())


def _merge_layer(base: Any, layer: Any, path: tuple[str, ...] = ()) -> Any:
    """Merges mappings recursively. Any other value replaces the base, as do a sweep's range and an empty section.

    `OmegaConf.merge` does not apply: it ignores `???` in the later layer, follows references before all layers are
    merged, and raises when a list replaces a mapping.
    """
    if layer is True and isinstance(base, dict):
        return base
    is_cleared = len(path) == 1 and path[0] in MAPPING_SECTIONS and not layer
    is_range = len(path) == 3 and path[:2] == ("sweep", "parameters")
    if not (isinstance(base, dict) and isinstance(layer, dict)) or is_cleared or is_range:
        return layer
    return base | {key: _merge_layer(base.get(key), value, (*path, key)) for key, value in layer.items()}
