"""Moves a per-channel scale from the activations into the weights, as in SmoothQuant (Xiao et al., 2023).

A producer is a module whose parameters scale its output channels. Its output is followed through the dataflow graph of
one forward pass: beside each value that depends on it, the value is also computed for an output whose channels are
multiplied by random powers of two. Such a scaling is exact, so an op commutes with it if and only if the mantissas of
its result don't change. A producer can be folded if its output reaches nothing but such ops and weight matrices.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._torch_compat import tree_leaves, tree_map_only
from ..adapters import is_adapter
from .batches import Batch
from .weight_ops import WeightCall, WeightCallMode

MAX_SCALE = 16.0  # limits a channel whose activation or weights are nearly zero


@dataclass(eq=False)
class Fold:
    """A producer and the weights that consume its output.

    Attributes:
        path: The producer's path.
        channel_dims: For each of its parameters, by name in the model, the dimension of the output channels.
        offset: The producer multiplies by `offset + weight`.
        probe_scale: The power of two for each channel.
        consumers: For each consumer's parameter, its input dimension, and the producer's channel for each index there.
        is_valid: False once the output has reached anything else.
    """

    path: str
    channel_dims: dict[str, int]
    offset: float
    probe_scale: Tensor
    consumers: dict[str, tuple[int, Tensor]] = field(default_factory=dict)
    is_valid: bool = True

    def iter_updates(self, scale: Tensor) -> Iterator[tuple[str, int, Tensor, float]]:
        """Yields each parameter's name, a dimension, its factors along that dimension, and its offset."""
        for name, dim in self.channel_dims.items():
            yield name, dim, 1 / scale, self.offset if name.endswith("weight") else 0.0
        for name, (dim, channels) in self.consumers.items():
            yield name, dim, scale[channels], 0.0


def scale_along_dim(tensor: Tensor, dim: int, factors: Tensor, offset: float = 0.0) -> Tensor:
    """Returns the tensor for which `offset + tensor` is multiplied by `factors` along `dim`."""
    factors = factors.to(tensor.device).view(-1, *[1] * (tensor.ndim - 1 - dim % tensor.ndim))
    return ((tensor + offset) * factors - offset).to(tensor.dtype)


def _iter_tensors(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))


def _is_power_of_two_multiple(actual: Tensor, original: Tensor) -> bool:
    if actual.shape != original.shape or not original.is_floating_point():
        return False
    is_subnormal = original.abs() < torch.finfo(original.dtype).smallest_normal * 16
    return bool(((actual.frexp().mantissa == original.frexp().mantissa) | is_subnormal).all())


def _find_channel_map(actual: Tensor, original: Tensor, dim: int, probe_scale: Tensor) -> Tensor | None:
    """Returns the producer's channel for each index of `dim`. Grouped-query attention repeats whole heads."""
    channel_count, (repeats, remainder) = len(probe_scale), divmod(original.shape[dim], len(probe_scale))
    head_sizes = [size for size in range(channel_count, 0, -1) if channel_count % size == 0]
    for head_size in () if remainder or not repeats else head_sizes[: 1 if repeats == 1 else None]:
        channels = torch.arange(channel_count).view(-1, head_size).repeat_interleave(repeats, 0).flatten()
        expected = scale_along_dim(original, dim, probe_scale[channels])
        if torch.allclose(actual, expected, rtol=0, atol=torch.finfo(original.dtype).smallest_normal * 128):
            return channels
    return None


