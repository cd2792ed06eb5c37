"""Sending plain data between ranks: tensors, numbers, strings, None, and lists, tuples, sets and dicts of them."""

import io
import pickle
from typing import Any

import torch
import torch.distributed as dist

from .._torch_compat import get_object_collective_device


def is_distributed() -> bool:
    """Returns whether several ranks run."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def collective_device(group: "dist.ProcessGroup | None" = None) -> torch.device:
    """Where a small tensor must lie for the group to carry it: the CPU if it can, else this rank's accelerator."""
    return torch.device(get_object_collective_device(group))


def _deserialize_object(payload: bytes) -> Any:
    # weights_only builds only allow-listed types. The sender's GPU index means nothing here, hence the CPU.
    return torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True)


def _serialize_object(obj: Any) -> bytes:
    buffer = io.BytesIO()
    try:
        torch.save(obj, buffer)
        _deserialize_object(buffer.getvalue())  # fail here, where the traceback shows who built the object
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            f"cannot send this {type(obj).__name__}: only tensors, numbers, strings, None, and lists, tuples, sets "
            "and dicts of them may cross between ranks"
        ) from error
    return buffer.getvalue()


def distributed_isend_obj(obj: Any, dst: int = 0, group: "dist.ProcessGroup | None" = None) -> "list[dist.Work | None]":
    """Start sending `obj` to the global rank `dst`. Keep the returned handles and wait on each."""
    device = collective_device(group)
    payload = torch.frombuffer(bytearray(_serialize_object(obj)), dtype=torch.uint8).to(device)
    size = torch.tensor([payload.numel()], device=device)
    return [dist.isend(part, dst, group) for part in (size, payload)]


def distributed_send_obj(obj: Any, dst: int = 0, group: "dist.ProcessGroup | None" = None) -> None:
    """Send `obj` to the global rank `dst`, and wait until it has gone."""
    for work in distributed_isend_obj(obj, dst, group):
        if work is not None:
            work.wait()


def distributed_recv_obj(src: int | None = None, group: "dist.ProcessGroup | None" = None) -> Any:
    """Receive one object from the global rank `src`, or from any rank. Its tensors arrive on the CPU."""
    device = collective_device(group)
    if src is None and device.type != "cpu":
        raise ValueError(f"name the sending rank: the {dist.get_backend(group)} backend cannot receive from any rank")
    size = torch.zeros(1, dtype=torch.int64, device=device)
    sender = dist.recv(size, src, group)
    payload = torch.empty(int(size), dtype=torch.uint8, device=device)
    dist.recv(payload, sender, group)  # from the same rank, or two senders' messages could interleave
    return _deserialize_object(payload.cpu().numpy().tobytes())
