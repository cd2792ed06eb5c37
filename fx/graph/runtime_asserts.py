"""Node targets that assert what a trace assumed about a size, a flag or an object."""

import enum
from typing import Any

import torch

from ..errors import TransformError

CONSTANT_TYPES = (type(None), bool, str, bytes, torch.dtype, torch.device, torch.layout, torch.memory_format, enum.Enum)


class GuardViolationError(TransformError):
    """A graph received inputs for which the traced code would take another branch."""


class RuntimeAssertionError(AssertionError):
    """A graph received tensor values for which the traced code would raise an error."""


def get_type_signature(value: Any) -> Any:
    """Returns the properties of `value` that code can branch on without calling the tracer.

    Numbers stay symbolic, so their signature is their type.
    """
    if isinstance(value, torch.Tensor):
        return f"{value.ndim}-D {value.dtype} tensor"
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, CONSTANT_TYPES):
        return str(value)
    if isinstance(value, tuple):
        return f"tuple of {len(value)}"
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return "int" if isinstance(value, torch.SymInt) else "float"
    return type(value).__name__


def assert_value(value: Any, expected: Any) -> None:
    """Raises `GuardViolationError` unless `value` equals `expected`, its value during tracing."""
    if value != expected:
        raise GuardViolationError(f"the graph was traced where this value was {expected!r}, but it is now {value!r}")


def assert_type_signature(value: Any, expected: Any) -> None:
    """Raises `GuardViolationError` unless `value` has the type signature `expected`."""
    assert_value(get_type_signature(value), expected)


def assert_condition(condition: bool, expected: bool, source_location: str) -> None:
    """Raises `RuntimeAssertionError` unless the model's own test of tensor values has the result `expected`."""
    if condition != expected:
        raise RuntimeAssertionError(f"the model's own check failed ({source_location})")


def assert_training_mode(training: bool, expected: bool, path: str) -> None:
    """Raises `GuardViolationError` unless the flag `training`, at `path`, has the value that was traced."""
    if training != expected:
        raise GuardViolationError(
            f"the graph was traced with {path}={expected}, and its code depends on that mode, but now {path}={training}"
            ": trace the model once in training mode and once in evaluation mode"
        )


GUARD_TARGETS = (assert_value, assert_type_signature)
