"""The graph that a pass rewrites, with helpers to inspect and edit it."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.fx import Graph, GraphModule, Node

from ..adapters import is_builtin_leaf, requires_module_call
from ..graph import NODE_METADATA, NodeMetadata, fetch_attr, get_node_metadata, join_path
from ..tracing import Trace
from ..utils import clean_path
from .report import Site

if TYPE_CHECKING:
    from .base import GraphPass


def copy_graph(graph: Graph) -> Graph:
    """Returns a copy with the same node names and calling convention. Unlike `deepcopy`, it shares the targets."""
    graph_copy = Graph()
    graph_copy.output(graph_copy.graph_copy(graph, {}))
    graph_copy.set_codegen(graph._codegen)
    return graph_copy


def create_node_like(context: "PassContext", like: Node, op: str, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a node at the graph's insertion point, with the scope, mode, shape, dtype and device of `like`."""
    node, source = context.graph.create_node(op, target, args, kwargs), get_node_metadata(like)
    NODE_METADATA[node] = NodeMetadata(
        source.kind, source.scope, source.training, source.shape, source.dtype, source.device
    )
    return node


class PassContext:
    """One graph under transformation: the forward of one module, with the children that could be inlined.

    Attributes:
        gm: The GraphModule that holds the graph. Its targets are paths from `root`, or keys of `helpers`.
        root: The module whose forward was traced.
        path: The path of `root` in the model.
        trace: The trace, or None for a user's GraphModule, whose nodes have no recorded shapes.
        notes: Results that passes keep for this module across traces.
        helpers: The constants and modules that the graph uses and that are not in the model, by target.
        sites: The sites recorded so far.
    """

    def __init__(
        self,
        gm: GraphModule,
        root: nn.Module,
        path: str,
        trace: Trace | None = None,
        notes: dict[Any, Any] | None = None,
    ) -> None:
        self.gm, self.root, self.path, self.trace = gm, root, path, trace
        self.notes = {} if notes is None else notes
        self.helpers: dict[str, Any] = dict(trace.constants) if trace else {}
        self.sites: list[Site] = []
        self.site_counts: Counter[tuple[str, str]] = Counter()  # of the running pass, by path and kind
        self._original_nodes = self._snapshot_nodes()

    @property
    def graph(self) -> Graph:
        """The graph to rewrite."""
        return self.gm.graph

    def _snapshot_nodes(self) -> list[Any]:
        return [(node, node.target, node.args, node.kwargs) for node in self.graph.nodes]

    def is_edited(self) -> bool:
        """Returns whether a pass has changed the graph."""
        current, original = self._snapshot_nodes(), self._original_nodes
        return len(current) != len(original) or any(
            new is not old for entries in zip(current, original, strict=True) for new, old in zip(*entries, strict=True)
        )

    def select_nodes(self, graph_pass: "GraphPass[Any]") -> list[Node]:
        """Returns the call nodes that the pass's `include` and `exclude` select, in execution order."""
        calls = (node for node in self.graph.nodes if node.op.startswith("call_"))
        return [node for node in calls if self.get_node_path(node) in graph_pass.selection]

    def get_metadata(self, node: Node) -> NodeMetadata:
        """Returns the shape, dtype, training mode and side effects that the tracer recorded for `node`."""
        return get_node_metadata(node)

    def get_node_path(self, node: Node) -> str:
        """Returns the path in the model of the module that `node` calls, or whose forward created it."""
        return self.get_full_path(get_node_metadata(node).scope)

    def get_full_path(self, target: str) -> str:
        """Returns the path in the model of `target`, a path from `root`."""
        return clean_path(join_path(self.path, target))

    def get_leaf_module(self, node: Node) -> nn.Module | None:
        """Returns the torch.nn module that `node` calls, if a pass may replace the call.

        Any other called module, such as one with hooks, is transformed through a graph of its own.
        """
        if node.op != "call_module" or node.target in self.helpers or get_node_metadata(node).opaque:
            return None
        module = fetch_attr(self.root, node.target)
        return module if self.trace or (is_builtin_leaf(module) and not requires_module_call(module)) else None

    def add_submodule(self, helper: nn.Module) -> str:
        """Makes `helper` callable from the graph, and returns its target.

        It stays outside the model: it is not trained, saved or moved, and `train()` doesn't reach it. The mode of a
        node is `get_metadata(node).training`.
        """
        index = len(self.helpers)
        while hasattr(self.gm, target := f"fx_{type(helper).__name__.lower()}_{index}"):
            index += 1
        self.helpers[target] = helper.train(self.root.training)
        self.gm.add_module(target, helper)
        return target

    def insert_after(self, node: Node, callee: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Makes the users of `node` read `callee(node, *args, **kwargs)`, and returns the new node.

        `callee` is a function or a module, and must preserve the shape and dtype.
        """
        is_module = isinstance(callee, nn.Module)
        op, target = ("call_module", self.add_submodule(callee)) if is_module else ("call_function", callee)
        with self.graph.inserting_after(node):
            new_node = create_node_like(self, node, op, target, node, *args, **kwargs)
        node.replace_all_uses_with(new_node, lambda user: user is not new_node)
        return new_node

    def create_site_name(self, path: str, kind: str) -> str:
        """Returns a site name that is stable across traces: `path:kind`, with an ordinal from the second on."""
        self.site_counts[path, kind] += 1
        ordinal = self.site_counts[path, kind]
        return f"{path}:{kind}{'' if ordinal == 1 else ordinal}".lstrip(":")

    def record_applied(self, graph_pass: "GraphPass[Any]", name: str, detail: str) -> None:
        """Adds the site `name` to the report as changed, with a `detail` that says how."""
        graph_pass.has_matched = True
        self.sites.append(Site(graph_pass.name, name, self.path, True, detail))

    def record_skipped(self, graph_pass: "GraphPass[Any]", name: str, reason: str) -> None:
        """Adds the site `name` to the report as unchanged, with the `reason`."""
        self.sites.append(Site(graph_pass.name, name, self.path, False, reason))
