"""The scales of a quantized KV cache, as a compressed-tensors checkpoint stores them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...numerics import Quantizer
from ...targets import is_kv_cache_format
from ..errors import ExportError
from ..weight_folding import get_module_path
from .layers import HINT, KV_CACHE_SUFFIXES, get_modules_by_path

KV_CACHE_SCHEME = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}


def collect_kv_cache_scales(model: Any, activations: Mapping[str, Quantizer]) -> dict[str, Tensor]:
    """Returns the scales of keys and values by their keys in the checkpoint, or nothing for a float cache.

    Raises:
        ExportError: Unless every attention module of a decoder has FP8 keys and values with static scales.
    """
    modules, scales = get_modules_by_path(model), {}
    for name, quantizer in activations.items():
        if not name.endswith(KV_CACHE_SUFFIXES):
            continue
        if quantizer.uses_dynamic_fallback:
            raise ExportError(f"{name} has no static scale: run a training step, or fx.calibrate_model")
        if not is_kv_cache_format(quantizer.fmt):
            raise ExportError(f"{name} is {quantizer.fmt}, but a KV cache is fp8 with one static scale: {HINT}")
        key = f"{modules[get_module_path(quantizer)][0]}.{'k' if name.endswith(KV_CACHE_SUFFIXES[0]) else 'v'}_scale"
        scales[key] = quantizer.get_scales(torch.empty(1)).scale.reshape(1)  # pyright: ignore[reportOptionalMemberAccess]
    if scales:
        _check_covers_all_layers(model, set(scales))
    return scales


def _check_covers_all_layers(model: Any, keys: set[str]) -> None:
    from compressed_tensors.quantization.lifecycle.initialize import is_attention_module

    expected = {
        f"{name}.{role}_scale" for name, module in model.named_modules() if is_attention_module(module) for role in "kv"
    }
    if model.config.is_encoder_decoder or keys != expected:
        raise ExportError(
            "compressed-tensors quantizes the keys and values of all attention modules of a decoder that have a "
            f"`k_proj` or `qkv_proj`, and no others, so it can't express {min(keys ^ expected or keys)}: {HINT}"
        )
