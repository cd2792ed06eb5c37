"""The pass that skips padding."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from ..._torch_compat import get_current_backward_id, queue_backward_callback, tree_leaves
from ...errors import NoMatchError
from ...graph import get_call_target, join_path, remove_dead_nodes
from ...tracing import Trace
from ...utils import clean_path, dynamo_disable, dynamo_skip
from ..base import GraphPass
from ..context import PassContext
from ..hooks import Metrics, TrainingHooks, TrainingLoop
from ..lm_head import find_head_paths
from .attention import use_grouped_attention
from .config import SkipPaddingConfig
from .dependence import DependenceChecker
from .packing import SelectionState
from .regions import RegionRewriter, SelectionLookup
from .streams import Call, StreamReader
from .tokenwise import TokenFlow, TokenwiseChecker

_FUSED_LOSS_PASS = "fuse_linear_cross_entropy"


class SkipPaddingPass(GraphPass[SkipPaddingConfig], TrainingHooks):
    """Runs token-wise ops on packed tensors. `SkipPaddingConfig` documents the options."""

    name = "skip_padding"
    run_after = ("*",)  # an op that another pass has replaced isn't known to be token-wise
    run_before = ("aware_substitution", "fuse_parallel_linears", _FUSED_LOSS_PASS)
    match_description = "linear that runs on padded tokens"
    changes_single_operations = changes_predictions = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.state = SelectionState()
        self._readers: dict[str, StreamReader] = {}  # by the path of a module that receives the mask
        self._streams_by_path: dict[str, tuple[str, ...]] = {}  # of the modules that passed the check
        self._stream_groups: set[tuple[str, ...]] = set()  # the values above that a region uses
        self._fused_heads: set[str] = set()
        self._skip_reason: str | None = None
        self._detail = ""
        self._skipped_count = self._position_count = 0

    def is_active(self, training: bool) -> bool:
        """Returns `training`: evaluation computes every position."""
        return training

    def on_step_start(self, loop: TrainingLoop) -> None:
        """Resets the token counts."""
        self._skipped_count = self._position_count = 0

    def on_step_end(self, loop: TrainingLoop) -> Metrics:
        """Returns the fraction of this rank's positions that the step skipped."""
        return {"skipped_fraction": self._skipped_count / max(1, self._position_count)}

    def analyze_trace(self, trace: Trace, root: nn.Module) -> None:
        """Finds the token-wise nodes."""
        if root.training and self.name not in trace.analysis_results:
            trace.analysis_results[self.name] = TokenwiseChecker(trace, root).find_tokenwise_nodes()

    def analyze_model(self, dry_run: Any) -> None:
        """Checks on which side the model's results are independent of padding.

        Raises:
            NoMatchError: If the first call in training has no mask, and a call in evaluation has preceded it.
        """
        module, path = dry_run.origin.ref.module, dry_run.origin.path
        if not module.training:
            self.has_matched = True  # the first call in training decides
            return
        reader = StreamReader(module, self.config)
        checker = DependenceChecker(dry_run, reader)
        if not checker.streams:
            self._skip_reason = (
                f"the call has no tensor {self.config.mask_argument!r} of shape (batch, length); set mask_argument"
            )
            if dry_run.origin.is_root and self.has_matched and not (self.config.allow_no_match or self._readers):
                raise NoMatchError(f"{self.name}: {self._skip_reason}")
            return
        reader.right, reader.left = checker.check_side("right"), checker.check_side("left")
        reasons = list(dict.fromkeys(filter(None, (reader.right.reason, reader.left.reason))))
        if reader.right.reason and reader.left.reason:
            self._skip_reason, self.has_matched = "; ".join(reasons), True
            return
        self._skip_reason, self._readers[path] = None, reader
        for inner_path, inner_model in checker.inner_models.items():
            inner_reader = self._readers[inner_path] = StreamReader(inner_model, self.config)
            inner_reader.left, inner_reader.right = reader.left, reader.right
        self._detail = "runs on the real tokens"
        if reasons:
            self._detail += f" and the {'right' if reader.right.reason else 'left'} padding: {reasons[0]}"
        elif not reader.left.is_predecessor_independent:
            self._detail += ", and on all of a left-padded sequence whose first token the loss may predict"
        for module_path, names in checker.streams_by_path.items():
            if None not in names:
                self._streams_by_path[module_path] = tuple(sorted(filter(None, names)))
        if any(graph_pass.name == _FUSED_LOSS_PASS for graph_pass in dry_run.manager.passes):
            self._fused_heads |= {clean_path(join_path(path, head)) for head in find_head_paths(module)}

    def run(self, context: PassContext) -> None:
        """Rewrites the regions of one graph."""
        if context.trace is None:
            self.has_matched = True  # a user's GraphModule is rewritten when its shapes are known
            return
        flow, tokenwise_targets = TokenFlow(context.graph), context.trace.analysis_results.get(self.name)
        selected = context.select_nodes(self)
        reasons = {
            node: self._get_skip_reason(context, node, tokenwise_targets)
            for node in selected
            if flow.is_weight_product(node, context.gm)
        }
        products = {node for node, reason in reasons.items() if reason is None}
        candidates = {node for node in selected if _is_tokenwise(node, tokenwise_targets) and not reasons.get(node)}
        rewriter = RegionRewriter(context, flow)
        for region in rewriter.find_regions(candidates, products):
            names = {name for node in products.intersection(region) for name in self._get_streams(context, node)}
            self._stream_groups.add(group := tuple(sorted(names)))
            rewriter.rewrite_region(region, SelectionLookup(self.state, group))
        if products:
            remove_dead_nodes(context.graph)
        for node, reason in reasons.items():
            name = context.create_site_name(context.get_node_path(node), "linear")
            if reason is None:
                context.record_applied(self, name, self._detail)
            else:
                context.record_skipped(self, name, reason)

    def finalize_graph(self, context: PassContext) -> None:
        """Shortens the attention calls that the other passes have left whole."""
        use_grouped_attention(context.graph)

    def _get_streams(self, context: PassContext, node: Node) -> tuple[str, ...]:
        return self._streams_by_path.get(context.get_node_path(node), ())

    def _get_skip_reason(self, context: PassContext, node: Node, tokenwise_targets: Any) -> str | None:
        if tokenwise_targets is None:
            return "padding is skipped in training mode only"
        if not self._readers:
            return self._skip_reason
        if context.get_node_path(node) in self._fused_heads:
            return f"{_FUSED_LOSS_PASS} selects the positions of the output head"
        if not self._get_streams(context, node):
            return f"its output doesn't have one row per position of {self.config.mask_argument}"
        if context.trace and context.trace.observed.get(get_call_target(node)[1]):
            return "a hook or FSDP must receive its whole input"
        return None if _is_tokenwise(node, tokenwise_targets) else "it doesn't process each token on its own"

    def wraps_call(self, path: str, training: bool) -> bool:
        """Returns whether this is the outermost call that receives the mask."""
        return training and not self.state.is_in_forward and path in self._readers

    @dynamo_skip
    def wrap_call(self, path: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs `forward(*args, **kwargs)` with the selections for its mask."""
        previous = self.state.selections
        selections = self.state.selections = self._select_tokens(path, (args, kwargs))
        self.state.is_in_forward = True
        try:
            output = forward(*args, **kwargs)
        finally:
            self.state.selections, self.state.is_in_forward = previous if _is_in_backward() else None, False
        _restore_in_backward(self.state, selections, output)
        return output

    @dynamo_disable
    def _select_tokens(self, path: str, call: Call) -> Any:
        if self.state.selections is not None and _is_in_backward():  # activation checkpointing repeats the call
            return self.state.selections
        selections, skipped_count, position_count = self._readers[path].select_tokens(call, self._stream_groups)
        self._skipped_count += skipped_count
        self._position_count += position_count
        return selections


def _is_tokenwise(node: Node, tokenwise_targets: dict[str, Any] | None) -> bool:
    return tokenwise_targets is not None and tokenwise_targets.get(node.name) == node.target


@dynamo_disable
def _is_in_backward() -> bool:
    return get_current_backward_id() >= 0


@dynamo_disable
def _restore_in_backward(state: SelectionState, selections: Any, output: Any) -> None:
    """Gives activation checkpointing the selections of this call, also if other calls precede the backward pass.

    Autograd runs its nodes in the reverse order of their creation, so the backward passes of calls don't interleave.
    """

    def restore_selections(_: Any) -> None:
        state.selections = selections
        queue_backward_callback(partial(setattr, state, "selections", None))

    for leaf in tree_leaves([vars(item) if is_dataclass(item) else item for item in tree_leaves(output)]):
        if type(leaf) is Tensor and leaf.grad_fn is not None:
            leaf.grad_fn.register_prehook(restore_selections)
