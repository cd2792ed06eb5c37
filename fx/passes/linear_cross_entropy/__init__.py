"""The pass that fuses an output head with its cross-entropy loss."""

from .graph_pass import LinearCrossEntropyConfig, LinearCrossEntropyPass

__all__ = ["LinearCrossEntropyConfig", "LinearCrossEntropyPass"]
