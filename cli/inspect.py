"""The `composer-fx inspect` command."""

import argparse
import json
from collections import Counter
from pathlib import Path

from . import add_recipe_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    add_recipe_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print every site as JSON")
    parser.add_argument("--graph", metavar="FILE.svg", type=Path, help="draw one block before and after")
    parser.add_argument("--block", metavar="PATH", help="the block to draw; by default the one with the most changes")


def run_command(args: argparse.Namespace) -> None:
    """Prints the sites that a recipe's transforms would change, and draws one block on request."""
    from ..configs.errors import RecipeError, format_suggestion
    from ..configs.loader import build_recipe
    from ..configs.merge import read_layers

    if args.graph and args.graph.suffix.lower() != ".svg":
        raise RecipeError(f"--graph: draws an SVG image, so {args.graph} should end in .svg")
    if args.block is not None and not args.graph:
        raise RecipeError("--block: selects the block for --graph, which is missing")
    layers = read_layers(args.recipe, args.overrides)
    if isinstance(data := layers.get("data") or {}, dict) and data.get("path", "???") == "???":
        layers["data"] = data | {"path": "unread"}
    recipe = build_recipe(layers)

    from .. import fx
    from .graph_drawer import draw_graphs
    from .reports import format_report
    from .training import build_meta_model

    model, batch = build_meta_model(recipe)
    savings = fx.estimate_savings(model, (batch,))  # this also traces the model
    report = fx.report(model)
    parameter_count = sum(weight.numel() for weight in model.parameters())
    if args.json:
        summary = {
            "format_version": 1,
            "model": recipe.model.name,
            "parameters": parameter_count,
            "savings": savings.to_dict(),
        }
        print(json.dumps(summary | report.to_dict(), indent=2))
    else:
        print(f"{recipe.model.name}: {parameter_count:,} parameters\n{format_report(report)}")
        shape = tuple((batch["input_ids"] if isinstance(batch, dict) else batch[0]).shape)
        print(f"Expected saving: {savings}, on a batch of shape {shape}")

    if args.graph:
        graphs = fx.block_graphs(model)
        change_counts = Counter(site.block for site in report.sites if site.changed)
        block = max(graphs, key=change_counts.__getitem__, default="") if args.block is None else args.block
        if block not in graphs:
            raise RecipeError(f"--block: the transforms change no block {block!r}. {format_suggestion(block, graphs)}")
        args.graph.write_bytes(draw_graphs(block or recipe.model.name, *graphs[block]))
