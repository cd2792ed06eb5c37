"""The ATen ops that deferred logits record instead of running."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .head import LogitRows, RowOp

aten = torch.ops.aten
_POINTWISE_OPS = {aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.tanh, aten.sigmoid, aten.clamp}
IN_PLACE_OPS = {aten.add_: aten.add, aten.sub_: aten.sub, aten.mul_: aten.mul, aten.div_: aten.div}
IN_PLACE_OPS |= {aten.tanh_: aten.tanh, aten.clamp_: aten.clamp}


def _is_row_operand(operand: Tensor, rows: LogitRows) -> bool:
    """Returns whether `operand` is a scalar or has one value per class, and broadcasts to the shape of `rows`."""
    is_plain = type(operand) in (Tensor, torch.nn.Parameter) and operand.ndim <= rows.indices.ndim + 1
    return is_plain and (operand.numel() == 1 or operand.numel() == operand.shape[-1] == rows.class_count)


def _append_op(rows: LogitRows, op: RowOp) -> LogitRows:
    result = op.function(rows.head.hidden.new_empty((0, rows.class_count), dtype=rows.dtype), op.operand)
    return replace(rows, ops=(*rows.ops, op), dtype=result.dtype, class_count=result.shape[1])


def slice_classes(rows: LogitRows, start: int, end: int) -> LogitRows:
    """Returns the logits of the classes from `start` up to `end`, as for a padded vocabulary."""
    return _append_op(rows, RowOp(lambda logits, _: logits[:, start:end]))


def record_op(rows: LogitRows, index: int, func: Any, args: Any, kwargs: Any) -> LogitRows | None:
    """Describes the result of `func(*args, **kwargs)`, where `args[index]` is `rows`.

    Returns:
        None if the op needs the values.
    """
    packet, class_dims = func.overloadpacket, (-1, rows.indices.ndim)
    if packet in _POINTWISE_OPS:
        return _record_pointwise_op(rows, index, func, args, kwargs)
    if index != 0 or kwargs.get("memory_format") not in (None, torch.contiguous_format, torch.preserve_format):
        return None
    if func is aten.clone.default:
        return rows
    if func is aten._to_copy.default:
        dtype, device = kwargs.get("dtype") or rows.dtype, rows.indices.device
        if not dtype.is_floating_point or kwargs.get("device", device) != device or kwargs.get("pin_memory"):
            return None
        is_upcast = dtype == torch.float32 and rows.dtype.itemsize <= 4
        return _append_op(rows, RowOp(lambda logits, _: logits.to(dtype), is_upcast=is_upcast))
    if func is aten._log_softmax.default and args[1] in class_dims:
        dtype = torch.float32 if args[2] else None
        return _append_op(rows, RowOp(lambda logits, _: logits.log_softmax(1, dtype=dtype)))
    if func is aten.index_select.default and args[1] not in class_dims:
        return replace(rows, indices=rows.indices.index_select(args[1] % (rows.indices.ndim + 1), args[2]))
    if func is aten.index.Tensor:
        masks = [item for item in args[1] if item is not None and item.dtype in (torch.bool, torch.uint8)]
        if len(args[1]) + sum(mask.ndim - 1 for mask in masks) <= rows.indices.ndim:
            return replace(rows, indices=func(rows.indices, args[1]))
    return None


def _record_pointwise_op(rows: LogitRows, index: int, func: Any, args: Any, kwargs: Any) -> LogitRows | None:
    operand_indices = [i for i, arg in enumerate(args) if i != index and isinstance(arg, Tensor)]
    operand = args[operand_indices[0]] if operand_indices else None
    if len(operand_indices) > 1 or "out" in kwargs or (operand is not None and not _is_row_operand(operand, rows)):
        return None
    constants = [None if isinstance(arg, Tensor) else arg for arg in args]

    def apply_op(logits: Tensor, value: Tensor | None) -> Tensor:
        arguments: list[Any] = list(constants)
        arguments[index] = logits
        if value is not None:
            arguments[operand_indices[0]] = value.reshape(-1) if value.ndim else value
        return func(*arguments, **kwargs)

    return _append_op(rows, RowOp(apply_op, operand))
