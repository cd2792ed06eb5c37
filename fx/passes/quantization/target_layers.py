"""The check of a model's layers against the `target`, and the scales that the target's fused layers share."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ...adapters import get_base_layer, get_unmerged_adapters
from ...errors import TransformError
from ...graph import join_path
from ...targets import LayerConstraints, Target
from .lora import get_merged_forward
from .rules import QConfig
from .state import QuantizationState


class SharedAbsmax:
    """Computes the largest magnitude among the current weights of `layers`, with their LoRA adapters merged."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self.layers = tuple(layers)

    def __call__(self) -> Tensor:
        """Returns a scalar."""
        with torch.no_grad():
            bounds = [bound for layer in self.layers for bound in torch.aminmax(_get_weight(layer))]
            return torch.stack(bounds).abs().max()


def _get_weight(layer: nn.Module) -> Tensor:
    forward = get_merged_forward(layer)
    if forward and (state := forward.get_active_state()) and (names := get_unmerged_adapters(layer)):
        return forward.merge_parameters(state, names)["weight"]
    return get_base_layer(layer).weight  # pyright: ignore[reportReturnType]


def _choose_layer_qconfig(state: QuantizationState, path: str, layer: nn.Module) -> tuple[str, QConfig]:
    kind = "embedding" if isinstance(layer, nn.Embedding) else "experts" if "experts" in path.split(".") else "linear"
    if path not in state.graph_pass.selection:
        return kind, QConfig()
    use_defaults = kind != "linear" or state.get_float_reason(path, [join_path(path, "weight")]) is None
    return kind, state.choose_qconfig(path, kind, use_defaults)


def apply_target_constraints(state: QuantizationState, model: nn.Module, path: str) -> None:
    """Determines which layers of `model`, the module at `path`, stay in float, and which share a scale.

    Raises:
        TransformError: If the target can't serve the formats of a layer.
    """
    target = state.rules.target
    if target is None or target.op_kinds is None:
        return
    try:
        _validate_layers(state, target, model, path)
    except ValueError as error:
        raise TransformError(f"{state.graph_pass.name}: {error}") from None


def _validate_layers(state: QuantizationState, target: Target, model: nn.Module, path: str) -> None:
    constraints = state.rules.constraints = state.rules.constraints or LayerConstraints(target)
    if path == state.graph_pass.selection.scope:  # a dry run may also start at a part of the model
        target.validate_model(model)
    constraints.add_layers(model, path)
    choices = {
        layer_path: _choose_layer_qconfig(state, layer_path, get_base_layer(layer))
        for layer_path, layer in constraints.layers.items()
    }
    for layer_path, (kind, qconfig) in choices.items():
        target.validate_formats(qconfig.weight, qconfig.input[0], kind, layer_path)
        siblings = [sibling for sibling in target.get_fused_group(layer_path) if sibling in choices]
        if different_paths := [sibling for sibling in siblings if choices[sibling][1] != qconfig]:
            raise ValueError(
                f"target={target.name!r} runs {', '.join(siblings)} as one layer, but "
                f"{layer_path} and {different_paths[0]} have different formats. Select all of them in one rule, or "
                "exclude all."
            )
        weight = qconfig.weight
        if len(siblings) > 1 and (weight.tensor_scale or (weight.is_scaled and weight.granularity == "tensor")):
            state.rules.shared_absmax[layer_path] = SharedAbsmax(constraints.layers[sibling] for sibling in siblings)
