"""Saving of a model in the compressed-tensors format, which vLLM and transformers load."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...adapters import is_unstacked_on_load, split_into_checkpoint_tensors
from ...numerics import Format
from ..errors import ExportError
from .checkpoint import save_checkpoint
from .codes import build_scheme, pack_input_scales, pack_weight
from .kv_cache import KV_CACHE_SCHEME
from .layers import QuantizedLayer
from .rotation import build_transform_config, get_transform_tensors

_IS_VERSION_0_14 = version("compressed-tensors").startswith("0.14.")  # decodes all layers by one storage format
# transformers decodes stacked experts by the first group whose pattern mentions them, and only under an FP8 scheme
# does it accept experts that have no scales. This pattern matches no module.
_FLOAT_EXPERTS_GROUP = {
    "targets": ["re:^unquantized_experts$"],
    "format": "float-quantized",
    "weights": {"num_bits": 8, "type": "float", "strategy": "channel"},
}


def _get_stacked_expert_names(model: Any) -> list[str]:
    parameters = model.named_parameters()
    return [name for name, parameter in parameters if parameter.ndim == 3 and "experts" in name.split(".")]


def _is_restacked_on_load(model: Any, name: str) -> bool:
    """Returns whether transformers loads the stacked experts `name` from one matrix per expert."""
    keys = split_into_checkpoint_tensors(model, name, model.get_parameter(name).to("meta"))
    return len(keys) > 1 and not is_unstacked_on_load(model.get_submodule(name.rpartition(".")[0]))


def can_transformers_load(model: Any, layers: list[QuantizedLayer]) -> bool:
    """Returns whether transformers decodes the stacked experts: it applies one scheme to all, with one scale each."""
    schemes = {layer.name: build_scheme(layer.weight, Format()) for layer in layers if layer.matrices}
    expert_layers = [layer for layer in layers if layer.matrices and layer.is_stacked]
    names = [name for name in _get_stacked_expert_names(model) if _is_restacked_on_load(model, name)]
    expert_schemes = [schemes.get(name) for name in names]
    if not any(expert_schemes):
        return True
    return all(scheme == expert_schemes[0] for scheme in expert_schemes) and all(
        (
            build_scheme(layer.weight, layer.activation)["format"] in ("pack-quantized", "mxfp4-pack-quantized")
            and layer.weight.symmetric
        )
        or (schemes[layer.name]["format"] == "float-quantized" and layer.weight.block_size is None)
        for layer in expert_layers
    )


def unpack_stacked_experts(layers: list[QuantizedLayer]) -> list[QuantizedLayer]:
    """Returns `layers` with the stacked experts stored as floats."""
    return [replace(layer, weight=Format(), matrices={}) if layer.is_stacked else layer for layer in layers]


def requires_uniform_packing(layers: list[QuantizedLayer]) -> bool:
    """Returns whether W8A8 layers must be packed like the others, which changes the scheme that vLLM selects.

    Raises:
        ExportError: If the installed compressed-tensors can't load this combination of storage formats.
    """
    stored_layers = [layer for layer in layers if layer.matrices or not layer.activation.is_identity]
    formats = {build_scheme(layer.weight, layer.activation)["format"] for layer in stored_layers}
    if not _IS_VERSION_0_14 or len(formats) < 2:
        return False
    if formats != {"pack-quantized", "int-quantized"}:
        raise ExportError(f"compressed-tensors 0.14 can't load {' with '.join(sorted(formats))} layers: upgrade it")
    return True


def _build_layer_scheme(layer: QuantizedLayer, is_uniform: bool) -> dict[str, Any]:
    return build_scheme(layer.weight, layer.activation) | ({"format": "pack-quantized"} if is_uniform else {})


def _get_target_names(model: Any, name: str) -> list[str]:
    """Returns the targets for the parameter `name`: transformers matches modules, and vLLM checkpoint keys."""
    parameter = model.get_parameter(name)
    keys = [key.removesuffix(".weight") for key in split_into_checkpoint_tensors(model, name, parameter.to("meta"))]
    if parameter.ndim == 2:
        return list(dict.fromkeys([name.removesuffix(".weight"), *keys]))
    patterns = [re.sub(r"(?<=experts\\\.)\d+", r"\\d+", re.escape(key)) for key in keys]
    return [f"re:{pattern}$" for pattern in dict.fromkeys(patterns)]


def _build_quantization_config(model: Any, layers: list[QuantizedLayer]) -> dict[str, Any]:
    layers_by_scheme, is_uniform = defaultdict(list), requires_uniform_packing(layers)
    for layer in layers:
        layers_by_scheme[json.dumps(_build_layer_scheme(layer, is_uniform))].append(layer)
    head, groups = model.get_output_embeddings(), []
    for scheme, members in sorted(layers_by_scheme.items(), key=lambda item: -len(item[1])):
        targets = []
        if not groups and (members[0].matrices or len(layers_by_scheme) == 1):
            # By class, vLLM also finds layers that it has renamed or fused. Its head is not of this class.
            targets = ["Linear"]
            members = [layer for layer in members if layer.is_stacked or model.get_submodule(layer.module_name) is head]
        targets += [target for layer in members for target in _get_target_names(model, layer.name)]
        groups.append({"targets": targets, **json.loads(scheme)})
    quantized_names = {layer.name for layer in layers}
    stacked_names = _get_stacked_expert_names(model)
    has_packed_stacks = any(layer.is_stacked for layer in layers)
    if not has_packed_stacks and any(_is_restacked_on_load(model, name) for name in stacked_names):
        groups.append(_FLOAT_EXPERTS_GROUP)
    matrix_names = [
        f"{name}.weight"
        for name, module in model.named_modules()
        if not isinstance(module, nn.Embedding) and getattr(module._parameters.get("weight"), "ndim", 0) == 2
    ]
    float_names = [name for name in (*matrix_names, *stacked_names) if name not in quantized_names]
    storage_formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storage_formats.pop() if len(storage_formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [target for name in float_names for target in _get_target_names(model, name)],
    }


def save_packed(model: Any, layers: list[QuantizedLayer], kv_cache_scales: dict[str, Tensor], directory: Path) -> None:
    """Saves the restored `model`, with the codes and qparams of `layers` in place of their weights."""
    layers = [
        layer for layer in layers if layer.matrices or (not layer.is_stacked and not layer.activation.is_identity)
    ]
    state, is_uniform = model.state_dict(), requires_uniform_packing(layers)
    entries = kv_cache_scales | get_transform_tensors(layers)
    for name in _get_stacked_expert_names(model):
        if is_unstacked_on_load(model.get_submodule(name.rpartition(".")[0])):
            entries |= split_into_checkpoint_tensors(model, name, state.pop(name))
    for layer in layers:
        scheme = _build_layer_scheme(layer, is_uniform)
        input_tensors = {} if layer.input_scales is None else pack_input_scales(layer.input_scales)
        if layer.matrices:
            state.pop(layer.name, None)
        for key in layer.matrices or _get_target_names(model, layer.name)[-1:]:
            tensors: dict[str, Tensor] = dict(input_tensors)
            if layer.matrices:
                entries.pop(f"{key}.weight", None)
                tensors |= pack_weight(*layer.matrices[key], scheme)
            entries |= {f"{key}.{suffix}": tensor for suffix, tensor in tensors.items()}
    entries = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in entries.items()}
    config = _build_quantization_config(model, layers)
    if kv_cache_scales:
        config["kv_cache_scheme"] = KV_CACHE_SCHEME
    if transform_config := build_transform_config(layers):
        config["transform_config"] = transform_config
    config_updates: dict[str, Any] = {"quantization_config": config}
    if any(layer.is_decoded_to_bfloat16 for layer in layers):
        if _IS_VERSION_0_14:
            raise ExportError("NVFP4 and MX weights can't be checked with compressed-tensors 0.14: upgrade it")
        config_updates["dtype"] = "bfloat16"
    save_checkpoint(model, directory, state, entries, config_updates)
