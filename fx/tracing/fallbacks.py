"""Logging of fallbacks to a module's original code, and the strict mode that tests use to detect tracer bugs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import UnexpectedFallbackError, UntraceableError, is_transient_error

logger = logging.getLogger(__name__)
_strict_mode_stack = [False]


@contextmanager
def enable_strict_mode(enabled: bool = True) -> Iterator[None]:
    """Makes a fallback that an exception caused raise `UnexpectedFallbackError`, in all threads.

    Deliberate aborts still fall back, and invalid inputs still raise the model's own error.

    Args:
        enabled: False suspends an enclosing strict mode.
    """
    _strict_mode_stack.append(enabled)
    try:
        yield
    finally:
        _strict_mode_stack.pop()


def is_strict_mode_enabled() -> bool:
    """Returns whether `enable_strict_mode` is in effect."""
    return _strict_mode_stack[-1]


def must_propagate(error: BaseException) -> bool:
    """Returns whether `error` must reach the caller of the model, instead of causing a fallback."""
    return isinstance(error, UnexpectedFallbackError) or is_transient_error(error)


def log_fallback(module_type: type, error: UntraceableError) -> None:
    """Logs with a traceback that `module_type` runs untraced: at INFO level if an exception caused it, else DEBUG."""
    level = logging.DEBUG if error.__cause__ is None else logging.INFO
    logger.log(level, "%s is not traced: it %s", module_type.__name__, str(error), exc_info=error)


def raise_if_unexpected(module_type: type, error: UntraceableError) -> None:
    """Raises `UnexpectedFallbackError` in strict mode if an exception caused `error`."""
    if is_strict_mode_enabled() and error.__cause__ is not None:
        raise UnexpectedFallbackError(f"{module_type.__name__} {error}") from error.__cause__
