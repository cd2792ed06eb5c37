"""The pass that fuses parallel linears while keeping their parameters."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ...graph import find_ancestors, get_node_metadata
from ..base import GraphPass
from ..config import PassConfig
from ..context import PassContext, create_node_like
from ..ops import LinearCall, create_getitem
from ..report import Site
from .groups import adapt_users_to_view, find_groups
from .linear import FusedLinear, is_fusion_profitable

_FUSED_PREFIX, _SEPARATE_PREFIX = "one matmul", "separate matmuls"


@dataclass(frozen=True)
class FusionConfig(PassConfig):
    """Fusion has only the common options."""


class FusionPass(GraphPass[FusionConfig]):
    """Replaces each group of linears that share an input with a `FusedLinear`."""

    name = "fuse_parallel_linears"
    run_after = ("*", "aware_substitution")  # it groups linears by their quantized input
    match_description = "linears that share an input"
    changes_single_operations = changes_predictions = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # By site name: the results of `is_fusion_profitable` in eager calls, and for the traced shapes.
        self._decisions: dict[str, set[bool]] = {}
        self._traced_decisions: dict[str, bool] = {}

    def run(self, context: PassContext) -> None:
        """Fuses the groups of one graph."""
        for node in context.graph.nodes:
            if merged_paths := getattr(context.get_leaf_module(node), "merged_from", None):
                self._record_group(context, [context.get_full_path(path) for path in merged_paths])
        groups, skip_reasons = find_groups(context, self.selection)
        for node, reason in skip_reasons.items():
            context.record_skipped(self, context.create_site_name(context.get_node_path(node), "linear"), reason)
        for calls in groups:
            name = self._record_group(context, [context.get_node_path(call.node) for call in calls])
            self._traced_decisions[name] = _is_profitable_as_traced(calls)
            _fuse_group(calls, context, self._decisions.setdefault(name, set()))

    def _record_group(self, context: PassContext, paths: list[str]) -> str:
        name, layer_names = (
            context.create_site_name(paths[0], "group"),
            ", ".join(path.rpartition(".")[2] for path in paths),
        )
        context.record_applied(self, name, f"{_FUSED_PREFIX} for {layer_names}")
        return name

    def describe_site(self, site: Site) -> Site:
        """Says whether the calls so far, or before any call the traced one, exceed the size limit of one matmul."""
        decisions = self._decisions.get(site.name) or {self._traced_decisions.get(site.name, True)}
        if False not in decisions:
            return site
        if True in decisions:
            return replace(site, detail=f"{site.detail}; {_SEPARATE_PREFIX} in calls above the size limit")
        detail = site.detail.replace(_FUSED_PREFIX, _SEPARATE_PREFIX, 1)
        return replace(site, detail=f"{detail} unless compiled: one matmul is slower at this size")


def _is_profitable_as_traced(calls: list[LinearCall]) -> bool:
    x, shapes = get_node_metadata(calls[0].input), [get_node_metadata(call.node).shape for call in calls]
    if not (x.shape and x.device and all(shapes)):
        return True
    out_features = sum(shape[-1] for shape in shapes if shape)
    return is_fusion_profitable(math.prod(x.shape[:-1]), x.shape[-1], out_features, x.device.type == "cpu")


def _fuse_group(calls: list[LinearCall], context: PassContext, decisions: set[bool]) -> None:
    graph, first = context.graph, calls[0].node
    target = context.add_submodule(
        FusedLinear([not adapt_users_to_view(call.node, context) for call in calls], decisions)
    )
    with graph.inserting_before(first):
        weights, biases = zip(*(call.create_operands(context) for call in calls), strict=True)
        biases = [bias for bias in biases if bias is not None]
        for node in sorted(node for node in find_ancestors([*weights, *biases]) if node > first):
            first.prepend(node)
        # `calls[0].input` may be stale: fusing a previous group can replace that node.
        fused = create_node_like(context, first, "call_module", target, first.all_input_nodes[0], list(weights), biases)
        outputs = [create_getitem(context, call.node, fused, index) for index, call in enumerate(calls)]
    for call, output in zip(calls, outputs, strict=True):
        call.node.replace_all_uses_with(output)
        graph.erase_node(call.node)
