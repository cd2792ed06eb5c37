"""The `composer-fx` command.

A subcommand is a module of this package with `add_arguments(parser)` and `run_command(args)`, listed in COMMANDS.
It imports torch and Composer inside `run_command`, so that `--help` is fast.
"""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

COMMANDS = {
    "train": "train a model from a recipe, or resume a run",
    "inspect": "show what a recipe's transforms would change, without loading weights",
    "sweep": "train a recipe under many settings, and compare them",
    "eval": "compare the float, quantized, trained and exported model on held-out data",
    "predict": "label a file, or continue a prompt, with a trained model",
    "export": "write a trained model as ONNX, or as a directory for transformers",
    "recipes": "list the shipped recipes, or print one",
    "schema": "print the recipe's JSON Schema, for editors",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv`, by default `sys.argv[1:]`, and returns the exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="composer-fx",
        description="Train with FX graph transforms on MosaicML Composer.",
        epilog="Try: composer-fx train quickstart",
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    parsers = {name: commands.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()}
    if not arguments or arguments[0] not in COMMANDS:
        if parser.parse_args(arguments).version:
            from importlib.metadata import version

            print(version("composer-fx"))
        else:
            parser.print_help()
        return 0

    name, *command_arguments = arguments
    command = importlib.import_module(f".{name}", __name__)
    command.add_arguments(parsers[name])
    parsers[name].add_argument("--traceback", action="store_true", help="print an error's traceback")
    args = parsers[name].parse_intermixed_args(command_arguments)
    for logger_name in ("torch.utils._pytree", "transformers.configuration_utils", "transformers.modeling_utils"):
        logging.getLogger(logger_name).addFilter(_should_emit_record)
    try:
        command.run_command(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "composer":
            print("error: Composer is missing. Install it: pip install --no-deps mosaicml==0.32.1", file=sys.stderr)
            return 1
        if args.traceback or not is_user_error(error):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _should_emit_record(record: logging.LogRecord) -> bool:
    """Returns False for one library's warning about how another library calls it."""
    return not any(text in record.getMessage() for text in ("register_constant()", "use_return_dict", "loss_type=None"))


def is_user_error(error: BaseException) -> bool:
    """Whether `error` is caused by the user's input, so that its message suffices without a traceback."""
    from ..configs import RecipeError

    if isinstance(error, RecipeError | OSError):
        return True
    from ..fx import TransformError

    return isinstance(error, TransformError)


def parse_count(text: str) -> int:
    """Converts an option's value to an integer of at least 1, or raises `argparse.ArgumentTypeError`."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be an integer of at least 1, not {text!r}")
    return int(text)


def add_recipe_arguments(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    """Adds the RECIPE argument, which may be `optional`, and the `key=value` overrides to `parser`."""
    parser.add_argument(
        "recipe", metavar="RECIPE", nargs="?" if optional else None, help="a YAML file, or a shipped recipe's name"
    )
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="changes to the recipe, as in optimizer.lr=1e-3"
    )
