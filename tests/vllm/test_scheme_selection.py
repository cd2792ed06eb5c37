"""Exports are parsed by vLLM, which selects a scheme and a kernel for each layer and loads its tensors.

No kernel is run.
"""

import json
import re
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from composer_fx import fx
from composer_fx.fx.export import describe_serving
from tests.fx.targets.helpers import INPUTS, build_model, train_one_step

FUSED_LAYERS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
MIXED_RULES = [{"modules": "*.mlp.*", "weight": "int4", "input": None}, {"modules": "lm_head", "weight": "int8"}]
# Each setting has the target that it is trained for, which provides its numerics.
SETTINGS = {
    "w4a16": ("vllm", "int4"),
    "w4a16-asymmetric": ("vllm", {"format": "int4", "symmetric": False, "group_size": 128}),
    "w3a16": ("vllm", {"format": "int3", "group_size": 64}),
    "w8a16": ("vllm", "int8"),
    "w8a8": ("vllm", "int8", "int8"),
    "w8a8-static": ("vllm", "int8", {"format": "int8", "observer": "minmax", "symmetric": False}),
    "w4a8": ("vllm:a100", "int4", "int8"),
    "mixed": ("vllm", "int8", "int8", MIXED_RULES),
    "fp8-weights": ("vllm", "fp8"),
    "fp8": ("vllm:h100", "fp8", "fp8"),
    "fp8-static": ("vllm:h100", {"format": "fp8", "granularity": "tensor"}, {"format": "fp8", "observer": "minmax"}),
    "nvfp4-weights": ("vllm", "nvfp4"),
    "nvfp4": ("vllm:b200", "nvfp4", "nvfp4"),
    "mxfp4-weights": ("vllm:h100", "mxfp4"),
    "mxfp4": ("vllm:b200", "mxfp4", "mxfp4"),
    "mxfp4-hadamard": ("vllm:b200", *[{"format": "mxfp4", "hadamard": True}] * 2),
    "kv-cache": ("vllm", "int4", None, [{"ops": "kv_cache", "input": "fp8"}]),
    "mxfp8-weights": ("vllm:h100", "mxfp8"),
    "mxfp8": ("vllm:b200", "mxfp8", "mxfp8"),
}


@cache
def export_setting(name, model_type="llama"):
    """Returns the quantization config, the tensors and the description of an export."""
    target, *formats = SETTINGS[name]
    model = build_model(model_type, hidden_size=256, intermediate_size=256, head_dim=64)
    model = train_one_step(fx.apply_aware_substitution(model, *formats, target=target))
    with TemporaryDirectory() as directory:
        path = fx.export_pretrained(model, INPUTS, Path(directory), packed=True)
        config = json.loads((path / "config.json").read_text())["quantization_config"]
        tensors = {key: tensor.clone() for key, tensor in load_file(path / "model.safetensors").items()}
        return config, tensors, describe_serving(path)


@contextmanager
def parse_config(config, description):
    from vllm.config import CompilationConfig, KernelConfig, vllm
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig

    backend = re.search(r"--linear-backend (\w+)", description)
    engine_config = SimpleNamespace(
        model_config=SimpleNamespace(dtype=torch.bfloat16, quantization_config=None),
        kernel_config=KernelConfig(linear_backend=backend[1] if backend else "auto"),
        compilation_config=CompilationConfig(custom_ops=["none"], mode=0),
    )
    group = SimpleNamespace(rank_in_group=0, world_size=1)
    with patch.object(vllm, "_current_vllm_config", engine_config), patch.object(parallel_state, "_TP", group):
        parsed = CompressedTensorsConfig.from_config(config)
        parsed.packed_modules_mapping = FUSED_LAYERS
        yield parsed


def build_layers(parsed):
    """Returns vLLM's layers of a Llama block, each with the shard id of every linear in the checkpoint."""
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear

    options = {"bias": False, "params_dtype": torch.bfloat16, "quant_config": parsed}
    attention, mlp = "model.layers.0.self_attn", "model.layers.0.mlp"
    return {
        QKVParallelLinear(256, 64, 4, 2, prefix=f"{attention}.qkv_proj", **options): {
            f"{attention}.{shard}_proj": (shard,) for shard in "qkv"
        },
        RowParallelLinear(256, 256, prefix=f"{attention}.o_proj", **options): {f"{attention}.o_proj": ()},
        MergedColumnParallelLinear(256, [256, 256], prefix=f"{mlp}.gate_up_proj", **options): {
            f"{mlp}.gate_proj": (0,),
            f"{mlp}.up_proj": (1,),
        },
    }


def get_loadable_parameters(layer):
    return {name: value for name, value in layer.named_parameters() if value.numel() or "hadamard" in name}


def get_kernel_name(layer):
    kernel = next(value for value in vars(layer.scheme).values() if type(value).__name__.endswith("Kernel"))
    return type(kernel).__name__


