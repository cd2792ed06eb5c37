"""The token streams of a model call, and the positions of each that must be computed."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from ...adapters import is_pretrained_model
from ...errors import TransformError
from ...graph import get_forward_function
from .config import SkipPaddingConfig
from .packing import PENDING_GRADIENT_FLAGS, SKIPPED_GRADIENT_MESSAGE, TokenSelection

INPUT_STREAM, DECODER_STREAM = "input", "decoder"
IGNORE_INDEX = -100
LABEL_ARGUMENTS = ("labels", "shift_labels")
DECODER_MASK_ARGUMENT = "decoder_attention_mask"
DECODER_ARGUMENTS = (DECODER_MASK_ARGUMENT, "decoder_input_ids", "decoder_inputs_embeds", "decoder_position_ids")
Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class SidePolicy:
    """What a model allows for the padding on one side of the real tokens.

    Attributes:
        reason: Why this padding must be computed, or None if it may be skipped.
        keeps_edge: Whether the model reads the outermost position whatever the mask says, as a pooler does.
        is_predecessor_independent: Whether the position before a real token, which a shifted label reads, is
            independent of the other padded positions. It isn't if a fully masked query attends to all keys.
    """

    reason: str | None = None
    keeps_edge: bool = False
    is_predecessor_independent: bool = False


def find_sides(real: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the positions before the first and after the last real token. A row without real tokens has neither."""
    counts = real.cumsum(1)
    totals = counts[:, -1:]
    return (counts == 0) & (totals > 0), (counts == totals) & ~real & (totals > 0)


def shift_left(positions: Tensor) -> Tensor:
    """Returns the positions that directly precede `positions`."""
    return torch.cat([positions[:, 1:], torch.zeros_like(positions[:, :1])], 1)


def merge_by_shape(masks: list[Tensor]) -> list[Tensor]:
    """Returns the union of the masks of each shape, since a tensor's shape can't distinguish their streams."""
    shapes = dict.fromkeys(mask.shape for mask in masks)
    return [reduce(torch.logical_or, [mask for mask in masks if mask.shape == shape]) for shape in shapes]


