"""The rule for `kv_cache`, against a transformers cache that rounds what it stores."""

import copy

import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import load_file

from composer_fx import fx
from composer_fx.fx.numerics import quantize
from tests.fx.export.helpers import compute_relative_error
from tests.fx.targets.helpers import INPUTS, build_model

FP8_RULE = {"ops": "kv_cache", "input": "fp8"}


class RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(
            *(quantize(tensor, "int4", role="activation") for tensor in (keys, values)), *args, **kwargs
        )


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt_neox"])
def test_equals_a_cache_that_rounds_keys_and_values(model_type, attention):
    reference = build_model(model_type, attn_implementation=attention).eval()
    model = fx.apply_aware_substitution(copy.deepcopy(reference), rules=[{"ops": "kv_cache", "input": "int4"}])
    expected = reference(**INPUTS, past_key_values=RoundingCache()).logits
    torch.testing.assert_close(model(**INPUTS).logits, expected)
    assert not torch.allclose(reference(**INPUTS).logits, expected, atol=1e-4)


def test_rule_without_ops_does_not_select_the_cache():
    model = fx.apply_aware_substitution(build_model(), rules=[{"input": "int8"}, {"ops": "kv_cache", "input": None}])
    model(**INPUTS)
    assert not any("kv_cache" in name for name in fx.calibrations(model)[0])


def test_packed_export_holds_the_scales_and_transformers_applies_them(tmp_path):
    model = build_model(num_hidden_layers=2, initializer_range=0.2).eval()
    fx.calibrate_model(fx.apply_aware_substitution(model, "int8", rules=[FP8_RULE], target="vllm"), [INPUTS])
    fx.export_pretrained(model, INPUTS, tmp_path, packed=True)
    expected = model(**INPUTS, use_cache=True)
    stored = load_file(tmp_path / "model.safetensors")["model.layers.0.self_attn.k_scale"]
    keys, _ = next(iter(expected.past_key_values))[:2]
    torch.testing.assert_close(stored, keys.abs().max().reshape(1) / 448)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, torch_dtype=torch.float32)
    float_cache_error = compute_relative_error(fx.restore(model)(**INPUTS).logits, expected.logits)
    assert compute_relative_error(loaded(**INPUTS).logits, expected.logits) < 0.2 * float_cache_error


def test_onnx_export_rounds_the_cache(tmp_path):
    model = build_model(initializer_range=0.2).eval()
    float_logits = model(**INPUTS).logits
    expected = fx.apply_aware_substitution(model, rules=[FP8_RULE], target="onnxruntime")(**INPUTS).logits
    session = onnxruntime.InferenceSession(fx.export_onnx(model, INPUTS, tmp_path / "model.onnx"))
    actual = torch.from_numpy(session.run(["logits"], {"input_ids": INPUTS["input_ids"].numpy()})[0])
    assert compute_relative_error(actual, expected) < 0.1 * compute_relative_error(float_logits, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": [FP8_RULE | {"input": "int8"}]}, "nearest setting that it serves is input='fp8'"),
        ({"rules": [FP8_RULE | {"modules": "layers.0"}]}, "one KV cache format for all layers"),
        ({"rules": [FP8_RULE], "exclude": "self_attn"}, "one KV cache format for all layers"),
        ({"rules": [FP8_RULE], "weights": "q4_0", "target": "llama.cpp"}, "can't serve a rule for `kv_cache`"),
    ],
)
def test_cache_that_the_target_lacks_is_refused_before_training(options, message):
    with pytest.raises((ValueError, fx.TransformError), match=message):
        fx.apply_aware_substitution(build_model(), **{"weights": "int4", "target": "vllm"} | options)(**INPUTS)
