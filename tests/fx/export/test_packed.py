import json
import re
from importlib.metadata import version

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file

from composer_fx import fx
from composer_fx.fx.export import describe_serving
from composer_fx.fx.functions import get_quantized_weights
from composer_fx.fx.numerics import decode
from tests.fx.export.helpers import compute_relative_error
from tests.fx.targets.helpers import INPUTS, build_model, train_one_step

FP8, FP8_TENSOR = {"format": "fp8", "granularity": "channel"}, {"format": "fp8", "granularity": "tensor"}
STATIC_FP8, STATIC_INT8 = {"format": "fp8", "observer": "minmax"}, {"format": "int8", "observer": "minmax"}
ASYMMETRIC_INT4 = {"format": "int4", "symmetric": False}


def skip_unless_decodable(formats):
    if re.search("mxfp|nvfp|mixed", str(formats)) and version("compressed-tensors").startswith("0.14."):
        pytest.skip("compressed-tensors 0.14 can't decode NVFP4, MX or mixed formats")


def export_packed(directory, *formats, model=None, **options):
    skip_unless_decodable(formats)
    model = train_one_step(fx.apply_aware_substitution(model or build_model(), *formats, **options))
    fx.export_pretrained(model, INPUTS, directory, packed=True)
    return model


def load_model(directory, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, torch_dtype=dtype)
    return model, model(**INPUTS).logits.detach()  # the first call decompresses the weights


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def assert_weights_are_equal(loaded, model):
    for weight in get_quantized_weights(model):
        expected = decode(weight.quantizer.encode(weight.parameter, weight.axes.dims))
        actual = loaded.get_parameter(weight.parameter_name)
        rtol = 2**-7 if weight.format.tensor_scale else 0  # compressed-tensors decodes NVFP4 in bfloat16
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("target", "weights", "activations", "storage_format", "bits"),
    [
        ("vllm", "int4", None, "pack-quantized", 4),
        ("vllm", ASYMMETRIC_INT4, None, "pack-quantized", 4),
        ("vllm", "int8", "int8", "int-quantized", 8),
        ("vllm", {"format": "int8", "granularity": "tensor"}, STATIC_INT8, "int-quantized", 8),
        ("vllm", "fp8", None, "float-quantized", 8),
        ("vllm", "nvfp4", None, "nvfp4-pack-quantized", 4),
        ("vllm:a100", "int4", "int8", "pack-quantized", 4),
        ("vllm:h100", "fp8", "fp8", "float-quantized", 8),
        ("vllm:h100", FP8_TENSOR, STATIC_FP8, "float-quantized", 8),
        ("vllm:h100", "mxfp4", None, "mxfp4-pack-quantized", 4),
        ("vllm:b200", "nvfp4", "nvfp4", "nvfp4-pack-quantized", 4),
        ("vllm:h100", "mxfp8", None, "mxfp8-quantized", 8),
        ("vllm:b200", "mxfp8", "mxfp8", "mxfp8-quantized", 8),
        ("transformers", "mxfp4", "mxfp4", "mxfp4-pack-quantized", 4),
        (None, "int8", STATIC_INT8, "int-quantized", 8),
    ],
    ids=str,
)
def test_transformers_loads_the_trained_weights(target, weights, activations, storage_format, bits, tmp_path):
    model = export_packed(tmp_path, weights, activations, target=target)
    assert read_config(tmp_path)["quantization_config"]["format"] == storage_format
    stored = load_file(tmp_path / "model.safetensors")
    assert max(tensor.nbytes for key, tensor in stored.items() if "up_proj" in key) == 64 * 128 * bits // 8
    loaded, logits = load_model(tmp_path, "auto")
    assert_weights_are_equal(loaded, model)
    tolerance = (0.1 if activations else 0.02) if loaded.dtype == torch.bfloat16 else 0.01 if activations else 1e-5
    assert compute_relative_error(logits, model(**INPUTS).logits) < tolerance
    assert target == "transformers" or "vllm serve" in describe_serving(tmp_path)


def test_w8a8_is_mixed_with_w4a8(tmp_path):
    model = export_packed(
        tmp_path, "int8", "int8", rules=[{"modules": "*.down_proj", "ops": "linear", "weight": "int4"}]
    )
    assert_weights_are_equal(load_model(tmp_path)[0], model)


