"""Saving of a matmul's quantized operands for the backward pass, in at most one byte per element."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...numerics import PackedSavedTensor
from ..ops import ModuleReplacement

PACKED_ATTRIBUTE = "_composer_fx_packed"  # on a quantized tensor: its PackedSavedTensor


def is_saved_unchanged(tensor: Tensor) -> bool:
    """Returns whether an op would save `tensor` itself: gradients are on, without autocast or saved-tensor hooks."""
    if not torch.is_grad_enabled() or torch.is_autocast_enabled(tensor.device.type):
        return False
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return True
    except RuntimeError:  # activation checkpointing or offloading is active
        return False


def _get_memory_key(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()


def _unpack_tensor(saved: Any) -> Tensor:
    if isinstance(saved[0], PackedSavedTensor):
        return saved[0].restore().as_strided(*saved[1:])
    tensor, version = saved
    if tensor._version != version:  # autograd skips this check when hooks are set
        raise RuntimeError(
            "a tensor needed for the gradient of a quantized op has been modified by an inplace operation"
        )
    return tensor


class SavePacked(ModuleReplacement):
    """Calls `function` so that it saves the packed form of every argument that has one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        if isinstance(helper := getattr(function, "__self__", None), ModuleReplacement):
            self.replaced_class = helper.replaced_class

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Returns `function(*args, **kwargs)`."""
        if torch.compiler.is_compiling():
            return self.function(*args, **kwargs)
        values = [value for arg in args for value in (arg if isinstance(arg, list | tuple) else (arg,))]
        packed_tensors = {
            _get_memory_key(value): packed for value in values if (packed := getattr(value, PACKED_ATTRIBUTE, None))
        }
        if not packed_tensors:
            return self.function(*args, **kwargs)

        def pack_tensor(tensor: Tensor) -> Any:
            if (packed := packed_tensors.get(_get_memory_key(tensor))) is None:
                return tensor.detach(), tensor._version
            packed.reader_count += 1
            return packed, tensor.shape, tensor.stride()

        with torch.autograd.graph.saved_tensors_hooks(pack_tensor, _unpack_tensor):
            return self.function(*args, **kwargs)
