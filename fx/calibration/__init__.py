"""Data-driven adjustment of a quantized model: calibration of weights and scales, and selection of formats."""

from .calibrate import calibrate_model
from .format_selection import select_formats
from .sampling import sample_batches

__all__ = ["calibrate_model", "sample_batches", "select_formats"]
