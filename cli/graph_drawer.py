"""Draws a block's graph before and after the transforms, with Graphviz."""

from typing import Any

import graphviz
from torch.fx import GraphModule, Node

from ..configs import RecipeError
from ..fx.graph import get_node_metadata

_REMOVED_COLOR, _ADDED_COLOR, _BOUNDARY_COLOR = "#f6c9c4", "#c5e8c8", "#e4e4e4"


def draw_graphs(title: str, before: GraphModule, after: GraphModule) -> bytes:
    """Returns an SVG image of both graphs, with removed nodes in red and added nodes in green.

    Raises:
        RecipeError: If the `dot` program is not installed.
    """
    digraph = graphviz.Digraph(
        graph_attr={"label": _escape_label(title), "labelloc": "t", "fontname": "Helvetica", "ranksep": "0.22"},
        node_attr={"shape": "box", "style": "rounded,filled", "fontname": "Helvetica", "fontsize": "10", "height": "0"},
        edge_attr={"arrowsize": "0.5", "color": "#666666"},
    )
    digraph.subgraph(_build_cluster("before", "before (red: removed)", before, after, _REMOVED_COLOR))
    digraph.subgraph(_build_cluster("after", "after (green: added)", after, before, _ADDED_COLOR))
    try:
        return digraph.pipe(format="svg")
    except graphviz.ExecutableNotFound:
        raise RecipeError("--graph needs Graphviz: apt install graphviz (or: brew install graphviz)") from None


def _build_cluster(name: str, caption: str, module: GraphModule, other: GraphModule, color: str) -> graphviz.Digraph:
    """Draws `module`, with the nodes that `other` lacks filled in `color`."""
    cluster = graphviz.Digraph(f"cluster_{name}", graph_attr={"label": caption, "color": "#bbbbbb"})
    other_nodes = {(node.name, _get_label(node, other)) for node in other.graph.nodes}
    node_ids = {node: f"{name}{index}" for index, node in enumerate(module.graph.nodes) if _is_visible(node)}
    for node, node_id in node_ids.items():
        label = _get_label(node, module)
        fill_color = "white" if (node.name, label) in other_nodes else color
        is_boundary = node.op in ("placeholder", "output")
        cluster.node(node_id, _escape_label(label), fillcolor=_BOUNDARY_COLOR if is_boundary else fill_color)
        cluster.edges((node_ids[source], node_id) for source in node.all_input_nodes if source in node_ids)
    return cluster


def _is_visible(node: Node) -> bool:
    """Size arithmetic and unused arguments are omitted; they would double the number of nodes."""
    is_number = get_node_metadata(node).kind == "number"
    is_size = is_number or node.target in ("size", getattr)
    return node.op == "output" or (bool(node.users) and not is_size)


def _get_label(node: Node, module: GraphModule) -> str:
    target: Any = node.target
    if node.op == "call_module":
        class_name = type(module.get_submodule(target)).__name__
        return class_name if target.startswith("fx_") else f"{target}\n{class_name}"
    return getattr(target, "__name__", str(target))


def _escape_label(text: str) -> str:
    """`graphviz.escape` disables backslash escapes and HTML labels, but not HTML entities."""
    return graphviz.escape(text.replace("&", "&amp;"))
