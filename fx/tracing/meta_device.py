"""Dry runs of a model whose weights are on the meta device.

Running entirely on the meta device fails where code reads tensor values, as mask creation and expert routing do.
Activations therefore stay on the CPU, and an operation on a weight returns zeros of the correct shape.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._torch_compat import tree_leaves, tree_map_only
from .effects import is_in_place_name


def _materialize_zeros(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu") if tensor.is_meta else tensor


def _has_meta_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves(value))


def materialize_meta_inputs(inputs: Any) -> Any:
    """Replaces the meta tensors in `inputs` by ones, which are valid token ids, labels and masks."""
    if not _has_meta_tensor(inputs):
        return inputs
    return tree_map_only(
        Tensor, lambda tensor: _materialize_zeros(tensor).fill_(1) if tensor.is_meta else tensor, inputs
    )


class _MetaWeightMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors = [tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, Tensor)]
        meta_count = sum(tensor.is_meta for tensor in tensors)
        if not meta_count:  # code that follows a weight's device must still make real tensors
            result = func(*args, **kwargs)
            return tree_map_only(Tensor, _materialize_zeros, result) if _has_meta_tensor(result) else result
        if meta_count == len(tensors):
            try:
                return func(*args, **kwargs)
            except (NotImplementedError, RuntimeError):  # it needs values, such as a buffer's
                args, kwargs = tree_map_only(Tensor, _materialize_zeros, (args, kwargs))
                return func(*args, **kwargs)
        if is_in_place_name(name):
            return args[0]
        if name in ("to", "type_as") and not args[0].is_meta:
            return args[0].to(tensors[1].dtype)
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        try:
            return tree_map_only(Tensor, _materialize_zeros, func(*args, **kwargs))
        except RuntimeError:  # some meta kernels accept only the dtypes of their CUDA kernels
            args, kwargs = tree_map_only(
                Tensor, lambda tensor: tensor.bfloat16() if tensor.is_floating_point() else tensor, (args, kwargs)
            )
            return _materialize_zeros(func(*args, **kwargs)).to(tensors[0].dtype)


@contextmanager
def meta_weight_mode(model: nn.Module) -> Iterator[None]:
    """Lets `model` run on CPU inputs if it has parameters on the meta device, and otherwise does nothing."""
    is_meta = any(parameter.is_meta for parameter in model.parameters())
    with _MetaWeightMode() if is_meta else nullcontext(), torch.device("cpu") if is_meta else nullcontext():
        yield
