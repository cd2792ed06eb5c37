"""Translation of a transformers config into GGUF metadata."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .gguf_architectures import GgufArchitecture

_YARN_DEFAULTS = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}
_GEMMA3_27B_LAYER_COUNT = 62  # llama.cpp selects that model's attention scale by this number


@dataclass
class GgufHyperparameters:
    """What a GGUF file needs from a config.

    Attributes:
        values: Metadata by key, without the architecture's prefix.
        head_dim: The size of an attention head.
        query_scale: A factor for the query norm's weight, because llama.cpp's attention scale is fixed.
        rope_divisors: A divisor for each rotary frequency, or None.
    """

    values: dict[str, Any] = field(default_factory=dict)
    head_dim: int = 0
    query_scale: float = 1.0
    rope_divisors: Tensor | None = None


def get_gguf_hyperparameters(model: Any, architecture: GgufArchitecture) -> GgufHyperparameters:
    """Returns the hyperparameters of a transformers model of this `architecture`.

    Raises:
        ValueError: If llama.cpp can't reproduce a setting.
    """
    decoder = model.get_submodule(architecture.decoder_path)
    config = decoder.config
    for key, allowed in architecture.required_config.items():
        if (value := getattr(config, key, None)) not in allowed:
            raise ValueError(f"llama.cpp's {architecture.gguf_name} needs {key}={allowed[0]!r}, not {value!r}")
    head_count, layer_count = config.num_attention_heads, config.num_hidden_layers
    default_head_dim = config.hidden_size // head_count
    head_dim = getattr(config, "head_dim", None) or default_head_dim
    if head_dim != default_head_dim and not architecture.has_head_dim:
        raise ValueError(f"llama.cpp's {architecture.gguf_name} needs head_dim={default_head_dim}, not {head_dim}")
    values = {
        "vocab_size": decoder.embed_tokens.weight.shape[0],
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": layer_count,
        "attention.head_count": head_count,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": head_dim,
    }
    result = GgufHyperparameters(values, head_dim)
    _add_rope(result, decoder, architecture)
    _add_sliding_window(values, config, architecture)
    if architecture.gguf_name == "gemma3":
        runtime_scalar = default_head_dim if layer_count == _GEMMA3_27B_LAYER_COUNT else head_dim
        result.query_scale = math.sqrt(runtime_scalar / config.query_pre_attn_scalar)
        if config.final_logit_softcapping:
            values["final_logit_softcapping"] = float(config.final_logit_softcapping)
    return result


def _get_rope_parameters(config: Any, layer_type: str) -> dict[str, Any]:
    """Returns the rotary settings in the layout of transformers 5, without those that are None."""
    if parameters := getattr(config, "rope_parameters", None):
        parameters = parameters.get(layer_type, parameters)
    elif layer_type == "sliding_attention":
        parameters = {"rope_theta": config.rope_local_base_freq}
    else:
        parameters = {"rope_theta": config.rope_theta, **(getattr(config, "rope_scaling", None) or {})}
    provided = {key: value for key, value in parameters.items() if value is not None}
    return {"rope_type": provided.get("type", "default"), **provided}


def _add_rope(result: GgufHyperparameters, decoder: Any, architecture: GgufArchitecture) -> None:
    config, values = decoder.config, result.values
    parameters = _get_rope_parameters(config, "full_attention")
    rope_type, base = parameters["rope_type"], float(parameters["rope_theta"])
    if rope_type not in architecture.rope_types:
        raise ValueError(
            f"GGUF export doesn't support rope_type={rope_type!r} for {config.model_type}; it supports "
            f"{', '.join(architecture.rope_types)}"
        )
    if (fraction := parameters.get("partial_rotary_factor", getattr(config, "partial_rotary_factor", None) or 1)) != 1:
        raise ValueError(f"GGUF export doesn't support partial_rotary_factor={fraction}")
    values["rope.freq_base"] = base
    if rope_type in ("linear", "yarn"):
        values |= {"rope.scaling.type": rope_type, "rope.scaling.factor": float(parameters["factor"])}
    if rope_type == "yarn":
        for key, default in _YARN_DEFAULTS.items():
            if parameters.get(key, default) != default:
                raise ValueError(f"GGUF export doesn't support rope_type='yarn' with {key}={parameters[key]!r}")
        # Some versions of transformers ignore `factor`, so it is derived from the attention scale, 1 + 0.1 ln(factor).
        values["rope.scaling.factor"] = math.exp(10 * (decoder.rotary_emb.attention_scaling - 1))
        original_length = parameters.get("original_max_position_embeddings", config.max_position_embeddings)
        values["rope.scaling.original_context_length"] = original_length
    if rope_type == "llama3":
        frequencies = type(decoder.rotary_emb)(config).inv_freq  # the model's own buffer may be in half precision
        result.rope_divisors = base ** (-torch.arange(0, result.head_dim, 2) / result.head_dim) / frequencies


def _add_sliding_window(values: dict[str, Any], config: Any, architecture: GgufArchitecture) -> None:
    window, layer_count = getattr(config, "sliding_window", None), config.num_hidden_layers
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * layer_count
    is_sliding = [layer_type == "sliding_attention" for layer_type in layer_types[:layer_count]]
    if not window or not any(is_sliding):
        return
    if not architecture.has_sliding_window:  # full attention is equivalent up to this length
        values["context_length"] = min(values["context_length"], window)
        return
    period = [*is_sliding, False].index(False) + 1
    if is_sliding != [(index + 1) % period != 0 for index in range(layer_count)]:
        raise ValueError(f"llama.cpp needs full attention in every n-th layer, not layer_types={layer_types}")
    parameters = _get_rope_parameters(config, "sliding_attention")
    if parameters["rope_type"] != "default":
        raise ValueError(f"llama.cpp doesn't support rope_type={parameters['rope_type']!r} in sliding-window layers")
    values["attention.sliding_window"] = window
    values["attention.sliding_window_pattern"] = period
    values["rope.freq_base_swa"] = float(parameters["rope_theta"])
