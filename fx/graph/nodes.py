"""Typed node metadata, and the node helpers that tracing and the passes share."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import nn
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .modules import get_forward_function

T = TypeVar("T")


class NodeKey(Generic[T]):
    """A typed key for per-node data, declared once as a module constant: `SITE = NodeKey[str]("quantization.site")`.

    The data is stored in `node.meta`, so `Graph.node_copy` preserves it.

    Args:
        name: A unique name, prefixed with the name of the pass that owns the data.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def get(self, node: Node) -> T | None:
        """Returns the value for `node`, or None if it has none."""
        return node.meta.get(self.name)

    def __getitem__(self, node: Node) -> T:
        return node.meta[self.name]

    def __setitem__(self, node: Node, value: T) -> None:
        node.meta[self.name] = value

    def __delitem__(self, node: Node) -> None:
        del node.meta[self.name]

    def __contains__(self, node: Node) -> bool:
        return self.name in node.meta


@dataclass(frozen=True)
class NodeMetadata:
    """What the tracer recorded about a node. A graph from another tracer has only the defaults."""

    kind: Literal["tensor", "number", "object", "other", "unknown"] = "unknown"
    scope: str = ""  # path of the module whose forward made the node, from the graph's root
    training: bool = True
    shape: tuple[int, ...] | None = None  # in the traced call; later calls may differ
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    storage_id: int | None = None  # id of the storage, which is equal for aliases
    mutates: frozenset[int] = field(default_factory=frozenset)  # ids of the storages that the node writes to
    random: bool = False
    effect: bool = False  # has a side effect, so it must run exactly as traced
    opaque: bool = False  # calls a leaf module that has its own guarded forward
    from_object: bool = False  # reads or calls an object such as a KV cache
    data_dependent: bool = False  # its size, or a number that it holds, can depend on tensor values


NODE_METADATA = NodeKey[NodeMetadata]("facts")
IS_OPAQUE_CALL = NodeKey[bool]("opaque")  # set before a node runs; afterwards equal to `NodeMetadata.opaque`
WRAPPED_CALL = NodeKey[tuple[str, Any]]("call")  # op and target of the call that a wrapper node makes
COPY_OF = NodeKey[Node]("copy_of")  # the node from which this one is derived by selecting samples or by quantizing


def get_node_metadata(node: Node) -> NodeMetadata:
    """Returns the recorded metadata of `node`, or what can be inferred if another tracer created it."""
    metadata = NODE_METADATA.get(node)
    if metadata is not None:
        return metadata
    if node.op == "call_module":
        return NodeMetadata(scope=str(node.target))
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return NodeMetadata("number" if _is_size(node) else "unknown", scope=stack[-1][0] if stack else "")


def _is_size(node: Node, depth: int = 8) -> bool:
    """Returns whether a node without metadata is a size, a shape, or arithmetic on them."""
    if node.target in ("size", "numel", "dim") or (node.target is getattr and node.args[1] in ("shape", "ndim")):
        return node.op != "call_module"
    sources = node.all_input_nodes
    is_arithmetic = getattr(node.target, "__module__", None) in ("_operator", "math") and bool(sources)
    return is_arithmetic and depth > 0 and all(_is_size(source, depth - 1) for source in sources)


def get_call_target(node: Node) -> tuple[str, Any]:
    """Returns the op and target of `node`, or those of the call that it wraps in a grad mode or autocast."""
    return WRAPPED_CALL.get(node) or (node.op, node.target)


def get_op_name(node: Node) -> str:
    """Returns the name of the function or method that a node calls, or "" for any other node."""
    op, target = get_call_target(node)
    return target if op == "call_method" else getattr(target, "__name__", "") if op == "call_function" else ""


def get_called_module(node: Node, root: nn.Module) -> nn.Module | None:
    """Returns the submodule of `root` that `node` calls, or None."""
    op, target = get_call_target(node)
    return fetch_attr(root, target) if op == "call_module" else None


def get_argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    """Returns the argument of `node` that is passed at `index` or as the keyword `name`, or `default`."""
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def find_ancestors(nodes: Iterable[Node], inputs: Callable[[Node], Iterable[Node]] | None = None) -> set[Node]:
    """Returns `nodes` and their transitive inputs. The function `inputs`, if set, selects the edges to follow."""
    ancestors = set(nodes)
    pending = list(ancestors)
    while pending:
        node = pending.pop()
        for source in inputs(node) if inputs else node.all_input_nodes:
            if source not in ancestors:
                ancestors.add(source)
                pending.append(source)
    return ancestors


def remove_dead_nodes(graph: Graph) -> None:
    """Erases the unused nodes of `graph` whose metadata shows no side effect."""
    for node in reversed(list(graph.nodes)):
        metadata = get_node_metadata(node)
        if node.users or node.op in ("placeholder", "output"):
            continue
        has_effect = metadata.effect or metadata.random or metadata.mutates or get_call_target(node)[0] == "call_module"
        if node.op == "get_attr" or (metadata.kind != "unknown" and not has_effect):
            graph.erase_node(node)


def fetch_attr(root: nn.Module, target: Any) -> Any:
    """Returns the attribute of `root` at the dotted path `target`, or `root` if the path is empty."""
    return operator.attrgetter(target)(root) if target else root


def run_node(node: Node, root: nn.Module, values: dict[Node, Any]) -> Any:
    """Runs `node` on `root`, with its inputs taken from `values`, and returns the result."""
    args, kwargs = to_mutable_containers(map_arg((node.args, node.kwargs), values.__getitem__))
    if node.op == "get_attr":
        return fetch_attr(root, node.target)
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    callee: Any = fetch_attr(root, node.target) if node.op == "call_module" else node.target
    if node.op == "call_module" and IS_OPAQUE_CALL.get(node) is False:
        callee = partial(get_forward_function(callee) or callee.forward, callee)
    return callee(*args, **kwargs)


def to_mutable_containers(value: Any) -> Any:
    """Converts fx's immutable lists and dicts in `value` to the plain ones that the model passed."""
    if isinstance(value, torch.fx.immutable_collections.immutable_dict):
        return {key: to_mutable_containers(item) for key, item in value.items()}
    if isinstance(value, torch.fx.immutable_collections.immutable_list):
        return [to_mutable_containers(item) for item in value]
    return tuple(map(to_mutable_containers, value)) if type(value) is tuple else value
