"""Chooses a weight format for each layer under a budget of bits, by each layer's effect on the loss."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._torch_compat import tree_leaves
from ..functions import apply_aware_substitution, get_quantized_weights
from ..numerics import Format, FormatSpec, cast, parse_format
from ..passes.quantization import QuantizedWeight
from ..runtime import unwrap_model
from ..utils import is_distributed
from .batches import Batch, prepare_batches
from .float_model import create_float_model
from .weight_ops import WeightCall, WeightCallMode


@dataclass(eq=False)
class _Group:
    """Weights that must share a format, with the estimated loss of each format and the index of the selected one."""

    weights: list[QuantizedWeight]
    losses: list[float]
    selected: int = 0

    @property
    def element_count(self) -> int:
        return sum(weight.parameter.numel() for weight in self.weights)


def select_formats(
    model: nn.Module,
    batches: Iterable[Any],
    formats: Sequence[FormatSpec] = ("int4", "int8"),
    average_bits: float = 4.5,
) -> list[dict[str, Any]]:
    """Returns `rules` for `apply_aware_substitution` that spend a budget of bits where they lower the loss most.

    Linears that share an input get one format, as do the experts of a layer, because runtimes fuse them.

    Args:
        model: The model, with or without transforms. It is not changed.
        batches: Sample inputs, as for `calibrate_model`. Under torch.distributed, every rank must call this, and gets
            rank 0's result.
        formats: The weight formats to choose from.
        average_bits: The most bits per quantized weight, on average. Scales don't count.

    Returns:
        One rule for each format that is used. They cover the weights that `weights=` would quantize.

    Raises:
        ValueError: If a format has no element type, or the smallest exceeds `average_bits`.
    """
    parsed = [parse_format(spec) for spec in formats]
    if not parsed or any(fmt.element is None for fmt in parsed):
        raise ValueError(f"`formats` must list number formats, such as int4 or bf16, not {formats!r}")
    parsed.sort(key=_get_bits)
    bits = [_get_bits(fmt) for fmt in parsed]
    if average_bits < bits[0]:
        raise ValueError(f"average_bits={average_bits} is less than the {bits[0]} bits of {parsed[0]}")
    model = unwrap_model(model)
    prepared, float_model = prepare_batches(batches, model), create_float_model(model)
    quantized = apply_aware_substitution(create_float_model(model), weights=parsed[0].to_spec())
    with torch.random.fork_rng([]), torch.autocast(prepared[0].device.type, enabled=False):
        prepared[0].capture_model(quantized)
        names = {parameter: name for name, parameter in quantized.named_parameters()}
        weights = {names[weight.parameter]: weight for weight in get_quantized_weights(quantized)}
        groups = _LossEstimator(float_model, weights, parsed).estimate_groups(prepared)

    spare_bits = (average_bits - bits[0]) * sum(group.element_count for group in groups)
    while upgrades := [
        ((group.losses[group.selected] - group.losses[index]) / cost, cost, group, index)
        for group in groups
        for index in range(len(bits))
        if group.losses[index] < group.losses[group.selected]
        and (cost := max((bits[index] - bits[group.selected]) * group.element_count, 1e-9)) <= spare_bits + 1e-6
        and bits[index] >= bits[group.selected]
    ]:
        _, cost, group, index = max(upgrades, key=lambda upgrade: upgrade[0])
        group.selected, spare_bits = index, spare_bits - cost

    rules = []
    for index, fmt in enumerate(parsed):
        if selected := [weight for group in groups if group.selected == index for weight in group.weights]:
            paths = list(dict.fromkeys(weight.site.partition(":")[0] for weight in selected))
            rules.append(
                {"modules": paths, "ops": sorted({weight.kind for weight in selected}), "weight": fmt.to_spec()}
            )
    if is_distributed():
        shared = [rules]
        dist.broadcast_object_list(shared, 0)
        return shared[0]
    return rules


def _get_bits(fmt: Format) -> int:
    assert fmt.element is not None
    return fmt.element.bits


class _LossEstimator:
    """Estimates the KL divergence that quantizing each weight alone would cause, to second order.

    With g the gradient of the log-likelihood of labels sampled from the model, and Δy the change in the op's output,
    the estimate is the sum over tokens of (g·Δy)² / 2. That is the Fisher information, without terms across tokens.
    """

    def __init__(self, model: nn.Module, weights: Mapping[str, QuantizedWeight], formats: Sequence[Format]) -> None:
        self._model, self._weights, self._formats = model, weights, formats
        self._parameters = {name: model.get_parameter(name) for name in weights}
        self._losses = {name: torch.zeros(len(formats), dtype=torch.float64) for name in weights}
        self._first_reader: Any = (
            WeakIdKeyDictionary()
        )  # for an activation, the first weight that it was multiplied with
        self._group_keys = {name: _get_expert_container(weight) or name for name, weight in weights.items()}

    def estimate_groups(self, batches: Sequence[Batch]) -> list[_Group]:
        generator = torch.Generator(batches[0].device).manual_seed(0)
        for batch in batches:
            with torch.enable_grad():
                with WeightCallMode(self._parameters, self._record_call):
                    output = batch.call_model(self._model)
                scores = getattr(output, "logits", None)
                is_categorical = scores is not None
                if scores is None:
                    scores = next(leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.ndim)
                gradient = _sample_output_gradient(scores.detach(), is_categorical or scores.ndim == 2, generator)
                scores.backward(batch.zero_padding(gradient))
        names_by_key = defaultdict(list)
        for name, key in self._group_keys.items():
            names_by_key[key].append(name)
        return [
            _Group(
                [self._weights[name] for name in names],
                torch.stack([self._losses[name] for name in names]).sum(0).tolist(),
            )
            for names in names_by_key.values()
        ]

    def _record_call(self, call: WeightCall) -> Tensor:
        name, weight = call.name, self._weights[call.name]
        if weight.kind == "linear":
            self._group_keys[name] = self._group_keys[self._first_reader.setdefault(call.activation.tensor, name)]
        output = call.call_op({})
        float_output, activation = output.detach().clone(), call.activation.tensor.detach().clone()

        def add_losses(gradient: Tensor) -> None:
            for index, fmt in enumerate(self._formats):
                rounded = cast(call.weight.tensor, replace(fmt, observer=None), call.weight.dims)
                error = call.call_op({call.activation.key: activation, call.weight.key: rounded}) - float_output
                projection = (gradient * error).float().sum(-1 if call.groups is None else call.channel_dim)
                self._losses[name][index] += projection.square().sum().item() / 2

        output = output if output.requires_grad else output.requires_grad_().clone()
        output.register_hook(add_losses)
        return output


def _get_expert_container(weight: QuantizedWeight) -> str | None:
    return weight.parameter_name.rpartition("experts.")[0] or None if weight.kind == "experts" else None


def _sample_output_gradient(scores: Tensor, is_categorical: bool, generator: torch.Generator) -> Tensor:
    """Returns the gradient of the log-likelihood of one sample from the model's output distribution."""
    noise = torch.empty_like(scores, dtype=torch.float32)
    if not is_categorical or scores.shape[-1] == 1:
        return noise.normal_(generator=generator).to(scores.dtype)
    probabilities = scores.float().softmax(-1)
    labels = (probabilities / noise.exponential_(generator=generator)).argmax(-1, keepdim=True)
    return probabilities.scatter_add_(-1, labels, -torch.ones_like(labels, dtype=torch.float32)).to(scores.dtype)
