"""Detection of what a node does besides returning a value."""

import contextvars
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from .._torch_compat import functorch, is_forward_grad_enabled
from ..adapters import is_builtin_leaf, is_observed, is_single_operation
from ..graph import (
    CONSTANT_TYPES,
    IS_OPAQUE_CALL,
    MODULE_INTERNALS,
    NODE_METADATA,
    NodeMetadata,
    find_ancestors,
    get_call_target,
    get_called_module,
    get_node_metadata,
    get_op_name,
)
from .global_state import snapshot_global_state
from .proxies import IN_PLACE_OPERATORS, assign_item
from .sandbox import has_state

VALUE_READING_OPS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "data_ptr"}
# The output size depends on the values in an input tensor.
_DYNAMIC_SIZE_OPS = {
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "pack_padded_sequence")
}
# The output size depends on an argument, which can be a scalar tensor.
_SIZE_ARGUMENT_OPS = {
    *("arange", "linspace", "repeat_interleave", "tensor_split", "split", "narrow", "topk"),
    *("view", "reshape", "expand", "repeat", "zeros", "ones", "empty", "full", "pad"),
}
_OBJECT_READ_TARGETS = (getattr, hasattr, operator.getitem, operator.contains, len, bool, tuple)
_TORCH_AND_PYTHON_PACKAGES = ("torch", "_operator", "builtins", "math")


def is_in_place_name(name: str) -> bool:
    """Returns whether a function or method called `name` mutates its first argument, by torch's convention."""
    return (name.endswith("_") and not name.endswith("__")) or name.strip("_") in (*IN_PLACE_OPERATORS, "setitem")


def writes_in_place(node: Node, root: nn.Module) -> bool:
    """Returns whether `node`, judged by its name and options, mutates its first argument and returns it."""
    if (module := get_called_module(node, root)) is not None:
        return getattr(module, "inplace", False) is True
    if node.target in (operator.and_, operator.or_, operator.not_):
        return False
    name = get_op_name(node)
    return is_in_place_name(name) or name == assign_item.__name__ or node.kwargs.get("inplace") is True


def writes_shared_tensor(node: Node, module_copy: nn.Module, root: nn.Module, values: dict[Node, Any]) -> bool:
    """Returns whether running `node` on `module_copy` would mutate a parameter that the copy shares with `root`."""
    tensors = [source for source in node.all_input_nodes if get_node_metadata(source).kind == "tensor"]
    if not tensors or not writes_in_place(node, module_copy):
        return False
    storage_id = get_node_metadata(tensors[0]).storage_id
    parameters = [
        value
        for source in node.graph.find_nodes(op="get_attr")
        if isinstance(value := values.get(source), nn.Parameter) and get_node_metadata(source).storage_id == storage_id
    ]
    return bool(parameters) and not set(map(id, parameters)).isdisjoint(map(id, root.parameters()))


def is_torch_operation(node: Node) -> bool:
    """Returns whether `node` calls torch or a Python builtin, and not a module or a function of the user."""
    op, target = get_call_target(node)
    if op != "call_function":
        return op == "call_method"
    package = getattr(target, "__module__", None) or ""
    return not package.startswith("torch._ops") and package.partition(".")[0] in _TORCH_AND_PYTHON_PACKAGES


def selects_by_value(node: Node) -> bool:
    """Returns whether the output size of `node` depends on the values in a tensor."""
    if node.target is operator.getitem:
        indices = [source for source in node.all_input_nodes if source is not node.args[0]]
        return any(get_node_metadata(index).dtype == torch.bool for index in indices)
    name = get_op_name(node)
    return name in _DYNAMIC_SIZE_OPS or (name == "where" and len(node.args) == 1 and not node.kwargs)


def depends_on_tensor_values(number: Node) -> bool:
    """Returns whether the node `number` is computed from the values in a tensor, and not only from sizes."""

    def get_non_tensor_inputs(node: Node) -> list[Node]:
        return [source for source in node.all_input_nodes if get_node_metadata(source).kind != "tensor"]

    return any(map(_reads_tensor_values, find_ancestors([number], get_non_tensor_inputs)))


