"""A loss per position over deferred logits, and its gradients, computed one chunk of positions at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .head import LogitRows, RowOp, apply_row_ops

RowLoss = Callable[[Tensor, slice], Tensor]
"""Maps the logits of a chunk, in float32 or wider, and the chunk's slice to one loss per row."""

_CLASS_TILE_SIZE = 8192


@dataclass(frozen=True)
class _ChunkedLoss:
    """The methods take the tensors `(hidden, weight, bias, *operands)`, of which all but two may be None."""

    ops: tuple[RowOp, ...]
    row_loss: RowLoss
    chunk_size: int

    def compute_row_losses(self, logits: Tensor, operands: Sequence[Any], chunk: slice) -> Tensor:
        logits = apply_row_ops(logits, self.ops, operands)
        return self.row_loss(logits.to(torch.promote_types(logits.dtype, torch.float32)), chunk)

    def get_chunks(self, row_count: int) -> list[slice]:
        """Returns chunks of nearly equal size, and one empty chunk if `row_count` is 0."""
        chunk_count = max(-(-row_count // self.chunk_size), 1)
        return [slice(row_count * i // chunk_count, row_count * (i + 1) // chunk_count) for i in range(chunk_count)]

    def compute_losses(self, tensors: Sequence[Any]) -> Tensor:
        hidden, weight, bias, *operands = tensors
        chunks = self.get_chunks(len(hidden))
        with torch.autocast(hidden.device.type, enabled=False):
            return torch.cat([self.compute_row_losses(F.linear(hidden[c], weight, bias), operands, c) for c in chunks])

    def compute_gradients(
        self, tensors: Sequence[Any], needs_grad: Sequence[bool], grad_losses: Tensor | None
    ) -> tuple[Tensor, list[Any]]:
        """Returns the losses, and the gradients of their sum weighted by `grad_losses`, in float32 or wider."""
        hidden, weight, bias, *operands = [None if tensor is None else tensor.detach() for tensor in tensors]
        assert hidden is not None and weight is not None
        gradients = [
            torch.zeros_like(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)) if is_needed else None
            for tensor, is_needed in zip(tensors, needs_grad, strict=True)
        ]
        grad_hidden, grad_weight, grad_bias, *grad_operands = gradients
        trainable = [
            (operand.requires_grad_(), total)
            for operand, total in zip(operands, grad_operands, strict=True)
            if operand is not None and total is not None
        ]
        losses = []
        # The hooks keep activation checkpointing and offloading away from the short-lived graphs of the chunks.
        saves_directly = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with torch.autocast(hidden.device.type, enabled=False), saves_directly:
            for chunk in self.get_chunks(len(hidden)):
                with torch.enable_grad():
                    logits = F.linear(hidden[chunk], weight, bias).requires_grad_()
                    chunk_losses = self.compute_row_losses(logits, operands, chunk)
                grad_chunk = torch.ones_like(chunk_losses) if grad_losses is None else grad_losses[chunk]
                inputs = [logits, *(operand for operand, _ in trainable)]
                grad_logits, *operand_gradients = torch.autograd.grad(chunk_losses, inputs, grad_chunk)
                losses.append(chunk_losses.detach())
                for (_, total), gradient in zip(trainable, operand_gradients, strict=True):
                    total += gradient
                if grad_hidden is not None:
                    grad_hidden[chunk] = grad_logits @ weight
                if grad_weight is not None:
                    _accumulate_product(grad_weight, grad_logits.T, hidden[chunk])
                if grad_bias is not None:
                    grad_bias += grad_logits.sum(0, dtype=grad_bias.dtype)
                del logits, inputs, chunk_losses, grad_logits
        return torch.cat(losses), gradients


def _accumulate_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to `total`, which may have a wider dtype, without a temporary of its size."""
    if total.dtype == left.dtype:
        torch.addmm(total, left, right, out=total)
        return
    for total_tile, left_tile in zip(total.split(_CLASS_TILE_SIZE), left.split(_CLASS_TILE_SIZE), strict=True):
        total_tile += left_tile @ right


class _ChunkedLossFunction(torch.autograd.Function):
    """For a sum, the forward pass computes the gradients too, so that no logit is computed twice."""

    @staticmethod
    def forward(ctx: Any, loss: _ChunkedLoss, is_summed: bool, compute_sum: Any, *tensors: Any) -> Tensor:
        ctx.loss, ctx.gradients = loss, None
        ctx.save_for_backward(*tensors)
        # Gradients in float16 underflow without the loss scale, which only the backward pass receives.
        if not is_summed or tensors[0].dtype == torch.float16:
            losses = loss.compute_losses(tensors)
        elif compute_sum is not None:
            losses, ctx.gradients = compute_sum(tensors, ctx.needs_input_grad[3:])
        else:
            losses, ctx.gradients = loss.compute_gradients(tensors, ctx.needs_input_grad[3:], None)
        return losses.sum() if is_summed else losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        gradients, ctx.gradients, needs_grad = ctx.gradients, None, ctx.needs_input_grad[3:]
        if gradients is not None and not torch.is_grad_enabled():
            return None, None, None, *(None if gradient is None else gradient.mul_(grad) for gradient in gradients)
        tensors = ctx.saved_tensors
        grad = grad.expand(len(tensors[0]))
        if not torch.is_grad_enabled():
            return None, None, None, *ctx.loss.compute_gradients(tensors, needs_grad, grad)[1]
        # With create_graph=True, autograd must keep every chunk. Aliases make the derivatives partial ones.
        tensors = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        inputs: Any = [tensor for tensor, is_needed in zip(tensors, needs_grad, strict=True) if is_needed]
        results = iter(torch.autograd.grad(ctx.loss.compute_losses(tensors), inputs, grad, create_graph=True))
        return None, None, None, *(next(results) if is_needed else None for is_needed in needs_grad)


def compute_chunked_loss(
    rows: LogitRows, row_loss: RowLoss, *, is_summed: bool, requires_grad: bool, compute_sum: Any = None
) -> Tensor:
    """Computes a loss of `rows`, and holds only one chunk of their logits at a time.

    Args:
        rows: The logits, with one leading dimension.
        row_loss: The loss of a chunk.
        is_summed: Whether to return the sum of the losses, instead of one per row.
        requires_grad: Whether the result has a gradient.
        compute_sum: An optional kernel for the sum. It maps `(hidden, weight, bias)` and a flag for each, which says
            whether it needs a gradient, to the sum and the list of the gradients.

    Returns:
        The losses or their sum, in float32 or wider.

    Raises:
        TransformError: If the head has changed since its forward pass.
    """
    head = rows.head
    head.check_unchanged()
    head.options.status.has_fused = True
    loss = _ChunkedLoss(rows.ops, row_loss, head.chunk_size)
    with torch.set_grad_enabled(requires_grad):
        tensors = head.hidden.index_select(0, rows.indices), head.weight, head.bias, *(op.operand for op in rows.ops)
        if requires_grad:
            return _ChunkedLossFunction.apply(loss, is_summed, compute_sum, *tensors)  # pyright: ignore
        losses = loss.compute_losses(tensors)
    return losses.sum() if is_summed else losses
