"""The pass that replaces an output head by one whose logits are deferred."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node
from torch.nn.parameter import is_lazy

from ...adapters import is_builtin_leaf, is_pretrained_model, is_sharded
from ...graph import get_op_name, join_path
from ...tracing import SANDBOX
from ...utils import clean_path
from ..base import GraphPass
from ..config import PassConfig
from ..context import PassContext, create_node_like
from ..deferred_logits import DeferHeadMode, DeferTracedLogitsMode, HeadOptions, HeadStatus, defer_linear
from ..hooks import TrainingHooks, TrainingLoop
from ..lm_head import find_head_paths
from ..ops import match_linear_call
from ..report import Site
from .matching import LogitUses, find_linear_nodes, find_logit_uses, get_weight_owners, is_loss

_DETAIL = "a cross-entropy runs on labelled positions, in chunks"


@dataclass(frozen=True)
class LinearCrossEntropyConfig(PassConfig):
    """In training, computes an output head and its cross-entropy on labelled positions only, in chunks.

    The loss and the gradients stay the same. The model still returns `logits`, whose values are computed on demand.

    Args:
        chunk_size: The largest number of positions whose logits exist at one time. By default, an eighth of the
            batch's positions, at least 128, and at most 256 on a CPU or 2,048 on a GPU.
        include: Patterns of the module paths to transform. A linear layer that a pattern names itself is treated as a
            head, even if its loss is outside the model and it doesn't project onto a vocabulary.
        exclude: Patterns of the module paths to skip.
        allow_no_match: Whether the model may have no such head.

    Raises:
        ValueError: If `chunk_size` is not a positive integer.
    """

    chunk_size: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chunk_size is not None and (type(self.chunk_size) is not int or self.chunk_size < 1):
            raise ValueError(f"chunk_size must be a positive integer, not {self.chunk_size!r}")


class DeferredHead(nn.Module):
    """Computes `F.linear`, or with `is_matmul` a matmul, as deferred logits."""

    def __init__(
        self, graph_pass: "LinearCrossEntropyPass", site: str, has_adjacent_loss: bool, is_matmul: bool
    ) -> None:
        super().__init__()
        self.graph_pass, self.site = graph_pass, site
        self.has_adjacent_loss, self.is_matmul = has_adjacent_loss, is_matmul
        self.status = graph_pass.create_options(site).status

    def forward(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Returns the logits of `hidden`."""
        if self.is_matmul and weight.ndim != 2:
            return hidden @ weight
        weight = weight.T if self.is_matmul else weight
        if torch.compiler.is_compiling():
            self.status.fallback_reason = "the head is inside torch.compile; compile the blocks instead"
            return F.linear(hidden, weight, bias)
        self.graph_pass.is_in_eval_batch = False
        return defer_linear(hidden, weight, bias, self.graph_pass.create_options(self.site, self.has_adjacent_loss))


