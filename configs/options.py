"""Validation of keyword options, derived from the signature of the callable that takes them."""

import collections.abc
import contextlib
import enum
import functools
import inspect
import re
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar, Union

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from .errors import RecipeError, format_suggestion
from .reading import KeyPath, format_key_path

Model = TypeVar("Model", bound=BaseModel)
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")


class Section(BaseModel):
    """The base of the recipe's sections, which reject unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )


class _OpenSection(Section):
    model_config = ConfigDict(extra="allow")


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def parse_quoted_number(value: Any) -> Any:
    """Converts a string that holds a number to that number, and returns any other value unchanged."""
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return int(value) if value.strip().lstrip("+-").isdigit() else float(value)
    return value


def _check_time(value: str) -> str:
    from composer import Time

    with contextlib.suppress(ValueError, TypeError):
        if Time.from_timestring(value).value >= 0:
            return value
    raise ValueError("should be a time such as 100ba (batches), 2ep (epochs) or 0.1dur (of the run)")


Integer = Annotated[int, BeforeValidator(_reject_boolean)]
Number = Annotated[float, BeforeValidator(_reject_boolean)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_reject_boolean)]
TimeText = Annotated[str, AfterValidator(_check_time)]


def _to_yaml_type(hint: Any) -> Any:
    """Returns the part of a type that YAML can represent, or None."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (Union, types.UnionType):
        return _to_yaml_union(arguments)
    if origin is Literal or hint in (Any, str, bool, type(None)):
        return hint
    if hint in (int, float):
        return Integer if hint is int else Number
    if getattr(origin, "__module__", None) == "composer.core.time" and origin.__name__ == "Time":
        return TimeText
    if origin in (dict, collections.abc.Mapping):
        return dict[Any, Any]
    if origin is tuple and arguments and ... not in arguments:
        items = tuple(map(_to_yaml_type, arguments))
        return None if None in items else tuple[items]
    if origin in (list, tuple, set, collections.abc.Sequence, collections.abc.Iterable, collections.abc.Collection):
        return list[(_to_yaml_type(arguments[0]) if arguments else None) or Any]
    if _is_enum(hint):
        return Literal[tuple(member.value for member in hint)]
    return None


def _is_enum(hint: Any) -> bool:
    return isinstance(hint, enum.EnumMeta)


def _to_yaml_union(arguments: tuple[Any, ...]) -> Any:
    members = [member for member in map(_to_yaml_type, arguments) if member is not None]
    if TimeText in members or any(map(_is_enum, arguments)):
        members = [member for member in members if member is not str]  # a string is then a time or a choice
    if Any in members or members in ([], [type(None)]):
        return Any
    union = Union[tuple(members)]  # noqa: UP007
    return Annotated[union, BeforeValidator(parse_quoted_number)] if int in arguments or float in arguments else union


def _get_parameter_type(factory: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    hint = parameter.annotation
    if hint is parameter.empty:
        return _to_yaml_type(type(parameter.default)) if type(parameter.default) in (bool, float) else Any
    function = inspect.unwrap(factory.__init__ if isinstance(factory, type) else factory)
    try:  # resolved per parameter, since a name that is imported only for type checkers fails
        namespace = types.SimpleNamespace(__annotations__={"value": hint})
        hint = typing.get_type_hints(namespace, getattr(function, "__globals__", {}))["value"]
    except (NameError, TypeError, AttributeError):
        return Any
    if parameter.default is None:
        hint = Union[hint, None]  # noqa: UP007
    return _to_yaml_type(hint) or Any


def create_options_model(factory: Callable[..., Any], skip: tuple[str, ...] = (), **overrides: Any) -> type[BaseModel]:
    """Returns a model of the parameters of `factory`, except `skip`. `overrides` has (type, default) by name."""
    fields: dict[str, Any] = {}
    base = Section
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            base = _OpenSection
        elif parameter.kind is not parameter.VAR_POSITIONAL and name not in skip and not name.startswith("_"):
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[name] = (_get_parameter_type(factory, parameter), default)
    return pydantic.create_model(getattr(factory, "__name__", "Options"), __base__=base, **fields | overrides)


get_cached_options_model = functools.cache(create_options_model)


def validate_options(model: type[Model], values: Any, path: KeyPath = ()) -> Model:
    """Returns `values` as a `model`, or raises `RecipeError` with one line per invalid key below `path`."""
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        messages: dict[KeyPath, str] = {}
        # A misspelt key also leaves the right one missing; only the misspelling is reported.
        details = error.errors()
        for detail in [detail for detail in details if detail["type"] == "extra_forbidden"] or details:
            keys = _get_key_path(values, detail["loc"], missing=detail["type"] == "missing")
            messages.setdefault(keys, _format_error(model, detail, keys))
        lines = [f"{format_key_path((*path, *keys)) or 'recipe'}: {message}" for keys, message in messages.items()]
        raise RecipeError("\n".join(lines)) from None


def _get_key_path(values: Any, location: KeyPath, missing: bool) -> KeyPath:
    """Returns pydantic's location without the names of union members."""
    keys = []
    for key in location:
        if isinstance(values, dict) and key in values:
            keys.append(key)
            values = values[key]
    return (*keys, location[-1]) if missing and isinstance(values, dict) else tuple(keys)


def _format_error(model: type[BaseModel], detail: Any, keys: KeyPath) -> str:
    value = detail["input"]
    if detail["type"] == "extra_forbidden":
        for key in keys[:-1]:
            model = _find_model(model.model_fields[key].annotation) or model if key in model.model_fields else model
        return f"unknown key. {format_suggestion(keys[-1], model.model_fields)}"
    if detail["type"] == "missing":
        return "needs a value"
    if detail["type"] == "literal_error":
        choices = re.findall("'(.*?)'", detail["ctx"]["expected"])
        return f"{value!r:.80} is not a choice. {format_suggestion(value, choices)}"
    if detail["type"] in ("model_type", "dict_type"):
        return f"should be a section of 'key: value' lines, not {value!r:.80}"
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable to parse")[0]
    return message if isinstance(value, dict) and detail["type"] == "value_error" else f"{message}, not {value!r:.80}"


def _find_model(hint: Any) -> type[BaseModel] | None:
    if isinstance(hint, type(BaseModel)):
        return typing.cast(type[BaseModel], hint)
    return next(filter(None, map(_find_model, typing.get_args(hint))), None)
