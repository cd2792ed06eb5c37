"""Verifies that all ranks train the same transformed model."""

from typing import Any

import torch.distributed as dist
from torch import nn

from ..errors import TransformError
from ..utils import distributed_recv_obj, distributed_send_obj, is_distributed
from .api import capture, get_pass_manager


def capture_on_all_ranks(model: nn.Module, example_inputs: Any, settings: dict[str, Any] | None = None) -> None:
    """Captures `model` and compares the ranks' transforms. Every rank must call it, and all raise if one differs."""
    if not is_distributed():
        capture(model, example_inputs)
        return
    try:
        capture(model, example_inputs)
    except Exception as error:
        _compare_across_ranks({"error": f"{type(error).__name__}: {error}"})
        raise
    manager = get_pass_manager(model)
    own_settings = {
        f"{graph_pass.name} {graph_pass.selection}": graph_pass.get_settings() for graph_pass in manager.passes
    }
    sites = {
        path: sorted(f"{site.transform} at {site.name}" for site in reports[max(reports)].sites if site.changed)
        for path, reports in manager.module_reports.items()
    }
    if difference := _compare_across_ranks({"settings": settings or own_settings, "sites": sites}):
        raise TransformError(f"the ranks' transforms differ: {difference}")


def _compare_across_ranks(summary: dict[str, Any]) -> str | None:
    """Returns, on every rank, the first difference between rank 0's summary and another rank's."""
    if dist.get_rank():
        distributed_send_obj(summary, dst=0)
        return distributed_recv_obj(src=0)
    others = range(1, dist.get_world_size())
    differences = [_describe_difference(summary, distributed_recv_obj(src=rank), rank) for rank in others]
    difference = next(filter(None, differences), None)
    for rank in others:
        distributed_send_obj(difference, dst=rank)
    return difference


def _describe_difference(first: dict[str, Any], other: dict[str, Any], rank: int) -> str | None:
    for failed, summary in ((0, first), (rank, other)):
        if "error" in summary:
            return f"capture failed on rank {failed} with {summary['error']}"
    if first["settings"].keys() != other["settings"].keys():
        return f"rank 0 has {sorted(first['settings'])}, rank {rank} has {sorted(other['settings'])}"
    for name, settings in first["settings"].items():
        for key, value in settings.items():
            if value != (other_value := other["settings"][name].get(key)):
                return f"{key} of {name.partition(' ')[0]} is {value!r} on rank 0 and {other_value!r} on rank {rank}"
    # A mixture of experts reaches different modules on different data, so only those that both have run count.
    for path in first["sites"].keys() & other["sites"].keys():
        if unmatched_sites := sorted(set(first["sites"][path]) ^ set(other["sites"][path])):
            return f"only one of ranks 0 and {rank} has {unmatched_sites[0]}"
    return None
