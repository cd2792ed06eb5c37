"""Selection and naming of the input axes whose size may vary."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ..errors import ExportError
from ..signature import make_unique_name
from .options import DynamicAxes

InputAxes = list[dict[int, str]]  # for each input, the names of its dynamic axes by index


def select_dynamic_axes(names: list[str], tensors: list[Tensor], requested: DynamicAxes | None) -> InputAxes:
    """Returns the `requested` axes, or else batch and length. torch.export specializes any that a weight fixes."""
    if requested is not None:
        if unknown := requested.keys() - names:
            raise ExportError(f"dynamic_axes names {', '.join(sorted(unknown))}, but the inputs are {', '.join(names)}")
        inputs = zip(names, tensors, strict=True)
        return [_normalize_axes(name, tensor.ndim, requested.get(name, ())) for name, tensor in inputs]
    lengths = {tensor.shape[1] for tensor in tensors if tensor.ndim in (2, 3)}

    def is_dynamic(tensor: Tensor, axis: int) -> bool:
        is_mask_axis = axis >= tensor.ndim - 2 and tensor.shape[axis] in lengths
        return axis == 0 or tensor.ndim < 4 or is_mask_axis  # image sizes are static

    return [{axis: _get_axis_name(axis) for axis in range(x.ndim) if is_dynamic(x, axis)} for x in tensors]


def _get_axis_name(axis: int) -> str:
    return "length" if axis else "batch"


def _normalize_axes(name: str, rank: int, axes: Sequence[int] | Mapping[int, str]) -> dict[int, str]:
    if any(not -rank <= axis < rank for axis in axes):
        raise ExportError(f"dynamic_axes: {name} has {rank} axes, so {list(axes)} is out of range")
    return {axis % rank: axes[axis] if isinstance(axes, Mapping) else _get_axis_name(axis % rank) for axis in axes}


def resize_tensor(tensor: Tensor, sizes: Mapping[int, int]) -> Tensor:
    """Truncates or tiles `tensor` to `sizes` (by axis), so that its values remain valid ids or masks."""
    for axis, size in sizes.items():
        tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tensor.clone()


def expand_singleton_dims(tensors: list[Tensor], axes: InputAxes, run_model: Callable[..., Any]) -> list[Tensor]:
    """Expands a dynamic batch or length of 1, which torch.export would specialize, if `run_model` accepts it."""
    for axis, size in ((0, 2), (1, 3)):
        inputs = list(zip(tensors, axes, strict=True))
        # If another input is longer along this axis, the size 1 is for broadcasting.
        if {tensor.shape[axis] for tensor, names in inputs if axis in names} == {1}:
            expanded = [resize_tensor(tensor, {axis: size} if axis in names else {}) for tensor, names in inputs]
            with suppress(Exception):
                run_model(expanded)
                tensors = expanded
    return tensors


def rename_symbolic_dims(model: ir.Model, axes: InputAxes, input_names: list[str], shares_names: bool) -> None:
    """Replaces torch's symbols with the axis names.

    Runtimes assume that equally named dims have equal sizes, so each symbol gets a unique name unless `shares_names`.
    """
    names: dict[str, str] = {}
    for value, axis_names, input_name in zip(model.graph.inputs, axes, input_names, strict=False):
        for axis, name in axis_names.items():
            symbol = getattr(value.shape[axis], "value", None)  # pyright: ignore[reportOptionalSubscript]
            if symbol and symbol.isidentifier() and symbol not in names:
                candidate = name if name not in names.values() else f"{input_name}_{name}"
                names[symbol] = name if shares_names else make_unique_name(candidate, names.values())
    renamed_dims: dict[Any, Any] = {}
    for value in (*model.graph.inputs, *(output for node in model.graph.all_nodes() for output in node.outputs)):
        if value.shape is None or value.shape.is_static():
            continue
        for dim in value.shape:
            if dim not in renamed_dims and (expression := getattr(dim, "value", None)):
                renamed = re.sub(r"\w+", lambda match: names.get(match[0], match[0]), expression)
                renamed_dims[dim] = int(expression) if expression.isdigit() else renamed  # digits if specialized
        value.shape = ir.Shape([renamed_dims.get(dim, dim) for dim in value.shape])
