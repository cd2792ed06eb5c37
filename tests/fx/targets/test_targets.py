import ast
import copy
import re

import pytest
import torch

from composer_fx import fx
from composer_fx.fx.functions import get_quantized_weights
from composer_fx.fx.numerics import parse_format
from composer_fx.fx.targets import parse_target
from tests.fx.targets.helpers import INPUTS, build_model, train_one_step


def get_weights(model):
    return {weight.parameter_name.split(".")[-2]: weight for weight in get_quantized_weights(model)}


@pytest.mark.parametrize(
    ("name", "expected"),
    [("vLLM", "vllm"), ("VLLM-H100", "vllm:h100"), ("vllm:blackwell", "vllm:b200"), (" llama_cpp", "llama.cpp")],
)
def test_target_name_is_normalized(name, expected):
    assert parse_target(name).name == expected


def test_unknown_target_suggests_a_name():
    with pytest.raises(ValueError, match="did you mean 'vllm:h100'"):
        fx.apply_aware_substitution(build_model(), "int4", target="vllm:h10")


def test_vllm_int8_activations_follow_its_formula():
    values = torch.randn(5, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    scale = values.float().abs().amax(-1, keepdim=True) / 127
    actual = fx.quantize(values, parse_target("vllm").parse_format("int8", "activation"))
    assert torch.equal(actual, ((values.float() * (1 / scale)).round() * scale).bfloat16())


def test_vllm_weight_scales_are_exact_in_bfloat16():
    model = train_one_step(fx.apply_aware_substitution(build_model(), "int4", target="vllm"))
    weight = get_weights(model)["up_proj"]
    scale = weight.quantizer.encode(weight.parameter).scales.scale
    assert torch.equal(scale, (weight.parameter.unflatten(1, (-1, 32)).abs().amax(-1) / 7.5).bfloat16().float())


def test_provided_options_are_kept():
    fmt = parse_target("vllm").parse_format({"Format": "int8", "Symmetric": False}, "activation")
    assert not fmt.symmetric and parse_format(fmt.to_spec()) == fmt


@pytest.mark.parametrize(
    ("target", "weights", "activations", "expected"),
    [
        ("vllm", "int4", "int8", "weights='int4', activations=None"),
        ("vllm:a100", "int4", {"format": "int8", "symmetric": False}, "activations='int8'"),
        ("vllm", "fp8", "fp8", "target='vllm:h100' or 'vllm:b200' serves"),
        ("vllm:h100", "nvfp4", "nvfp4", "activations=None; target='vllm:b200'"),
        ("vllm", "mxfp4", None, "weights='nvfp4'"),
        ("vllm:b200", "mxfp4", {"format": "mxfp4", "scale_rule": "floor"}, "activations='mxfp4'"),
        ("vllm", {"format": "int4", "group_size": 16}, None, "weights='int4'"),
        ("vllm", None, "int8", "nearest"),
        ("llama.cpp", "int4", None, "weights='q4_0'"),
        ("llama.cpp", {"format": "int4", "symmetric": False}, None, "weights='q4_1'"),
        ("llama.cpp", "int8", "int8", "weights='q8_0', activations='q8_0'"),
        ("transformers", "q4_0", None, "weights='int4'"),
    ],
    ids=str,
)
def test_refusal_names_a_setting_that_is_accepted(target, weights, activations, expected):
    with pytest.raises(ValueError, match=re.escape(expected)) as error:
        fx.apply_aware_substitution(torch.nn.Linear(64, 64), weights, activations, target=target)
    suggestion = re.search(r"serves is weights=(.*), activations=([^;]*)", str(error.value)).groups()
    fx.apply_aware_substitution(torch.nn.Linear(64, 64), *map(ast.literal_eval, suggestion), target=target)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": "*.k_proj"}, "as one layer"),
        ({"rules": [{"modules": "*.up_proj", "weight": "int8"}]}, "as one layer"),
        ({"rules": [{"modules": "*.down_proj", "weight": "bfp16"}]}, "down_proj with weights bfp16"),
        ({"rules": [{"ops": "softmax", "output": "int8"}]}, "a rule for `softmax`"),
    ],
    ids=str,
)
def test_unservable_layer_is_refused_before_training(options, message):
    with pytest.raises((ValueError, fx.TransformError), match=message):
        fx.apply_aware_substitution(build_model(), "int4", target="vllm", **options)(**INPUTS)


@pytest.mark.parametrize(("target", "weights"), [("vllm", "int4"), ("llama.cpp", "q4_0")])
def test_layer_with_a_partial_group_stays_in_float(target, weights):
    model = train_one_step(fx.apply_aware_substitution(build_model(intermediate_size=100), weights, target=target))
    assert "down_proj" not in get_weights(model) and "up_proj" in get_weights(model)
    assert "doesn't divide its width, 100" in str(fx.report(model))


@pytest.mark.parametrize("weights", ["nvfp4", {"format": "fp8", "granularity": "tensor"}], ids=str)
@pytest.mark.parametrize("is_fused", [False, True])
def test_fused_layers_share_their_current_tensor_scale(weights, is_fused):
    model = fx.apply_aware_substitution(build_model(), weights, target="vllm")
    model = copy.deepcopy(train_one_step(fx.fuse_parallel_linears(model) if is_fused else model))
    model.model.layers[0].self_attn.k_proj.weight.data[0, 0] = 21
    model(**INPUTS)
    scales = {name: weight.quantizer.encode(weight.parameter).scales for name, weight in get_weights(model).items()}
    scales = {name: float(scale.tensor_scale or scale.scale) for name, scale in scales.items()}
    assert scales["q_proj"] == scales["k_proj"] == scales["v_proj"] == 21 / 448 / (6 if weights == "nvfp4" else 1)
    assert scales["gate_proj"] == scales["up_proj"] != scales["down_proj"]


def test_llama_cpp_refuses_an_unsupported_architecture():
    with pytest.raises(fx.TransformError, match="MixtralForCausalLM"):
        fx.apply_aware_substitution(build_model("mixtral"), "q4_0", target="llama.cpp")(**INPUTS)


def test_experts_without_a_packed_layout_stay_in_float():
    model = train_one_step(fx.apply_aware_substitution(build_model("gpt_oss"), "int4", target="vllm"))
    assert "experts" not in get_weights(model) and "no matrix per expert" in str(fx.report(model))