class _ScalePropagation(TorchFunctionMode):
    """Computes, for each tensor that depends on a producer, its value under that producer's `probe_scale`."""

    def __init__(self) -> None:
        super().__init__()
        self.scaled_values: Any = WeakIdKeyDictionary()  # for each tensor, its scaled value by Fold
        self.is_paused = False

    def get_scaled_values(self, tensor: Tensor) -> dict[Fold, Tensor]:
        return {fold: value for fold, value in self.scaled_values.get(tensor, {}).items() if fold.is_valid}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [] if self.is_paused else _iter_tensors((args, kwargs))
        name = getattr(func, "__name__", "")
        is_in_place = name.endswith("_") or bool(kwargs.get("inplace")) or "out" in kwargs  # also `__iadd__`
        scaled_results = {}
        for fold in {fold for tensor in inputs for fold in self.get_scaled_values(tensor)}:

            def substitute_tensor(tensor: Tensor, fold: Fold = fold) -> Tensor:
                value = self.get_scaled_values(tensor).get(fold, tensor)
                return value.clone() if is_in_place else value

            scaled_args, scaled_kwargs = tree_map_only(Tensor, substitute_tensor, (args, kwargs))
            scaled_results[fold] = func(*scaled_args, **scaled_kwargs)
            fold.is_valid &= name != "__setitem__"
        result = func(*args, **kwargs)
        for fold, scaled_result in scaled_results.items():
            for original, actual in zip(_iter_tensors(result), _iter_tensors(scaled_result), strict=False):
                fold.is_valid &= _is_power_of_two_multiple(actual, original) or torch.equal(actual, original)
                self.scaled_values.setdefault(original, {})[fold] = actual
        return result


def _get_producer_parameters(module: nn.Module) -> Mapping[str, Tensor]:
    """Returns the parameters that would scale the output channels of `module`, by name in the module."""
    if is_adapter(module) and vars(module).get("forward") is module.base_layer:  # merged, so the base layer is one
        return {}
    if is_adapter(module):  # the base layer and each adapter's second matrix write to the output
        return {name: value for name, value in module.named_parameters() if not name.startswith("lora_A")}
    parameters = dict(module.named_parameters())
    return parameters if "weight" in parameters and parameters.keys() <= {"weight", "bias"} else {}