def test_stored_scales_are_exported(tmp_path):
    model = fx.apply_aware_substitution(build_model(), "int4")
    for weight in get_quantized_weights(train_one_step(model)):
        weight.quantizer.stored_scales = weight.quantizer.encode(weight.parameter * 0.7).scales
    fx.export_pretrained(model, INPUTS, tmp_path, packed=True)
    assert torch.equal(
        load_file(tmp_path / "model.safetensors")[f"{weight.parameter_name}_scale"],
        weight.quantizer.stored_scales.scale,
    )
    assert_weights_are_equal(load_model(tmp_path)[0], model)


@pytest.mark.parametrize("is_tied", [False, True])
def test_mixed_precision_with_a_quantized_head(is_tied, tmp_path):
    skip_unless_decodable("mixed")
    rules = [{"modules": "*.down_proj", "weight": "int4", "input": None}, {"modules": "lm_head", "weight": "fp8"}]
    model = build_model(tie_word_embeddings=is_tied)
    export_packed(tmp_path, "int8", "int8", model=model, rules=rules, target="vllm")
    groups = read_config(tmp_path)["quantization_config"]["config_groups"].values()
    assert {group["format"]: group["targets"] for group in groups} == {
        "int-quantized": ["Linear"],
        "pack-quantized": ["model.layers.0.mlp.down_proj"],
        "float-quantized": ["lm_head"],
    }
    loaded, _ = load_model(tmp_path)
    assert_weights_are_equal(loaded, model)
    assert torch.equal(loaded.model.embed_tokens.weight, model.model.embed_tokens.weight)


@pytest.mark.parametrize(
    ("model_type", "weights", "options", "is_packed"),
    [
        ("mixtral", "int4", {"target": "vllm"}, True),
        ("qwen3_moe", FP8, {}, True),
        ("qwen2_moe", "mxfp4", {}, True),
        ("llama4_text", "int4", {}, True),
        ("llama4_text", "int4", {"exclude": "*.experts"}, False),
        ("mixtral", "int4", {"exclude": "*.experts"}, False),
        ("gpt_oss", "int4", {}, False),
    ],
    ids=str,
)
def test_transformers_loads_experts(model_type, weights, options, is_packed, tmp_path):
    model = export_packed(tmp_path, weights, model=build_model(model_type), **options)
    assert (
        any(".experts.3." in key and "scale" in key for key in load_file(tmp_path / "model.safetensors")) == is_packed
    )
    tolerance = 0.02 if weights == "mxfp4" else 1e-5
    assert compute_relative_error(load_model(tmp_path, "auto")[1], model(**INPUTS).logits) < tolerance


@pytest.mark.skipif(Version(transformers.__version__).major < 5, reason="experts are not stacked")
@pytest.mark.parametrize("target", [None, "vllm"])
@pytest.mark.slow
def test_experts_that_transformers_cannot_decode_are_packed_only_for_vllm(target, tmp_path):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    model = export_packed(tmp_path, "nvfp4", model=build_model("mixtral"), target=target)
    prefix = "model.layers.0.block_sparse_moe.experts.2.w3."
    stored = load_file(tmp_path / "model.safetensors")
    tensors = {key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix)}
    assert ("Don't load it in transformers" if target else "stored as floats") in describe_serving(tmp_path)
    if target:
        compressor = BaseCompressor.get_value_from_registry("nvfp4-pack-quantized")
        tensors = compressor.decompress(tensors, preset_name_to_scheme("NVFP4A16", []))
    expected = fx.quantize(model.model.layers[0].mlp.experts.gate_up_proj, "nvfp4")[2, 128:]
    torch.testing.assert_close(tensors["weight"].float(), expected, rtol=2**-7, atol=0)


@pytest.mark.parametrize("activations", [None, "int8"])
def test_partial_group_is_stored_as_floats(activations, tmp_path):
    skip_unless_decodable(activations and "mixed")
    model = export_packed(tmp_path, "int4", activations, model=build_model(intermediate_size=100))
    assert load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.down_proj.weight"].is_floating_point()
    loaded, logits = load_model(tmp_path)
    assert_weights_are_equal(loaded, model)
    assert compute_relative_error(logits, model(**INPUTS).logits) < (0.005 if activations else 1e-5)


