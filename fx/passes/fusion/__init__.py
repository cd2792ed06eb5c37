"""Fusion of the linears that share an input into one matmul."""

from .graph_pass import FusionConfig, FusionPass
from .linear import FusedLinear
from .merging import merge_linears

__all__ = ["FusedLinear", "FusionConfig", "FusionPass", "merge_linears"]
