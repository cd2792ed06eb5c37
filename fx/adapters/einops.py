"""Tracing support for einops."""

from types import FunctionType
from typing import Any


def is_einops_function(function: Any) -> bool:
    """Returns whether `function` belongs to einops. It stays one node: einops hashes sizes, which specializes them."""
    return isinstance(function, FunctionType) and function.__module__ == "einops.einops"
