"""Checking whether a model's outputs at real tokens depend on its activations at padded positions.

The model runs on a padded variant of a few samples of its first batch, with and without overwriting every module's
output at the padded positions. The number of runs doesn't depend on the data, because each one communicates under FSDP.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..._torch_compat import tree_leaves
from ...adapters import is_pretrained_model
from ...errors import is_transient_error
from .packing import create_filler, has_token_shape
from .streams import (
    DECODER_ARGUMENTS,
    DECODER_MASK_ARGUMENT,
    DECODER_STREAM,
    IGNORE_INDEX,
    INPUT_STREAM,
    LABEL_ARGUMENTS,
    Call,
    SidePolicy,
    StreamReader,
    find_labelled,
    find_sides,
    merge_by_shape,
    shift_left,
)

Side = Literal["left", "right"]
_PAD_COUNT = 3  # the outermost position, the one beside a real token, and one between them
_NOISE_SCALE = 4.0


class DependenceChecker:
    """Runs the check for the module at which a dry run starts.

    Attributes:
        streams_by_path: For each module, the streams whose shape its outputs have. None stands for any other shape.
        inner_models: By path, the transformers models that receive the same mask. A training loop may call one itself.
    """

    def __init__(self, dry_run: Any, reader: StreamReader) -> None:
        self.dry_run, self.reader = dry_run, reader
        self.call: Call = dry_run.args, dry_run.kwargs
        self.streams = reader.find_real_tokens(arguments := reader.get_arguments(self.call))
        if len({mask.shape for mask in self.streams.values()}) < len(self.streams):
            # With a shorter target, a module's output shape tells its stream.
            shape, names = self.streams[INPUT_STREAM].shape, (*LABEL_ARGUMENTS, *DECODER_ARGUMENTS)
            targets = {name: value for name, value in arguments.items() if name in names and value.shape[:2] == shape}
            if shape[1] > 1:
                shortened = {name: value[:, :-1].contiguous() for name, value in targets.items()}
                self.call = reader.replace_arguments(self.call, shortened)
                self.streams = reader.find_real_tokens(reader.get_arguments(self.call))
        self.streams_by_path: dict[str, set[str | None]] = defaultdict(set)
        self.generator = torch.Generator().manual_seed(0)
        self.inner_models: dict[str, nn.Module] = {}

    def check_side(self, side: Side) -> SidePolicy:
        """Returns what the model allows for padding on `side`."""
        policy = SidePolicy()
        for is_subset in (True, False):  # a model may need its whole batch
            try:
                call = self._create_padded_call(side)
                return self._compare_runs(side, self._select_samples(call) if is_subset else call)
            except Exception as error:
                if is_transient_error(error):
                    raise
                policy = SidePolicy(f"the model raises {type(error).__name__} when it is checked with {side} padding")
        return policy

    def _select_samples(self, call: Call) -> Call:
        """Returns `call` with its longest, most padded and most labelled samples, if all its tensors are batched."""
        arguments, batch_size = self.reader.get_arguments(call), len(self.streams[INPUT_STREAM])
        batched = {name: value for name, value in arguments.items() if value.ndim}
        if any(value.is_meta or len(value) != batch_size for value in batched.values()):
            return call
        masks = [*self.reader.find_real_tokens(arguments).values(), *find_labelled(arguments)]
        masks += find_sides(masks[0])
        rows = sorted({int(mask.sum(1).argmax()) for mask in masks if mask.ndim == 2})
        if len(rows) == 1 < batch_size:  # padding may reach another sample
            rows.append((rows[0] + 1) % batch_size)
        selected = {name: value[rows] for name, value in batched.items()}
        for name in selected.keys() & LABEL_ARGUMENTS:
            if selected[name].ndim == 1:  # it may index the batch, and a GPU can't recover from an invalid index
                selected[name] = selected[name].clamp(max=len(rows) - 1)
        return self.reader.replace_arguments(call, selected)

    def _compare_runs(self, side: Side, call: Call) -> SidePolicy:
        streams = self.reader.find_real_tokens(self.reader.get_arguments(call))
        if side == "left":  # a decoder skips right padding only
            streams = {name: mask if name == INPUT_STREAM else torch.ones_like(mask) for name, mask in streams.items()}
        real = merge_by_shape(list(streams.values()))
        padded = [find_sides(mask)[side == "right"] for mask in real]
        predecessors = [positions & shift_left(mask) for positions, mask in zip(padded, real, strict=True)]
        inner = [positions & ~excluded for positions, excluded in zip(padded, predecessors, strict=True)]
        for positions in inner:
            positions[:, 0 if side == "left" else -1] = False
        expected = self._run_model(call, [], create_filler)
        noisy, filled = self._run_model(call, inner, self._sample_noise), self._run_model(call, padded, create_filler)
        if not inner[0].any():
            return SidePolicy(f"no sequence of the first batch has the {_PAD_COUNT + 1} tokens that the check needs")
        if not expected:
            return SidePolicy("the model returns no tensor that the check can compare")
        if not _are_outputs_close(noisy, expected, real):
            return SidePolicy(f"the model's loss or its outputs at real tokens depend on {side} padding")
        if any(new.isnan().sum() > old.isnan().sum() for new, old in zip(filled, expected, strict=True)):
            return SidePolicy(f"the model returns NaN if {side} padding is skipped")
        return SidePolicy(
            keeps_edge=not _are_outputs_close(filled, expected, real),
            is_predecessor_independent=_are_outputs_close(noisy, expected, predecessors),
        )

    def _create_padded_call(self, side: Side) -> Call:
        """Returns the first call with padding on `side`, and without labels that read a padded position."""
        reader, arguments = self.reader, self.reader.get_arguments(self.call)
        real = _pad_side(self.streams[INPUT_STREAM], side)
        added = self.streams[INPUT_STREAM] & ~real
        replacements = {reader.mask_argument: arguments[reader.mask_argument].masked_fill(added, reader.padding_value)}
        token_ids = arguments.get("input_ids")
        pad_token_id: Any = reader.pad_token_id
        has_pad_token = isinstance(pad_token_id, int) and pad_token_id >= 0
        if side == "right" and has_pad_token and token_ids is not None and token_ids.shape == real.shape:
            # A sequence classifier finds the last real token by its id.
            replacements.setdefault("input_ids", token_ids.masked_fill(added, pad_token_id))
        ignored = ~real | ~real.roll(1, 1)
        if DECODER_STREAM in self.streams:
            ignored = ~_pad_side(self.streams[DECODER_STREAM], "right")
        for name, value in (*((name, IGNORE_INDEX) for name in LABEL_ARGUMENTS), (DECODER_MASK_ARGUMENT, 0)):
            if name in arguments and arguments[name].shape == ignored.shape:
                replacements[name] = arguments[name].masked_fill(ignored.to(arguments[name].device), value)
        return reader.replace_arguments(self.call, replacements)

    def _sample_noise(self, tensor: Tensor) -> Tensor:
        return (torch.randn(tensor.shape[-1], generator=self.generator, device="cpu") * _NOISE_SCALE).to(tensor)

    def _run_model(
        self, call: Call, positions: list[Tensor], create_values: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """Returns the model's outputs when the outputs of its modules are overwritten at `positions`."""
        results = []
        arguments = self.reader.get_arguments(call)
        model_mask, streams = arguments[self.reader.mask_argument], self.reader.find_real_tokens(arguments)

        def overwrite_positions(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(overwrite_positions, value))
            for mask in positions if isinstance(value, Tensor) and value.is_floating_point() else ():
                if has_token_shape(value, mask.shape):
                    return torch.where(mask.to(value.device).view(*value.shape[:-1], 1), create_values(value), value)
            return value

        def visit_module(guarded: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            mask = kwargs.get(self.reader.mask_argument)
            if is_pretrained_model(guarded.ref.module) and _is_same_mask(mask, model_mask):
                self.inner_models[guarded.path] = guarded.ref.module
            output = forward(*args, **kwargs)
            results[:] = [output]  # the outermost call returns last
            first = output[0] if type(output) is tuple and output else output
            if isinstance(first, Tensor):
                names = [name for name, mask in streams.items() if has_token_shape(first, mask.shape)]
                self.streams_by_path[guarded.path].update(names or [None])
            return overwrite_positions(output)

        self.dry_run.visit_modules(visit_module, *call)  # it restores the RNG states, so every run has the same dropout
        leaves = tree_leaves([vars(leaf) if is_dataclass(leaf) else leaf for leaf in tree_leaves(results)])
        # Tensors of higher rank are attention maps and KV caches.
        return [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim <= 3]


def _is_same_mask(value: Any, mask: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == mask.shape and bool((value.to(mask.device) == mask).all())


def _pad_side(real: Tensor, side: Side) -> Tensor:
    """Returns `real` if it has enough padding on `side`, and otherwise turns its outermost tokens into padding."""
    if find_sides(real)[side == "right"].sum(1).max() >= _PAD_COUNT:
        return real
    counts, totals = real.cumsum(1), real.sum(1, keepdim=True)
    is_outer = counts <= _PAD_COUNT if side == "left" else counts > totals - _PAD_COUNT
    return real & ~(is_outer & (totals > _PAD_COUNT))


def _are_outputs_close(actual: list[Tensor], expected: list[Tensor], masks: list[Tensor]) -> bool:
    """Compares tensors that have a value per position at `masks`, and other tensors as a whole."""
    for new, old in zip(actual, expected, strict=True):
        for mask in masks:
            if has_token_shape(old, mask.shape) or old.shape == mask.shape:
                new, old = (tensor.reshape(mask.numel(), -1)[mask.flatten().to(old.device)] for tensor in (new, old))
                break
        if old.is_meta or torch.equal(new, old):
            continue
        # Only a change of routing in a mixture of experts changes the rounding between the runs.
        tolerance = 2e-2 if old.dtype.itemsize <= 2 or torch.is_autocast_enabled(old.device.type) else 2e-5
        scale = float(old.float().nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(new.float(), old.float(), 0, tolerance * scale, equal_nan=True):
            return False
    return True
