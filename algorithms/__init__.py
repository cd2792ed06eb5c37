"""The transforms as Composer Algorithms."""

from .base import TransformAlgorithm
from .checkpoints import install_checkpoint_hooks
from .export import ExportModel
from .transforms import (
    AwareSubstitution,
    FuseLinearCrossEntropy,
    FuseParallelLinears,
    ReplaceOp,
    SkipPadding,
    StochasticResidual,
)

install_checkpoint_hooks()

__all__ = [
    "AwareSubstitution",
    "ExportModel",
    "FuseLinearCrossEntropy",
    "FuseParallelLinears",
    "ReplaceOp",
    "SkipPadding",
    "StochasticResidual",
    "TransformAlgorithm",
]
