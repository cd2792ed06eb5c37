"""Ordering residuals by depth across graphs, which are rewritten in another order than they run in."""

from typing import TYPE_CHECKING

from torch.fx import Graph, Node

from ...graph import get_node_metadata, join_path
from ...utils import clean_path
from .main_stream import get_module_path, iter_prefixes

if TYPE_CHECKING:
    from ...runtime import DryRun


def count_preceding_calls(graph: Graph) -> dict[Node, int]:
    """Returns, for each node, the number of opaque module calls before it."""
    counts, count = {}, 0
    for node in graph.nodes:
        counts[node] = count
        count += get_node_metadata(node).opaque
    return counts


class DepthIndex:
    """Gives each module with a graph of its own a sort key that follows the forward pass.

    A key extends the caller's key with the number of opaque calls before the module in the caller's graph, and with
    its index among all calls of the dry run, which is at least 1.
    """

    def __init__(self) -> None:
        self.keys: dict[str, tuple[int, ...]] = {}
        self.definition_order: dict[str, int] = {}

    def index_calls(self, dry_run: "DryRun") -> None:
        """Replaces the keys of the modules below the root of `dry_run`."""
        root_path = dry_run.origin.path
        root_key = self.keys.get(root_path, (len(self.definition_order),))
        self.keys = {path: key for path, key in self.keys.items() if root_path not in iter_prefixes(path)}
        self.keys[root_path] = root_key
        for name, _ in dry_run.origin.ref.module.named_modules():
            self.definition_order.setdefault(clean_path(join_path(root_path, name)), len(self.definition_order))
        call_counts: dict[str, int] = {}
        for call_index, call in enumerate(dry_run.calls, start=1):
            path = call.guarded_forward.path
            if path not in self.keys:
                self.keys[path] = (*self.keys.get(self._get_caller(path), ()), call_counts.get(path, 0), call_index)
            for node, count in count_preceding_calls(call.trace.graph).items() if call.trace else ():
                if get_node_metadata(node).opaque:
                    call_counts.setdefault(get_module_path(path, node), count)

    def get_sort_key(self, graph_path: str, preceding_call_count: int) -> tuple[int, ...]:
        """Returns the key of a node of the graph at `graph_path`. Nodes with equal keys run in graph order."""
        if graph_path in self.keys:
            return (*self.keys[graph_path], preceding_call_count, 0)
        # The dry run skipped the module, as LayerDrop does. It follows the modules that are defined before it.
        caller, order = self._get_caller(graph_path), self.definition_order
        index = order.get(graph_path, len(order))
        previous_keys = [
            (*key, len(order))
            for path, key in self.keys.items()
            if caller in iter_prefixes(path) and path != caller and order.get(path, index) < index
        ]
        return (*max(previous_keys, default=(*self.keys.get(caller, ()), -1)), index, preceding_call_count)

    def _get_caller(self, path: str) -> str:
        return next((prefix for prefix in iter_prefixes(path) if prefix in self.keys), "")
