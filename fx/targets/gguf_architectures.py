"""The table of architectures that can be written as GGUF. It mirrors the loaders in llama.cpp's `src/models`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class GgufArchitecture:
    """How a transformers model maps to one of llama.cpp's architectures.

    Attributes:
        gguf_name: The value of `general.architecture`.
        class_name: The transformers class whose computation llama.cpp implements.
        layer_modules: GGUF names by module path within a decoder layer.
        biased_modules: The GGUF names of the modules whose bias llama.cpp loads.
        rope_types: The values of `rope_type` that can be written.
        required_config: The allowed values of each config attribute that llama.cpp doesn't read. Unset is None.
        decoder_path: The path of the module that holds the embedding, the layers and the final norm.
        omitted_paths: The modules that text inputs don't use.
        interleaves_rope: Whether llama.cpp rotates adjacent pairs of a head, where transformers rotates its halves.
        norm_offset: What the norms add to their weights.
        has_sliding_window: Whether llama.cpp implements sliding-window attention for this architecture.
        has_head_dim: Whether llama.cpp allows a `head_dim` other than `hidden_size / num_attention_heads`.
    """

    gguf_name: str
    class_name: str
    layer_modules: Mapping[str, str]
    biased_modules: tuple[str, ...] = ("attn_q", "attn_k", "attn_v")
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    required_config: Mapping[str, tuple[Any, ...]] = field(default_factory=lambda: {"hidden_act": ("silu", "swish")})
    decoder_path: str = "model"
    omitted_paths: tuple[str, ...] = ()
    interleaves_rope: bool = False
    norm_offset: float = 0.0
    has_sliding_window: bool = False
    has_head_dim: bool = True


_LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_QK_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_GEMMA_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_LLAMA = GgufArchitecture(
    "llama",
    "LlamaForCausalLM",
    _LAYER_MODULES,
    biased_modules=("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"),
    rope_types=("default", "linear", "yarn", "llama3"),
    interleaves_rope=True,
)
_GEMMA3 = GgufArchitecture(
    "gemma3",
    "Gemma3ForCausalLM",
    _LAYER_MODULES | _QK_NORMS | _GEMMA_NORMS,
    rope_types=("default", "linear"),
    required_config={
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
        "attn_logit_softcapping": (None,),
        "use_bidirectional_attention": (None, False),
    },
    norm_offset=1.0,
    has_sliding_window=True,
)

# By the config's `model_type`.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": replace(_LLAMA, class_name="MistralForCausalLM"),
    "qwen2": GgufArchitecture("qwen2", "Qwen2ForCausalLM", _LAYER_MODULES, has_head_dim=False),
    "qwen3": GgufArchitecture("qwen3", "Qwen3ForCausalLM", _LAYER_MODULES | _QK_NORMS),
    "gemma3_text": _GEMMA3,
    "gemma3": replace(
        _GEMMA3,
        class_name="Gemma3ForConditionalGeneration",
        required_config={**_GEMMA3.required_config, "final_logit_softcapping": (None,)},  # this class ignores it
        decoder_path="model.language_model",
        omitted_paths=("model.vision_tower", "model.multi_modal_projector"),
    ),
}


def get_gguf_architecture(model: Any) -> GgufArchitecture:
    """Returns the table's entry for a transformers model, or raises a ValueError if the table has none."""
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    architecture = ARCHITECTURES.get(model_type or "")
    if architecture is None or all(base.__name__ != architecture.class_name for base in type(model).__mro__):
        class_names = ", ".join(entry.class_name for entry in ARCHITECTURES.values())
        raise ValueError(
            f"GGUF export doesn't support {type(model).__name__} (model_type={model_type!r}); it supports {class_names}"
        )
    return architecture
