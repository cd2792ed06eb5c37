"""Importing the user's Python code that a recipe names."""

import importlib
import sys
from pathlib import Path
from types import ModuleType


def import_user_module(name: str) -> ModuleType:
    """Imports `package.module` or `file.py`.

    Raises:
        ImportError: If the module cannot be imported, or the file has the name of another module.
        OSError: If the file does not exist.
    """
    path = Path(name).expanduser().resolve(strict=True) if name.endswith(".py") else None
    # A console script, unlike `python`, does not search the working directory.
    if (directory := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(directory)
    module = importlib.import_module(path.stem if path else name)
    if path and Path(module.__file__ or "").resolve() != path:
        raise ImportError(f"another module is already called {module.__name__!r}; rename the file")
    return module


def make_module_name_absolute(name: str) -> str:
    """Returns the absolute path of the local file that `name` refers to, or else `name`."""
    path = Path(name if name.endswith(".py") else f"{name}.py").expanduser()
    return str(path.resolve()) if path.is_file() else name
