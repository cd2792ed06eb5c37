"""One reusable buffer per thread, for the temporary tensor of a cast on a CPU.

A new allocation of this size misses the cache and often page-faults, which costs as much as three passes over it.
"""

import threading

import torch
from torch import Tensor

from ..utils import is_eager

# A cast makes about ten passes over memory. A chunk of this many elements per thread stays in the cache between them.
CHUNK_SIZE_PER_THREAD = 2**20

_thread_local = threading.local()


def get_chunk_size() -> int:
    """Returns the number of elements that a cast on a CPU processes at a time."""
    return CHUNK_SIZE_PER_THREAD * torch.get_num_threads()


def get_scratch_buffer(like: Tensor) -> Tensor | None:
    """Returns int32 memory in the shape of `like`, valid until this thread's next call, or None if unsupported."""
    if not (like.is_cpu and is_eager(like) and like.is_contiguous() and 2**14 <= like.numel() <= get_chunk_size()):
        return None
    buffer = getattr(_thread_local, "buffer", None)
    if buffer is None or buffer.numel() < like.numel():
        with torch.inference_mode(False):
            buffer = _thread_local.buffer = torch.empty(like.numel(), dtype=torch.int32, device="cpu")
    return buffer[: like.numel()].view(like.shape)
