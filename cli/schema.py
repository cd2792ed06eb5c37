"""The `composer-fx schema` command."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.epilog = "Save it with: composer-fx schema > recipe.schema.json"


def run_command(args: argparse.Namespace) -> None:
    """Prints the JSON Schema of recipes."""
    from ..configs.json_schema import json_schema

    print(json.dumps(json_schema(), indent=1))
