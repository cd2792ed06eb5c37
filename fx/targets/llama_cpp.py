"""The settings that llama.cpp serves."""

from dataclasses import replace

from torch import nn

from ..adapters import is_pretrained_model
from ..numerics import Format, parse_format
from .base import Target
from .compressed_tensors import get_format_family
from .gguf_architectures import get_gguf_architecture
from .gguf_hyperparameters import get_gguf_hyperparameters


class LlamaCppTarget(Target):
    """llama.cpp, through GGUF. Its CPU kernels quantize the inputs of quantized weights to 8 bits themselves."""

    op_kinds = ("linear", "embedding")
    weight_candidates = ("q4_0", "q4_1", "q8_0", "mxfp4")
    activation_candidates = (None, "q8_0")
    vocabulary_format = "q8_0"

    def validate_model(self, model: nn.Module) -> None:
        """Raises a ValueError if `model` contains a transformers model that the GGUF export doesn't support."""
        if pretrained_model := next(filter(is_pretrained_model, model.modules()), None):
            get_gguf_hyperparameters(pretrained_model, get_gguf_architecture(pretrained_model))

    def get_unsupported_reason(self, weight: Format, activation: Format, kind: str = "linear") -> str | None:
        """Accepts the weight formats that GGUF has, with float or `q8_0` inputs."""
        weight, activation = (replace(fmt, rounding="nearest", sparsity=None) for fmt in (weight, activation))
        if reason := super().get_unsupported_reason(weight, activation, kind):
            return reason
        if weight not in map(parse_format, self.weight_candidates) and get_format_family(weight) != "mxfp4":
            return "its weights are q4_0, q4_1, q8_0 or mxfp4"
        if not activation.is_identity and activation != parse_format("q8_0"):
            return "its activations are floats, which a CPU rounds to q8_0"
        return None
