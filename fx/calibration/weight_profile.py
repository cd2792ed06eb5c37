"""What a few float forward passes show about a model's weights: their order, their inputs and their residual adds."""

import graphlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .batches import Batch
from .weight_ops import WeightCall, WeightCallMode, WeightKey

_ADD_OPS = {"add", "add_", "__add__", "__radd__", "__iadd__"}
FIRST_TOKEN_OUTLIER_RATIO = 10.0


class WeightProfile(TorchFunctionMode):
    """Runs `batches` through `model`, and records how it uses the parameters in `names`.

    Attributes:
        order: The slices of those parameters, in the order of their first use.
        input_mean_squares: By parameter name, the mean square of each input channel.
        residual_sources: For a parameter whose op's output is added to a residual stream, a module that receives that
            stream as its input before the op runs.
    """

    def __init__(self, model: nn.Module, names: Sequence[str], batches: Sequence[Batch]) -> None:
        super().__init__()
        self.input_mean_squares: dict[str, Tensor] = {}
        self.residual_sources: dict[str, nn.Module] = {}
        self._parameters: Mapping[str, Tensor] = {name: model.get_parameter(name) for name in names}
        self._receivers = WeakIdKeyDictionary()  # for a tensor, the first module that received it, and when
        self._writers = WeakIdKeyDictionary()  # for a storage, the parameter whose op wrote it, and when
        sequences: list[dict[WeightKey, None]] = []
        with ExitStack() as stack:
            for module in model.modules():
                stack.enter_context(module.register_forward_pre_hook(self._record_receiver, with_kwargs=True))
            for self._batch in batches:
                self._keys: dict[WeightKey, None] = {}
                with self, WeightCallMode(self._parameters, self._record_call):
                    self._batch.call_model(model)
                sequences.append(self._keys)
        self.input_mean_squares = {name: total / len(batches) for name, total in self.input_mean_squares.items()}
        self.order = _merge_sequences(sequences)

    def _record_receiver(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if isinstance(tensor := next(iter((*args, *kwargs.values())), None), Tensor):
            self._receivers.setdefault(tensor, (module, len(self._keys)))

    def _record_call(self, call: WeightCall) -> Tensor:
        output = call.call_op({})
        if not call.is_view_of(self._parameters[call.name]):
            return output
        if call.groups is None and call.weight.tensor.ndim == 2 and call.key not in self._keys:
            self._writers[output.untyped_storage()] = call.name, len(self._keys), output.shape[-1]
        self._keys[call.key] = None
        tokens = self._batch.zero_padding(call.activation.tensor, call.channel_dim).movedim(call.channel_dim, -1)
        squares = tokens.float().square()
        # A decoder's first token can have activations that are orders of magnitude above all others.
        is_sequence = squares.ndim == 3 and squares.shape[1] > 1
        if is_sequence and squares[:, 0].mean() > FIRST_TOKEN_OUTLIER_RATIO * squares[:, 1:].mean():
            squares = squares[:, 1:]
        squares = squares.reshape(-1, squares.shape[-1])
        mean_squares = squares.sum(0) / squares.any(1).sum().clamp(min=1)
        previous = self.input_mean_squares.get(call.name, torch.zeros_like(mean_squares))
        if previous.shape == mean_squares.shape:
            self.input_mean_squares[call.name] = previous + mean_squares
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _ADD_OPS and [type(operand) for operand in args] == [Tensor, Tensor]:
            for branch, stream in (args, args[::-1]):
                writer, receiver = self._writers.get(branch.untyped_storage()), self._receivers.get(stream)
                if writer and receiver and branch.shape == stream.shape:
                    (name, written_at, channel_count), (module, received_at) = writer, receiver
                    if received_at <= written_at and branch.is_contiguous() and branch.shape[-1] == channel_count:
                        self.residual_sources[name] = module
        return func(*args, **kwargs or {})


def _merge_sequences(sequences: Sequence[Mapping[WeightKey, None]]) -> list[WeightKey]:
    """Returns an order that agrees with each sequence. They differ where tokens are routed to experts."""
    keys = list(dict.fromkeys(key for sequence in sequences for key in sequence))
    sorter = graphlib.TopologicalSorter(dict.fromkeys(keys, ()))
    for sequence in sequences:
        for previous, key in pairwise(sequence):
            sorter.add(key, previous)
    try:
        return list(sorter.static_order())
    except graphlib.CycleError:
        return keys
