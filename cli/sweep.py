"""The `composer-fx sweep` command."""

import argparse

from . import add_recipe_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    add_recipe_arguments(parser)
    parser.epilog = "The same command resumes a sweep that was stopped, or joins one that is running."


def run_command(args: argparse.Namespace) -> None:
    """Runs the sweep that `args.recipe` and `args.overrides` define."""
    from ..configs.errors import require_packages
    from ..configs.merge import read_layers

    require_packages("optuna", "matplotlib", extra="sweep")

    from .sweeping import run_sweep

    run_sweep(read_layers(args.recipe, args.overrides))
