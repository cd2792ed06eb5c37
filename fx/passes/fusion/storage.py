"""Storage of a group's weights in one contiguous buffer, so that a fused call doesn't copy them.

Each parameter keeps a storage object of its own, over its part of one buffer. So checkpoints, safetensors and
optimizers see separate tensors, while every write to a parameter is also a write to the fused weight.
"""

import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..._torch_compat import get_storage_use_count

_buffers: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()  # by the address of their data
_lock = threading.Lock()


def get_fused_weight(weights: Sequence[Tensor]) -> Tensor:
    """Returns the weights concatenated along their output axis, outside autograd."""
    if (buffer := _find_buffer(weights)) is not None or (buffer := _get_adjacent_view(weights)) is not None:
        return buffer
    with _lock, torch.inference_mode(False), torch.no_grad():
        if (buffer := _find_buffer(weights)) is not None:
            return buffer
        buffer = torch.cat(list(weights))
        if all(map(_can_relocate, weights)) and len(set(map(id, weights))) == len(weights):
            for weight, chunk in zip(weights, buffer.split([len(weight) for weight in weights]), strict=True):
                weight.data = torch.from_dlpack(chunk)  # holds `chunk`, and through it the buffer
            _buffers[buffer.data_ptr()] = buffer
        return buffer


def _get_adjacent_view(weights: Sequence[Tensor]) -> Tensor | None:
    """Returns one view of weights that are adjacent in one storage, as they are after fused quantization."""
    first, row_count = weights[0], 0
    for weight in weights:
        is_adjacent = weight.storage_offset() == first.storage_offset() + row_count * first.shape[1]
        if weight.untyped_storage() is not first.untyped_storage() or not is_adjacent or not weight.is_contiguous():
            return None
        row_count += len(weight)
    return first.detach().as_strided((row_count, first.shape[1]), (first.shape[1], 1))


def _find_buffer(weights: Sequence[Tensor]) -> Tensor | None:
    """Returns the buffer that holds `weights`. `.to()`, SAM and reloading can reallocate a parameter at any time."""
    start = address = weights[0].data_ptr()
    buffer = _buffers.get(start)
    if buffer is None or buffer.dtype != weights[0].dtype or buffer.device != weights[0].device:
        return None
    for weight in weights:
        if weight.data_ptr() != address or not weight.is_contiguous():
            return None
        address += weight.nbytes
    return buffer if address - start == buffer.nbytes else None


def _can_relocate(weight: Tensor) -> bool:
    """Returns False if FSDP, a flat optimizer buffer, another process or another group aliases its memory."""
    if type(weight) is not nn.Parameter or weight.is_inference() or weight.device.type not in ("cpu", "cuda"):
        return False
    storage = weight.untyped_storage()
    is_unaliased = get_storage_use_count(storage._cdata) <= 2  # the parameter, and `storage` itself
    in_group = any(0 <= weight.data_ptr() - buffer.data_ptr() < buffer.nbytes for buffer in _buffers.values())
    is_shared = weight.is_cpu and storage.is_shared()
    return (
        is_unaliased and weight.is_contiguous() and storage.nbytes() == weight.nbytes and not is_shared and not in_group
    )
