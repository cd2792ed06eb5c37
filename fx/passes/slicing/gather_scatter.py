"""Differentiable gather and scatter of the slices of a tensor along one axis."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ...errors import TransformError
from ...utils import is_eager
from .index_kernels import add_scaled, has_kernel, is_dense, select_preserving_format, select_scaled

_MIN_ALIAS_NUMEL = 2**15


class AxisLayout(NamedTuple):
    """The position of the indexed axis in a tensor.

    Attributes:
        axis: The axis of the tensor.
        fold: If the indexed axis was flattened with others, whether it is the "major" (outer) or "minor" (inner) one.
    """

    axis: int
    fold: Literal["major", "minor"] | None = None


class IndexSelection:
    """The indices that a subgraph runs on, and the scale of its output.

    Attributes:
        length: The full length of the indexed axis.
        index: The selected indices, without duplicates, or None for all of them.
        scale: A factor for the scattered slices: one number, or a tensor with an entry per selected index.
    """

    def __init__(self, length: int, index: Tensor | None, scale: Tensor | float = 1.0) -> None:
        self.length, self.index, self.scale = length, index, scale
        self.aliases: list[tuple[Tensor, int, Tensor]] = []  # gathered tensor, its version, its alias from `_Gather`

    @property
    def size(self) -> int:
        """The number of selected indices."""
        return self.length if self.index is None else self.index.shape[0]


def _unfold_axis(tensor: Tensor, layout: AxisLayout, length: int) -> tuple[Tensor, int]:
    """Returns a view in which the indexed axis is a separate axis, and the position of that axis."""
    if layout.fold is None:
        if tensor.shape[layout.axis] != length:
            raise TransformError(f"expected size {length} on axis {layout.axis}, got shape {tuple(tensor.shape)}")
        return tensor, layout.axis
    if layout.fold == "major":
        return tensor.unflatten(layout.axis, (length, -1)), layout.axis
    return tensor.unflatten(layout.axis, (-1, length)), layout.axis + 1


def _fold_axis(tensor: Tensor, layout: AxisLayout) -> Tensor:
    return tensor if layout.fold is None else tensor.flatten(layout.axis, layout.axis + 1)


def _gains_from_alias(tensor: Tensor, axis: int) -> bool:
    """Returns whether the two passes over memory that `_Gather` saves in backward outweigh its Python."""
    if tensor.is_cpu and is_eager(tensor) and tensor.numel() >= _MIN_ALIAS_NUMEL:
        return is_dense(tensor)
    return has_kernel(tensor, axis)


def gather_slices(tensor: Tensor, selection: IndexSelection, layout: AxisLayout) -> Tensor:
    """Returns the slices of `tensor` at `selection.index`, along the axis that `layout` describes."""
    if selection.index is None:
        return tensor
    unfolded, axis = _unfold_axis(tensor, layout, selection.length)
    index = selection.index.to(tensor.device)
    if not (tensor.requires_grad and torch.is_grad_enabled() and _gains_from_alias(unfolded, axis)):
        return _fold_axis(select_preserving_format(unfolded, axis, index), layout)
    gathered, alias = _Gather.apply(unfolded, index, axis)  # pyright: ignore[reportGeneralTypeIssues]
    selection.aliases.append((tensor, tensor._version, _fold_axis(alias, layout)))
    return _fold_axis(gathered, layout)


def _scale_slices(source: Tensor, selection: IndexSelection, layout: AxisLayout | None) -> Tensor:
    if not isinstance(selection.scale, Tensor):
        return source * selection.scale
    scale = selection.scale.to(source.dtype)
    if layout is None:
        return source * scale[0]
    unfolded, axis = _unfold_axis(source, layout, selection.size)
    return _fold_axis(unfolded * scale.view([-1 if dim == axis else 1 for dim in range(unfolded.ndim)]), layout)


def scatter_slices(source: Tensor, selection: IndexSelection, layout: AxisLayout | None) -> Tensor:
    """Returns a full-length tensor with the scaled `source` at `selection.index`, and zeros elsewhere.

    With `layout=None`, `source` counts as a single slice.
    """
    source = _scale_slices(source, selection, layout)
    if selection.index is None or layout is None:
        return source
    unfolded, axis = _unfold_axis(source, layout, selection.size)
    shape = [selection.length if dim == axis else size for dim, size in enumerate(unfolded.shape)]
    return _fold_axis(unfolded.new_zeros(shape).index_copy(axis, selection.index, unfolded), layout)


def scatter_add_slices(
    tensor: Tensor, source: Tensor, selection: IndexSelection, layout: AxisLayout | None, dtype: torch.dtype
) -> Tensor:
    """Returns `tensor + scatter_slices(source, selection, layout)`, of `dtype`, without the full-length temporary."""
    scale = selection.scale
    if isinstance(scale, Tensor):
        source, scale = _scale_slices(source, selection, layout), 1.0
    if selection.index is None or layout is None:
        return torch.add(tensor, source, alpha=scale)
    for original, version, alias in selection.aliases:
        tensor = alias if original is tensor and original._version == version else tensor
    tensor, axis = _unfold_axis(tensor.to(dtype), layout, selection.length)
    source = _unfold_axis(source, layout, selection.size)[0]
    if torch.compiler.is_compiling():
        return _fold_axis(tensor.index_add(axis, selection.index, source.to(dtype), alpha=scale), layout)
    return _fold_axis(_ScatterAdd.apply(tensor, source, selection.index, axis, scale), layout)  # pyright: ignore[reportArgumentType]


class _Gather(torch.autograd.Function):
    """`index_select` that also returns an alias of its input, so that one kernel sums the gradients of both."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, index: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(index)
        ctx.set_materialize_grads(False)
        ctx.axis, ctx.shape, ctx.stride = axis, tensor.shape, tensor.stride()
        return select_scaled(tensor, axis, index, 1.0, tensor.dtype), tensor

    @staticmethod
    def backward(ctx: Any, gathered_grad: Tensor | None, alias_grad: Tensor | None) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        if gathered_grad is None:
            return alias_grad, None, None
        (index,) = ctx.saved_tensors
        if alias_grad is None:
            alias_grad = gathered_grad.new_empty_strided(ctx.shape, ctx.stride).zero_()
        return add_scaled(alias_grad, ctx.axis, index, gathered_grad, 1.0), None, None


class _ScatterAdd(torch.autograd.Function):
    """`index_add` that doesn't save `source` for backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, source: Tensor, index: Tensor, axis: int, scale: float) -> Tensor:
        ctx.save_for_backward(index)
        ctx.axis, ctx.scale, ctx.dtype = axis, scale, source.dtype
        return add_scaled(tensor, axis, index, source, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        (index,) = ctx.saved_tensors
        return grad, select_scaled(grad, ctx.axis, index, ctx.scale, ctx.dtype), None, None, None