def get_humming_input_bits(layer):
    """Humming chooses its input type when it prepares the weights, which is interrupted before it needs a GPU."""
    from vllm.model_executor.layers.quantization.utils.humming import linear

    def convert_schema(schema, param_dtype, **_):
        return schema.to_humming_schema(param_dtype), {}

    choose_schema = linear.check_and_fallback_input_schema
    with (
        patch.object(linear, "check_and_fallback_input_schema", side_effect=InterruptedError) as recorder,
        patch("torch.cuda.device", nullcontext),
        patch("humming.schema.base.BaseWeightSchema.convert_humming", convert_schema),
        pytest.raises(InterruptedError),
    ):
        layer.scheme.process_weights_after_loading(layer)
    dtype = choose_schema(**recorder.call_args.kwargs).a_dtype
    return 16 if dtype is None else dtype.num_bits


def keeps_activation_format(layer, trained):
    if get_kernel_name(layer).startswith("Humming"):
        return get_humming_input_bits(layer) == (trained.num_bits if trained else 16)
    return bool(re.search("Marlin|Machete|Conch|A16", get_kernel_name(layer))) == (trained is None)


@pytest.mark.parametrize("name", SETTINGS)
def test_vllm_loads_the_tensors_and_agrees_with_the_description(name, gpu, monkeypatch):
    config, tensors, description = export_setting(name)
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", str(int("VLLM_STRICT_QUANT_SCHEME=1" in description)))
    with parse_config(config, description) as parsed:
        layers = build_layers(parsed)
    matches = []
    for layer, shards in layers.items():
        parameters = get_loadable_parameters(layer)
        for prefix, shard_id in shards.items():
            stored = {key.removeprefix(f"{prefix}."): value for key, value in tensors.items() if key.startswith(prefix)}
            assert stored.keys() == parameters.keys()
            for key, value in stored.items():
                assert torch.equal(value.to(parameters[key].dtype).double(), value.double()), key
                parameters[key].weight_loader(parameters[key], value, *shard_id)
        trained = parsed.get_scheme_dict(layer, layer.prefix)["input_activations"]
        matches.append(keeps_activation_format(layer, trained))
    is_servable = bool(re.search(f"can serve it as trained on .*{gpu.upper()}", description))
    assert all(matches) == is_servable, list(map(get_kernel_name, layers))


def test_kv_cache_scales_are_loaded(gpu):
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

    config, tensors, description = export_setting("kv-cache")
    with parse_config(config, description) as parsed:
        compressed_tensors.CompressedTensorsKVCacheMethod(parsed).create_weights(layer := torch.nn.Module())
    for name in ("k_scale", "v_scale"):
        stored, parameter = tensors[f"model.layers.0.self_attn.{name}"], layer.get_parameter(name)
        assert (stored.shape, stored.dtype) == (parameter.shape, parameter.dtype)


def test_quantized_head_gets_its_own_scheme(gpu):
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    config, tensors, description = export_setting("mixed")
    with parse_config(config, description) as parsed:
        head = ParallelLMHead(128, 256, params_dtype=torch.bfloat16, quant_config=parsed, prefix="lm_head")
    assert {f"lm_head.{key}": value.shape for key, value in get_loadable_parameters(head).items()} == {
        key: value.shape for key, value in tensors.items() if key.startswith("lm_head")
    }


@pytest.mark.parametrize(
    ("name", "module_name", "class_name"),
    [
        ("w4a16", "wna16", "CompressedTensorsWNA16MoEMethod"),
        ("w8a8", "w8a8_int8", "CompressedTensorsW8A8Int8MoEMethod"),
        ("fp8", "w8a8_fp8", "CompressedTensorsW8A8Fp8MoEMethod"),
        ("nvfp4", "w4a4_nvfp4", "CompressedTensorsW4A4Nvfp4MoEMethod"),
        ("mxfp4", "w4a4_mxfp4", "CompressedTensorsW4A4Mxfp4MoEMethod"),
        ("mxfp8", "w8a8_mxfp8", "CompressedTensorsW8A8Mxfp8MoEMethod"),
    ],
)
def test_experts_select_their_method_and_the_router_none(name, module_name, class_name, gpu):
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_moe as moe

    config, tensors, description = export_setting(name, "mixtral")
    prefix = "model.layers.0.block_sparse_moe"
    layer = SimpleNamespace(ckpt_gate_proj_name="w1", ckpt_up_proj_name="w3", ckpt_down_proj_name="w2", moe_config=None)
    # The constructors need a running engine.
    with (
        parse_config(config, description) as parsed,
        patch(f"{moe.__name__}.compressed_tensors_moe_{module_name}.{class_name}") as method_class,
    ):
        method = moe.CompressedTensorsMoEMethod.get_moe_method(parsed, layer, f"{prefix}.experts")
        assert parsed.get_scheme(torch.nn.Linear(1, 1), f"{prefix}.gate") is None
    assert method is method_class.return_value and f"{prefix}.experts.3.w3.weight_scale" in tensors
