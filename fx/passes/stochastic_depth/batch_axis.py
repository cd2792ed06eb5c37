"""Determining which axis of a graph's input is the batch."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from ...graph import find_ancestors, get_node_metadata
from ...tracing import flatten_arguments, unflatten_arguments
from ...utils import clean_path
from ..context import PassContext
from ..ops import get_data_inputs
from ..slicing import BoundsCheckMode, IndependenceChecker, IndependenceResult
from .residuals import Residual

if TYPE_CHECKING:
    from ...runtime import DryRun, ModuleCall

ANALYSIS_KEY = "batch_axis_candidates"


@dataclass(frozen=True)
class AxisCandidates:
    """The axes of one input that can be the batch, as far as one graph shows."""

    input_name: str
    input_index: int | None  # among the placeholders; None for a tensor that is read from an object
    ndim: int
    results: dict[int, IndependenceResult]  # by axis

    @property
    def choice_key(self) -> tuple[Any, ...]:
        """The key under which a module stores the chosen axis, which also applies to its later traces."""
        return ANALYSIS_KEY, self.input_index, self.ndim


def find_axis_candidates(
    residuals: list[Residual], root: nn.Module, values: dict[Node, Any]
) -> dict[str, AxisCandidates]:
    """Returns the candidates by add name. Streams from different inputs, such as two towers, have separate batches."""
    streams: dict[Node, list[Node]] = defaultdict(list)
    for residual in residuals:
        if (main_input := _find_main_input(residual)) is not None:
            streams[main_input].append(residual.add)
    candidates = {main_input: _check_axes(main_input, adds, root, values) for main_input, adds in streams.items()}
    return {add.name: candidates[node] for node, adds in streams.items() if candidates[node].results for add in adds}


def get_batch_axis(context: PassContext, add: Node) -> tuple[tuple[Node, int], IndependenceResult] | tuple[None, None]:
    """Returns the input and axis that hold the batch of `add`, and the check along it; Nones if there is no batch."""
    candidates = context.trace.analysis_results.get(ANALYSIS_KEY, {}).get(add.name) if context.trace else None
    if candidates is None:
        return None, None
    axis = context.notes.get(candidates.choice_key, 0)
    axis = axis if axis in candidates.results else min(candidates.results)
    if add.name not in candidates.results[axis].layouts:
        return None, None
    main_input = next(node for node in add.graph.nodes if node.name == candidates.input_name)
    return (main_input, axis), candidates.results[axis]


def _find_main_input(residual: Residual) -> Node | None:
    """Returns the input that the skip connection derives from, or that sets its size."""
    data_ancestors, shape = find_ancestors([residual.skip], get_data_inputs), get_node_metadata(residual.skip).shape
    inputs = sorted(filter(_is_tensor_input, find_ancestors([residual.skip])))
    return max(inputs, key=lambda node: (node in data_ancestors, get_node_metadata(node).shape == shape), default=None)


def _is_tensor_input(node: Node) -> bool:
    return bool(get_node_metadata(node).shape) and (node.op == "placeholder" or get_node_metadata(node).from_object)


def _check_axes(main_input: Node, adds: list[Node], root: nn.Module, values: dict[Node, Any]) -> AxisCandidates:
    value, results = values[main_input], {}
    axes = range(value.ndim - value.is_floating_point()) if value.numel() else ()  # an activation ends in its features
    for axis in axes if len(axes) > 1 else ():
        result = IndependenceChecker(adds, root, values, main_input, axis).check_nodes(stop_if_reduced=True)
        if not result.is_reduced and not result.has_shared_operand:
            results[axis] = result
            if result.passes_token_mixing and not result.failures:
                results = {axis: result}
                break
    if not results:  # the graph gives no answer, so the model's inputs decide
        results = {axis: IndependenceChecker(adds, root, values, main_input, axis).check_nodes() for axis in axes}
    placeholders = list(main_input.graph.find_nodes(op="placeholder"))
    input_index = placeholders.index(main_input) if main_input in placeholders else None
    return AxisCandidates(main_input.name, input_index, value.ndim, results)


def resolve_batch_axes(dry_run: "DryRun") -> None:
    """Chooses an axis for the graphs with several candidates, such as those that treat tokens and samples alike.

    It is the axis that changes with the model's batch. That is the first axis of the model's inputs, unless attention
    or a recurrent layer shows that it is the second.
    """
    resolved, ambiguous = [], []
    for call in dry_run.calls:
        for candidates in call.trace.analysis_results.get(ANALYSIS_KEY, {}).values() if call.trace else ():
            if candidates.input_index is not None:
                (resolved if len(candidates.results) == 1 else ambiguous).append((call, candidates))
    for call, candidates in resolved:
        call.guarded_forward.notes[candidates.choice_key] = min(candidates.results)
    inputs: list[Any] = []
    signature = flatten_arguments((dry_run.args, dry_run.kwargs), inputs)
    first_input = next((value for value in inputs if isinstance(value, Tensor) and value.ndim), None)
    if not ambiguous or first_input is None:
        return
    declared_axes = {
        clean_path(path): int(not module.batch_first)
        for path, module in dry_run.origin.ref.module.named_modules(prefix=dry_run.origin.path)
        if isinstance(module, nn.RNNBase | nn.MultiheadAttention)
    }
    original_shapes: Any = dry_run.get_input_shapes(dry_run.args, dry_run.kwargs) if declared_axes else {}
    for axis, batch_size in enumerate(first_input.shape[:2]):
        try:
            arguments = unflatten_arguments(signature, [_resize_axis(value, axis, batch_size) for value in inputs])
            with BoundsCheckMode():
                shapes: Any = dry_run.get_input_shapes(*arguments)
        except Exception:  # the model fixes this size, so axes can only be compared by their length
            shapes = {}
        evidence = [bool(_find_resized_axes(call, candidates, shapes, batch_size)) for call, candidates in resolved]
        evidence += [
            not shapes or shapes[path][0][declared_axis] != original_shapes[path][0][declared_axis]
            for path, declared_axis in declared_axes.items()
            if path in original_shapes and len(original_shapes[path][0] or ()) == 3 and (not shapes or path in shapes)
        ]
        if not evidence or any(evidence):
            for call, candidates in ambiguous:
                axes = _find_resized_axes(call, candidates, shapes, batch_size)
                call.guarded_forward.notes[candidates.choice_key] = min(axes or candidates.results)
            return


def _find_resized_axes(
    call: "ModuleCall", candidates: AxisCandidates, shapes: dict[str, Any], batch_size: int
) -> list[int]:
    """Returns the candidate axes whose length differs in `shapes`, or that equal `batch_size` if it lacks the call."""
    original_shape = call.shapes[candidates.input_index or 0] or ()
    if call.guarded_forward.path not in shapes:
        return [axis for axis in candidates.results if original_shape[axis] == batch_size]
    shape = shapes[call.guarded_forward.path][candidates.input_index]
    return [
        axis for axis in candidates.results if len(shape) == candidates.ndim and shape[axis] != original_shape[axis]
    ]


def _resize_axis(value: Any, axis: int, batch_size: int) -> Any:
    if not isinstance(value, Tensor) or value.ndim <= axis or value.shape[axis] != batch_size:
        return value
    return value.detach().index_select(
        axis, torch.arange(3 if batch_size == 2 else 2, device=value.device) % batch_size
    )
