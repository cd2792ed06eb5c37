"""Reading and writing YAML, and resolving `${...}` references, within limits on size and nesting."""

import functools
import io
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from .errors import RecipeError, wrap_config_errors

MAX_BYTES = 256_000
MAX_VALUES = 5_000
MAX_DEPTH = 20

ENVIRONMENT_REFERENCE = re.compile(r"\$\{oc\.env:[^${}]*\}")
_KEY_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*(\.*)([^${}:]+?)\s*\}")
_ANY_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{")

KeyPath = tuple[Any, ...]


def format_key_path(path: KeyPath) -> str:
    """Joins a key path with dots."""
    return ".".join(map(str, path))


def read_file(path: Path) -> dict[str, Any]:
    """Parses a recipe file, without resolving its references."""
    with wrap_config_errors(str(path)), path.open("rb") as file:
        values = _parse_yaml(file.read(MAX_BYTES + 1), str(path))
    if not isinstance(values, dict):
        raise RecipeError(f"{path}: a recipe is made of 'key: value' lines, but this file holds a list")
    return values


def read_value(text: str, location: str) -> Any:
    """Parses the value of a `key=value` argument as YAML. Error messages start with `location`."""
    with wrap_config_errors(location):
        return _parse_yaml(b"value:\n  " + text.replace("\n", "\n  ").encode(), location)["value"]


def _parse_yaml(source: bytes, location: str) -> Any:
    if len(source) > MAX_BYTES:
        raise RecipeError(f"{location}: larger than the limit of {MAX_BYTES:,} bytes")
    try:
        _check_expansion(source, location)
        return OmegaConf.to_container(OmegaConf.load(io.BytesIO(source)))
    except yaml.MarkedYAMLError as error:
        raise RecipeError(_format_syntax_error(error, source, location)) from None
    except yaml.reader.ReaderError as error:
        line = source[: error.position].count(b"\n") + 1
        raise RecipeError(
            f"{location}, line {line}: not UTF-8 text ({error.reason}). Save the file as UTF-8."
        ) from None
    except OmegaConfBaseException as error:
        raise RecipeError(f"{location}: {_format_omegaconf_error(error)}") from None


def _format_syntax_error(error: yaml.MarkedYAMLError, source: bytes, location: str) -> str:
    mark = error.problem_mark or error.context_mark
    assert mark is not None
    message = f"{location}, line {mark.line + 1}, column {mark.column + 1}: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != mark.line and "duplicate" not in message:
        message += f" ({error.context}, from line {error.context_mark.line + 1})"
    adjacent_lines = b"".join(source.splitlines()[max(mark.line - 1, 0) : mark.line + 1])
    for character, name in {"\t": "a tab", "\xa0": "a no-break space"}.items():
        if character.encode() in adjacent_lines:
            message += f". There is {name} here or a line above; YAML needs plain spaces"
    return message


def _check_expansion(source: bytes, location: str) -> None:
    """Checks the size and depth limits on the parser's events, before any value is constructed."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the value count and depth that an alias expands to
    open_collections: list[list[Any]] = []  # anchor, value count at its start, depth of its children
    count = 0
    for event in yaml.parse(source, yaml.SafeLoader):
        levels = 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append([event.anchor, count, 0])
            anchors[event.anchor] = (MAX_VALUES + 1, 0)  # an alias inside its own anchor expands infinitely
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, child_levels = open_collections.pop()
            levels = child_levels + 1
            anchors[anchor] = (count - start, levels)
        elif isinstance(event, yaml.AliasEvent):
            size, levels = anchors.get(event.anchor, (1, 0))
            count += size
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (1 + len(event.value) // 100, 0)
            count += 1
        if open_collections:
            open_collections[-1][2] = max(open_collections[-1][2], levels)
        if count > MAX_VALUES or len(open_collections) + levels > MAX_DEPTH:
            limit = f"{MAX_VALUES:,} keys and values" if count > MAX_VALUES else f"{MAX_DEPTH} levels of nesting"
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise RecipeError(f"{location}, line {line}: over the limit of {limit}, aliases included")


def resolve_references(values: dict[str, Any], section: str | None = None) -> Any:
    """Returns all values, or one `section`, with each reference replaced by its target."""
    _check_references(values, (section,) if section else ())
    try:
        config = OmegaConf.create(values)
        node = config[section] if section else config
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node
    except MissingMandatoryValue as error:
        raise RecipeError(f"{error.full_key}: needs a value. Add {error.full_key}=... to the command.") from None
    except OmegaConfBaseException as error:
        raise RecipeError(_format_omegaconf_error(error)) from None


def _format_omegaconf_error(error: OmegaConfBaseException) -> str:
    return f"{error.full_key or 'recipe'}: {str(error).splitlines()[0]}"


def _check_references(values: dict[str, Any], start: KeyPath) -> None:
    """Checks the expanded size before OmegaConf resolves references, which can grow exponentially."""

    @functools.cache
    def count_values(path: KeyPath, depth: int) -> int:
        if depth > 2 * MAX_DEPTH:
            raise RecipeError(f"{format_key_path(path)}: references form a cycle, or nest more than {MAX_DEPTH} levels")
        path, node = _lookup_node(values, path)
        total = 1
        if isinstance(node, dict | list):
            keys = node if isinstance(node, dict) else range(len(node))
            total += sum(count_values((*path, key), depth + 1) for key in keys)
        elif isinstance(node, str):
            if _ANY_REFERENCE.search(_KEY_REFERENCE.sub("?:", ENVIRONMENT_REFERENCE.sub("?:", node))):
                raise RecipeError(f"{format_key_path(path)}: a reference is either ${{a.key}} or ${{oc.env:NAME}}")
            total += len(node) // 100
            for dots, key in _KEY_REFERENCE.findall(node):
                parent = path[: -len(dots)] if dots else ()
                total += count_values((*parent, *re.findall(r"[^.\[\]]+", key)), depth + 1)
        if total > MAX_VALUES:
            raise RecipeError(
                f"{format_key_path(path) or 'recipe'}: over the limit of {MAX_VALUES:,} keys and values, "
                "references included"
            )
        return total

    count_values(start, 0)


def _lookup_node(node: Any, path: KeyPath) -> tuple[KeyPath, Any]:
    """Returns the path and value of the node at `path`, or of a reference on that path. A missing node is None."""
    for index, key in enumerate(path):
        if isinstance(node, str):
            return path[:index], node
        if isinstance(node, list):
            node = {str(i - offset): item for i, item in enumerate(node) for offset in (0, len(node))}.get(str(key))
        elif isinstance(node, dict):
            node = node[key] if key in node else {str(name): item for name, item in node.items()}.get(key)
    return path, node


def to_yaml(values: dict[str, Any], verbatim: dict[KeyPath, str] | None = None) -> str:
    """Returns YAML that parses to `values`, except that each path in `verbatim` gets that unescaped text."""

    def escape_references(node: Any, path: KeyPath) -> Any:
        if verbatim and path in verbatim:
            return verbatim[path]
        if isinstance(node, dict):
            return {key: escape_references(item, (*path, key)) for key, item in node.items()}
        if isinstance(node, list):
            return [escape_references(item, (*path, index)) for index, item in enumerate(node)]
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", node) if isinstance(node, str) else node

    return OmegaConf.to_yaml(escape_references(values, ()))


def flatten_mapping(node: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    """Flattens nested mappings to {key path: value}. Lists and empty mappings count as values."""
    if not isinstance(node, dict) or not node:
        return {path: node}
    return {leaf: value for key, item in node.items() for leaf, value in flatten_mapping(item, (*path, key)).items()}


def describe_differences(old: dict[str, Any], new: dict[str, Any]) -> dict[KeyPath, str]:
    """Returns a message for each key that was added, dropped or changed between `old` and `new`."""

    def compare_values(before: Any, after: Any, path: KeyPath) -> dict[KeyPath, str]:
        if not (isinstance(before, dict) and isinstance(after, dict)):
            return {} if before == after else {path: f"{format_key_path(path)} was {before!r}, and is now {after!r}"}
        changes = {}
        for key in {**before, **after}:
            if key in before and key in after:
                changes |= compare_values(before[key], after[key], (*path, key))
            else:
                changes[(*path, key)] = f"{format_key_path((*path, key))} was {'dropped' if key in before else 'added'}"
        return changes

    return compare_values(old, new, ())
