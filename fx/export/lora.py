"""Merging of PEFT adapters into the copy of a model that is exported."""

import inspect
from typing import Any

from torch import nn

from ..adapters import get_base_layer, is_adapter, is_pretrained_model
from ..passes.quantization import FakeQuantizePass, merge_quantized_adapters
from ..runtime import get_guarded_forward, get_guarded_forwards, install_forwards
from .errors import ExportError


def merge_quantized_lora(model: nn.Module) -> None:
    """Merges the quantized LoRA layers of the copy `model`, so that each quantizer reads a parameter."""
    if any(map(is_adapter, model.modules())):
        for forward in get_guarded_forwards(model)[:1]:  # the model may not have run since it got its adapters
            install_forwards(forward.ref.module, forward.path, forward.manager)
        merge_quantized_adapters(model)
        _update_tie_flags(model)


def _update_tie_flags(model: nn.Module) -> None:
    """Clears `tie_word_embeddings` where the head has a weight of its own, which `from_pretrained` would discard."""
    for module in filter(is_pretrained_model, model.modules()):
        config: Any = module.config
        weight = getattr(module.get_output_embeddings(), "weight", None)  # pyright: ignore[reportCallIssue]
        is_tied = any(isinstance(child, nn.Embedding) and child.weight is weight for child in module.modules())
        configs = [part for part in (config, config.get_text_config()) if getattr(part, "tie_word_embeddings", False)]
        if weight is None or is_tied or not configs:
            continue
        if "tie_word_embeddings" in inspect.unwrap(type(module).forward).__code__.co_names:  # T5 scales its output
            raise ExportError(f"adapters untie the head of {type(module).__name__}, whose forward depends on the tie")
        for tied_config in configs:
            tied_config.tie_word_embeddings = False


def unload_adapters(peft_model: Any) -> nn.Module:
    """Returns the model inside the copy `peft_model`, with its remaining adapters merged unless they are disabled.

    Raises:
        ExportError: If a quantized layer has an adapter that stays in float.
    """
    if any(vars(module).get("_disable_adapters") for module in peft_model.modules()):
        return peft_model.unload()
    for layer in filter(is_adapter, peft_model.modules()):
        forward = get_guarded_forward(base_layer := get_base_layer(layer))
        for graph_pass in forward.manager.passes if forward else ():
            is_active = isinstance(graph_pass, FakeQuantizePass) and graph_pass.is_active(False)
            if is_active and graph_pass.quantizes_base_layer(layer, forward.path):  # pyright: ignore
                raise ExportError(
                    f"{forward.path} was trained with a float adapter beside its quantized weight, and merging would "  # pyright: ignore
                    "change its output: export to ONNX. Only LoRA adapters trained by this release merge exactly."
                )
        for name, parameter in list(base_layer.named_parameters()):  # PEFT would write to tied and shared storage
            owner, _, key = name.rpartition(".")
            base_layer.get_submodule(owner)._parameters[key] = nn.Parameter(parameter.detach().clone(), False)
    model = peft_model.merge_and_unload(safe_merge=True)
    _update_tie_flags(model)
    return model
