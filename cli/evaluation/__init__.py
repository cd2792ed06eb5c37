"""Compares a model's float, quantized, trained and exported variants on the held-out data."""

from .comparison import ModelComparison
from .results import EvaluationResult, format_results

__all__ = ["EvaluationResult", "ModelComparison", "format_results"]
