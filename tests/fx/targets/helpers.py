"""Tiny transformers models whose widths the usual group sizes divide."""

import pytest
import torch
import transformers

INPUTS = {"input_ids": torch.arange(3, 21).reshape(2, 9) * 5}
_EXPERT_OPTIONS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_OPTIONS = {
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _EXPERT_OPTIONS,
    "qwen2_moe": _EXPERT_OPTIONS | {"shared_expert_intermediate_size": 64},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128},
}


def build_model(model_type="llama", **options):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers has no {model_type}")
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **sizes | _OPTIONS.get(model_type, {}) | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def train_one_step(model):
    model.train()(**INPUTS, labels=INPUTS["input_ids"]).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model.eval()
