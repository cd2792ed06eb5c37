"""Export errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import TransformError


class ExportError(TransformError):
    """A model can't be exported, or the export doesn't match the model. No file has been replaced."""


class MissingExtraError(ExportError, ImportError):
    """A package of an optional extra isn't installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Converts a `ModuleNotFoundError` into a `MissingExtraError` that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"this export needs {error.name}: pip install 'composer-fx[{extra}]'") from error


def format_root_cause(error: BaseException) -> str:
    """Returns the type and the first message line of the innermost cause of `error`."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
