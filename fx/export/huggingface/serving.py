"""Whether vLLM serves a packed export as it was trained."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...numerics import Format, RangeScaling
from ...targets import VllmTarget, get_format_family, get_fused_group
from .layers import QuantizedLayer


def _get_stored_weight_format(layer: QuantizedLayer) -> Format:
    """Returns the weight's format, with `scale_dtype` set by the values of its scales."""
    fmt = replace(layer.weight, observer=None)
    if not isinstance(fmt.scaling_rule, RangeScaling):
        return fmt
    scales = [scales.scale for _, scales in layer.matrices.values() if scales.scale is not None]
    is_exact = all(torch.equal(scale.bfloat16().float(), scale) for scale in scales)
    return replace(fmt, scaling_rule=type(fmt.scaling_rule)("bf16" if is_exact else None))


def _get_fusion_signature(layer: QuantizedLayer | None) -> Any:
    """Returns what must be equal in the layers that vLLM concatenates."""
    if layer is None or not layer.matrices:
        return None
    _, (scale, _, tensor_scale) = next(iter(layer.matrices.values()))
    is_fp8_per_tensor = layer.weight.granularity == "tensor" and get_format_family(layer.weight) == "fp8"
    shared_scale = scale if is_fp8_per_tensor else tensor_scale
    return layer.weight, layer.activation, None if shared_scale is None else float(shared_scale.flatten()[0])


def _get_unsupported_reason(model: nn.Module, layers: list[QuantizedLayer], target: VllmTarget) -> str | None:
    layers_by_name = {layer.module_name: layer for layer in layers}
    modules = dict(model.named_modules())
    for layer in layers:
        if layer.matrices or not layer.activation.is_identity:
            kind = "experts" if layer.is_expert else "linear"
            if not layer.matrices:
                return f"{layer.name} is stored as floats, so its input isn't quantized"
            if reason := target.get_unsupported_reason(_get_stored_weight_format(layer), layer.activation, kind):
                return reason
        if layer.is_stacked:
            others = [other for other in layers if other.module_name == layer.module_name]
            if any((other.weight, other.activation) != (layer.weight, layer.activation) for other in others):
                return f"the projections of {layer.module_name} have different formats"
            continue
        for sibling in filter(modules.__contains__, get_fused_group(layer.module_name)):
            if _get_fusion_signature(layers_by_name.get(sibling)) != _get_fusion_signature(layer):
                return f"it fuses {layer.module_name} and {sibling}, which differ in format or tensor scale"
    return None


def describe_vllm_support(model: nn.Module, layers: list[QuantizedLayer]) -> tuple[list[str], list[str] | None]:
    """Returns sentences that say on which GPUs vLLM serves `layers`, and its options, or None if it does on none."""
    gpus_by_reason: dict[str | None, list[str]] = {}
    for target in VllmTarget("vllm").get_alternatives():
        gpu = target.name.partition(":")[2].upper()
        gpus_by_reason.setdefault(_get_unsupported_reason(model, layers, target), []).append(gpu)
    sentences = [
        f"vLLM can't serve it as trained on {', '.join(gpus)}: {reason}."
        if reason
        else f"vLLM can serve it as trained on {', '.join(gpus)}."
        for reason, gpus in gpus_by_reason.items()
    ]
    if None not in gpus_by_reason:
        return [*sentences, "Train with target='vllm' to serve it there."], None
    backends = {
        VllmTarget.get_required_backend(layer.weight, layer.activation) for layer in layers if not layer.is_expert
    }
    backends.discard(None)
    if len(backends) > 1:
        return ["vLLM can't serve it as trained: its layers need different values of --linear-backend."], None
    return sentences, ["--linear-backend", str(backends.pop())] if backends else []
