"""The transforms in trainers other than Composer's. Each module imports its own trainer, and none imports Composer."""

from ..configs.passes import load_passes

__all__ = ["load_passes"]
