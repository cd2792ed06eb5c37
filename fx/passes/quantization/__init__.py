"""Fake quantization for quantization-aware training."""

from .approximating import Approximate
from .caching import cache_next_call, cache_quantized_weights
from .config import FakeQuantizeConfig
from .eager_fallback import ACTIVE_MODE, EagerOperand, WeightMatmulMode
from .fake_quantize import FakeQuantize, FusedFakeQuantize
from .graph_pass import FakeQuantizePass
from .lora import merge_quantized_adapters
from .operations import QuantizationAxes
from .rules import RuleSpecs
from .state import QuantizedWeight
from .transformer import DMXAwareTransformer

__all__ = [
    "ACTIVE_MODE",
    "Approximate",
    "DMXAwareTransformer",
    "EagerOperand",
    "FakeQuantize",
    "FakeQuantizeConfig",
    "FakeQuantizePass",
    "FusedFakeQuantize",
    "QuantizationAxes",
    "QuantizedWeight",
    "RuleSpecs",
    "WeightMatmulMode",
    "cache_next_call",
    "cache_quantized_weights",
    "merge_quantized_adapters",
]
