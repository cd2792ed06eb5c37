"""Errors in a recipe, with messages for the command line."""

import difflib
import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class RecipeError(ValueError):
    """A recipe, or a resource that it names, is invalid. The message has the key or file, and the cause."""


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Returns a sentence with the valid name closest to `name`, or with all valid names if none is close."""
    by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    if closest := difflib.get_close_matches(str(name).lower(), by_lowercase, n=1):
        return f"Did you mean '{by_lowercase[closest[0]]}'?"
    names = sorted(by_lowercase.values())
    if not names:
        return "There are none to set."
    return f"Choose from: {', '.join(names[:60])}{', ...' if len(names) > 60 else ''}."


def require_packages(*packages: str, extra: str) -> None:
    """Raises a RecipeError with the install command if one of the `packages` of the extra `extra` is missing."""
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise RecipeError(f"this needs composer-fx's '{extra}' extra. Install it with: pip install {' '.join(missing)}")


@contextmanager
def wrap_config_errors(location: str, *error_types: type[Exception]) -> Iterator[None]:
    """Reraises a library's error about the user's values as a RecipeError that starts with `location`."""
    try:
        yield
    except RecipeError:
        raise
    except (ValueError, TypeError, OSError, ImportError, *error_types) as error:
        raise RecipeError(f"{location}: {str(error).strip() or type(error).__name__}") from error
