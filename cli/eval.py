"""The `composer-fx eval` command."""

import argparse
import contextlib
import json
import sys
from dataclasses import asdict
from pathlib import Path

from . import parse_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument("source", metavar="RECIPE_OR_RUN", help="a recipe, a run directory or a checkpoint")
    parser.add_argument(
        "items", metavar="EXPORT | key=value", nargs="*", default=[], help="exports to evaluate, and recipe changes"
    )
    parser.add_argument(
        "--formats",
        type=lambda text: [name.strip() for name in text.split(",") if name.strip()],
        action="extend",
        help="WEIGHTS or WEIGHTS/ACTIVATIONS, as in int4,mxfp4,int4/int8; by default the recipe's",
    )
    parser.add_argument("--batches", type=parse_count, help="held-out batches; by default as many as in training")
    parser.add_argument(
        "--calibration-batches",
        type=lambda text: 0 if text == "0" else parse_count(text),
        help="training batches to calibrate on, or 0 for no calibrated rows; by default the recipe's, or 16",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run_command(args: argparse.Namespace) -> None:
    """Prints the held-out metrics of a model in float, quantized, trained and exported form."""
    from ..configs import RecipeError, load_recipe

    export_paths = [Path(item).expanduser() for item in args.items if "=" not in item or Path(item).exists()]
    overrides = [item for item in args.items if "=" in item and not Path(item).exists()]
    for path in export_paths:
        if not path.exists():
            raise RecipeError(f"{path}: no such export")
    source = Path(args.source).expanduser()
    is_run = source.suffix == ".pt" or any(source.glob("checkpoints")) or any(source.glob("*.pt"))
    if is_run and (invalid := [override for override in overrides if not override.startswith("data.")]):
        raise RecipeError(f"{invalid[0]}: only keys of the section 'data' can be changed for a trained model")
    recipe = None if is_run else load_recipe(args.source, overrides)

    from .evaluation import ModelComparison, format_results
    from .training import load_trained, suppress_library_output

    with suppress_library_output(), contextlib.redirect_stdout(sys.stderr):  # stdout has the result alone
        trained = load_trained(source) if recipe is None else None
        comparison = ModelComparison(recipe or load_recipe(trained.recipe.to_dict(), overrides), trained, args.batches)  # pyright: ignore
        results = comparison.evaluate_variants(args.formats, args.calibration_batches, export_paths)
    if args.json:
        summary = {"format_version": 1, "float_weights": comparison.float_source, "samples": comparison.sample_count}
        print(json.dumps(summary | {"results": list(map(asdict, results))}, indent=2))
    else:
        print(format_results(results))
        print(f"\n{comparison.sample_count:,} held-out samples. The float model has {comparison.float_source}.")
