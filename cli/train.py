"""The `composer-fx train` command."""

import argparse
from pathlib import Path

from . import add_recipe_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    add_recipe_arguments(parser, optional=True)
    parser.add_argument(
        "--resume",
        metavar="RUN_DIRECTORY",
        type=Path,
        help="continue from this run's last checkpoint; without RECIPE, under the run's own recipe",
    )
    parser.add_argument(
        "--accept-changes", action="store_true", help="resume although the algorithms, data or schedule have changed"
    )


def run_command(args: argparse.Namespace) -> None:
    """Trains a recipe or resumes a run."""
    from ..configs import RecipeError, load_recipe

    source, overrides = args.recipe, args.overrides
    if args.resume:
        saved_recipe_path = args.resume / "recipe.yaml"
        if not saved_recipe_path.is_file():
            raise RecipeError(f"--resume: {args.resume} is not a run directory, as it has no recipe.yaml")
        if source is None:
            source = saved_recipe_path
        elif "=" in source and not Path(source).is_file():
            source, overrides = saved_recipe_path, [source, *overrides]
    if source is None:
        raise RecipeError("name a recipe, as in: composer-fx train quickstart")
    recipe = load_recipe(source, overrides)

    from .training import train

    train(recipe, resume=args.resume, accept_changes=args.accept_changes)