def _reads_tensor_values(node: Node) -> bool:
    is_tensor_to_bool = node.target is bool and get_node_metadata(node.all_input_nodes[0]).kind == "tensor"
    return is_tensor_to_bool or get_op_name(node) in VALUE_READING_OPS


def is_external_object(node: Node) -> bool:
    """Returns whether the value of `node` is an object that the caller owns, such as a KV cache."""
    metadata = get_node_metadata(node)
    return metadata.kind == "object" and (node.op == "placeholder" or metadata.from_object)


def get_backend_flags() -> tuple[Any, ...]:
    """Returns the settings that a `with` statement can change and that a graph doesn't record."""
    cuda = torch.backends.cuda
    # Forward-mode AD is off inside an autograd function, whose custom backward a graph of its forward would lose.
    is_forward_ad_enabled = is_forward_grad_enabled()
    return is_forward_ad_enabled, cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()


def get_context_variables() -> set[tuple[int, int]]:
    """Returns the ids of all context variables that are set, paired with the ids of their values."""
    return {(id(variable), id(value)) for variable, value in contextvars.copy_context().items()}


def _get_storage_id(tensor: torch.Tensor) -> int | None:
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None


def get_members(value: Any) -> Any:
    """Returns a container itself, the attributes of an object, or None for any other value."""
    if isinstance(value, dict | list | tuple):
        return value
    return vars(value) if has_state(value) and not isinstance(value, torch.Tensor) else None


def _iter_contents(value: Any, path: tuple[Any, ...], visited_ids: set[int]) -> Iterator[tuple[Any, Any]]:
    members = get_members(value)
    if members is None:
        yield path, value
    elif id(value) not in visited_ids:
        visited_ids.add(id(value))
        for key, member in members.items() if isinstance(members, dict) else enumerate(members):
            yield from _iter_contents(member, (*path, key), visited_ids)


def snapshot_contents(value: Any) -> dict[Any, Any]:
    """Returns a comparable value for each tensor and scalar in `value`, by its path of keys and attribute names."""
    return {path: _make_comparable(item) for path, item in _iter_contents(value, (), set())}


def _make_comparable(item: Any) -> Any:
    return item if isinstance(item, (*CONSTANT_TYPES, int, float)) else _VersionedReference(item)


class _VersionedReference:
    """Equals another reference to the same object, unless that is a tensor that was mutated in between."""

    def __init__(self, item: Any) -> None:
        has_version = isinstance(item, torch.Tensor) and not item.is_inference()
        self.item, self.version = item, item._version if has_version else 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _VersionedReference) and other.item is self.item and other.version == self.version


def get_value_metadata(value: Any) -> NodeMetadata:
    """Returns the fields of `NodeMetadata` that follow from the node's `value` alone."""
    if isinstance(value, torch.Tensor) and not value.is_nested:
        shape, storage_id = tuple(value.shape), _get_storage_id(value)
        return NodeMetadata("tensor", shape=shape, dtype=value.dtype, device=value.device, storage_id=storage_id)
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
        return NodeMetadata("number")
    return NodeMetadata("other" if isinstance(value, (*CONSTANT_TYPES, tuple)) else "object")


