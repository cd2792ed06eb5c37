"""Loads `data.path` and `data.eval_path` as `datasets` tables whose columns are named by role."""

import contextlib
import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet
from datasets import Dataset, Features, Value
from datasets.exceptions import DatasetGenerationError

from ...configs.errors import RecipeError, format_suggestion, wrap_config_errors
from ...configs.schema import BUILTIN_TEXT, Data
from .files import (
    CHAT_LAYOUTS,
    TABLE_SUFFIXES,
    TEXT_SUFFIXES,
    Columns,
    MissingColumnError,
    MissingLabelError,
    Row,
    encode_chat_row,
    find_columns,
    get_suffix,
    normalize_cell,
    read_lines,
    read_rows,
)
from .progress import print_rank_zero
from .splits import EVAL_SPLITS, IGNORED, IMAGE_SUFFIXES, find_splits, get_class_name, split_words


class UnlabeledSplitError(RecipeError):
    """A split has no labels, as the test split of a benchmark often does."""


@dataclass
class TableLoader:
    """Loads the training and validation tables of a recipe.

    Attributes:
        data_config: The recipe's `data` section.
        columns: The columns that the task reads.
        alternatives: The columns to read instead if the training data lacks `columns`, in order of preference.
    """

    data_config: Data
    columns: Columns
    alternatives: tuple[Columns, ...] = ()

    def load_tables(self) -> tuple[Dataset, Dataset | None]:
        """Returns the training table, and the validation table if the data has one.

        Raises:
            RecipeError: If a path or split does not exist, or the data is empty or malformed.
        """
        config = self.data_config
        splits = self._find_splits(config.path, "data.path")
        eval_splits = self._find_splits(config.eval_path, "data.eval_path") if config.eval_path else splits
        if config.eval_path and isinstance(paths := splits.get(config.train_split), list):
            eval_path = Path(config.eval_path).resolve()  # it may be inside data.path
            splits[config.train_split] = [
                path for path in paths if not path.resolve().is_relative_to(eval_path)
            ] or paths
        if self.alternatives and (source := splits.get(config.train_split)):
            candidates = (self.columns, *self.alternatives)
            self.columns = next((columns for columns in candidates if self._has_columns(source, columns)), self.columns)
        train_table = self._load_split(splits, config.train_split, config.path, "data.train_split")

        names = [name for word in EVAL_SPLITS for name in eval_splits if word in split_words(name)]
        names = [name for name in names if name != config.train_split and "train" not in split_words(name)]
        if config.eval_split or config.eval_path:
            name = config.eval_split or next(iter(names), config.train_split)
            name = name if config.eval_split or name in eval_splits else "train"
            return train_table, self._load_split(eval_splits, name, config.eval_path or config.path, "data.eval_split")
        for name in names:
            try:
                table = self._load_split(splits, name, config.path, "data.eval_split")
                labels = table.unique("label") if "label" in self.columns else []
                if len(labels) != 1 or labels[0] in train_table.unique("label"):  # otherwise a placeholder, like -1
                    return train_table, table
            except UnlabeledSplitError:
                pass
            print_rank_zero(f"The split {name!r} has no labels, so it is not used.")
        return train_table, None

    def _has_columns(self, source: Dataset | list[Path], columns: Columns) -> bool:
        """Returns whether the first row of a table, or of a list of files, has `columns`."""
        location = self.data_config.path
        with wrap_config_errors(location, EOFError), contextlib.suppress(MissingColumnError):
            if isinstance(source, Dataset):
                return bool(find_columns(source.column_names, columns, location))
            for path in source:
                if get_suffix(path) == ".parquet":
                    return bool(find_columns(pyarrow.parquet.read_schema(path).names, columns, location))
                if next(read_rows(path, columns, self.data_config.delimiter), None):
                    return True
        return False

    def _find_splits(self, name: str, config_key: str) -> dict[str, Any]:
        """Maps each split's name to a list of local files or to a `Dataset`."""
        if name == BUILTIN_TEXT:
            from pydoc_data.topics import topics

            return {"train": Dataset.from_dict({self.data_config.text_column: list(dict.fromkeys(topics.values()))})}
        path = Path(name)
        suffixes = TABLE_SUFFIXES if self.columns.keys() != {"text"} else (*TEXT_SUFFIXES, *TABLE_SUFFIXES)
        suffixes = (*(IMAGE_SUFFIXES if "image" in self.columns else suffixes), ".parquet")
        if path.exists():
            splits = find_splits(path, suffixes, self.data_config) if path.is_dir() else {"train": [path]}
            if not splits or not (path.is_dir() or get_suffix(path) in suffixes):
                raise RecipeError(f"{path}: found nothing to read. This task reads {', '.join(suffixes)} files.")
            if ignored_paths := splits.pop(IGNORED, None):
                print_rank_zero(f"Not read, as in no split: {len(ignored_paths)} file(s), such as {ignored_paths[0]}")
            return splits
        is_file_name = get_suffix(path) in (*TEXT_SUFFIXES, *TABLE_SUFFIXES, ".parquet")
        if is_file_name or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise RecipeError(f"{config_key}: {name} doesn't exist")
        with wrap_config_errors(
            f"{config_key}: {name} is not a local path, and loading it from the hub failed", RuntimeError
        ):
            hub_splits: Any = datasets.load_dataset(name, self.data_config.subset)
        return {str(split): table for split, table in hub_splits.items()}

    def _load_split(self, splits: dict[str, Any], split: str, location: str, config_key: str) -> Dataset:
        if split not in splits:
            raise RecipeError(f"{config_key}: the data has no split {split!r}. {format_suggestion(split, splits)}")
        source = splits[split]
        if isinstance(source, Dataset):
            table = self._select_columns(source, location)
        elif parquet_paths := [glob.escape(str(path)) for path in source if get_suffix(path) == ".parquet"]:
            with wrap_config_errors(location, DatasetGenerationError):
                table = self._select_columns(Dataset.from_parquet(parquet_paths), location)  # pyright: ignore
        elif "image" in self.columns:
            table = _load_images(source, Path(location), split)
        else:
            table = self._load_files(source, location)
        if len(table) == 0:
            raise RecipeError(f"{location}: the data set is empty (split {split!r})")
        return table

    def _load_files(self, paths: list[Path], location: str) -> Dataset:
        features = Features({role: Value("large_string") for role in self.columns} | {"is_last_chunk": Value("bool")})
        if self.columns in CHAT_LAYOUTS:
            features = Features({"record": Value("large_string"), "location": Value("string")})
        # `datasets` caches by the generator's arguments, so they include what changes when a file is edited.
        stats = {str(path): path.stat() for path in paths}
        file_versions = tuple((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items())
        arguments = {"file_versions": file_versions, "columns": self.columns, "delimiter": self.data_config.delimiter}
        with wrap_config_errors(location, EOFError):
            try:
                if next(_generate_rows(**arguments), None) is None:
                    return Dataset.from_dict({})
                return Dataset.from_generator(_generate_rows, features, gen_kwargs=arguments)  # pyright: ignore
            except MissingLabelError as error:  # from the first row: `datasets` wraps the errors of later rows
                raise UnlabeledSplitError(str(error)) from None
            except DatasetGenerationError as error:
                raise error.__cause__ or error from None

    def _select_columns(self, table: Dataset, location: str) -> Dataset:
        """Renames the task's columns to their roles, drops the others, and converts the labels to strings."""
        columns = self.columns
        try:
            roles = {name: role for role, name in find_columns(table.column_names, columns, location).items()}
        except MissingLabelError as error:
            raise UnlabeledSplitError(str(error)) from None
        table = table.select_columns(list(roles)).rename_columns(roles)
        if columns in CHAT_LAYOUTS:
            return table.map(
                lambda row, index: encode_chat_row(dict(row), f"{location}, row {index + 1}"),
                with_indices=True,
                remove_columns=table.column_names,
            )
        for role in columns.keys() & {"text", "target"}:
            if getattr(table.features[role], "dtype", None) not in ("string", "large_string"):
                raise RecipeError(f"{location}: the column {columns[role]!r} doesn't contain text")
        if "image" in columns:
            with wrap_config_errors(f"{location}: the column {columns['image']!r} has no images", NotImplementedError):
                table = table.cast_column("image", datasets.Image())
        if "label" not in columns:
            return table
        labels = table.select_columns("label").to_dict()["label"]  # pyright: ignore[reportIndexIssue]
        if isinstance(feature := table.features["label"], datasets.ClassLabel):
            labels = [None if index is None or index < 0 else feature.names[index] for index in labels]
        if labels and all(label in (None, "") or label != label for label in labels):
            raise UnlabeledSplitError(f"{location}: the label is empty in every row")
        labels = [normalize_cell("label", label, f"{location}, row {number}") for number, label in enumerate(labels, 1)]
        return table.remove_columns("label").add_column("label", labels)  # pyright: ignore[reportCallIssue]


def read_texts(path: Path, data_config: Data, column: str) -> list[str]:
    """Returns the non-empty lines of a text file, or the cells in `column` of a table.

    Raises:
        RecipeError: If the file is malformed or has no such column.
    """
    suffix = get_suffix(path)
    if path.is_dir() or suffix not in (*TEXT_SUFFIXES, *TABLE_SUFFIXES, ".parquet"):
        raise RecipeError(f"{path}: should be a text file or a table")
    if suffix in TEXT_SUFFIXES:
        return [line.rstrip("\n") for line in read_lines(path) if line.strip()]
    try:
        if suffix != ".parquet":
            return [row["text"] for row in read_rows(path, {"text": column}, data_config.delimiter)]
        with wrap_config_errors(str(path)):
            table = pyarrow.parquet.read_table(path)
        cells = table[find_columns(table.column_names, {"text": column}, str(path))["text"]].to_pylist()
    except MissingColumnError as error:
        raise RecipeError(str(error).replace("data.text_column", "--column")) from None
    return [normalize_cell("text", cell, f"{path}, row {number}") for number, cell in enumerate(cells, 1)]


def _generate_rows(file_versions: tuple[Any, ...], columns: Columns, delimiter: str | None) -> Iterator[Row]:
    for name, *_ in file_versions:
        yield from read_rows(Path(name), columns, delimiter)


def _load_images(paths: list[Path], root: Path, split: str) -> Dataset:
    """Unlike the `imagefolder` loader, labels an image by its top directory, so a class may have subdirectories."""
    labels = [get_class_name(path, root, split) for path in paths]
    if None in labels:
        error_type = RecipeError if any(labels) else UnlabeledSplitError
        raise error_type(f"{paths[labels.index(None)]}: images should be in one subdirectory per class: cats/1.jpg")
    return Dataset.from_dict({"image": list(map(str, paths)), "label": labels}).cast_column("image", datasets.Image())
