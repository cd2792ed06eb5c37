"""Parsing of the `target` option."""

import re

from ..numerics import make_unknown_name_error
from .base import Target
from .compressed_tensors import GPU_NAMES, TransformersTarget, VllmTarget
from .llama_cpp import LlamaCppTarget

_TARGET_CLASSES = {
    "vllm": VllmTarget,
    **{f"vllm:{gpu}": VllmTarget for gpu in GPU_NAMES},
    "llama.cpp": LlamaCppTarget,
    "onnxruntime": Target,
    "transformers": TransformersTarget,
}
_GPU_SYNONYMS = {"ampere": "a100", "hopper": "h100", "h200": "h100", "blackwell": "b200"}


def _normalize_name(name: str) -> str:
    name = re.sub(r"[\W_]", "", name.lower())
    return re.sub("|".join(_GPU_SYNONYMS), lambda match: _GPU_SYNONYMS[match[0]], name)


def parse_target(name: str) -> Target:
    """Returns the target for a name such as "vllm" or "vllm:h100", in any letter case and with any separator.

    Raises:
        ValueError: If `name` is unknown.
    """
    for canonical_name, target_class in _TARGET_CLASSES.items():
        if _normalize_name(canonical_name) == _normalize_name(str(name)):
            return target_class(canonical_name)
    raise make_unknown_name_error("target", name, _TARGET_CLASSES)
