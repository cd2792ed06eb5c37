"""Checking, node by node, that a graph processes each index of one axis independently.

The graph runs in lockstep on three indices and on two of them. A node is independent if its small result equals its
large result, gathered. The two lengths differ, so an axis that only has the same traced size isn't mistaken for it.
"""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from ...graph import find_ancestors, get_call_target, get_node_metadata, get_op_name, run_node
from ...tracing import copy_module_sharing_parameters, is_external_object
from ..ops import METADATA_READS, get_data_inputs
from .bounds import check_bounds
from .gather_scatter import AxisLayout, IndexSelection, gather_slices

PRODUCT_OPS = {
    "linear",
    "addmm",
    "mm",
    "matmul",
    "bmm",
    "baddbmm",
    "einsum",
    "bilinear",
    "scaled_dot_product_attention",
}
_LARGE_LENGTH, _SMALL_INDICES = 3, (1, 0)  # no flip, roll or choice of one index gives the same result on both
_MAX_RETRIES = 24
_TOKEN_MIXING_OPS = ("attention", "softmax", "conv", "lstm", "gru", "rnn_", "fft")
_REDUCING_OPS = (*_TOKEN_MIXING_OPS, "linear", "mm", "matmul", "einsum", "_norm", "pool", "cumsum")
_RANDOM_OPS = ("rand", "bernoulli", "normal_", "uniform", "multinomial", "exponential", "gumbel", "poisson", "rrelu")
_UNKNOWN = object()


@dataclass
class IndependenceResult:
    """The outcome of a check along one axis. Nodes are identified by name, so it also applies to copies of the graph.

    Attributes:
        layouts: The position of the axis in each tensor that has it. Any other tensor is shared by all indices.
        dependent_sizes: The numbers that change with the length of the axis.
        external: The nodes that the check didn't run, such as inputs and cache reads. They must run at full length.
        failures: For each node that isn't independent, the reason, as a predicate such as "mixes indices".
        min_lengths: For each BatchNorm, the fewest indices that give usable statistics.
        passes_token_mixing: Whether attention, a convolution or a recurrent layer is independent along the axis.
        is_reduced: Whether such an op, a matmul or a norm operates along the axis.
        has_shared_operand: Whether a matmul or attention takes an input-dependent operand that lacks the axis, as
            cached keys lack the axis of the queries.
    """

    layouts: dict[str, AxisLayout] = field(default_factory=dict)
    dependent_sizes: set[str] = field(default_factory=set)
    external: set[str] = field(default_factory=set)
    failures: dict[str, str] = field(default_factory=dict)
    min_lengths: dict[str, int] = field(default_factory=dict)
    passes_token_mixing: bool = False
    is_reduced: bool = False
    has_shared_operand: bool = False


class _DeterministicMode(TorchFunctionMode):
    """Disables dropout and batch statistics, and records the names of the functions called."""

    def __init__(self) -> None:
        super().__init__()
        self.function_names: list[str] = []
        self.min_length = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        self.function_names.append(name)
        check_bounds(func, args, kwargs)
        if "empty" in name:
            return func(*args, **kwargs).zero_()
        if "dropout" in name and args:
            return args[0]
        if func is F.batch_norm and kwargs.get("training"):
            tensor, weight = args[0], kwargs["weight"]
            self.min_length = max(self.min_length, 2 if tensor.shape[2:].numel() > 1 else 4)
            mean = tensor.new_zeros(tensor.shape[1], dtype=torch.float32 if weight is None else weight.dtype)
            return func(tensor, mean, mean + 1, weight, kwargs["bias"])
        if func is F.scaled_dot_product_attention and len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        elif func is F.scaled_dot_product_attention:
            kwargs["dropout_p"] = 0.0
        elif func is F.multi_head_attention_forward:
            kwargs["training"] = False
        return func(*args, **kwargs)


def _gather_indices(
    tensor: Tensor, layout: AxisLayout | None, length: int = _LARGE_LENGTH, indices: Any = _SMALL_INDICES
) -> Tensor:
    if layout is None:
        return tensor
    return gather_slices(tensor, IndexSelection(length, torch.tensor(indices, device=tensor.device)), layout)


def are_tensors_close(actual: Tensor, expected: Tensor) -> bool:
    """Returns whether two results of one op have the same shape, and differ by rounding only."""
    if actual.shape != expected.shape:
        return False
    if actual.is_meta or torch.equal(actual, expected):
        return True
    if not actual.is_floating_point():
        return actual.is_complex() and are_tensors_close(torch.view_as_real(actual), torch.view_as_real(expected))
    # A GPU multiplies float32 as TF32, with 10 mantissa bits, for some shapes and not for others.
    tolerance = 5e-2 if actual.dtype.itemsize <= 2 else 1e-3 if actual.is_cpu else 1e-2
    magnitudes = expected.float().abs()
    mean_abs = float(magnitudes[magnitudes < 1e3].mean().nan_to_num())  # excludes the large values of attention masks
    return torch.allclose(actual.float(), expected.float(), tolerance, tolerance * mean_abs, equal_nan=True)


