"""Rewriting the residuals of a graph so that each branch runs on the samples that it keeps."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...graph import (
    NODE_METADATA,
    NodeMetadata,
    get_argument,
    get_call_target,
    get_node_metadata,
    get_op_name,
    get_run_conditions,
    run_if,
)
from ..context import PassContext, create_node_like
from ..ops import create_get_attr
from ..slicing import (
    AxisLayout,
    IndependenceResult,
    InputGatherer,
    create_number_node,
    scatter_add_slices,
    scatter_slices,
)
from .chains import merge_residuals
from .residuals import Residual
from .sampling import KeepIndexSampler, SampleSelection, fork_rng_state, restore_rng_state
from .zero_gradients import GradientTargets, attach_zero_gradients, list_gradient_targets


@dataclass(eq=False)
class BranchPlan:
    """How one residual is dropped."""

    residual: Residual
    sampler: KeepIndexSampler
    nodes: list[Node]  # those that only the branch needs, in graph order
    result: IndependenceResult | None  # None if the whole batch is dropped at once
    batch: "BranchPlan | tuple[Node, int] | None"  # the enclosing branch, or the input and axis that hold the batch
    is_separable: bool  # whether `nodes` can run on some samples alone
    may_draw_random: bool

    @property
    def draw_key(self) -> Any:
        """The value that is equal for the plans that keep the same samples."""
        return self.sampler.state.draw_group, self.batch


class BranchRewriter:
    """Rewrites the residuals of one graph. All stochastic depth passes on the graph share it."""

    def __init__(self, context: PassContext) -> None:
        self.context, self.gatherer = context, InputGatherer(context)
        self.plans: list[BranchPlan] = []  # an enclosing residual precedes those in its branch
        self._selections: dict[Any, Node] = {}  # by plan
        self._pending_fusions: list[tuple[BranchPlan, Any, Node, Node | None]] = []

    def apply_plans(self) -> None:
        """Rewrites the residuals that were appended to `plans`, in reverse graph order, since the last call."""
        graph, plans = self.context.gm.graph, self.plans[len(self._selections) :]
        draws: dict[Any, Node] = {}
        for start, group in reversed(_group_overlapping(plans)):
            self._insert_samplers(start, group, draws)
        for plan in plans:
            add, selection, targets = plan.residual.add, self._selections[plan], None
            with graph.inserting_before(add):
                if plan.sampler.gathers:
                    targets = _create_gradient_targets(self.context, plan)
                    if plan.result is not None:
                        self.gatherer.gather_inputs(plan.nodes, selection, plan.result)
                arguments = plan.residual.branch, selection, plan.sampler.state.layout
                scatter = create_node_like(self.context, add, "call_function", scatter_slices, *arguments)
            add.replace_input_with(plan.residual.branch, scatter)
            self._pending_fusions.append((plan, add.target, scatter, targets))

    def fuse_adds(self) -> None:
        """Fuses each add with its scatter. Call it after the other passes, which expect the original adds."""
        previous_adds: dict[Any, Node] = {}
        while self._pending_fusions:  # in graph order
            plan, add_target, scatter, targets = self._pending_fusions.pop()
            add = _fuse_scatter_add(self.context, plan, add_target, scatter, targets)
            if add is not None and plan.sampler.can_skip_branch and plan.result is not None:
                # A merged branch runs inside the later one's fork of the generators, if that has one.
                key = plan.draw_key, plan.sampler.min_keep_count, plan.may_draw_random
                if key in previous_adds:
                    merge_residuals(self.context, previous_adds[key], add)
                previous_adds[key] = add

    def _insert_samplers(self, start: Node, group: list[BranchPlan], draws: dict[Any, Node]) -> None:
        """Samples for the whole group before `start`, so that no draw depends on what a branch computes.

        `draws` holds the first selection for each `BranchPlan.draw_key`, which later branches reuse.
        """
        graph, last_add = start.graph, group[0].residual.add
        with graph.inserting_before(start):
            for plan in group:
                if isinstance(plan.batch, tuple):
                    batch = create_number_node(graph, "size", *plan.batch)
                else:
                    batch = self._selections.get(plan.batch, 1)
                arguments = batch, get_node_metadata(plan.residual.add).device, draws.get(plan.draw_key)
                self._selections[plan] = graph.call_module(self.context.add_submodule(plan.sampler), arguments)
                draws.setdefault(plan.draw_key, self._selections[plan])
                if plan is not group[0]:  # otherwise it could move into the conditional code of an enclosing branch
                    NODE_METADATA[self._selections[plan]] = NodeMetadata(effect=True)
            if any(plan.may_draw_random for plan in group):
                states = graph.call_function(fork_rng_state, (get_node_metadata(last_add).device,))
                with graph.inserting_after(last_add):
                    restore = graph.call_function(restore_rng_state, (states,))
                NODE_METADATA[states] = NODE_METADATA[restore] = NodeMetadata(effect=True)


def _group_overlapping(plans: list[BranchPlan]) -> list[tuple[Node, list[BranchPlan]]]:
    """Returns the groups of nested or interleaved branches, each with its first node."""
    groups: list[tuple[Node, list[BranchPlan]]] = []
    for plan in plans:
        start, group = plan.nodes[0] if plan.nodes else plan.residual.add, []
        if groups and not plan.residual.add < groups[-1][0]:
            group_start, group = groups.pop()
            start = min(start, group_start)
        groups.append((start, [*group, plan]))
    return groups


def _create_gradient_targets(context: PassContext, plan: BranchPlan) -> Node:
    """Inserts a node that lists the tensors to which the branch would give a gradient."""
    ignored, dense, sparse = {*plan.nodes, plan.residual.skip}, {}, {}
    for node in plan.nodes:
        op, target = get_call_target(node)
        if op == "call_module" and target not in context.helpers:
            dense[create_get_attr(context, plan.residual.add, target)] = None
        position = {"embedding": 6, "embedding_bag": 7}.get(get_op_name(node))  # of `sparse` in torch.nn.functional
        is_sparse = position is not None and get_argument(node, position, "sparse") is True
        for source in node.all_input_nodes:
            if source not in ignored and get_node_metadata(source).kind == "tensor":
                (sparse if is_sparse and source is get_argument(node, 1, "weight") else dense)[source] = None
    return context.gm.graph.call_function(list_gradient_targets, (list(dense), list(sparse)))


def _fuse_scatter_add(
    context: PassContext, plan: BranchPlan, add_target: Any, scatter: Node, targets: Node | None
) -> Node | None:
    """Fuses the add with the scatter of its branch, and makes the branch conditional on keeping a sample.

    Returns:
        The call of `add_branch`, or None if the add stays as it is.
    """
    graph, add = context.gm.graph, plan.residual.add
    skips = [operand for operand in add.all_input_nodes if operand is not scatter]
    is_unchanged = add.target == add_target and list(scatter.users) == [add]
    is_visible_mutation = get_node_metadata(add).effect and get_op_name(add) != "add"
    if not is_unchanged or is_visible_mutation or add.kwargs or len(add.args) != 2 or len(skips) != 1:
        if targets is not None:
            graph.erase_node(targets)
        return None
    branch, selection, layout = scatter.args
    with graph.inserting_before(add):
        if targets is not None:
            plan.sampler.can_skip_branch = True
            branch = graph.call_function(run_if, (create_number_node(graph, getattr, selection, "runs_branch"), branch))
            is_skipped = create_number_node(graph, getattr, selection, "skips_branch")
            targets = graph.call_function(run_if, (is_skipped, targets))
        arguments = skips[0], branch, selection, layout, get_node_metadata(add).dtype, targets
        fused = create_node_like(context, add, "call_function", add_branch, *arguments)
    add.replace_all_uses_with(fused)
    graph.erase_node(add)
    graph.erase_node(scatter)
    return fused


def add_branch(
    skip: Tensor,
    branch: Tensor | None,
    selection: SampleSelection,
    layout: AxisLayout | None,
    dtype: torch.dtype,
    gradient_targets: GradientTargets,
) -> Tensor:
    """Returns `skip` plus the scattered `branch`, which is None if it didn't run."""
    if branch is None:
        return attach_zero_gradients(skip.to(dtype), gradient_targets)
    return scatter_add_slices(skip, branch, selection, layout, dtype)


def get_keep_probabilities(context: PassContext) -> dict[str, float]:
    """Returns, by node name, the expected fraction of the batch that a node of a rewritten graph runs on."""
    probabilities = {}
    for node, conditions in get_run_conditions(context.gm.graph).items():
        probabilities[node.name] = 1.0
        for condition in conditions:
            selection = condition.all_input_nodes[0].all_input_nodes[0]
            probabilities[node.name] *= 1 - context.helpers[str(selection.target)].state.full_rate
    return probabilities
