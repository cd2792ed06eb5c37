"""Calibration batches, with the positions of their padding."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_compat import tree_map_only
from ..runtime import capture, to_call_arguments
from ..utils import ActivityContext

_ACTIVE_BATCH: ActivityContext["Batch"] = ActivityContext()


class Batch:
    """The arguments of one model call, on the model's device.

    Args:
        batch: A dict of keyword arguments, a tuple of positional ones, or a single tensor.
        model: The model that takes it.
    """

    def __init__(self, batch: Any, model: nn.Module) -> None:
        self.device = device = next(model.parameters()).device
        batch = tree_map_only(Tensor, lambda tensor: tensor.to(device), _to_plain_batch(batch))
        self._inputs = batch
        self.args, self.kwargs = to_call_arguments(batch, model)
        parameter_names = list(inspect.signature(type(model).forward).parameters)[1:]
        named = dict(zip(parameter_names, self.args, strict=False)) | self.kwargs
        named = next((value for value in named.values() if isinstance(value, dict)), {}) | named  # a ComposerModel's
        masks = [named.get(name) for name in ("attention_mask", "decoder_attention_mask")]
        self._masks = [mask != 0 for mask in masks if isinstance(mask, Tensor) and mask.ndim == 2]

    def call_model(self, model: nn.Module) -> Any:
        """Returns the model's output."""
        with _ACTIVE_BATCH(self):
            return model(*self.args, **self.kwargs)

    def capture_model(self, model: nn.Module) -> None:
        """Traces and transforms `model` for this call."""
        capture(model, self._inputs)

    def zero_padding(self, tensor: Tensor, channel_dim: int = -1) -> Tensor:
        """Returns `tensor` with zeros at the padded positions, if its other dimensions match an attention mask."""
        if tensor.ndim < 2:
            return tensor
        tokens = tensor.movedim(channel_dim, -1)
        for mask in self._masks:
            for candidate in (mask, mask.flatten(), mask.T):
                if tokens.shape[:-1] == candidate.shape:
                    return torch.where(candidate[..., None], tokens, 0).movedim(-1, channel_dim)
        return tensor


def zero_input_padding(_module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook that zeroes the padded tokens of the first input, before a router hides their positions."""
    batch = _ACTIVE_BATCH.get_active()
    return (batch.zero_padding(args[0]), *args[1:]) if batch and args and isinstance(args[0], Tensor) else args


def _to_plain_batch(batch: Any) -> Any:
    """Converts mappings such as transformers' BatchEncoding to dicts, whose tensors pytree finds."""
    if type(batch) in (tuple, list):
        return type(batch)(map(_to_plain_batch, batch))
    return dict(batch) if isinstance(batch, Mapping) else batch


def prepare_batches(batches: Iterable[Any], model: nn.Module) -> list[Batch]:
    """Returns `batches` as calls of `model`.

    Raises:
        TypeError: If `batches` is a single batch.
        ValueError: If it is empty.
    """
    if isinstance(batches, Mapping | Tensor):
        raise TypeError(f"`batches` must be an iterable of batches, not one {type(batches).__name__}: pass [batch]")
    if not (prepared := [Batch(batch, model) for batch in batches]):
        raise ValueError("`batches` is empty: calibration needs at least one batch")
    return prepared
