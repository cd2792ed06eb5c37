"""The signature of a causal language model whose past keys and values are inputs, with Optimum's names."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...adapters import is_pretrained_model
from ...errors import TransformError
from ..errors import ExportError, format_root_cause
from ..signature import FlatModel, get_input_ids

_BATCH_SIZE, _PAST_LENGTH, _LENGTH = 2, 4, 3  # of the example; torch.export would specialize a size of 0 or 1
_STATE_NAMES = ("key", "value")


class CachedFlatModel(FlatModel):
    """A `FlatModel` for one decoding step.

    The inputs are `input_ids`, `attention_mask`, `position_ids` if the model takes them, and `past_key_values.N.key`
    and `.value` for each layer. The outputs are `logits`, and `present.N.key` and `.value`.

    Attributes:
        token_input_count: The number of inputs before the first key.
        dynamic_axes: The names of the dynamic axes of each input.
    """

    def __init__(self, model: nn.Module, example_inputs: Any, default_values: Mapping[str, Any] | None = None) -> None:
        if default_values:
            raise ExportError("kv_cache=True defines the inputs, so it can't be combined with default_values")
        language_model: Any = next(filter(is_pretrained_model, model.modules()), None)
        if language_model is None or not language_model.can_generate() or language_model.config.is_encoder_decoder:
            raise ExportError(f"kv_cache=True needs a decoder-only transformers model, not {type(model).__name__}")
        example_ids = get_input_ids(example_inputs).flatten()
        indices = torch.arange(_BATCH_SIZE * (_PAST_LENGTH + _LENGTH)) % len(example_ids)
        past_ids, input_ids = example_ids[indices].reshape(_BATCH_SIZE, -1).split([_PAST_LENGTH, _LENGTH], 1)
        inputs = {"input_ids": input_ids, "attention_mask": input_ids.new_ones(_BATCH_SIZE, _PAST_LENGTH + _LENGTH)}
        parameter_names = inspect.signature(language_model.forward).parameters
        if "position_ids" in parameter_names:
            inputs["position_ids"] = torch.arange(_LENGTH).repeat(_BATCH_SIZE, 1) + _PAST_LENGTH
        super().__init__(model, inputs)
        self._cache_keyword = "cache" if "cache" in parameter_names else "past_key_values"  # transformers renamed it
        states = self._compute_example_states(past_ids)
        suffixes = [f"{index // 2}.{_STATE_NAMES[index % 2]}" for index in range(len(states))]
        examples = [*self.get_example_tensors(), *states]
        self.get_example_tensors = lambda: [tensor.clone() for tensor in examples]
        self.token_input_count = len(inputs)
        self.input_names = [*inputs, *(f"past_key_values.{suffix}" for suffix in suffixes)]
        self.output_names = ["logits", *(f"present.{suffix}" for suffix in suffixes)]
        self.dynamic_axes = {name: {0: "batch_size", 2: "past_sequence_length"} for name in self.input_names}
        self.dynamic_axes |= {name: {0: "batch_size", 1: "sequence_length"} for name in inputs}
        self.dynamic_axes["attention_mask"][1] = "total_sequence_length"

    def _compute_example_states(self, input_ids: Tensor) -> list[Tensor]:
        message = f"kv_cache=True needs a cache of one key and one value per layer, and {type(self.model).__name__}"
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                states = self._run_step({"input_ids": input_ids}, [])[1:]
        except TransformError:
            raise
        except Exception as error:
            raise ExportError(f"{message} fails with one: {format_root_cause(error)}") from error
        if not states or any(getattr(state, "ndim", 0) != 4 or state.shape[2] != _PAST_LENGTH for state in states):
            raise ExportError(f"{message} doesn't fill one")
        return [state.contiguous() for state in states]

    def _run_step(self, inputs: Mapping[str, Tensor], states: Sequence[Tensor]) -> list[Tensor]:
        from transformers import DynamicCache

        cache: Any = DynamicCache()  # without a config, sliding-window layers keep all positions too
        for index in range(len(states) // 2):
            cache.update(states[2 * index], states[2 * index + 1], index)
        logits = self.model(**inputs, **{self._cache_keyword: cache}, use_cache=True, return_dict=True).logits
        return [logits, *(state for layer in cache for state in layer[:2])]

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns the logits, and the keys and values of the past and the new tokens."""
        count = self.token_input_count
        return self._run_step(dict(zip(self.input_names[:count], tensors[:count], strict=True)), tensors[count:])

    def reconcile_shapes(self, tensors: list[Tensor]) -> list[Tensor]:
        """Makes the mask and the positions cover the past and the new tokens."""
        input_ids, states = tensors[0], tensors[self.token_input_count :]
        mask = input_ids.new_ones(len(input_ids), states[0].shape[2] + input_ids.shape[1])
        return self.create_step_inputs(input_ids, mask, states)

    def create_step_inputs(self, input_ids: Tensor, attention_mask: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        """Returns the input tensors of a step, with the positions that `generate` derives from the mask."""
        position_ids = F.relu(attention_mask.cumsum(1) - 1)[:, -input_ids.shape[1] :].contiguous()
        return [*(input_ids, attention_mask, position_ids)[: self.token_input_count], *states]
