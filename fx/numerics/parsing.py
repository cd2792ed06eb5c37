"""Parsing a name, or a mapping with options, into a Format; and the registry of user-defined formats."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, get_args

from .aliases import SYNONYMS, resolve_alias, resolve_sparsity_alias
from .builtin_formats import BUILTIN_NAMES, create_builtin_format
from .formats import Format, Granularity, Role
from .options import FormatOptions, make_unknown_name_error

FormatSpec = str | Mapping[str, Any] | Format | None
FormatFactory = Callable[[FormatOptions, Role], Format]

_OPTION_SYNONYMS = {"name": "format", "group_size": "block_size"}
_registered_formats: dict[str, FormatFactory] = {}


def register_format(name: str) -> Callable[[FormatFactory], FormatFactory]:
    """Returns a decorator that registers `factory(options, role) -> Format` under `name`.

    The name then works wherever a built-in one does, with the options `rounding` and `sparsity` and those that the
    factory reads. Checkpoints store the name, so register it again before loading one.

    Args:
        name: Letters, digits and underscores, in any letter case. Registering a name again replaces its factory.

    Raises:
        ValueError: If `name` has other characters, or is the name of a built-in format.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w+", name):
        raise ValueError(f"register_format takes a name of letters, digits and underscores, not {name!r}")
    key = name.lower()
    is_builtin = key in BUILTIN_NAMES or resolve_alias(key)[0] != key
    if is_builtin or create_builtin_format(key, FormatOptions({}), "weight", parse_format):
        raise ValueError(f"{name!r} is the name of a built-in format")

    def register_factory(factory: FormatFactory) -> FormatFactory:
        _registered_formats[key] = factory
        return factory

    return register_factory


def _create_format(name: str, options: FormatOptions, role: Role) -> Format:
    if name not in _registered_formats:
        if fmt := create_builtin_format(name, options, role, parse_format):
            return fmt
        raise make_unknown_name_error("format", name, [*BUILTIN_NAMES, *_registered_formats, *SYNONYMS])
    fmt = _registered_formats[name](options, role)
    if not isinstance(fmt, Format) or fmt.element is None:
        raise ValueError(f"the factory must return a Format with an element type, not {fmt!r}")
    if fmt.granularity not in get_args(Granularity):
        raise make_unknown_name_error("granularity", fmt.granularity, get_args(Granularity))
    if (fmt.granularity == "group") != (fmt.block_size is not None):
        raise ValueError(f"granularity={fmt.granularity!r} with block_size={fmt.block_size}: only 'group' has a size")
    return fmt


def _parse_sparsity(options: FormatOptions, role: Role) -> tuple[int, int] | float | None:
    value = options.get("sparsity", None)
    pattern = resolve_sparsity_alias(str(value).lower().replace(" ", ""))
    options.serialized.pop("sparsity", None)
    if pattern is None:
        return None
    if role != "weight":
        raise ValueError("only weights can be sparse")
    if (match := re.fullmatch(r"(\d+):(\d+)", str(pattern))) and 0 < int(match[1]) < int(match[2]) <= 64:
        options.serialized["sparsity"] = pattern
        return int(match[1]), int(match[2])
    if re.fullmatch(r"\d*\.?\d+(e-\d+)?", str(pattern)) and 0 <= float(pattern) < 1:
        options.serialized["sparsity"] = float(pattern)
        return float(pattern) or None
    raise ValueError(
        f"sparsity={value!r}: expected the fraction of zeros, below 1, or 'n:m' with n < m <= 64 "
        "(in quotes: YAML reads a bare 2:4 as the number 124)"
    )


def _parse_mapping(spec: Mapping[str, Any], role: Role) -> Format:
    provided: dict[str, Any] = {}
    for raw_key, value in spec.items():
        key = str(raw_key).strip().lower()
        key = _OPTION_SYNONYMS.get(key, key)
        if key in provided:
            raise ValueError(f"the option {key!r} is given twice")
        if value is not None:
            provided[key] = value
    if "format" not in provided and set(provided) - {"sparsity"}:
        raise ValueError("a mapping needs the key 'format', such as {format: int4, group_size: 64}")
    name, implied_options = resolve_alias(str(provided.pop("format", "none")).lower().replace(" ", ""))
    options = FormatOptions({**implied_options, **provided})
    fmt = _create_format(name, options, role)
    rounding = "nearest" if fmt.element is None else options.get("rounding", fmt.rounding)
    sparsity = _parse_sparsity(options, role) or fmt.sparsity
    if sparsity and fmt.hadamard:
        raise ValueError("hadamard=True would fill in the zeros of a sparse weight")
    options.check_all_read()
    return replace(fmt, rounding=rounding, sparsity=sparsity, name=name, options=tuple(options.serialized.items()))


def parse_format(spec: FormatSpec, role: Role = "weight") -> Format:
    """Parses a format.

    Args:
        spec: A name such as "int4", or a mapping such as {"format": "int4", "group_size": 64}. None and "none" give
            the identity format.
        role: "weight", "activation" or "bias". It selects the defaults of the options that `spec` omits.

    Returns:
        The format, with all its options resolved.

    Raises:
        ValueError: If a name, an option or a value is invalid, or an option has no effect.
    """
    if isinstance(spec, Format):
        return spec
    if role not in get_args(Role):
        raise make_unknown_name_error("role", role, get_args(Role))
    if not (spec is None or isinstance(spec, str | Mapping)):
        raise ValueError(f"a format is a name or a mapping with options, not {spec!r}")
    try:
        return _parse_mapping(spec if isinstance(spec, Mapping) else {"format": spec}, role)
    except ValueError as error:
        is_unknown_format = str(error).startswith("unknown format")
        raise ValueError(str(error) if is_unknown_format else f"format {spec!r}: {error}") from None
