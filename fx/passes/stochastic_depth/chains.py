"""Consecutive residuals that keep the same samples, rewritten to gather and scatter the stream once."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...graph import get_node_metadata
from ..context import PassContext, create_node_like
from ..slicing import AxisLayout, IndexSelection, gather_slices, scatter_add_slices
from .sampling import SampleSelection


def merge_residuals(context: PassContext, first: Node, second: Node) -> None:
    """Makes `second` add both branches to the input of `first`, if nothing else reads the stream between them.

    Args:
        context: The context of the graph.
        first: A call of `add_branch` whose branch is conditional.
        second: Another, whose selection holds the same indices and scale. Both branches run under its condition.
    """
    first_arguments: Any = first.args
    second_arguments: Any = second.args
    stream, first_branch, first_selection, layout, dtype, first_targets = first_arguments
    _, second_branch, selection, second_layout, second_dtype, second_targets = second_arguments
    readers = [user for user in first.users if user is not second]
    gathered_stream = next((user for user in stream.users if _is_gather(user, stream, first_selection, layout)), None)
    if second.args[0] is not first or (layout, dtype) != (second_layout, second_dtype) or gathered_stream is None:
        return
    if len(readers) != 1 or not _is_gather(readers[0], first, selection, layout):
        return
    if any(get_node_metadata(node).mutates for node in first.graph.nodes if gathered_stream < node < second):
        return

    graph = first.graph
    with graph.inserting_before(readers[0]):
        arguments = gathered_stream, first_branch.args[1], selection, layout, dtype
        updated = create_node_like(context, readers[0], "call_function", update_gathered_stream, *arguments)
    readers[0].replace_all_uses_with(updated)
    with graph.inserting_before(second_branch):
        arguments = first_branch.args[1], second_branch.args[1], dtype
        second_branch.update_arg(1, create_node_like(context, second, "call_function", sum_branches, *arguments))
    with graph.inserting_before(second_targets):
        second_targets.update_arg(1, graph.call_function(operator.add, (first_targets.args[1], second_targets.args[1])))
    second.update_arg(0, stream)
    second.update_arg(2, first_selection)  # it holds the alias through which one kernel sums the stream's gradients
    for node in (readers[0], first, first_branch, first_branch.args[0], first_targets, first_targets.args[0]):
        graph.erase_node(node)


def _is_gather(node: Node, *arguments: object) -> bool:
    return node.target is gather_slices and node.args == arguments


def update_gathered_stream(
    stream: Tensor, branch: Tensor, selection: SampleSelection, layout: AxisLayout, dtype: torch.dtype
) -> Tensor:
    """Returns `stream` plus the scaled `branch`. Both hold only the samples of `selection`."""
    return scatter_add_slices(stream, branch, IndexSelection(selection.size, None, selection.scale), layout, dtype)


def sum_branches(first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the sum in the stream's `dtype`, which under autocast is wider than that of the branches."""
    return first.to(dtype) + second
