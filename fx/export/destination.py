"""Staging of exports, so that only a verified export replaces files, and only those of a previous export."""

import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .errors import ExportError


@contextmanager
def create_staging_directory(destination: Path) -> Iterator[Path]:
    """Yields a temporary directory on the file system of `destination`."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=destination.parent) as directory:
        yield Path(directory)


def check_not_directory(path: Path, example_name: str) -> None:
    """Raises `ExportError` if `path` is a directory, and suggests the file `example_name` inside it."""
    if path.is_dir():
        raise ExportError(f"{path} is a directory; name a file, such as {path / example_name}")


def check_overwrite(directory: Path, file_names: Collection[str], previous_file_names: Collection[str]) -> None:
    """Checks that writing `file_names` in `directory` destroys nothing but a previous export.

    Raises:
        ExportError: If one of `file_names` exists, is not an empty file, and is not in `previous_file_names`.
    """
    for name in sorted(set(file_names) - set(previous_file_names)):
        path = directory / name
        if os.path.lexists(path) and not (path.is_file() and path.stat().st_size == 0):
            raise ExportError(f"{path} exists, and composer-fx didn't export it: delete it or choose another path")


def commit_files(
    staging_directory: Path, directory: Path, file_names: Sequence[str], previous_file_names: Collection[str]
) -> None:
    """Moves the staged files into `directory`, and deletes the remaining files of the previous export.

    Args:
        staging_directory: The directory that holds the new files.
        directory: The destination directory.
        file_names: The relative paths of the new files, in the order in which they are moved.
        previous_file_names: The relative paths of the files that a previous export wrote in `directory`.

    Raises:
        ExportError: If any other file would be overwritten. No file is moved in that case.
    """
    check_overwrite(directory, file_names, previous_file_names)
    for name in file_names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (staging_directory / name).replace(directory / name)
    for name in set(previous_file_names) - set(file_names):
        (directory / name).unlink(missing_ok=True)
