"""The copy of a transformers model from which a directory or a GGUF file is written."""

from typing import Any

from torch import nn

from .errors import ExportError
from .lora import unload_adapters
from .model_copy import copy_model_for_export


def copy_transformers_model(model: nn.Module) -> Any:
    """Returns a copy of the transformers model inside `model`, with PEFT adapters merged."""
    model_copy: Any = copy_model_for_export(model)
    while not hasattr(type(model_copy), "save_pretrained") and isinstance(
        getattr(model_copy, "model", None), nn.Module
    ):
        model_copy = model_copy.model  # unwraps Composer's HuggingFaceModel
    if hasattr(model_copy, "merge_and_unload"):
        model_copy = unload_adapters(model_copy)
    if not hasattr(model_copy, "save_pretrained") or not hasattr(model_copy, "config"):
        raise ExportError(f"this format is for transformers models, not {type(model).__name__}: export to ONNX")
    return model_copy.eval()
