"""Ordering of passes by their `run_after` and `run_before` constraints."""

from collections.abc import Iterable
from typing import Any

from ..errors import TransformError
from .base import GraphPass


def _must_precede(first: GraphPass[Any], second: GraphPass[Any]) -> bool:
    return first.name != second.name and (first.name in second.run_after or second.name in first.run_before)


def sort_passes(passes: Iterable[GraphPass[Any]]) -> list[GraphPass[Any]]:
    """Returns the passes in an order that meets their constraints and is independent of the order of `passes`.

    Raises:
        TransformError: If the constraints form a cycle.
    """
    pending = sorted(
        passes,
        key=lambda item: (("*" in item.run_after) - ("*" in item.run_before), item.name, repr(item.get_settings())),
    )
    ordered = []
    while pending:
        ready = (item for item in pending if not any(_must_precede(other, item) for other in pending))
        if (graph_pass := next(ready, None)) is None:
            names = ", ".join(sorted({item.name for item in pending}))
            raise TransformError(f"run_after and run_before form a cycle among these passes: {names}")
        pending.remove(graph_pass)
        ordered.append(graph_pass)
    return ordered
