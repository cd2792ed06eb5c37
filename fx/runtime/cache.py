"""The keys and entries of a guarded forward's graph cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..graph import GeneratedFunction
from ..tracing import Trace

MAX_CACHE_ENTRIES = 32


class CacheKey(NamedTuple):
    """What must be equal for two calls to share a graph, beside the graph's own guards.

    Attributes:
        signature: The structure, constants, dtypes and ranks of the arguments, from `flatten_arguments`.
        grad_and_autocast_state: The result of `get_grad_and_autocast_state`.
        training: The module's mode.
        active_passes: For each pass that selects the module, whether it is active.
    """

    signature: tuple[Any, ...]
    grad_and_autocast_state: tuple[Any, ...]
    training: bool
    active_passes: tuple[bool, ...]


@dataclass(frozen=True)
class CacheEntry:
    """How to run the calls that match `key`.

    Attributes:
        key: The kind of call.
        trace: The untransformed graph and its guards, or None if the module's code can't be traced.
        function: The transformed graph's code, or None if the original forward runs.
    """

    key: CacheKey
    trace: Trace | None = None
    function: GeneratedFunction | None = None