class LinearCrossEntropyPass(GraphPass[LinearCrossEntropyConfig], TrainingHooks):
    """Defers the logits of output heads. `LinearCrossEntropyConfig` documents the options."""

    name = "fuse_linear_cross_entropy"
    run_after = ("*", "aware_substitution")  # it reads the quantized weight
    run_before = ("fuse_parallel_linears",)
    match_description = "output head that feeds a cross-entropy"
    changes_predictions = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.vocabulary_heads: set[str] = set()
        self.class_counts: set[int] = set()
        self.statuses: dict[str, HeadStatus] = {}  # by site name
        self.eager_sites: dict[str, Site] = {}  # by the path of the untraced module that applies an embedding's weight
        self.is_sharded = self.is_in_eval_batch = self.has_graph_site = False

    def is_active(self, training: bool) -> bool:
        """Returns whether the module is in training mode, or in a training run's evaluation loop."""
        return training or self.is_in_eval_batch

    def on_eval_batch_start(self, loop: TrainingLoop) -> None:
        """Defers the logits of the next call, so that evaluation needs no more memory than training."""
        # After a compiled head, there is no gain, and the flag would cause a recompilation.
        self.is_in_eval_batch = any(status.has_fused for status in self.statuses.values())

    def add_path_prefix(self, prefix: str) -> None:
        """Also clears the paths, which the next dry run finds again."""
        super().add_path_prefix(prefix)
        if prefix:
            self.vocabulary_heads, self.statuses, self.eager_sites = set(), {}, {}

    def attach(self, model: nn.Module) -> None:
        """Records the sizes of the vocabularies, by which `wrap_trace` recognizes a head."""
        weights = [model.get_submodule(path)._parameters.get("weight") for path in find_head_paths(model)]
        self.class_counts |= {len(weight) for weight in weights if weight is not None and not is_lazy(weight)}

    def detach(self, model: nn.Module) -> None:
        """Does nothing, since `attach` doesn't change `model`."""

    def wrap_trace(self) -> DeferTracedLogitsMode:
        """Returns the mode that defers the logits of a traced call."""
        return DeferTracedLogitsMode(self.class_counts, self.config.chunk_size)

    def analyze_model(self, dry_run: Any) -> None:
        """Finds the heads that project onto a vocabulary."""
        self._record_model(dry_run.origin.ref.module, dry_run.origin.path)

    def _record_model(self, model: nn.Module, path: str) -> None:
        self.vocabulary_heads |= {clean_path(join_path(path, head)) for head in find_head_paths(model)}
        self.is_sharded = self.is_sharded or any(map(is_sharded, model.modules()))

    def run(self, context: PassContext) -> None:
        """Replaces each head of one graph, and records the heads and losses that stay unchanged."""
        if context.trace is None:
            self._record_model(context.root, context.path)
        unmatched_losses = [node for node in context.select_nodes(self) if is_loss(node, context)]
        for node in find_linear_nodes(context):
            uses, path = find_logit_uses(node, context), context.get_node_path(node)
            is_vocabulary_head = not self.vocabulary_heads.isdisjoint(get_weight_owners(node, context))
            is_named = bool(self.config.include) and path in self.selection and not self._selects_parent(path)
            if not (uses.losses or is_vocabulary_head or (is_named and uses.escapes)):
                continue
            unmatched_losses = [loss for loss in unmatched_losses if loss not in uses.losses]
            site = context.create_site_name(path, "linear")
            if reason := self._get_skip_reason(context, path, uses):
                context.record_skipped(self, site, reason)
                continue
            self._replace_head(context, node, site, has_adjacent_loss=bool(uses.losses))
            context.record_applied(self, site, _DETAIL)
        self._record_unmatched_losses(context, unmatched_losses)

    def _selects_parent(self, path: str) -> bool:
        return path.rpartition(".")[0] in self.selection

    def _get_skip_reason(self, context: PassContext, path: str, uses: LogitUses) -> str | None:
        if path not in self.selection:
            return "excluded"
        if uses.readers:
            reader = uses.readers[0]
            name = get_op_name(reader) or type(context.gm.get_submodule(str(reader.target))).__name__
            return f"all logits are computed: {name} reads them"
        return None if uses.losses or uses.escapes else "its result reaches no cross-entropy"

    def _record_unmatched_losses(self, context: PassContext, losses: list[Node]) -> None:
        """Records the losses, unless their logits may come from a head in another graph or have a reported reader."""
        if not self.vocabulary_heads and not self.has_matched:
            for loss in losses:
                site = context.create_site_name(context.get_node_path(loss), "cross_entropy")
                context.record_skipped(self, site, "its input isn't the scaled or reshaped result of a linear op here")

    def _replace_head(self, context: PassContext, node: Node, site: str, has_adjacent_loss: bool) -> None:
        linear = match_linear_call(node, context)
        target = context.add_submodule(DeferredHead(self, site, has_adjacent_loss, is_matmul=linear is None))
        with context.graph.inserting_before(node):
            operands = node.args if linear is None else (linear.input, *linear.create_operands(context))
            node.replace_all_uses_with(create_node_like(context, node, "call_module", target, *operands))
        context.graph.erase_node(node)
        self.has_graph_site = True

    def create_options(self, site: str, has_adjacent_loss: bool = False) -> HeadOptions:
        """Returns the current options of the head at `site`."""
        status = self.statuses.setdefault(site, HeadStatus())
        return HeadOptions(site, self.config.chunk_size, self.is_sharded, has_adjacent_loss, status)

    def should_intercept(self, module: nn.Module, path: str) -> bool:
        """Returns whether `module` has an embedding and no head module, so that it may apply the weight itself."""
        if is_builtin_leaf(module) or any(map(is_pretrained_model, module.modules())):
            return False
        heads = [module.get_submodule(head) for head in find_head_paths(module)]
        return bool(heads) and all(isinstance(head, nn.Embedding) for head in heads)

    @contextmanager
    def intercept_call(self, module: nn.Module, path: str) -> Iterator[None]:
        """Defers the products with an embedding's weight in the untraced `module`, if the dry run has found one."""
        if not SANDBOX.is_active() and path not in self.eager_sites:
            yield
            return
        site = f"{path}:linear".lstrip(":")
        weights = [child.weight for child in module.modules() if isinstance(child, nn.Embedding)]
        with DeferHeadMode(weights, self.create_options(site)) as mode:
            yield
        if mode.has_matched and path in self.selection:
            self.has_matched, self.eager_sites[path] = True, Site(self.name, site, path, True, _DETAIL)

    def get_intercepted_sites(self) -> list[Site]:
        """Returns the sites of untraced modules, without those whose head turned out to have a graph."""
        sites = self.eager_sites.values()
        return [site for site in sites if not self.has_graph_site or self.statuses[site.name] != HeadStatus()]

    def describe_site(self, site: Site) -> Site:
        """Adds the reason if the latest call has computed all logits."""
        status = self.statuses.get(site.name)
        if not site.changed or status is None or status.fallback_reason is None:
            return site
        if status.has_fused:
            return replace(site, detail=f"{site.detail}; the latest call computed logits: {status.fallback_reason}")
        return replace(site, changed=False, detail=f"all logits are computed: {status.fallback_reason}")
