"""Stochastic depth on any residual connection, without computing the samples that it drops."""

from .branches import get_keep_probabilities
from .config import StochasticDepthConfig
from .graph_pass import StochasticDepthPass
from .sampling import BranchMask, DropRateState, StepSeed

__all__ = [
    "BranchMask",
    "DropRateState",
    "StepSeed",
    "StochasticDepthConfig",
    "StochasticDepthPass",
    "get_keep_probabilities",
]
