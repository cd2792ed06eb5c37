"""The `composer-fx recipes` command."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument("name", metavar="NAME", nargs="?", help="print this recipe, to copy and edit")


def run_command(args: argparse.Namespace) -> None:
    """Lists the shipped recipes, or prints one."""
    from ..configs.errors import RecipeError, format_suggestion
    from ..configs.merge import get_shipped_recipes

    texts = {name: path.read_text(encoding="utf-8") for name, path in get_shipped_recipes().items()}
    if args.name is None:
        for name, text in texts.items():
            print(f"{name:{max(map(len, texts))}}  {text.splitlines()[0].removeprefix('# ')}")
    elif text := texts.get(args.name.replace("-", "_")):
        print(text, end="")
    else:
        raise RecipeError(f"no shipped recipe is called {args.name!r}. {format_suggestion(args.name, texts)}")
