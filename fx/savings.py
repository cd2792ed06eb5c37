"""Estimating the FLOPs that stochastic residuals save."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from ._torch_compat import CPU_FLASH_ATTENTION
from .errors import TransformError, UntraceableError
from .graph import run_node, to_mutable_containers
from .passes.stochastic_depth import StochasticDepthPass, get_keep_probabilities
from .runtime import DryRun, GuardedForward, capture, get_guarded_forward, to_call_arguments, unwrap_model
from .tracing import LeafModuleWrapper


@dataclass(frozen=True)
class Savings:
    """FLOPs of matmuls, convolutions and attention in one forward pass. The backward pass saves the same fraction.

    Attributes:
        flops: The FLOPs of the untransformed model.
        skipped: The expected FLOPs that are skipped.
        blocks: The skipped FLOPs by module path.
    """

    flops: int
    skipped: float
    blocks: dict[str, float]

    @property
    def share(self) -> float:
        """The fraction of the FLOPs that is skipped."""
        return self.skipped / self.flops if self.flops else 0.0

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields and `share` as JSON-serializable values."""
        return {**asdict(self), "share": self.share}

    def __str__(self) -> str:
        return f"{self.share:.1%} of {self.flops:.3g} FLOPs in a forward pass"


def _count_cpu_attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return sdpa_flop_count(query, (*query[:-2], *key[-2:]), (*query[:-2], *value[-2:]))


class _SavingsEstimator:
    """Runs each original graph node by node, and weights the FLOPs of a node by the probability that it is skipped."""

    def __init__(self) -> None:
        attention = {CPU_FLASH_ATTENTION: _count_cpu_attention_flops}
        self.counter = FlopCounterMode(display=False, custom_mapping=attention)
        self.skipped_flops: Counter[str] = Counter()

    def visit_call(
        self, guarded: GuardedForward, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        passes = [graph_pass for graph_pass in guarded.passes if isinstance(graph_pass, StochasticDepthPass)]
        kwargs = guarded.disable_default_cache(args, kwargs)
        with torch.enable_grad():
            key, inputs = guarded.flatten_call(args, kwargs)
            if (
                not passes
                or guarded.get_mode() in guarded.bypassed_modes
                or isinstance(guarded.root, LeafModuleWrapper)
            ):
                return forward(*args, **kwargs)
            try:
                trace, _ = guarded.manager.trace(guarded.root, key, inputs)
            except UntraceableError:
                trace = None
        if trace is None:
            return forward(*args, **kwargs)
        keep_probabilities = get_keep_probabilities(guarded.rewrite_trace(trace, list(passes)))
        module_copy = forward.__self__  # pyright: ignore[reportFunctionMemberAccess]
        vars(module_copy).update(trace.constants)
        values: dict[Node, Any] = dict(zip(trace.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in trace.graph.nodes:
            if node.op not in ("placeholder", "output"):
                previous_flops = self._get_executed_flops()
                values[node] = run_node(node, module_copy, values)
                node_flops = self._get_executed_flops() - previous_flops
                self.skipped_flops[guarded.path] += node_flops * (1 - keep_probabilities.get(node.name, 1.0))  # pyright: ignore
        return to_mutable_containers(map_arg(trace.graph.output_node().args[0], values.__getitem__))

    def _get_executed_flops(self) -> float:
        return self.counter.get_total_flops() - self.skipped_flops.total()


def estimate_savings(model: nn.Module, example_inputs: Any) -> Savings:
    """Estimates, from a dry run, the FLOPs that stochastic residuals skip at their full drop rates.

    Args:
        model: A transformed model in training mode. It may be on the meta device.
        example_inputs: A dict of keyword arguments, a tuple of positional ones, or a single argument.

    Returns:
        The total and the expected skipped FLOPs of one forward pass.

    Raises:
        TransformError: If no transform has been applied to `model`, or it has no `forward` of its own.
    """
    origin = get_guarded_forward(unwrap_model(capture(model, example_inputs)))
    if origin is None:
        raise TransformError(f"cannot estimate savings: {type(model).__name__} has no forward of its own")
    estimator = _SavingsEstimator()
    with torch.enable_grad():
        dry_run = DryRun(origin, *to_call_arguments(example_inputs, origin.ref.module), through_hooks=True)
    dry_run.visit_modules(estimator.visit_call, dry_run.args, dry_run.kwargs, estimator.counter)
    blocks = {path: float(flops) for path, flops in estimator.skipped_flops.items() if flops}
    return Savings(estimator.counter.get_total_flops(), sum(blocks.values()), blocks)
