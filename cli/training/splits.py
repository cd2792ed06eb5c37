"""Assigns the files of a data directory to splits, by the names that data sets use for them."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from ...configs.schema import Data
from .files import get_suffix

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
EVAL_SPLITS = (
    *("validation", "valid", "val", "dev", "devel", "development", "holdout", "heldout"),
    *("eval", "evaluation", "test", "testing"),
)
"""The names of held-out splits, in order of preference."""
IGNORED = ""
"""The key for files that are beside the splits and belong to none."""

_SPLITS = ("train", *EVAL_SPLITS, "unsupervised", "unlabeled", "unlabelled")


def split_words(name: str) -> list[str]:
    """Returns the lowercase words of a file or split name, without digits and filler such as `data` and `set`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    name = re.sub(r"(held|hold)[-_ ]out", r"\1out", name).replace("training", "train")
    name = re.sub(r"((data|set|split)s?)+(?![a-z])|(?<![a-z])(of|part|shard|v)(?![a-z])", " ", name)
    return re.findall(r"[^\W\d_]+", name)


def find_splits(directory: Path, suffixes: Collection[str], data_config: Data) -> dict[str, list[Path]]:
    """Groups the data files under a directory by split.

    Args:
        directory: The directory to search. Hidden entries and READMEs are skipped.
        suffixes: The suffixes of data files.
        data_config: Its `train_split` and `eval_split` also match an entry's name up to the first dot.

    Returns:
        The files of each split, in order of name. Files are in `train` by default, but in `IGNORED` if their
        directory has named splits.
    """
    train_split = data_config.train_split
    custom_names = {name.lower(): name for name in (train_split, data_config.eval_split) if name}
    other_splits = {*_SPLITS, data_config.eval_split} - {"train", train_split, None}
    entry_files = _list_entries(directory, suffixes)
    names = {entry: _parse_entry_name(entry, custom_names) for entry in entry_files}
    train_prefixes = {prefix for split, prefix, _ in names.values() if split in ("train", train_split)}
    # `wiki.train.txt` beside `wiki.test.txt` is a pair of splits, and `night-train.txt` beside `the-test.txt` is not.
    has_pair = any(split in other_splits and {prefix, ()} & train_prefixes for split, prefix, _ in names.values())
    has_only_splits = bool(train_prefixes) and all(split for split, _, _ in names.values())
    has_named_splits = has_only_splits or (has_pair and not _is_class_directory(directory / "train", entry_files))
    base_names = {(), *(prefix for split, prefix, _ in names.values() if split is None)}

    splits: dict[str, list[Path]] = defaultdict(list)
    for entry, (split, prefix, suffix) in names.items():
        # Without a training split, only `test` itself, or `reviews_test` beside `reviews`, is held out.
        if has_named_splits or (split not in (None, "train") and prefix in base_names and not suffix):
            splits[split or IGNORED] += entry_files[entry]
        elif entry.is_dir():
            for nested_split, paths in find_splits(entry, suffixes, data_config).items():
                splits[nested_split] += paths
        else:
            splits["train"].append(entry)
    return dict(splits)


def list_images(path: Path) -> list[Path]:
    """Returns `path` if it is a file, or else the images under it, in order of name."""
    if path.is_file():
        return [path]
    return [image_path for paths in _list_entries(path, IMAGE_SUFFIXES).values() for image_path in paths]


def get_class_name(image_path: Path, root: Path, split: str) -> str | None:
    """Returns the first directory of `image_path` below `root` that is not the directory of `split`."""
    names = list(image_path.relative_to(root).parts[:-1])
    split_names = [name for name in names if split in (name.lower(), *split_words(name))]
    if split_names and (len(names) > 1 or split != "train"):  # `train/1.jpg` is an image of a train
        names = [name for name in names if name != split_names[0]] or names[1:]
    return names[0] if names else None


def _is_class_directory(directory: Path, entry_files: dict[Path, list[Path]]) -> bool:
    return any(
        path.parent == directory and get_suffix(path) in IMAGE_SUFFIXES for path in entry_files.get(directory, ())
    )


def _list_entries(directory: Path, suffixes: Collection[str]) -> dict[Path, list[Path]]:
    """Maps each entry of `directory` that is or contains a data file to those files."""
    entry_files = {}
    for entry in sorted(directory.iterdir()):
        if entry.name.startswith((".", "__")):
            continue
        if entry.is_dir():
            entry_files[entry] = [path for paths in _list_entries(entry, suffixes).values() for path in paths]
        elif get_suffix(entry) in suffixes and entry.stem.lower() != "readme":
            entry_files[entry] = [entry]
    return {entry: paths for entry, paths in entry_files.items() if paths}


def _parse_entry_name(entry: Path, custom_names: dict[str, str]) -> tuple[str | None, tuple[str, ...], tuple[str, ...]]:
    """Returns the split that an entry names, or None, with the words before and after that name."""
    if split := custom_names.get(entry.name.partition(".")[0].lower()):
        return split, (), ()
    if get_suffix(entry) in IMAGE_SUFFIXES:
        return None, (entry.name,), ()
    words = tuple(split_words(entry.name if entry.is_dir() else Path(entry.name.removesuffix(".gz")).stem))
    indices = [index for index, word in enumerate(words) if word in _SPLITS]
    # `testing.md` is a page of documentation, and `train_test_split` is the parent of both splits.
    is_documentation = get_suffix(entry) in (".md", ".rst") and entry.stem not in ("train", "test", *EVAL_SPLITS[:3])
    if len(indices) != 1 or is_documentation:
        return None, words, ()
    return words[indices[0]], words[: indices[0]], words[indices[0] + 1 :]
