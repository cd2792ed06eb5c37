"""Real values that stand for fake or symbolic ones while a graph is traced."""

from typing import Any

import torch
from torch import nn

UNKNOWN_SIZE = 3  # stands for a data-dependent size: neither empty nor broadcast


def create_example_value(value: Any) -> Any:
    """Returns a real tensor or number like `value`. Sizes are read from hints, so they stay symbolic for the caller."""
    if isinstance(value, torch.SymBool):
        return bool(value)
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return value.node.pytype(UNKNOWN_SIZE if value.node.hint is None else value.node.hint)
    if not isinstance(value, torch.Tensor):
        return value
    shape = [create_example_value(size) for size in value.shape]
    if not value.is_floating_point():
        return torch.full(shape, value.dtype == torch.bool, dtype=value.dtype, device=value.device)
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(value.device, value.dtype)
    return nn.Parameter(tensor, value.requires_grad) if isinstance(value, nn.Parameter) else tensor
