"""ONNX export with past keys and values, compared with `generate`."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

from composer_fx import fx
from composer_fx.fx.export import ExportError

SIZES = {"vocab_size": 96, "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}
SIZES |= {"intermediate_size": 64, "initializer_range": 0.2, "eos_token_id": None, "pad_token_id": 0}
GEMMA3 = {"num_hidden_layers": 2, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
INPUT_IDS = torch.tensor([[5, 17, 80, 3, 44], [0, 0, 9, 61, 27]])


def decode_greedily(session, input_ids, attention_mask, token_count):
    states = {
        value.name: np.zeros((len(input_ids), value.shape[1], 0, value.shape[3]), np.float32)
        for value in session.get_inputs()[3:]
    }
    tokens = [input_ids]
    for _ in range(token_count):
        position_ids = (attention_mask.cumsum(1) - 1).clip(0)[:, -tokens[-1].shape[1] :]
        inputs = {"input_ids": tokens[-1], "attention_mask": attention_mask, "position_ids": position_ids}
        names = [name.replace("past_key_values", "present") for name in states]
        logits, *presents = session.run(["logits", *names], inputs | states)
        states = dict(zip(states, presents, strict=True))
        tokens.append(logits[:, -1:].argmax(-1))
        attention_mask = np.pad(attention_mask, ((0, 0), (0, 1)), constant_values=1)
    return np.concatenate(tokens, 1)


@pytest.mark.parametrize(
    ("model_type", "options", "formats"),
    [
        ("llama", {"num_key_value_heads": 2}, ("int4",)),
        pytest.param("llama", {"num_key_value_heads": 2}, ("int8", "int8"), marks=pytest.mark.slow),
        pytest.param("gpt2", {}, ("int4",), marks=pytest.mark.slow),
        pytest.param("gemma3_text", {"num_key_value_heads": 1, "head_dim": 16, **GEMMA3}, (), marks=pytest.mark.slow),
    ],
)
def test_greedy_decoding_matches_generate(tmp_path, model_type, options, formats):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    if formats:
        fx.apply_aware_substitution(fx.fuse_parallel_linears(model, allow_no_match=True), *formats)
    path = fx.export_onnx(model, {"input_ids": INPUT_IDS[:1]}, tmp_path / "model.onnx", kv_cache=True)
    session = onnxruntime.InferenceSession(path)
    past = session.get_inputs()[4]
    assert (past.name, past.shape[::2]) == ("past_key_values.0.value", ["batch_size", "past_sequence_length"])
    mask = (INPUT_IDS != 0).long()
    expected = model.generate(
        INPUT_IDS, attention_mask=mask, max_new_tokens=12, do_sample=False, cache_implementation=None
    )
    assert decode_greedily(session, INPUT_IDS.numpy(), mask.numpy(), 12).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: torch.nn.Embedding(96, 4), "decoder-only transformers model, not Embedding"),
        (lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)), "kv_cache=True needs"),
        (lambda: transformers.MambaForCausalLM(transformers.MambaConfig(**SIZES)), "one key and one value per layer"),
    ],
)
def test_model_without_keys_and_values_is_refused(tmp_path, create_model, message):
    with pytest.raises(ExportError, match=message):
        fx.export_onnx(create_model(), {"input_ids": INPUT_IDS}, tmp_path / "model.onnx", kv_cache=True)
