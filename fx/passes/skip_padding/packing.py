"""Conversion between padded and packed tensors, as the rewritten graphs call it.

A padded tensor has the shape (batch, length, features) or (batch * length, features). Its packed form has the shape
(1, tokens, features) or (tokens, features). Each function returns its input unchanged if `selection` is None.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch_compat import maybe_mark_dynamic
from ...errors import TransformError
from ..slicing import IndexSelection

SKIPPED_GRADIENT_MESSAGE = (
    "skip_padding: a non-zero gradient arrived at a padded position, whose value was not computed. The loss, or an op "
    "that mixes tokens, reads padded positions. Mask them in the loss, pass the model `labels` that mark the positions "
    "that the loss reads, or remove skip_padding."
)
_FILLER_RANGE = 2.0**-10
# By accelerator: whether a skipped position has received a gradient. The next forward pass reads it with the mask.
PENDING_GRADIENT_FLAGS: dict[torch.device, Tensor] = {}


class TokenSelection:
    """The positions of a padded batch that are computed.

    Args:
        keep: A boolean tensor of shape (batch, length), True at those positions. Unless it is on the CPU, counting
            them synchronizes the device.
        device: The device of the model's inputs.
    """

    def __init__(self, keep: Tensor, device: torch.device) -> None:
        self.index = keep.flatten().nonzero().squeeze(1).to(device, non_blocking=True)
        self.is_skipped = (~keep).to(device, non_blocking=True)
        self.attention_groups: list[Any] | None = None  # cached by `attend_in_groups`
        if "torch._dynamo" in sys.modules:  # one compilation then serves every token count
            maybe_mark_dynamic(self.index, [0])


class SelectionState:
    """The selections of the model call whose forward or backward pass is running.

    Attributes:
        selections: For each tuple of stream names, one selection per distinct shape. None outside such a call.
        is_in_forward: Whether its forward pass is running.
    """

    def __init__(self) -> None:
        self.selections: dict[tuple[str, ...], list[TokenSelection]] | None = None
        self.is_in_forward = False

    def __reduce__(self) -> Any:
        return SelectionState, ()


def has_token_shape(tensor: Tensor, shape: Sequence[int]) -> bool:
    """Returns whether `tensor` is a padded tensor of a batch whose mask has `shape`."""
    if tensor.ndim == 3:
        return tensor.shape[0] == shape[0] and tensor.shape[1] == shape[1]
    return tensor.ndim == 2 and tensor.shape[0] == shape[0] * shape[1]


def find_selection(selections: Any, stream_names: tuple[str, ...], tensor: Tensor) -> TokenSelection | None:
    """Returns the entry of `SelectionState.selections` for the padded `tensor`, or None if it must stay padded."""
    for selection in selections.get(stream_names, ()) if selections else ():
        if has_token_shape(tensor, selection.is_skipped.shape):
            return selection
    return None


def find_sample_selection(
    selections: Any, stream_names: tuple[str, ...], tensor: Tensor, samples: IndexSelection
) -> TokenSelection | None:
    """Does as `find_selection` for a tensor that holds only `samples` of the batch, as in a stochastic residual."""
    if samples.index is None:
        return find_selection(selections, stream_names, tensor)
    if not selections or torch.compiler.is_compiling():  # counting these tokens would break the graph
        return None
    for selection in selections.get(stream_names, ()):
        batch_size, length = selection.is_skipped.shape
        if batch_size == samples.length and has_token_shape(tensor, (samples.size, length)):
            return TokenSelection(~selection.is_skipped[samples.index], selection.index.device)
    return None


def _pack_rows(tensor: Tensor, index: Tensor) -> Tensor:
    rows = tensor.flatten(0, -2).index_select(0, index)
    return rows.unsqueeze(0) if tensor.ndim == 3 else rows


def pack_tokens(tensor: Tensor, selection: TokenSelection | None) -> Tensor:
    """Returns the packed form of the padded `tensor`, which may be broadcast over the batch."""
    if selection is None:
        return tensor
    if tensor.ndim == 3 and not has_token_shape(tensor, selection.is_skipped.shape):
        tensor = tensor.expand(*selection.is_skipped.shape, -1)
    return _pack_rows(tensor, selection.index.to(tensor.device))


def create_filler(tensor: Tensor) -> Tensor:
    """Returns the features that stand for a skipped position of `tensor`.

    They are too small to change a quantization scale. At exact zeros, a loss such as a square would have no gradient,
    so that reading them would go unnoticed.
    """
    if not tensor.is_floating_point():
        return tensor.new_zeros(tensor.shape[-1])
    return torch.linspace(-_FILLER_RANGE, _FILLER_RANGE, tensor.shape[-1], dtype=tensor.dtype, device=tensor.device)


def unpack_tokens(tensor: Tensor, selection: TokenSelection | None) -> Tensor:
    """Returns the padded form of the packed `tensor`, with `create_filler` at the skipped positions.

    Its backward pass raises `TransformError` for a non-zero gradient at a skipped position.
    """
    if selection is None:
        return tensor
    return _Unpack.apply(tensor, selection.index.to(tensor.device), selection.is_skipped.to(tensor.device))  # pyright: ignore[reportReturnType]


def _get_padded_shape(tensor: Tensor, is_skipped: Tensor) -> tuple[int, ...]:
    return (*is_skipped.shape, tensor.shape[-1]) if tensor.ndim == 3 else (is_skipped.numel(), tensor.shape[-1])


def create_padded_like(tensor: Tensor, selection: TokenSelection | None) -> Tensor:
    """Returns a tensor without data that has the shape, dtype and device of the padded form of `tensor`."""
    return tensor if selection is None else tensor.new_empty(()).expand(_get_padded_shape(tensor, selection.is_skipped))


def create_packed_like(tensor: Tensor, selection: TokenSelection | None) -> Tensor:
    """Returns a tensor without data that has the shape, dtype and device of the packed form of `tensor`."""
    if selection is None:
        return tensor
    return tensor.new_empty(()).expand(*[1] * (tensor.ndim - 2), selection.index.shape[0], tensor.shape[-1])


def _pack_gradient(grad: Tensor, index: Tensor, is_skipped: Tensor) -> Tensor:
    # NaN compares False: after an overflow under a loss scaler, it also reaches masked positions.
    norms = torch.linalg.vector_norm(grad.detach(), dim=-1)
    has_skipped_gradient = ((norms > 0).flatten() & is_skipped.flatten()).any()
    if not grad.is_cpu:
        PENDING_GRADIENT_FLAGS[grad.device] = has_skipped_gradient | PENDING_GRADIENT_FLAGS.get(grad.device, False)
    elif has_skipped_gradient:
        raise TransformError(SKIPPED_GRADIENT_MESSAGE)
    return _pack_rows(grad, index)


# Compiled code calls the check as an opaque op.
_pack_gradient_op = torch.library.custom_op("composer_fx::pack_gradient", _pack_gradient, mutates_args=())
_pack_gradient_op.register_fake(lambda grad, index, is_skipped: _pack_rows(grad, index))


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, index: Tensor, is_skipped: Tensor) -> Tensor:
        ctx.save_for_backward(index, is_skipped)
        padded = tensor.new_empty(_get_padded_shape(tensor, is_skipped)).copy_(create_filler(tensor))
        padded.flatten(0, -2).index_copy_(0, index, tensor.flatten(0, -2))
        return padded

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        pack_gradient = _pack_gradient_op if torch.compiler.is_compiling() else _pack_gradient
        return pack_gradient(grad, *ctx.saved_tensors), None, None