def find_folds(model: nn.Module, batch: Batch) -> list[Fold]:
    """Returns the producers of `model` whose scale can be folded into their consumers.

    Args:
        model: The float model, in evaluation mode.
        batch: The inputs of the one forward pass that this runs.
    """
    propagation, folds, generator = _ScalePropagation(), {}, torch.Generator().manual_seed(0)
    name_counts = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    untied = {name: parameter for name, parameter in model.named_parameters() if name_counts[id(parameter)] == 1}
    call_counts: Counter[str] = Counter()

    def probe_producer(path: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if propagation.is_paused or not (isinstance(output, Tensor) and output.is_floating_point() and output.ndim > 1):
            return
        propagation.is_paused = True
        if path in folds:  # a second call would need the same consumers
            folds[path].is_valid = False
        elif (match := _match_producer(path, module, args, kwargs, output, generator)) is not None:
            folds[path], scaled_output = match
            propagation.scaled_values.setdefault(output, {})[folds[path]] = scaled_output
        propagation.is_paused = False

    def record_consumer(call: WeightCall) -> Tensor:
        was_paused, propagation.is_paused = propagation.is_paused, True
        parameter, activation = untied[call.name], call.activation.tensor
        call_counts[call.name] += not was_paused
        for fold, scaled in {} if was_paused else propagation.get_scaled_values(activation).items():
            channels = _find_channel_map(scaled, activation, call.channel_dim, fold.probe_scale)
            dim = _get_input_dim(call, parameter)
            if channels is None or dim is None:
                fold.is_valid = False
            else:
                fold.consumers[call.name] = dim, channels
        result = call.call_op({})
        propagation.is_paused = was_paused
        return result

    with ExitStack() as stack:
        for path, module in model.named_modules():
            names = [f"{path}.{name}" for name in _get_producer_parameters(module)]
            if names and untied.keys() >= set(names):
                stack.enter_context(module.register_forward_hook(partial(probe_producer, path), with_kwargs=True))
        matrices = {name: parameter for name, parameter in untied.items() if parameter.ndim > 1}
        with propagation, WeightCallMode(matrices, record_consumer):
            output = batch.call_model(model)
    for tensor in _iter_tensors(output):
        for fold in propagation.get_scaled_values(tensor):
            fold.is_valid = False
    return [fold for fold in folds.values() if fold.is_valid and all(call_counts[name] == 1 for name in fold.consumers)]


def _get_input_dim(call: WeightCall, parameter: Tensor) -> int | None:
    """Returns the dimension of `parameter` that `call` reduces over, if the op reads all of the parameter."""
    view = call.weight.tensor
    if view.numel() != parameter.numel() or not call.is_view_of(parameter):
        return None
    if call.groups is not None:
        return 1 if call.groups == 1 else (0 if len(view) == call.groups else None)
    layout = view.shape[call.weight.dims[0]], view.stride(call.weight.dims[0])
    return next((dim for dim in range(parameter.ndim) if (parameter.shape[dim], parameter.stride(dim)) == layout), None)


def _match_producer(
    path: str, module: nn.Module, args: Any, kwargs: Any, output: Tensor, generator: torch.Generator
) -> tuple[Fold, Tensor] | None:
    """Tests whether scaling the module's parameters scales its output. Returns the fold and the scaled output."""
    parameters = _get_producer_parameters(module)
    weight = next(iter(parameters.values()))
    tolerance = 64 * torch.finfo(output.dtype).eps
    layouts = [(0, 0.0), (0, 1.0)] if weight.ndim == 1 else [(0, 0.0), (1, 0.0)]  # Conv1D has its outputs second
    for weight_dim, offset in layouts if weight.ndim else ():
        dims = {name: weight_dim if value is weight else 0 for name, value in parameters.items()}
        channel_count = weight.shape[weight_dim]
        if any(value.ndim == 0 or value.shape[dims[name]] != channel_count for name, value in parameters.items()):
            continue
        probe_scale = 2.0 ** torch.randint(3, (channel_count,), generator=generator, device="cpu")
        scaled_parameters = {
            name: scale_along_dim(value, dims[name], probe_scale, offset if value is weight else 0.0)
            for name, value in parameters.items()
        }
        output_dims = [dim for dim in (-1, 1) if output.shape[dim] == channel_count]
        actual = torch.func.functional_call(module, scaled_parameters, args, kwargs) if output_dims else output
        for output_dim in output_dims:
            expected = scale_along_dim(output, output_dim, probe_scale)
            if (actual - expected).float().norm() <= min(tolerance, 0.05) * expected.float().norm():
                channel_dims = {f"{path}.{name}": dim for name, dim in dims.items()}
                return Fold(path, channel_dims, offset, probe_scale), expected
    return None


def compute_smoothing_scale(
    fold: Fold, model: nn.Module, input_mean_squares: Mapping[str, Tensor], exponent: float
) -> Tensor:
    """Returns (RMS of the activation / RMS of the weights) ** `exponent` per channel, with geometric mean 1.

    Args:
        fold: The producer and its consumers.
        model: The model that holds the weights.
        input_mean_squares: The mean square of each input channel, for the consumers that are quantized.
        exponent: 0 leaves the activation as it is, and 0.5 gives both sides the same RMS.
    """
    totals = torch.zeros(2, len(fold.probe_scale))
    for name, (dim, channels) in fold.consumers.items():
        if name in input_mean_squares:
            columns = model.get_parameter(name).float().movedim(dim, 0).flatten(1)
            totals.index_add_(1, channels, torch.stack([input_mean_squares[name], columns.square().sum(1)]).cpu())
    log_scale = (totals[0] / totals[1]).log() * exponent / 2
    log_scale[~log_scale.isfinite()] = math.nan
    return (log_scale - log_scale.nanmean()).nan_to_num(0).exp().clamp(1 / MAX_SCALE, MAX_SCALE)


def apply_verified_folds(
    model: nn.Module, scales: Mapping[Fold, Tensor], is_output_unchanged: Callable[[], bool]
) -> list[Fold]:
    """Folds each scale into the parameters of `model`, and returns the folds that leave its output unchanged.

    All folds are checked together. If the output changes, they are undone and each half is tried in turn.
    """

    def apply_folds(folds: Sequence[Fold], exponent: int) -> None:
        for fold in folds:
            for name, dim, factors, offset in fold.iter_updates(scales[fold] ** exponent):
                parameter = model.get_parameter(name)
                parameter.copy_(scale_along_dim(parameter, dim, factors, offset))

    def apply_by_bisection(folds: Sequence[Fold]) -> list[Fold]:
        apply_folds(folds, 1)
        if not folds or is_output_unchanged():
            return list(folds)
        apply_folds(folds, -1)
        middle = len(folds) // 2
        return apply_by_bisection(folds[:middle]) + apply_by_bisection(folds[middle:]) if middle else []

    return apply_by_bisection(list(scales))
