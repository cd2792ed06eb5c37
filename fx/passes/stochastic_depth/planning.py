"""Deciding whether a branch is skipped or masked, and describing the decision for the report."""

from collections.abc import Collection

from torch.fx import Node

from ...graph import get_node_metadata, get_op_name
from ..context import PassContext
from ..slicing import IndependenceResult, find_conflicting_mutation, find_exclusive_ancestors, scatter_slices
from .batch_axis import get_batch_axis
from .branches import BranchPlan, BranchRewriter
from .residuals import Residual
from .sampling import DropRateState, KeepIndexSampler


def plan_branch(
    rewriter: BranchRewriter,
    residual: Residual,
    layers: list[Node],
    state: DropRateState,
    *,
    per_sample: bool,
    skip_compute: bool,
    dropping_modules: Collection[str],
) -> str:
    """Plans the rewrite of one residual, and sets `state.layout`.

    Args:
        rewriter: Receives the plan. It must already hold those of the residuals later in the graph.
        residual: The residual to drop.
        layers: The matmuls and convolutions of its branch.
        state: Its drop rate.
        per_sample: False drops the whole batch at once.
        skip_compute: False masks the dropped samples.
        dropping_modules: The paths of the modules in which a graph drops a residual.

    Returns:
        The description of the plan for the report.
    """
    context, add = rewriter.context, residual.add
    enclosing_plans = [
        plan
        for plan in rewriter.plans
        if plan.is_separable and plan.result and add.name in plan.result.layouts and add in plan.nodes
    ]
    if enclosing_plans:
        batch, result = enclosing_plans[-1], enclosing_plans[-1].result
    else:
        batch, result = get_batch_axis(context, add) if per_sample else (None, None)
    state.layout = result.layouts[add.name] if result else None
    excluded_names = {node.name for node in rewriter.gatherer.original_names}.union(result.external if result else ())
    nodes = find_exclusive_ancestors(add, residual.branch, excluded_names)
    mask_reason = _get_mask_reason(context, add, nodes, layers, result, dropping_modules)
    gathers = skip_compute and mask_reason is None
    min_keep_count = max((result.min_lengths.get(node.name, 1) for node in nodes), default=1) if result else 1
    may_draw_random = any(get_node_metadata(node).random or get_node_metadata(node).opaque for node in nodes)
    sampler = KeepIndexSampler(state, gathers, min_keep_count)

    unit = f"rows on axis {state.layout.axis}" if state.layout else "the whole batch"
    detail = f"skips {unit}" if gathers else f"masks {unit}: {mask_reason if skip_compute else 'skip_compute is off'}"
    if per_sample and result is None:
        detail += ", since it has no batch axis"
    if gathers and (shared_count := len(set(layers) - set(nodes))):
        detail += f"; {shared_count} of its {len(layers)} layers have other users, and run on all rows"
    if gathers and min_keep_count > 1:
        detail += f"; BatchNorm sees the kept rows, and it masks when fewer than {min_keep_count} are kept"
    rewriter.plans.append(BranchPlan(residual, sampler, nodes, result, batch, mask_reason is None, may_draw_random))
    return detail


def _get_mask_reason(
    context: PassContext,
    add: Node,
    nodes: list[Node],
    layers: list[Node],
    result: IndependenceResult | None,
    dropping_modules: Collection[str],
) -> str | None:
    """Returns why the branch must be computed for the whole batch, if it must."""

    def format_node(node: Node) -> str:
        path = context.get_node_path(node) or "the model"
        return f"{get_op_name(node)} in {path}" if get_op_name(node) else path

    if not nodes or (layers and set(nodes).isdisjoint(layers)):
        return "a hook, an output or another branch needs its result for all rows"
    if (mutation := find_conflicting_mutation(nodes, add)) is not None:
        return f"{format_node(mutation)} changes one of its tensors in place"
    for node in (*nodes, add):
        if result and node.name in result.failures:
            return f"{format_node(node)} {result.failures[node.name]}"
        is_dropping_module = get_node_metadata(node).opaque and context.get_node_path(node) in dropping_modules
        if node.target is scatter_slices or (result and is_dropping_module):
            return f"{format_node(node)} drops residuals of its own, for which it needs the whole batch"
    return None
