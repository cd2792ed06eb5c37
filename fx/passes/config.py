"""The base class of the passes' options, from which functions, Algorithms and the recipe schema are derived."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from ..numerics import Format
from ..utils import Patterns, parse_patterns
from .schedule import is_zero_time, normalize_time


def training_field(default: Any, *, compare: bool = True) -> Any:
    """Declares an option that has an effect only under a `TrainingDriver`, so that the pass's function omits it.

    Args:
        default: The default value.
        compare: Whether a resumed run must have the same value.
    """
    return field(default=default, compare=compare, metadata={"training": True})


def time_field(default: float | str | None = None) -> Any:
    """Declares a `training_field` that holds a time, which the config validates and stores as a string."""
    return field(default=default, metadata={"training": True, "time": True})


def is_training_field(option: Field[Any]) -> bool:
    """Returns whether `training_field` or `time_field` declared `option`."""
    return "training" in option.metadata


@dataclass(frozen=True, kw_only=True)
class PassConfig:
    """The options of every pass. A subclass is a frozen dataclass that validates its own options in `__post_init__`.

    `Literal` options and times are validated here. Declare an option that doesn't affect the result with
    `dataclasses.field(compare=False)`.

    Args:
        include: Patterns of the module paths to transform. By default, all.
        exclude: Patterns of the module paths to skip.
        allow_no_match: Whether the pass may change nothing, instead of raising `NoMatchError`.
        allow_settings_change: Whether to resume from a checkpoint that was saved with other settings.

    Raises:
        ValueError: If an option is invalid. The message starts with its name.
    """

    include: Patterns = None
    exclude: Patterns = None
    allow_no_match: bool = field(default=False, compare=False)
    allow_settings_change: bool = training_field(False, compare=False)

    def __post_init__(self) -> None:
        for option in fields(self):
            name, value = option.name, getattr(self, option.name)
            if name in ("include", "exclude"):
                value = parse_patterns(name, value)
            elif "time" in option.metadata and not (value is None and option.default is None):
                value = normalize_time(name, value)
                if option.default == 0 and is_zero_time(value):
                    value = "0dur"
            elif get_origin(option.type) is Literal and value not in (choices := get_args(option.type)):
                if str(value).lower() not in choices:
                    raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
                value = str(value).lower()
            object.__setattr__(self, name, value)

    def to_options(self) -> dict[str, Any]:
        """Returns the keyword arguments that construct an equal config."""
        return {option.name: getattr(self, option.name) for option in fields(self)}

    def to_settings(self, *, training: bool = False) -> dict[str, Any]:
        """Returns, as plain values, the options that determine the graph, or with `training`, the schedule."""
        options = (option for option in fields(self) if option.compare and is_training_field(option) == training)
        return {option.name: to_plain_value(getattr(self, option.name)) for option in options}


def to_plain_value(value: Any) -> Any:
    """Returns `value` as dicts, lists and scalars, with each Format as its spec."""
    if isinstance(value, Mapping):
        return {key: to_plain_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_plain_value, value))
    return value.to_spec() if isinstance(value, Format) else value
