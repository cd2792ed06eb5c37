"""The pass that drops residual branches."""

import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ...graph import get_node_metadata
from ...tracing import Trace
from ..base import GraphPass
from ..context import PassContext
from ..hooks import Metrics, TrainingHooks, TrainingLoop
from ..report import Site
from .batch_axis import ANALYSIS_KEY, find_axis_candidates, resolve_batch_axes
from .branches import BranchRewriter
from .config import StochasticDepthConfig
from .convolutions import replace_pointwise_convs
from .depth import DepthIndex, count_preceding_calls
from .drop_path import get_drop_path_rate
from .main_stream import MainStreamFilter, iter_prefixes
from .planning import plan_branch
from .residuals import Residual, ResidualFinder
from .sampling import BranchMask, DropRateState, StepSeed
from .sizes import derive_escaping_sizes

_REWRITER_KEY = "branch_rewriter"  # in `GraphModule.meta`, from `run` until `finalize_graph`
_SCHEDULE_STAGES = 4
_MAX_HOST_DRAW_BATCH_SIZE = 4  # above it, a fixed number of rows wastes little


class StochasticDepthPass(GraphPass[StochasticDepthConfig], TrainingHooks):
    """Drops residual branches. `StochasticDepthConfig` documents the options."""

    name = "stochastic_residual"
    run_before = ("*",)  # its analysis refers to the nodes of the original graph
    match_description = "residual connection"
    changes_single_operations = changes_predictions = False
    disables_kv_cache = True  # also when masking, so that the graphs and the random draws are those of skipping

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.step_seed = StepSeed()
        self.rate_factor = self._compiled_rate_factor = 1.0
        self._states: dict[str, DropRateState] = {}  # by site name
        self._main_stream, self._depths = MainStreamFilter(), DepthIndex()
        self._dropping_modules: set[str] = set()

    def is_active(self, training: bool) -> bool:
        """Returns whether branches are dropped in this mode."""
        return training and self.config.drop_rate > 0

    def get_host_control_limit(self, path: str) -> int:
        """Compiled code has one shape, so it can't skip a whole batch, or a varying part of a small one."""
        if not (self.config.skip_compute and self.config.drop_rate and path in self._dropping_modules):
            return 0
        return _MAX_HOST_DRAW_BATCH_SIZE if self.config.stochastic_method == "sample" else sys.maxsize

    def on_step_start(self, loop: TrainingLoop) -> Metrics:
        """Applies `drop_warmup` and `drop_decay`, and returns the current rate."""
        config, progress = self.config, loop.progress
        decay_factor = None if config.drop_decay is None else 1 - progress.get_fraction_of(config.drop_decay)
        self.set_schedule(progress.get_fraction_of(config.drop_warmup), decay_factor)
        return {"drop_rate": config.drop_rate * self.rate_factor}

    def on_microbatch_start(self, loop: TrainingLoop) -> None:
        """Seeds the draws that all ranks share."""
        self.step_seed.value = (loop.seed, loop.progress.step, loop.microbatch_index)

    def on_step_end(self, loop: TrainingLoop) -> None:
        """Makes calls outside the loop's steps draw from the global generator."""
        self.step_seed.value = None

    def get_model_state(self) -> dict[str, Any]:
        """Returns the factor that the schedule currently applies to the rates."""
        return {"rate_factor": self.rate_factor}

    def load_model_state(self, state: Mapping[str, Any]) -> None:
        """Restores the result of `get_model_state`."""
        self.set_schedule(state["rate_factor"])

    def set_schedule(self, warmup_factor: float, decay_factor: float | None = None) -> None:
        """Multiplies every drop rate by both factors, each from 0 to 1."""
        factor = warmup_factor * (1.0 if decay_factor is None else decay_factor)
        # Each compiled factor costs a compilation, so it follows a schedule in stages, from below.
        stage = max(0, math.ceil(factor * _SCHEDULE_STAGES) - 1) / _SCHEDULE_STAGES
        factors = factor, 1.0 if factor == 1 and decay_factor is None else stage
        if factors != (self.rate_factor, self._compiled_rate_factor):
            self.rate_factor, self._compiled_rate_factor = factors
            self._update_rates()

    def _update_rates(self, only_changed: bool = False) -> None:
        states = list(self._states.values())
        if self.config.drop_distribution == "linear":
            states.sort(key=lambda state: state.sort_key)
        ranks = {group: rank for rank, group in enumerate(dict.fromkeys(state.draw_group for state in states), start=1)}
        for state in states:
            depth = ranks[state.draw_group] / len(ranks) if self.config.drop_distribution == "linear" else 1
            rate = self.config.drop_rate * depth
            if not only_changed or rate != state.full_rate:
                state.set_rate(rate, self.rate_factor, self._compiled_rate_factor)

    def describe_site(self, site: Site) -> Site:
        """Prefixes the detail of a changed site with its full drop rate."""
        if not site.changed or site.name not in self._states:
            return site
        rate, drop_path_rate = self._states[site.name].full_rate, self._states[site.name].drop_path_rate
        text = f"p={rate:.3g}"
        if math.isnan(drop_path_rate):
            text += " (combined with the model's own DropPath, whose rate is unknown)"
        elif drop_path_rate:
            combined_rate = 1 - (1 - rate) * (1 - drop_path_rate)
            text = f"p={combined_rate:.3g} ({rate:.3g} combined with the model's own DropPath of {drop_path_rate:.3g})"
        return replace(site, detail=f"{text}, {site.detail}")

    def analyze_trace(self, trace: Trace, root: nn.Module) -> None:
        """Checks, for each axis that can be the batch, which nodes process the samples independently."""
        if not self.config.drop_rate or ANALYSIS_KEY in trace.analysis_results:
            return
        finder = ResidualFinder(trace.graph, root)
        residuals = [residual for add, residual in finder.residuals.items() if get_node_metadata(add).training]
        for residual in residuals:
            derive_escaping_sizes(residual, finder.get_branch_layers(residual), root)
        if residuals and self.config.stochastic_method == "sample":
            trace.analysis_results[ANALYSIS_KEY] = find_axis_candidates(residuals, root, trace.values)

    def analyze_model(self, dry_run: Any) -> None:
        """Records what no single graph shows: the batch axes, the repeated blocks and the order of the calls."""
        resolve_batch_axes(dry_run)
        calls_by_trace = {
            id(call.trace): (call.trace.graph, call.guarded_forward.root) for call in dry_run.calls if call.trace
        }
        finders_by_trace = {key: ResidualFinder(*arguments) for key, arguments in calls_by_trace.items()}
        finders = {call.guarded_forward.path: finders_by_trace.get(id(call.trace)) for call in dry_run.calls}
        self._main_stream.index_model(dry_run.origin.ref.module, dry_run.origin.path, finders)
        self._depths.index_calls(dry_run)
        for path, finder in finders.items():
            if finder and None in self._main_stream.get_skip_reasons(finder, path, self.selection).values():
                self._dropping_modules.update(iter_prefixes(path))
        for state in self._states.values():
            state.sort_key = self._depths.get_sort_key(*state.graph_position)

    def run(self, context: PassContext) -> None:
        """Rewrites the selected residuals of one graph."""
        finder = ResidualFinder(context.gm.graph, context.gm)
        for add, reason in finder.rejected.items():
            context.record_skipped(self, context.create_site_name(context.get_node_path(add), "add"), reason)
        skip_reasons = self._main_stream.get_skip_reasons(finder, context.path, self.selection)
        call_counts, selected = count_preceding_calls(context.gm.graph), []
        for add, residual in finder.residuals.items():
            name = context.create_site_name(context.get_node_path(add), "residual")
            if (reason := skip_reasons[add]) is not None:
                context.record_skipped(self, name, reason)
                continue
            state = self._states.setdefault(name, DropRateState(name, self.step_seed))
            if self.config.shared_draw:
                blocks = filter(
                    self._main_stream.repeated_blocks.__contains__, iter_prefixes(context.get_node_path(add))
                )
                state.draw_group = next(blocks, name)
            state.graph_position = context.path, call_counts[add]
            state.sort_key = self._depths.get_sort_key(*state.graph_position)
            selected.append((residual, state))
        if not selected:
            return
        self._update_rates(only_changed=True)
        details = [self._drop_residual(context, finder, residual, state) for residual, state in reversed(selected)]
        for (_, state), detail in zip(selected, reversed(details), strict=True):
            if self.config.shared_draw and context.trace is not None:
                detail += self._describe_draw(context, state)
            context.record_applied(self, state.name, detail)
        if _REWRITER_KEY in context.gm.meta:
            context.gm.meta[_REWRITER_KEY].apply_plans()

    def _describe_draw(self, context: PassContext, state: DropRateState) -> str:
        plans = context.gm.meta[_REWRITER_KEY].plans if _REWRITER_KEY in context.gm.meta else []
        keys = [plan.draw_key for plan in plans]
        counts = [keys.count(plan.draw_key) for plan in plans if plan.sampler.state is state]
        if counts and counts[0] > 1:
            return f"; one draw for {counts[0]} residuals of its block"
        return "; its own draw, as no other residual of a repeated block is in the same graph" if counts else ""

    def _drop_residual(
        self, context: PassContext, finder: ResidualFinder, residual: Residual, state: DropRateState
    ) -> str:
        """Plans the rewrite of one residual, and returns its description for the report."""
        if context.trace is None:
            with context.gm.graph.inserting_before(residual.add):
                target = context.add_submodule(BranchMask(state, self.config.stochastic_method == "block"))
                masked = context.gm.graph.call_module(target, (residual.branch, residual.skip))
            residual.add.replace_input_with(residual.branch, masked)
            return "skipping or masking is decided at the first call in training mode"
        if not get_node_metadata(residual.add).training:
            return "unchanged in evaluation mode"
        layers = finder.get_branch_layers(residual)
        state.drop_path_rate = get_drop_path_rate(residual, layers, context.gm)
        if not self.config.drop_rate:
            return "unchanged at this rate"
        return plan_branch(
            context.gm.meta.setdefault(_REWRITER_KEY, BranchRewriter(context)),
            residual,
            layers,
            state,
            per_sample=self.config.stochastic_method == "sample",
            skip_compute=self.config.skip_compute,
            dropping_modules=self._dropping_modules,
        )

    def finalize_graph(self, context: PassContext) -> None:
        """Fuses the adds, and makes the branches conditional."""
        if (rewriter := context.gm.meta.pop(_REWRITER_KEY, None)) is not None:
            rewriter.fuse_adds()
            replace_pointwise_convs(context)