@pytest.mark.parametrize(
    ("formats", "expected"),
    [
        (("int4", "int8"), "can't serve it as trained on A100, H100, B200"),
        (("nvfp4",), "differ in format or tensor scale"),
        ((FP8, {"format": "fp8", "granularity": "token"}), "can serve it as trained on H100, B200"),
    ],
    ids=str,
)
def test_export_without_a_target_says_whether_vllm_can_serve_it(formats, expected, tmp_path, caplog):
    with caplog.at_level("INFO", "composer_fx"):
        export_packed(tmp_path, *formats)
    assert expected in describe_serving(tmp_path) and expected in caplog.text


@pytest.mark.slow
def test_lora_keeps_the_shared_tensor_scale(tmp_path):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = export_packed(tmp_path, "nvfp4", model=peft.get_peft_model(build_model(), config), target="vllm")
    rebuilt = fx.load_pretrained(fx.export_pretrained(model, INPUTS, tmp_path / "hf"))
    torch.testing.assert_close(rebuilt(**INPUTS).logits, model(**INPUTS).logits)
    assert "vllm serve" in describe_serving(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_exact_source_dtype_is_kept(dtype, tmp_path):
    model = build_model(tie_word_embeddings=True).to(dtype)
    model = transformers.AutoModelForCausalLM.from_config(model.config, torch_dtype=torch.float32)
    model.load_state_dict({key: value.to(dtype) for key, value in model.state_dict().items()})
    fx.export_pretrained(fx.fuse_parallel_linears(model).eval(), INPUTS, tmp_path)
    assert {tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()} == {dtype}
    assert load_model(tmp_path, "auto")[0].dtype == dtype
    assert torch.equal(fx.load_pretrained(tmp_path)(**INPUTS).logits, model(**INPUTS).logits)


def test_bfloat16_model_is_packed(tmp_path):
    config = build_model().config
    model = export_packed(
        tmp_path, "int4", model=transformers.AutoModelForCausalLM.from_config(config, torch_dtype=torch.bfloat16)
    )
    assert torch.equal(load_model(tmp_path, "auto")[1], model(**INPUTS).logits)
    assert "vllm serve" in describe_serving(tmp_path)


@pytest.mark.parametrize("packed", [False, True])
def test_added_parametrization_is_exported(packed, tmp_path):
    model = build_model()
    torch.nn.utils.parametrizations.weight_norm(model.model.layers[0].mlp.down_proj)
    expected = train_one_step(fx.apply_aware_substitution(model, "int4"))(**INPUTS).logits
    fx.export_pretrained(model, INPUTS, tmp_path, packed=packed)
    torch.testing.assert_close(load_model(tmp_path)[1], expected)
    assert torch.equal(model(**INPUTS).logits, expected)


@pytest.mark.slow
def test_builtin_parametrization_is_exported(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    convolutions = {"conv_dim": [32], "conv_stride": [5], "conv_kernel": [10], "num_conv_pos_embeddings": 8}
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes, **convolutions))
    inputs = {"input_values": torch.randn(2, 100)}
    expected = fx.apply_aware_substitution(model, "int8").eval()(**inputs).last_hidden_state
    rebuilt = fx.load_pretrained(fx.export_pretrained(model, inputs, tmp_path))
    torch.testing.assert_close(rebuilt(**inputs).last_hidden_state, expected)


@pytest.mark.parametrize("weights", ["int4", "nvfp4", FP8_TENSOR], ids=str)
@pytest.mark.slow
def test_calibrated_model_is_servable_by_its_target(weights, tmp_path):
    skip_unless_decodable(weights)
    model = fx.apply_aware_substitution(build_model(), weights, target="vllm").eval()
    fx.calibrate_model(model, [INPUTS])
    fx.export_pretrained(model, INPUTS, tmp_path, packed=True)
    assert "can serve it as trained on A100, H100, B200" in describe_serving(tmp_path)
    assert_weights_are_equal(load_model(tmp_path, "auto")[0], model)
