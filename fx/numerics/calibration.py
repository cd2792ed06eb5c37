"""A model's quantizers by name, with static ranges that are synchronized across ranks."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from ..utils import collective_device, is_distributed
from .formats import Format
from .parsing import parse_format
from .quantizer import UNOBSERVED, Quantizer

STATE_VERSION = 2  # version 1 has no stored qparams


@cache
def _get_cpu_group(world: "dist.ProcessGroup") -> Any:
    """Returns a process group for CPU tensors, whose results can be read without a device synchronization."""
    return world if collective_device(world).type == "cpu" else dist.new_group(backend="gloo")


def _all_gather_json(value: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns every rank's value, or an empty list if all values are empty."""
    group = _get_cpu_group(dist.group.WORLD)
    payload = json.dumps(value).encode() if value else b""
    max_length = torch.tensor(len(payload), device="cpu")
    dist.all_reduce(max_length, dist.ReduceOp.MAX, group)
    if not max_length:
        return []
    local_buffer = torch.frombuffer(bytearray((payload or b"{}").ljust(int(max_length))), dtype=torch.uint8)
    buffers = [torch.empty_like(local_buffer) for _ in range(dist.get_world_size())]
    dist.all_gather(buffers, local_buffer, group)
    return [json.loads(buffer.numpy().tobytes()) for buffer in buffers]


class Calibration(Mapping[str, Quantizer]):
    """The quantizers of one model. A name always maps to the same quantizer, so a retrace keeps its scales."""

    def __init__(self) -> None:
        self._quantizers: dict[str, Quantizer] = {}
        self._frozen = False
        self.records_errors = False

    def __getitem__(self, name: str) -> Quantizer:
        return self._quantizers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._quantizers)

    def __len__(self) -> int:
        return len(self._quantizers)

    def get_quantizer(self, name: str, fmt: Format) -> Quantizer:
        """Returns the quantizer for `name`, and creates it if there is none with the format `fmt`."""
        if name not in self._quantizers or self._quantizers[name].fmt != fmt:
            quantizer = self._quantizers[name] = Quantizer(fmt, name)
            quantizer.frozen, quantizer.record_error = self._frozen, self.records_errors
        return self._quantizers[name]

    def add_quantizers(self, quantizers: Iterable[Quantizer]) -> None:
        """Registers existing quantizers under their own names, without copying them."""
        self._quantizers.update({quantizer.name: quantizer for quantizer in quantizers})

    def rename_quantizers(self, get_new_name: Callable[[str], str]) -> None:
        """Renames every quantizer, which keeps its state."""
        for name, quantizer in self._quantizers.items():
            quantizer.name = get_new_name(name)
        self._quantizers = {quantizer.name: quantizer for quantizer in self._quantizers.values()}

    def freeze(self, frozen: bool = True) -> None:
        """Stops or resumes the updates of static scales. Every rank must call it at the same step."""
        self._frozen = frozen
        for quantizer in self.values():
            quantizer.frozen = frozen

    def record_errors(self, record: bool = True) -> None:
        """Sets whether each quantizer computes its `error`."""
        self.records_errors = record
        for quantizer in self.values():
            quantizer.record_error = record

    def commit(self, *, across_ranks: bool = True) -> None:
        """Updates every static scale with the ranges observed since the last commit. Call it between steps.

        Args:
            across_ranks: Under torch.distributed, every rank must call it, and all get the same scales whichever sites
                each ran. That takes one all-reduce of the ranges, after one of a CPU integer that announces new sites.
        """
        if across_ranks and is_distributed():
            with torch.inference_mode(False):
                self._synchronize_new_sites()
                self._all_reduce_pending_ranges()
        for quantizer, _ in self._get_pending_ranges():
            quantizer.commit()

    def _get_pending_ranges(self) -> list[tuple[Quantizer, torch.Tensor]]:
        return [
            (quantizer, quantizer.pending_min_max)
            for quantizer in self._quantizers.values()
            if quantizer.pending_min_max is not None and not (quantizer.frozen and quantizer.is_calibrated)
        ]

    def _synchronize_new_sites(self) -> None:
        new_sites = {
            quantizer.name: (quantizer.fmt.to_spec(), list(pending.shape))
            for quantizer, pending in self._get_pending_ranges()
            if not quantizer.is_calibrated
        }
        for sites in _all_gather_json(new_sites):
            for name, (spec, shape) in sites.items():
                quantizer = self.get_quantizer(name, parse_format(spec))
                if quantizer.pending_min_max is None:
                    quantizer.pending_min_max = torch.full(shape, UNOBSERVED, dtype=torch.float32)

    def _all_reduce_pending_ranges(self) -> None:
        ranges = sorted(self._get_pending_ranges(), key=lambda pair: pair[0].name)
        if not ranges:
            return
        # Every rank must use the same backend, whichever device holds its ranges.
        device = torch.device("cuda") if "nccl" in dist.get_backend() else collective_device()
        merged = torch.cat([pending.flatten().to(device) for _, pending in ranges])
        dist.all_reduce(merged, dist.ReduceOp.MAX)
        chunks = merged.split([pending.numel() for _, pending in ranges])
        for (quantizer, pending), chunk in zip(ranges, chunks, strict=True):
            quantizer.pending_min_max = chunk.view(pending.shape)

    def state_dict(self) -> dict[str, Any]:
        """Returns tensors and plain values, which load with `weights_only=True`."""
        sites = {
            name: quantizer.state_dict()
            for name, quantizer in sorted(self.items())
            if quantizer.pending_min_max is not None or quantizer.stored_scales is not None
        }
        return {"version": STATE_VERSION, "frozen": self._frozen, "sites": sites}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the scales, also of sites that are not traced yet. A site with another format is reset.

        Raises:
            ValueError: If a later release saved `state`.
        """
        if state["version"] > STATE_VERSION:
            raise ValueError(f"these scales were saved in format {state['version']}, by a later release of composer-fx")
        for quantizer in self.values():
            quantizer.min_max = quantizer.pending_min_max = quantizer.stored_scales = None
        for name, site in state["sites"].items():
            fmt = parse_format(site["format"])
            if name not in self or self[name].fmt == fmt:
                self.get_quantizer(name, fmt).load_state_dict(site)
        self.freeze(state["frozen"])