class SideEffectTracker:
    """Snapshots the inputs of a node before it runs, to determine its side effects afterwards.

    Args:
        node: The node that is about to run.
        root: The module on which it runs.
        values: The values of its inputs.
    """

    def __init__(self, node: Node, root: nn.Module, values: dict[Node, Any]) -> None:
        self.node, self.values = node, values
        sources = node.all_input_nodes
        self.module = get_called_module(node, root)
        self.is_opaque = self.module is not None and IS_OPAQUE_CALL.get(node) is not False
        self.module_attributes = _snapshot_attributes(self.module)
        self.global_state = snapshot_global_state(self.module) if self.module is not None and self.is_opaque else {}
        tensor_nodes = [source for source in sources if get_node_metadata(source).kind == "tensor"]
        self.tensors = {source: _VersionedReference(values[source]) for source in tensor_nodes}
        self.objects = [values[source] for source in sources if is_external_object(source)]
        self.object_contents = None if node.target in _OBJECT_READ_TARGETS else snapshot_contents(self.objects)
        self.may_use_rng = node.op != "get_attr" and get_op_name(node) not in ("size", "getitem", "view", "transpose")

    def create_metadata(self, value: Any, is_random: bool) -> NodeMetadata:
        """Returns the metadata of the node, which has just returned `value`."""
        node, input_metadata = self.node, list(map(get_node_metadata, self.node.all_input_nodes))
        mutated = [source for source, old in self.tensors.items() if old != _VersionedReference(self.values[source])]
        if get_op_name(node).endswith(("batch_norm", "instance_norm")):
            mutated = []  # running statistics follow the samples that the node receives
        has_effect = (
            (value is None and bool(self.tensors))
            or (bool(self.objects) and node.target in (setattr, assign_item))
            or (self.object_contents is not None and self.object_contents != snapshot_contents(self.objects))
            # A module that stores a value, such as an auxiliary loss, is read from outside the graph.
            or self.module_attributes != _snapshot_attributes(self.module)
            or any(snapshot.has_changed() for snapshot in self.global_state.values())
        )
        is_object_item = node.target is operator.getitem and any(
            metadata.kind == "other" and metadata.from_object for metadata in input_metadata[:1]
        )
        has_unknown_size = self.module is not None and self.is_opaque and not is_single_operation(self.module)
        return replace(
            get_value_metadata(value),
            mutates=frozenset(get_node_metadata(source).storage_id or 0 for source in mutated),
            random=is_random,
            effect=has_effect,
            opaque=self.is_opaque,
            from_object=(bool(self.objects) and not self.is_opaque) or is_object_item,
            data_dependent=has_unknown_size
            or self._is_data_dependent()
            or any(metadata.data_dependent for metadata in input_metadata),
        )

    def _is_data_dependent(self) -> bool:
        node, name = self.node, get_op_name(self.node)
        if _reads_tensor_values(node) or selects_by_value(node):
            return True
        if name == "one_hot":  # without `num_classes`
            return len(node.args) + len(node.kwargs) == 1
        if name in ("repeat_interleave", "tensor_split") and len(self.tensors) > 1:
            return True
        tensors = [self.values[source] for source in self.tensors]
        if not any(tensor.ndim == 0 and not tensor.is_floating_point() for tensor in tensors):
            return False
        if node.target is operator.getitem:
            indices = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
            return any(isinstance(index, slice) for index in indices)
        return name in _SIZE_ARGUMENT_OPS


def _snapshot_attributes(root: nn.Module | None) -> list[Any]:
    if root is None or is_builtin_leaf(root):
        return []
    # Only containers are traversed: other objects, such as a config, are shared and large.
    return [
        snapshot_contents(value) if isinstance(value, list | dict) else _make_comparable(value)
        for module in root.modules()
        for name, value in vars(module).items()
        if name not in MODULE_INTERNALS
    ]


def mark_effects(graph: Graph, root: nn.Module) -> None:
    """Sets `effect` on calls of observed modules, and on mutations that are visible through an alias."""
    indices = {node: index for index, node in enumerate(graph.nodes)}
    aliases: dict[int | None, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        metadata = get_node_metadata(node)
        is_mutation_visible = any(
            alias.op in ("placeholder", "get_attr")
            or get_node_metadata(alias).from_object
            or any(indices[user] > indices[node] for user in alias.users)
            for storage_id in metadata.mutates
            for alias in aliases[storage_id]
        )
        module = get_called_module(node, root)
        if is_mutation_visible or (module is not None and is_observed(module)):
            NODE_METADATA[node] = replace(metadata, effect=True)
        aliases[metadata.storage_id].append(node)
