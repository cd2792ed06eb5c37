"""Bounds checks for indexing ops on resized inputs, where indices computed for the original size can be out of range.

An out-of-range index on a GPU triggers a device-side assertion that ends the process, so the op runs on the CPU first.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._torch_compat import tree_leaves, tree_map_only

_INDEXING_OPS = ("getitem", "setitem", "index", "gather", "scatter", "embedding", "take")


class BoundsCheckMode(TorchFunctionMode):
    """Raises a catchable error for an out-of-range index into a CUDA tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        check_bounds(func, args, kwargs or {})
        return func(*args, **kwargs or {})


def check_bounds(func: Any, args: Any, kwargs: Any) -> None:
    """Runs `func` on CPU copies of its arguments if it is an indexing op with a CUDA index."""
    if not any(name in getattr(func, "__name__", "") for name in _INDEXING_OPS):
        return
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if any(tensor.is_cuda and tensor.dtype in (torch.int32, torch.int64, torch.bool) for tensor in tensors):
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), (args, kwargs))
        func(*args, **kwargs)
