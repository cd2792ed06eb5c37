"""The `composer-fx predict` command."""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from . import parse_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument("run", metavar="RUN_OR_CHECKPOINT", type=Path, help="a run directory, or a checkpoint")
    parser.add_argument(
        "files", metavar="FILE", type=Path, nargs="*", help="a table, a text file with one input per line, or images"
    )
    parser.add_argument("--prompt", help="one text to continue or label, instead of files")
    parser.add_argument("--column", help="the table's column of inputs; by default the one used in training")
    parser.add_argument("--max-new-tokens", type=parse_count, default=128, help="default: 128")


def run_command(args: argparse.Namespace) -> None:
    """Prints the result for `--prompt` as text, or one JSON line per input of the files."""
    from ..configs import RecipeError

    if bool(args.files) == (args.prompt is not None):
        raise RecipeError("give either a FILE or --prompt TEXT")
    for path in args.files:
        if not path.exists():
            raise RecipeError(f"{path}: no such file or directory")

    from .training import PredictionOptions, create_task, load_trained, suppress_library_output

    with suppress_library_output():
        with contextlib.redirect_stdout(sys.stderr):
            trained = load_trained(args.run)
        if args.prompt is not None and trained.tokenizer is None:
            raise RecipeError("--prompt: the model classifies images; name image files or a directory")
        inputs = [text for path in args.files for text in _read_inputs(path, trained, args.column)] or [args.prompt]
        task = create_task(trained.recipe)
        task.tokenizer = trained.tokenizer
        options = PredictionOptions(trained.classes, trained.data_format, args.max_new_tokens)
        for text, prediction in zip(inputs, task.predict_samples(trained.model, inputs, options), strict=True):
            if args.files:
                print(json.dumps({"input": text} | prediction, ensure_ascii=False), flush=True)
            else:
                print(next(iter(prediction.values())))


def _read_inputs(path: Path, trained: Any, column: str | None) -> list[str]:
    """Returns the texts of a file, or the paths of the images at `path`."""
    from ..configs import RecipeError
    from .training import list_images, read_texts

    data_config = trained.recipe.data
    if trained.tokenizer is None:
        inputs = list(map(str, list_images(path)))
    else:
        default_column: str = data_config.text_column if trained.data_format == "text" else "prompt"
        inputs = read_texts(path, data_config, column or default_column)
    if not inputs:
        raise RecipeError(f"{path}: has no inputs")
    return inputs
