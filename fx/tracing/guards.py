"""Guards: the checks, made before a graph runs, that the traced code would take the same branches for a call.

A guard on the inputs is checked directly. A guard on the size of an intermediate tensor needs that tensor, so it is
checked in a sandbox once for each new combination of input sizes, and the result is cached.
"""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from ..errors import is_transient_error
from ..graph import (
    GUARD_TARGETS,
    GeneratedFunction,
    assert_type_signature,
    find_ancestors,
    generate_function,
    get_called_module,
    get_node_metadata,
    get_type_signature,
    run_node,
)
from . import effects
from .global_state import preserve_global_state
from .sandbox import Sandbox, clone_inputs, copy_module_sharing_parameters, enter_sandbox

MAX_CACHED_RESULTS = 1024
Path = tuple[Any, ...]


def _get_fingerprint(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape
    return value if isinstance(value, int | float) else get_type_signature(value)


def _resolve_path(value: Any, path: Path) -> Any:
    for key in path:
        members = effects.get_members(value)
        if members is None or (key not in members if isinstance(members, dict) else key >= len(members)):
            return None
        value = members[key]
    return value


class Guards:
    """Moves the guard nodes out of a graph, except those that only the running graph can check.

    Args:
        graph: The traced graph, which is modified.
        root: The traced module.
        constants: The `get_attr` targets that are not attributes of `root`.
        attribute_guard: The guard for module attributes and global state.
        values: The concrete value of each node.
        inputs: The inputs of the traced call.
        changed_paths: The locations in `inputs` that the traced call wrote to.
    """

    def __init__(
        self,
        graph: Graph,
        root: nn.Module,
        constants: Mapping[str, Any],
        attribute_guard: GeneratedFunction,
        values: dict[Node, Any],
        inputs: list[Any],
        changed_paths: list[Path],
    ) -> None:
        nodes = list(graph.nodes)
        guards = [node for node in nodes if node.target in GUARD_TARGETS]
        writes = [node for node in nodes if _has_effect(node) and _accesses_object(node)]
        direct_nodes = _find_direct_nodes(nodes, root, values, inputs if writes else None)
        # After a write, an object's internal state may differ from what a check before the run predicts.
        nodes_after_write = set(nodes[nodes.index(writes[0]) :]) if writes else set()
        runtime_guards = {
            node for node in guards if node in nodes_after_write and any(map(_accesses_object, find_ancestors([node])))
        }
        indirect_guards = [node for node in guards if node not in direct_nodes and not _checks_write_result(node)]
        uses_objects = not runtime_guards.isdisjoint(indirect_guards)
        required_nodes = find_ancestors([*indirect_guards, *(writes if uses_objects else ())])
        computed_nodes = required_nodes - direct_nodes
        key_nodes = [node for node in nodes if node in direct_nodes and not computed_nodes.isdisjoint(node.users)]

        def generate_guard(included_nodes: set[Node], outputs: Iterable[Node]) -> GeneratedFunction:
            return generate_function(_extract_subgraph(nodes, included_nodes, outputs), root, constants, as_guard=True)

        self.attribute_guard = attribute_guard
        self.input_guard = generate_guard(find_ancestors([*direct_nodes.intersection(guards), *key_nodes]), key_nodes)
        self.intermediate_guard = generate_guard(required_nodes, []) if indirect_guards else None
        self.is_intermediate_guard_pure = not any(
            _has_effect(node) or _updates_buffers(node, root) for node in required_nodes
        )
        self.changed_paths = changed_paths if uses_objects else []
        self.result_cache: dict[Any, bool] = {}
        for node in guards:
            if node not in runtime_guards:
                graph.erase_node(node)

    def check_guards(self, module: nn.Module, inputs: list[Any], is_traced_call: bool = False) -> bool:
        """Returns whether the graph is valid for calling `module` on `inputs`.

        With `is_traced_call`, the intermediate sizes are known to pass, so the result is cached without a run.
        """
        if not self.attribute_guard(module, inputs) or (key_values := self.input_guard(module, inputs)) is None:
            return False
        if self.intermediate_guard is None:
            return True
        key = tuple(map(_get_fingerprint, (*key_values, *(_resolve_path(inputs, path) for path in self.changed_paths))))
        result = self.result_cache.get(key)
        if result is None:
            if len(self.result_cache) >= MAX_CACHED_RESULTS:
                self.result_cache.clear()
            result = self.result_cache[key] = is_traced_call or _run_in_sandbox(self.intermediate_guard, module, inputs)
        return result

    def check_guards_compiled(self, module: nn.Module, inputs: list[Any]) -> bool:
        """Does the work of `check_guards` under Dynamo, which converts the checks into its own guards."""
        if not self.attribute_guard(module, inputs) or self.input_guard(module, inputs) is None:
            return False
        guard = self.intermediate_guard
        return guard is None or (self.is_intermediate_guard_pure and guard(module, inputs) is not None)


def _run_in_sandbox(guard: GeneratedFunction, module: nn.Module, inputs: list[Any]) -> bool:
    with enter_sandbox(Sandbox()), preserve_global_state(module):
        try:
            return guard(copy_module_sharing_parameters(module), clone_inputs(inputs)) is not None
        except Exception as error:
            if is_transient_error(error):
                raise
            return False  # a new trace, or the original code, reports the error


def _accesses_object(node: Node) -> bool:
    return get_node_metadata(node).from_object or any(map(effects.is_external_object, node.all_input_nodes))


def _has_effect(node: Node) -> bool:
    return get_node_metadata(node).effect and node.target not in GUARD_TARGETS


def _updates_buffers(node: Node, root: nn.Module) -> bool:
    module = get_called_module(node, root)
    return module is not None and module.training and any(True for _ in module.buffers())


def _checks_write_result(guard: Node) -> bool:
    source: Any = guard.args[0]
    while source.target is operator.getitem:
        source = source.args[0]
    return guard.target is assert_type_signature and get_node_metadata(source).effect


def _find_direct_nodes(
    nodes: list[Node], root: nn.Module, values: dict[Node, Any], inputs: list[Any] | None
) -> set[Node]:
    """Returns the nodes that need no tensor operation. With `inputs`, omits those that read what the graph wrote."""
    direct_nodes: set[Node] = set()
    with enter_sandbox(Sandbox()):
        placeholders = [node for node in nodes if node.op == "placeholder"]
        initial_values = dict(zip(placeholders, clone_inputs(inputs or []), strict=False))
        for node in nodes:
            metadata, is_guard = get_node_metadata(node), node.target in GUARD_TARGETS
            is_read = (metadata.kind == "number" or metadata.from_object or is_guard) and not _has_effect(node)
            if node.op in ("placeholder", "get_attr"):
                initial_values.setdefault(node, values[node])
            elif not is_read or not direct_nodes.issuperset(node.all_input_nodes):
                continue
            elif inputs is not None and not is_guard:
                try:
                    initial_values[node] = run_node(node, root, initial_values)
                except Exception:
                    continue
                if _get_fingerprint(initial_values[node]) != _get_fingerprint(values[node]):
                    continue
            direct_nodes.add(node)
    return direct_nodes


def _extract_subgraph(nodes: list[Node], included_nodes: set[Node], outputs: Iterable[Node]) -> Graph:
    graph, node_copies = Graph(), {}
    for node in nodes:
        if node in included_nodes or node.op == "placeholder":
            node_copies[node] = graph.node_copy(node, node_copies.__getitem__)
    graph.output(tuple(node_copies[node] for node in outputs))
    return graph
