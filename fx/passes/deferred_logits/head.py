"""One call of an output head, and the description of logits in terms of its operands."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import TransformError

# Below the minimum, a matmul is bound by reading the weight. Above the maximum, it gets no faster.
_MIN_CHUNK_SIZE, _MAX_CPU_CHUNK_SIZE, _MAX_GPU_CHUNK_SIZE = 128, 256, 2048
_CHUNK_COUNT = 8


@dataclass
class HeadStatus:
    """What has happened to the logits of one head, for the report.

    Attributes:
        has_fused: Whether any call's logits reached a loss that ran in chunks.
        fallback_reason: Why all logits of the latest call were computed, or None if they weren't.
    """

    has_fused: bool = False
    fallback_reason: str | None = None


@dataclass(frozen=True)
class HeadOptions:
    """The settings of one head.

    Attributes:
        name: The name in error messages.
        chunk_size: The number of positions per chunk, or None to derive it from the batch and the device.
        copies_weight: Whether to copy the weight and the bias, because FSDP frees them after the forward pass.
        has_adjacent_loss: Whether the loss follows in the same graph, so that the weight can't change before it.
        status: Receives the outcome of each call.
    """

    name: str
    chunk_size: int | None = None
    copies_weight: bool = False
    has_adjacent_loss: bool = False
    status: HeadStatus = field(default_factory=HeadStatus)


def _compute_checksum(tensor: Tensor) -> Tensor:
    """Returns the sum of the bytes as 64-bit integers, which is the same for any order of summation."""
    tensor = tensor.detach()
    data = (tensor if tensor.is_contiguous() else tensor.t()).reshape(-1).view(torch.uint8)
    start = -data.storage_offset() % 8
    end = start + max(len(data) - start, 0) // 8 * 8
    remainder = torch.cat((data[:start], data[end:])).sum()
    return remainder + data[start:end].view(torch.int64).sum() if end > start else remainder


def _get_version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class HeadCall:
    """The operands of one call of a head, as new autograd nodes in the dtype of the matmul.

    Attributes:
        hidden: A copy of the input, with one row per position.
        node: The autograd node of the dense logits, if they require a gradient.
        is_fusable: False once dense logits exist, or a hook needs their gradient.
        cached_loss: The arguments and the result of the latest cross-entropy, which a metric may request again.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, options: HeadOptions
    ) -> None:
        self.options, self.is_fusable = options, True
        self.node: Any = None
        self.cached_loss: Any = None
        self._skips_next_check = options.has_adjacent_loss
        self._snapshots: list[tuple[Tensor, int, Tensor]] = []
        self.hidden = hidden.to(dtype, copy=True, memory_format=torch.contiguous_format).view(-1, weight.shape[1])
        self.weight = self._capture_parameter(weight, dtype)
        self.bias = None if bias is None else self._capture_parameter(bias, dtype)
        max_size = _MAX_CPU_CHUNK_SIZE if hidden.is_cpu else _MAX_GPU_CHUNK_SIZE
        self.chunk_size = options.chunk_size or min(max(len(self.hidden) // _CHUNK_COUNT, _MIN_CHUNK_SIZE), max_size)

    def _capture_parameter(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        if self.options.copies_weight or parameter.dtype != dtype:
            return parameter.to(dtype, copy=True)
        # A write through `.data`, as some optimizers do, doesn't change the version.
        self._snapshots.append((parameter.detach(), _get_version(parameter), _compute_checksum(parameter)))
        return parameter.view_as(parameter)

    def check_unchanged(self) -> None:
        """Raises `TransformError` if the weight or the bias has changed since the call."""
        is_skipped, self._skips_next_check = self._skips_next_check, False
        for tensor, version, checksum in self._snapshots:
            is_stale = _get_version(tensor) != version or tensor.untyped_storage().nbytes() == 0
            if is_stale or not (is_skipped or torch.equal(_compute_checksum(tensor), checksum)):
                raise TransformError(
                    f"the logits of {self.options.name} can't be computed, because its weights have changed since the "
                    "forward pass. fuse_linear_cross_entropy computes logits on demand: read them before the optimizer "
                    "step, or keep logits.clone()"
                )

    def copy_parameters(self) -> None:
        """Makes the logits independent of later changes to the weight and the bias."""
        if self._snapshots:
            self.check_unchanged()
            with torch.inference_mode(False), torch.enable_grad():
                self.weight, self.bias = self.weight.clone(), None if self.bias is None else self.bias.clone()
            self._snapshots = []

    def record_fallback(self, reason: str) -> None:
        """Makes later losses read the dense logits, and keeps the first `reason` for the report."""
        if self.is_fusable:
            self.is_fusable, self.options.status.fallback_reason = False, reason

    def is_source_of(self, logits: Tensor) -> bool:
        """Returns whether the gradient of `logits` reaches this call through built-in autograd nodes only."""
        pending = [logits.grad_fn]
        for node in pending:
            if node is not None and node is self.node:
                return True
            if node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction):
                pending += [source for source, _ in node.next_functions if source not in pending]
        return False


@dataclass(frozen=True, eq=False)
class RowOp:
    """An op that transforms each position's logits independently, such as a scaling or a cast.

    Attributes:
        function: Maps a matrix of logits and `operand` to a matrix of logits.
        operand: A scalar tensor or one value per class, if the op has such an argument.
        is_upcast: Whether the op only converts to float32.
    """

    function: Callable[[Tensor, Tensor | None], Tensor]
    operand: Tensor | None = None
    is_upcast: bool = False


def apply_row_ops(logits: Tensor, ops: Iterable[RowOp], operands: Iterable[Tensor | None]) -> Tensor:
    """Returns `logits` after `ops`, each with its entry of `operands`."""
    for op, operand in zip(ops, operands, strict=True):
        logits = op.function(logits, operand)
    return logits


@dataclass(frozen=True, eq=False)
class LogitRows:
    """The logits `ops(linear(head.hidden[indices]))`, of shape `(*indices.shape, class_count)`."""

    head: HeadCall
    indices: Tensor
    class_count: int
    dtype: torch.dtype
    ops: tuple[RowOp, ...] = ()

    def select_rows(self, positions: Tensor) -> "LogitRows":
        """Returns the rows at `positions`, which index the flattened leading dimensions."""
        return replace(self, indices=self.indices.reshape(-1)[positions])

    def compute_values(self, chunk: slice = slice(None)) -> Tensor:
        """Returns the rows in `chunk` as a matrix without a gradient. Call `head.check_unchanged` first."""
        head = self.head
        with torch.no_grad(), torch.autocast(head.hidden.device.type, enabled=False):
            logits = F.linear(head.hidden[self.indices.reshape(-1)[chunk]], head.weight, head.bias)
            return apply_row_ops(logits, self.ops, [op.operand for op in self.ops])
