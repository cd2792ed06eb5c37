"""Scaling rules, one class each: how a format chooses its qparams, and how it applies them."""

from .affine import AsymmetricScaling, RangeScaling, SymmetricScaling
from .base import NoScaling, Scales, ScalingRule, map_scales
from .block import MX_SCALE_RULES, PowerOfTwoScaling, ScaledBlockScaling, TwoLevelScaling
from .gguf import AbsmaxScaling, MinOffsetScaling, SignedAbsmaxScaling

__all__ = [
    "MX_SCALE_RULES",
    "AbsmaxScaling",
    "AsymmetricScaling",
    "MinOffsetScaling",
    "NoScaling",
    "PowerOfTwoScaling",
    "RangeScaling",
    "ScaledBlockScaling",
    "Scales",
    "ScalingRule",
    "SignedAbsmaxScaling",
    "SymmetricScaling",
    "TwoLevelScaling",
    "map_scales",
]
