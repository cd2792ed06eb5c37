"""The peers, with their recommended settings. Each function returns a model that runs with fake quantization.

llm-compressor pins an older torch, so: pip install --no-deps llmcompressor auto-round loguru nvidia-ml-py
"""

from contextlib import suppress

import datasets
import torch
import transformers
from torch import nn

from ..quantization import is_body_linear, make_gradient_contiguous, prepare_torchao_input
from .protocol import (
    CALIBRATION_ROWS,
    IMAGE_MODEL,
    LENGTH,
    MODELS,
    fine_tune,
    load_batches,
    load_float_model,
    load_pretrained_model,
    load_tokenizer,
    load_tokens,
)


def _replace_conv1d(model: nn.Module) -> nn.Module:
    """Replaces each of transformers' Conv1D with the equal nn.Linear, which is all that llm-compressor packs."""
    for path, module in list(model.named_modules()):
        if isinstance(module, transformers.Conv1D):
            linear = nn.Linear(*module.weight.shape)
            linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
            model.set_submodule(path, linear)
    return model


def run_gptq(model_name: str, setting: str) -> nn.Module:
    """llm-compressor's GPTQ on the fine-tuned model, with its default activation ordering and damping."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    if setting.startswith("int4"):
        int8 = QuantizationArgs(num_bits=8, strategy="token", symmetric=False, dynamic=True)
        scheme = QuantizationScheme(
            targets=["Linear"],
            weights=QuantizationArgs(num_bits=4, strategy="group", group_size=32),
            input_activations=int8 if setting == "int4-int8" else None,
        )
    else:
        scheme = preset_name_to_scheme(setting.upper(), ["Linear"])
    model = _replace_conv1d(load_float_model(model_name))
    batches = [inputs for inputs, _ in load_batches(model_name, "calibration")]
    recipe = GPTQModifier(config_groups={"linears": scheme}, ignore=["lm_head", "classifier"])
    if model_name == IMAGE_MODEL:
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        processor = transformers.AutoImageProcessor.from_pretrained(MODELS[model_name])
        oneshot(model=model, processor=processor, dataset=loader, recipe=recipe)
    else:
        rows = load_tokens(model_name, "calibration")
        oneshot(
            model=model,
            processor=load_tokenizer(model_name),
            dataset=datasets.Dataset.from_dict({"input_ids": rows, "attention_mask": torch.ones_like(rows)}),
            recipe=recipe,
            max_seq_length=LENGTH,
            num_calibration_samples=CALIBRATION_ROWS,
        )
    with suppress(RuntimeError), torch.no_grad():  # the first call decompresses FP4 weights to bfloat16, and then fails
        model(**batches[0])
    return model.float()


def run_torchao_qat(model_name: str, setting: str, scale_rule: str = "rceil") -> nn.Module:
    """Runs the fine-tune with torchao's fake quantization. "rceil" is its default MX scale rule."""
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.qat import MXFakeQuantizeConfig
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    if setting.startswith("int4"):
        weights = IntxFakeQuantizeConfig(torch.int4, group_size=32)
        int8 = IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
        activations = int8 if setting == "int4-int8" else None
    else:
        weights = activations = MXFakeQuantizeConfig(
            torch.float4_e2m1fn_x2, scaling_mode=ScaleCalculationMode(scale_rule)
        )
    model = load_pretrained_model(model_name)
    linear_paths = [path for path, module in model.named_modules() if is_body_linear(module, path)]
    quantize_(model, QATConfig(activation_config=activations, weight_config=weights, step="prepare"), is_body_linear)
    for path in [] if setting.startswith("int4") else linear_paths:
        model.get_submodule(path).register_forward_pre_hook(prepare_torchao_input)
        model.get_submodule(path).register_forward_hook(make_gradient_contiguous)
    return fine_tune(model, model_name)


def run_auto_round(model_name: str, setting: str) -> nn.Module:
    """AutoRound's default of 200 iterations a block, for int4 weights alone."""
    from auto_round import AutoRound

    assert setting == "int4"
    rounding = AutoRound(
        load_float_model(model_name),
        load_tokenizer(model_name),
        scheme="W4A16",
        group_size=32,
        dataset=list(load_tokens(model_name, "calibration").split(1)),
        nsamples=CALIBRATION_ROWS,
        seqlen=LENGTH,
        device_map="cpu",
    )
    return rounding.quantize()[0].float()
