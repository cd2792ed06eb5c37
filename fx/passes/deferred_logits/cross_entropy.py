"""`F.cross_entropy` and `F.nll_loss` over deferred logits, on the labelled positions only."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .chunking import compute_chunked_loss
from .head import LogitRows


@dataclass(frozen=True, eq=False)
class LossCall:
    """A call of `F.cross_entropy` or `F.nll_loss`. The fields after `function` are its arguments."""

    function: Any
    input: Tensor
    target: Tensor
    weight: Tensor | None = None
    size_average: bool | None = None
    ignore_index: int = -100
    reduce: bool | None = None
    reduction: str = "mean"
    label_smoothing: float = 0.0

    def get_unsupported_reason(self) -> str | None:
        """Returns why the call needs dense logits, or None. Invalid arguments get torch's own error that way."""
        if self.target.dtype != torch.int64:
            return f"the targets are {self.target.dtype}, not class indices"
        if self.input.ndim < 2 or self.target.shape != self.input.shape[:1] + self.input.shape[2:]:
            return f"the targets have shape {tuple(self.target.shape)}, the logits {tuple(self.input.shape)}"
        if self.target.device != self.input.device:
            return f"the targets are on {self.target.device}, the logits on {self.input.device}"
        if self.size_average is not None or self.reduce is not None or self.reduction not in ("mean", "sum", "none"):
            return "the reduction isn't given as 'mean', 'sum' or 'none'"
        if self.weight is not None and self.weight.requires_grad:
            return "the class weights require a gradient"
        return None


def compute_cross_entropy(call: LossCall, rows: LogitRows, requires_grad: bool) -> Tensor:
    """Returns the result of `call`, whose input, with the classes on the last axis, is `rows`."""
    all_targets = call.target.reshape(-1)
    positions = (all_targets != call.ignore_index).nonzero().squeeze(1)
    rows, targets = rows.select_rows(positions), all_targets[positions]
    dtype = rows.dtype
    if torch.is_autocast_enabled(targets.device.type):
        dtype = torch.promote_types(dtype, torch.float32)
    if rows.ops and rows.ops[-1].is_upcast:  # every chunk is upcast anyway
        rows = replace(rows, ops=rows.ops[:-1])
    result = _compute_or_reuse_losses(call, rows, targets, requires_grad)
    if call.reduction == "none":
        result = result.new_zeros(len(all_targets)).index_copy(0, positions, result).view(call.target.shape)
    elif call.reduction == "mean" and len(targets) == 0:
        result = result + math.nan  # as in torch, the gradients are zero
    elif call.reduction == "mean":
        result = result / (len(targets) if call.weight is None else call.weight[targets].sum(dtype=result.dtype))
    return result.to(dtype)


def _compute_or_reuse_losses(call: LossCall, rows: LogitRows, targets: Tensor, requires_grad: bool) -> Tensor:
    """Returns the loss per row, or their sum. A metric that repeats the training loss gets the cached sum."""
    head, is_summed = rows.head, call.reduction != "none"
    is_cacheable, key = is_summed and call.weight is None, (call.function, call.label_smoothing, rows.ops)
    if is_cacheable and not requires_grad and head.cached_loss is not None:
        cached_key, cached_indices, cached_targets, cached_sum = head.cached_loss
        if cached_key == key and torch.equal(cached_indices, rows.indices) and torch.equal(cached_targets, targets):
            return cached_sum.clone()
    options = {"label_smoothing": call.label_smoothing} if call.label_smoothing else {}
    function, ignore_index = call.function, call.ignore_index
    class_weights = None if call.weight is None else call.weight.clone()

    def compute_row_losses(logits: Tensor, chunk: slice) -> Tensor:
        weight = None if class_weights is None else class_weights.to(logits.dtype)
        return function(logits, targets[chunk], weight, ignore_index=ignore_index, reduction="none", **options)

    is_plain = is_cacheable and function is F.cross_entropy and not (options or rows.ops) and len(targets) > 0
    has_kernel = is_plain and hasattr(F, "linear_cross_entropy") and head.hidden.dtype == torch.float32
    kernel = partial(_run_torch_kernel, targets, ignore_index, head.chunk_size) if has_kernel else None
    result = compute_chunked_loss(
        rows, compute_row_losses, is_summed=is_summed, requires_grad=requires_grad, compute_sum=kernel
    )
    if is_cacheable:
        head.cached_loss = key, rows.indices, targets, result.detach().clone()
    return result


def _run_torch_kernel(
    targets: Tensor, ignore_index: int, chunk_size: int, tensors: Sequence[Any], needs_grad: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """Returns the summed loss and its gradients from `F.linear_cross_entropy`, which reuses one buffer for a chunk."""
    leaves: list[Any] = [
        None if tensor is None else tensor.detach().requires_grad_(is_needed)
        for tensor, is_needed in zip(tensors, needs_grad, strict=True)
    ]
    hidden, weight, bias = leaves
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=min(chunk_size, len(targets)), chunking_method=None)
    with torch.enable_grad(), torch.autocast(targets.device.type, enabled=False):
        total = F.linear_cross_entropy(
            hidden, weight, targets, linear_bias=bias, reduction="sum", ignore_index=ignore_index, options=options
        )
    inputs: Any = [leaf for leaf, is_needed in zip(leaves, needs_grad, strict=True) if is_needed]
    gradients = iter(torch.autograd.grad(total, inputs))
    return total.detach(), [next(gradients) if is_needed else None for is_needed in needs_grad]