class StreamReader:
    """Finds the masks and labels in the calls of one module.

    Attributes:
        left: The policy for padding before the real tokens.
        right: The policy for padding after them.
    """

    def __init__(self, module: nn.Module, config: SkipPaddingConfig) -> None:
        self.mask_argument, self.padding_value = config.mask_argument, config.padding_value
        parameters = inspect.signature(get_forward_function(module) or type(module).forward).parameters.values()
        self.parameter_names = [item.name for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD][1:]
        model_config = next((child.config for child in module.modules() if is_pretrained_model(child)), None)
        self.has_decoder = bool(getattr(model_config, "is_encoder_decoder", False))
        self.pad_token_id = getattr(model_config, "pad_token_id", None)
        self.left = self.right = SidePolicy("not checked yet")

    def get_arguments(self, call: Call) -> dict[str, Tensor]:
        """Returns the tensors of a call by name, including the items of a batch that is passed as one mapping."""
        args, kwargs = call
        named = dict(zip(self.parameter_names, args, strict=False)) | kwargs
        mappings = [*(value for value in (*args, *kwargs.values()) if isinstance(value, Mapping)), named]
        return {name: value for mapping in mappings for name, value in mapping.items() if isinstance(value, Tensor)}

    def replace_arguments(self, call: Call, replacements: dict[str, Tensor]) -> Call:
        """Returns a copy of `call` with other values for some of the results of `get_arguments`."""

        def replace_value(name: str | None, value: Any) -> Any:
            if isinstance(value, Mapping) and not replacements.keys().isdisjoint(value):
                mapping: Any = copy.copy(value)
                for key in replacements.keys() & value.keys():
                    mapping[key] = replacements[key]
                return mapping
            return replacements.get(name, value) if name else value

        names = dict(enumerate(self.parameter_names))
        args = tuple(replace_value(names.get(index), value) for index, value in enumerate(call[0]))
        return args, {name: replace_value(name, value) for name, value in call[1].items()}

    def find_real_tokens(self, arguments: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns for each stream a boolean tensor of shape (batch, length) that is True at its real tokens."""
        mask = arguments.get(self.mask_argument)
        if mask is None or mask.ndim != 2 or not mask.numel():
            return {}
        streams = {INPUT_STREAM: mask != self.padding_value}
        if self.has_decoder:
            decoder_mask, inputs = arguments.get(DECODER_MASK_ARGUMENT), arguments.get("decoder_input_ids")
            masks = find_labelled(arguments) + ([] if decoder_mask is None else [decoder_mask != 0])
            masks = merge_by_shape([mask.to(streams[INPUT_STREAM].device) for mask in masks if mask.ndim == 2])
            if len(masks) == 1 and (inputs is None or inputs.shape == masks[0].shape):
                streams[DECODER_STREAM] = ~find_sides(masks[0])[1]  # a causal decoder reads all earlier positions
            else:
                shape = streams[INPUT_STREAM].shape if inputs is None else inputs.shape
                streams[DECODER_STREAM] = streams[INPUT_STREAM].new_ones(shape)
        return streams

    def _find_needed_positions(self, real: Tensor, labelled: Tensor | None) -> Tensor:
        """Returns the positions to compute. Without labels, the loss may read any real token or its predecessor."""
        left, right = find_sides(real)
        skipped = torch.zeros_like(real)
        for side, policy, edge in ((left, self.left, 0), (right, self.right, -1)):
            if policy.reason is None:
                skipped |= side
                if policy.keeps_edge:
                    skipped[:, edge] &= ~side[:, edge]
        if not (self.left.reason or self.right.reason or self.left.keeps_edge or self.right.keeps_edge):
            skipped = ~real & real.any(1, keepdim=True)  # also padding between real tokens
        predecessors = shift_left(real if labelled is None else labelled) & ~real
        # A padded position that the loss reads may attend to the other ones, so its whole row is computed.
        row_readers = torch.zeros_like(real) if labelled is None else labelled & ~real
        if not self.left.is_predecessor_independent:
            row_readers |= predecessors
        if self.left.keeps_edge:
            predecessors |= shift_left(real)
        return ~skipped | predecessors | row_readers.any(1, keepdim=True)

    def select_tokens(
        self, call: Call, groups: set[tuple[str, ...]]
    ) -> tuple[dict[tuple[str, ...], list[TokenSelection]], int, int]:
        """Returns `SelectionState.selections` for these groups of streams, and the skipped and all position counts.

        Raises:
            TransformError: If an earlier backward pass on an accelerator gave a skipped position a gradient.
        """
        arguments = self.get_arguments(call)
        streams = self.find_real_tokens(arguments)
        if not streams or streams[INPUT_STREAM].is_meta:
            return {}, 0, 0
        real = streams[INPUT_STREAM]
        if real.is_cpu and all(mask.all() for mask in streams.values()) and not PENDING_GRADIENT_FLAGS:
            return {}, 0, sum(mask.numel() for mask in streams.values())
        labelled = [mask.to(real.device) for mask in find_labelled(arguments) if mask.shape == real.shape]
        if self.has_decoder or (not labelled and "labels" in arguments):  # the labels aren't those of these tokens
            labelled = [torch.zeros_like(real)]
        streams[INPUT_STREAM] = self._find_needed_positions(real, merge_by_shape(labelled)[0] if labelled else None)
        if DECODER_STREAM in streams and (self.right.reason or self.right.keeps_edge):
            streams[DECODER_STREAM] = torch.ones_like(streams[DECODER_STREAM])
        streams = _copy_to_host(streams)
        selections, stream_masks = {}, {}
        for group in sorted(groups, key=len):
            masks = merge_by_shape([streams[name] for name in group if name in streams])
            selections[group] = [TokenSelection(mask, real.device) for mask in masks if not mask.all()]
            stream_masks |= {
                name: mask for name in streams for mask in masks if name in group and mask.shape == streams[name].shape
            }
        skipped_count = sum(int((~mask).sum()) for mask in stream_masks.values())
        return selections, skipped_count, sum(mask.numel() for mask in streams.values())


def find_labelled(arguments: dict[str, Tensor]) -> list[Tensor]:
    """Returns, for each argument that holds labels, where it has one."""
    return [arguments[name] != IGNORE_INDEX for name in LABEL_ARGUMENTS if name in arguments]


def _copy_to_host(masks: dict[str, Tensor]) -> dict[str, Tensor]:
    """Reads the masks and the pending gradient flags with one device synchronization."""
    device = masks[INPUT_STREAM].device
    flags = [PENDING_GRADIENT_FLAGS.pop(key).to(device) for key in list(PENDING_GRADIENT_FLAGS)]
    tensors = [*masks.values(), *flags]
    parts = torch.cat([tensor.flatten() for tensor in tensors]).cpu().split([tensor.numel() for tensor in tensors])
    if any(parts[len(masks) :]):
        raise TransformError(SKIPPED_GRADIENT_MESSAGE)
    return {name: part.view(mask.shape) for (name, mask), part in zip(masks.items(), parts, strict=False)}
