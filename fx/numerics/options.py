"""Validation of a format's options."""

import difflib
import re
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, get_args

from pydantic import Field, TypeAdapter, ValidationError

from .formats import Observer
from .scaling import MX_SCALE_RULES

_CHOICES = {
    "granularity": ("tensor", "channel", "token", "sample", "group", "row", "column"),
    "rounding": ("nearest", "stochastic"),
    "observer": (*get_args(Observer), "none"),
    "scale_rule": tuple(MX_SCALE_RULES),
    "scale_dtype": ("bf16", "fp16", "fp32"),
    "specials": ("ieee", "nan", "none"),
}
_TYPES = {
    **dict.fromkeys(("symmetric", "narrow", "subnormals", "signed", "tensor_scale", "hadamard"), bool),
    "bits": Annotated[int, Field(ge=2, le=24)],
    "fraction_bits": Annotated[int, Field(ge=-64, le=64)],
    "exponent_bits": Annotated[int, Field(ge=1, le=8)],
    "mantissa_bits": Annotated[int, Field(ge=0, le=23)],
    "bias": Annotated[int, Field(ge=-126, le=127)],
    "block_size": Annotated[int, Field(ge=1, le=2**20)],
    "percentile": Annotated[float, Field(gt=50, le=100)],
    "momentum": Annotated[float, Field(ge=0, lt=1)],
}
_REQUIRED: Any = object()


def make_unknown_name_error(kind: str, name: object, valid_names: Iterable[str]) -> ValueError:
    """Returns the error for an unknown `name` of some `kind`, which suggests the closest valid name."""
    valid_names = list(valid_names)
    closest = difflib.get_close_matches(str(name).lower(), valid_names, n=1, cutoff=0.4)
    hint = f"did you mean {closest[0]!r}? " if closest else ""
    return ValueError(f"unknown {kind} {name!r}; {hint}(valid: {', '.join(valid_names)})")


@cache
def _get_type_adapter(key: str) -> TypeAdapter:
    return TypeAdapter(_TYPES[key])


def validate_option(key: str, value: Any) -> Any:
    """Returns the normalized value of a built-in option, and the value of any other option unchanged."""
    if key in _CHOICES:
        choice = re.sub(r"^per(?!centile)|[-_ ]", "", str(value).lower())
        if choice not in _CHOICES[key]:
            raise make_unknown_name_error(key, value, _CHOICES[key])
        return choice
    if key not in _TYPES:
        return value
    if isinstance(value, bool) and _TYPES[key] is not bool:
        raise ValueError(f"{key} must be a number, not {value}")
    try:
        return _get_type_adapter(key).validate_python(value)
    except ValidationError as error:
        raise ValueError(f"{key}={value!r}: {error.errors()[0]['msg'].lower()}") from None


class FormatOptions:
    """The options in a format's spec. An option that the format's factory does not read is an error.

    Attributes:
        provided: The options in the spec, not yet validated.
        serialized: The options that `Format.to_spec` returns.
    """

    def __init__(self, provided: dict[str, Any]) -> None:
        self.provided = provided
        self.serialized: dict[str, Any] = {}
        self._read_keys: list[str] = []

    def get(self, key: str, default: Any = _REQUIRED, *, always_serialize: bool = False) -> Any:
        """Returns an option's value.

        Args:
            key: The option's name, in lower case. A spec's `group_size` is read as `block_size`.
            default: The value if the spec has none. Without a default, the option is required.
            always_serialize: Whether to serialize a value that equals `default`. Set it if that depends on the role.

        Raises:
            ValueError: If a required option is missing, or a built-in option has an invalid value.
        """
        self._read_keys.append(key)
        if key not in self.provided and default is _REQUIRED:
            raise ValueError(f"the option {key!r} is required")
        value = validate_option(key, self.provided[key]) if key in self.provided else default
        if always_serialize or value != default:
            self.serialized[key] = value
        return value

    def check_all_read(self) -> None:
        """Raises a ValueError if the spec has an option that `get` was never called for."""
        for key in sorted(self.provided.keys() - set(self._read_keys)):
            if key in _TYPES or key in _CHOICES:
                raise ValueError(f"the option {key!r} has no effect here (valid: {', '.join(self._read_keys)})")
            valid_keys = dict.fromkeys([*self._read_keys, "format", *_CHOICES, *_TYPES, "group_size"])
            raise make_unknown_name_error("option", key, valid_keys)