class IndependenceChecker:
    """Checks one axis of one graph input. Use it in `GraphPass.analyze_trace`, where the traced values exist.

    Args:
        outputs: The nodes to check, with all their ancestors.
        root: The module that the graph's targets refer to.
        values: The traced value of each node.
        main_input: The input that defines the axis. The layouts of other inputs are inferred.
        axis: The axis of `main_input`.
    """

    def __init__(
        self, outputs: list[Node], root: nn.Module, values: dict[Node, Any], main_input: Node, axis: int
    ) -> None:
        self.nodes = sorted(find_ancestors(outputs))
        self.module_copy = copy_module_sharing_parameters(root)
        self.values, self.main_input, self.axis = values, main_input, axis
        self.length = values[main_input].shape[axis]
        self.last_user = {source: node for node in self.nodes for source in node.all_input_nodes}
        self.assumed_layouts: dict[Node, AxisLayout | None] = {main_input: AxisLayout(axis)}

    def check_nodes(self, stop_if_reduced: bool = False) -> IndependenceResult:
        """Runs the check. Before recording a failure, retries with other layouts for the inputs of the failed node.

        Args:
            stop_if_reduced: Returns a partial result as soon as its `is_reduced` is set.
        """
        confirmed_failures: set[Node] = set()
        retry_budget = _MAX_RETRIES
        while (failed_node := self._run_nodes(confirmed_failures, stop_if_reduced)) is not None:
            ancestors = find_ancestors([failed_node])
            alternatives = [
                (source, layout)
                for source in reversed(self.nodes)
                if source in ancestors and source in self.assumed_layouts and source is not self.main_input
                for layout in self._list_layouts(source)
                if layout != self.assumed_layouts[source]
            ]
            for source, layout in alternatives[:retry_budget]:
                retry_budget -= 1
                previous_layout, self.assumed_layouts[source] = self.assumed_layouts[source], layout
                if self._run_nodes(confirmed_failures, False, last_node=failed_node) is None:
                    break
                self.assumed_layouts[source] = previous_layout
            else:
                confirmed_failures.add(failed_node)
        return self.result

    def _list_layouts(self, node: Node) -> list[AxisLayout | None]:
        """Returns the layouts that the traced shape of `node` allows, the most likely first."""
        shape = get_node_metadata(node).shape or ()
        axes = sorted(range(len(shape)), key=lambda axis: axis != self.axis)
        exact = [AxisLayout(axis) for axis in axes if shape[axis] == self.length]
        multiples = [axis for axis in axes if shape[axis] > self.length and not shape[axis] % self.length]
        folded = [AxisLayout(axis, fold) for axis in multiples for fold in ("major", "minor")]
        leading = [layout for layout in exact if layout.axis in (0, self.axis) and (len(shape) > 1 or len(exact) == 1)]
        return list(dict.fromkeys([*leading, None, *exact, *folded]))

    def _run_nodes(
        self, confirmed_failures: set[Node], stop_if_reduced: bool, last_node: Node | None = None
    ) -> Node | None:
        """Fills `self.result`, and returns the first failed node that isn't in `confirmed_failures`."""
        self.result, self.large_values, self.small_values = IndependenceResult(), {}, {}
        self.generator = torch.Generator().manual_seed(0)
        self.function_names: dict[Node, list[str]] = {}
        result, input_dependent, failure_dependent = self.result, set(), set()
        for node in self.nodes:
            follows_failure = not failure_dependent.isdisjoint(node.all_input_nodes)
            if (reason := self._check_node(node)) is not None:
                if node not in confirmed_failures:
                    return node
                result.failures[node.name] = reason
                # A matmul also fails on an input whose layout was lost, which says nothing about the axis.
                is_inconclusive = follows_failure or _is_opaque(node)
                result.is_reduced |= self._calls_any(node, _TOKEN_MIXING_OPS if is_inconclusive else _REDUCING_OPS)
            elif node.name in result.layouts:
                result.passes_token_mixing |= self._calls_any(node, _TOKEN_MIXING_OPS)
                if get_op_name(node) in PRODUCT_OPS:
                    # The first argument of baddbmm and the fourth of attention are additive masks.
                    operands = get_data_inputs(node)[get_op_name(node) == "baddbmm" : 3]
                    result.has_shared_operand |= any(
                        operand in input_dependent and operand.name not in result.layouts for operand in operands
                    )
            if node.name in result.external or not input_dependent.isdisjoint(get_data_inputs(node)):
                input_dependent.add(node)
            if follows_failure or reason is not None:
                failure_dependent.add(node)
            if node is last_node or (result.is_reduced and stop_if_reduced):
                break
            for source in node.all_input_nodes:
                if self.last_user[source] is node:
                    del self.large_values[source], self.small_values[source]
        return None

    def _calls_any(self, node: Node, substrings: tuple[str, ...]) -> bool:
        return any(part in name for name in self.function_names.get(_get_producer(node), ()) for part in substrings)

    def _check_node(self, node: Node) -> str | None:
        """Runs `node` at both lengths. Returns the reason if it isn't independent."""
        metadata, sources = get_node_metadata(node), node.all_input_nodes
        has_side_effect = metadata.effect and (get_call_target(node)[0] == "call_module" or not metadata.mutates)
        has_unknown_input = any(self.large_values[arg] is _UNKNOWN or is_external_object(arg) for arg in sources)
        if node.op == "placeholder" or metadata.from_object or has_side_effect or has_unknown_input:
            self.result.external.add(node.name)
            return self._synthesize_values(node)
        if node.op == "get_attr":
            self.large_values[node] = self.small_values[node] = self.values[node]
            return None
        try:
            with _DeterministicMode() as mode:
                self.function_names[node] = mode.function_names
                large = run_node(node, self.module_copy, self.large_values)
                small = run_node(node, self.module_copy, self.small_values)
        except Exception as error:
            self._synthesize_values(node)
            return f"raises {type(error).__name__} at another length of the axis"
        if mode.min_length > 1 and any(source.name in self.result.layouts for source in sources):
            self.result.min_lengths[node.name] = mode.min_length
        self.large_values[node], self.small_values[node] = large, small
        if metadata.kind == "number" and large != small:
            if get_op_name(node) in METADATA_READS or all(get_node_metadata(arg).kind == "number" for arg in sources):
                self.result.dependent_sizes.add(node.name)
                return None
            self.small_values[node] = large
            return "reduces the axis to a number"
        return self._compare_tensors(node, large, small) if isinstance(large, Tensor) else None

    def _compare_tensors(self, node: Node, large: Tensor, small: Tensor) -> str | None:
        """Infers the layout of `node` from its two results. Returns the reason if they are inconsistent."""
        axes = [axis for axis in range(min(large.ndim, small.ndim)) if large.shape[axis] != small.shape[axis]]
        layouts: list[AxisLayout | None] = [None]
        is_proportional = large.ndim == small.ndim and len(axes) <= 1
        if is_proportional and axes:
            axis, metadata = axes[0], get_node_metadata(node)
            is_proportional = large.shape[axis] * len(_SMALL_INDICES) == small.shape[axis] * _LARGE_LENGTH
            if metadata.shape and len(metadata.shape) == large.ndim and not metadata.data_dependent:
                is_proportional &= metadata.shape[axis] * _LARGE_LENGTH == large.shape[axis] * self.length
            is_folded = large.shape[axis] != _LARGE_LENGTH
            layouts = [AxisLayout(axis, "major"), AxisLayout(axis, "minor")] if is_folded else [AxisLayout(axis)]
        if not is_proportional:
            self._synthesize_values(node)
            return "has a shape that isn't proportional to the length of the axis"
        input_folds = {
            self.result.layouts[arg.name].fold for arg in node.all_input_nodes if arg.name in self.result.layouts
        }
        matching = [layout for layout in layouts if are_tensors_close(small, _gather_indices(large, layout))]
        layout = max(matching or layouts, key=lambda layout: layout is not None and layout.fold in input_folds)
        if layout is not None:
            self.result.layouts[node.name] = layout
            if large.is_floating_point() and not large.is_meta and 0 not in large.stride() and not large.any():
                large.add_(self._sample_noise(large))  # a zero-initialized layer would hide later failures
        if 0 in small.stride() or not matching:
            self.small_values[node] = _gather_indices(large, layout).clone()
        elif layout is not None:
            small.copy_(_gather_indices(large, layout))  # keeps rounding errors from accumulating
        if layout is None and any(source.name in self.result.layouts for source in get_data_inputs(node)):
            return "reduces the axis"  # even if the results match, as two maxima can
        is_random = self._calls_any(node, _RANDOM_OPS)
        if matching or (is_random and not _is_opaque(node)):
            return None
        return "draws random numbers that can't be disabled" if is_random else "mixes the indices of the axis"

    def _sample_noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self.generator, device="cpu").to(like.device, like.dtype)

    def _synthesize_values(self, node: Node) -> None:
        """Derives both values of `node` from the traced one, with noise so that no two slices are equal."""
        value = self.values[node]
        if not isinstance(value, Tensor):
            value = value if get_node_metadata(node).kind == "number" else _UNKNOWN
            self.large_values[node] = self.small_values[node] = value
            return
        layout = self.assumed_layouts.setdefault(node, self._list_layouts(node)[0])
        large = _gather_indices(value, layout, self.length, [i % self.length for i in range(_LARGE_LENGTH)]).clone()
        if layout is not None:
            self.result.layouts[node.name] = layout
            if large.is_floating_point():
                large += self._sample_noise(large) / 2
            elif large.dtype == torch.bool:
                large ^= self._sample_noise(large.float()) > 1.5
        self.large_values[node], self.small_values[node] = large, _gather_indices(large, layout).clone()


def _get_producer(node: Node) -> Node:
    """Returns the call whose tuple result `node` unpacks, or else `node` itself."""
    source: Any = node.args[0] if node.target is operator.getitem else None
    return _get_producer(source) if isinstance(source, Node) and get_node_metadata(source).kind == "other" else node


def _is_opaque(node: Node) -> bool:
    return get_node_metadata(_get_producer(node)).opaque
