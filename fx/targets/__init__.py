"""The runtimes that a quantized model is trained for: their numerics, and the settings that they can serve."""

from .base import Target
from .compressed_tensors import TransformersTarget, VllmTarget, get_format_family, get_fused_group, is_kv_cache_format
from .constraints import LayerConstraints
from .gguf_architectures import GgufArchitecture, get_gguf_architecture
from .gguf_hyperparameters import GgufHyperparameters, get_gguf_hyperparameters
from .parsing import parse_target

__all__ = [
    "GgufArchitecture",
    "GgufHyperparameters",
    "LayerConstraints",
    "Target",
    "TransformersTarget",
    "VllmTarget",
    "get_format_family",
    "get_fused_group",
    "get_gguf_architecture",
    "get_gguf_hyperparameters",
    "is_kv_cache_format",
    "parse_target",
]
