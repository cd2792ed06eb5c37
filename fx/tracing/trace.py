"""Tracing of one module for one call signature, as the runtime uses it."""

import inspect
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node, Proxy

from .. import adapters
from ..errors import UntraceableError
from ..graph import (
    NODE_METADATA,
    NodeMetadata,
    fetch_attr,
    find_blocks,
    get_call_target,
    get_forward_function,
    get_node_metadata,
    remove_dead_nodes,
)
from . import effects, fallbacks
from .arguments import unflatten_arguments
from .concrete_tracer import BRANCHES_ON_VALUES, READS_VALUE
from .global_state import SCALAR_TYPES, preserve_global_state
from .guards import Guards
from .outlining import find_statements_reaching, has_product_op, outline_statements
from .proxies import TensorProxy
from .sandbox import Sandbox, clone_inputs, copy_module_sharing_parameters, enter_sandbox, has_state
from .tracer import CallArguments, DmxHFTracer

# A keyword of a call that the module's code doesn't receive: tensors by parameter name, for a pass to substitute.
PARAMETER_OVERRIDES = "_composer_fx_parameters"
_WRAPPED_LEAF_NAME = "_traced_self"
_SELECTS_BY_VALUE = "selects elements by their values"
_MAX_OUTLINED_STATEMENTS = 8  # per function; each one restarts the trace


@dataclass
class Trace:
    """The graph of a call. It is valid for every module of the same structure that passes its guards.

    Attributes:
        graph: The untransformed graph.
        guards: The conditions under which the graph equals the module's code.
        constants: The `get_attr` targets that are not attributes of the module, by name.
        untraceable: The children that are leaves only because they can't be traced: the reason, by path.
        observed: For the path of each opaque leaf, the result of `is_observed` during tracing.
        values: The concrete value of each node. The runtime clears it after the passes have analyzed the trace.
        parameter_overrides: For each entry of the call's `PARAMETER_OVERRIDES`, the name of its placeholder.
        analysis_results: The result of each pass's analysis, by the name of the pass.
    """

    graph: Graph
    guards: Guards
    constants: dict[str, Any]
    untraceable: dict[str, str]
    observed: dict[str, bool]
    values: dict[Node, Any]
    parameter_overrides: dict[str, str] = field(default_factory=dict)
    analysis_results: dict[str, Any] = field(default_factory=dict)

    def check_observers(self, root: nn.Module) -> bool:
        """Returns whether the same opaque leaves of `root` are hooked or sharded as during tracing."""
        return all(adapters.is_observed(fetch_attr(root, path)) == flag for path, flag in self.observed.items())


class LeafModuleWrapper(nn.Module):
    """Holds a single operation as its child, so that its own graph has the same node as a parent's graph."""

    def __init__(self, module: nn.Module) -> None:
        """Wraps `module`, without changing it."""
        super().__init__()
        self._modules[_WRAPPED_LEAF_NAME] = module

    training = property(lambda self: self._modules[_WRAPPED_LEAF_NAME].training, lambda self, _: None)  # pyright: ignore

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the wrapped module."""
        return getattr(self, _WRAPPED_LEAF_NAME)(*args, **kwargs)


class _BlockTracer(DmxHFTracer):
    """Inlines a module's children, down to single operations or to the next repeated block."""

    decomposes_attention = checks_guards_before_run = True

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.block_ids = find_blocks(root)
        self.outlined_lines: dict[Any, dict[int, Collection[str]]] = defaultdict(dict)  # by the original function
        self.outlining_reason = ""  # is reported if an outlined statement turns out to be unsupported

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return id(m) in self.block_ids or adapters.is_builtin_leaf(m)

    def requires_module_call(self, module: nn.Module) -> bool:
        # The hooks of a wrapped leaf run around its guarded forward.
        return not isinstance(self.root, LeafModuleWrapper) and super().requires_module_call(module)

    def guard_training_mode(self, path: str) -> None:
        """Does nothing: the attribute guard covers the flag."""

    def record_value(self, node: Node, value: Any, metadata: NodeMetadata) -> None:
        # A router's selections have no batch dimension, but the output of its module does.
        if self.scope.module_path and effects.selects_by_value(node):
            self.abort_trace(_SELECTS_BY_VALUE)
        super().record_value(node, value, metadata)

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # A leaf can't receive an object that the traced code created, such as a KV cache. The caller of a sublayer
        # computes the residual adds, so inlining the sublayer is better than leaving the caller untraced.
        source = self.module_proxies.sources[id(m)]
        if id(source.value) in self.block_ids and any(map(self._is_local_object, (*args, *kwargs.values()))):
            owner = fetch_attr(self.root, ".".join(source.path.split(".")[:-2]))
            if _has_parallel_block_lists(owner, find_blocks(owner)):
                self.block_ids.remove(id(source.value))
        return super().call_module(m, forward, args, kwargs)

    def _is_local_object(self, value: Any) -> bool:
        is_proxy = isinstance(value, Proxy | torch.Tensor | tuple) or id(value) in self.module_proxies.sources
        return not is_proxy and has_state(value)

    def try_recovery(self, module: nn.Module, error: UntraceableError) -> bool:
        """Outlines the statements of the module's `forward` that needed tensor values or wrote global state."""
        function = get_forward_function(module)
        if not inspect.isfunction(function) or not inspect.isfunction(inspect.unwrap(function)):
            return False
        lines, new_lines = self.outlined_lines[function], {}
        if self.changed_state_key is not None:
            new_lines = find_statements_reaching(inspect.unwrap(function), self.changed_state_key)
        elif str(error) in (BRANCHES_ON_VALUES, READS_VALUE):
            code = inspect.unwrap(self.get_traced_forward(module)).__code__
            for frame, line in traceback.walk_tb(error.__traceback__):
                if frame.f_code is code:
                    new_lines = {line: set(frame.f_locals)}
                elif has_product_op(frame.f_code):
                    new_lines = {}
        if new_lines.keys() <= lines.keys() or len(lines) >= _MAX_OUTLINED_STATEMENTS:
            return False
        lines.update(new_lines)
        self.outlined_functions[function] = outline_statements(function, lines) or function
        self.outlining_reason = str(error)
        return self.outlined_functions[function] is not function

    def call_outlined(self, statement: Callable[..., Any], may_mutate: bool, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Records an outlined statement as one node. Its metadata also covers the branch that did not run."""
        if not all(map(self._is_activation_or_scalar, args)):
            self.abort_trace(self.outlining_reason)
        node = self.create_wrapped_node("call_function", statement, args, {})
        self.compute_value(node)
        if not all(isinstance(output, torch.Tensor) for output in self.values[node]):
            self.abort_trace(self.outlining_reason)
        storage_ids = {get_node_metadata(source).storage_id for source in node.all_input_nodes if may_mutate}
        mutates = NODE_METADATA[node].mutates.union(filter(None, storage_ids))
        NODE_METADATA[node] = replace(NODE_METADATA[node], effect=True, data_dependent=True, mutates=mutates)
        return self.wrap_node(node)

    def _is_activation_or_scalar(self, value: Any) -> bool:
        if isinstance(value, TensorProxy):
            return not isinstance(self.values[value.node], nn.Parameter)
        if isinstance(value, tuple):
            return all(map(self._is_activation_or_scalar, value))
        return isinstance(value, SCALAR_TYPES)


def _has_parallel_block_lists(module: nn.Module, block_ids: set[int]) -> bool:
    """Returns whether `module` keeps its sublayers in lists of equal length, such as `attentions` and `ffns`."""
    block_lists = [child for child in module.children() if isinstance(child, nn.ModuleList)]
    length_counts = Counter(len(blocks) for blocks in block_lists if not block_ids.isdisjoint(map(id, blocks)))
    return any(count > 1 for count in length_counts.values())


def trace_call(root: nn.Module, signature: tuple[Any, ...], inputs: list[Any]) -> Trace:
    """Traces one call of `root`, without changing `root` or `inputs`.

    Args:
        root: The module to trace.
        signature: The result of `flatten_arguments((args, kwargs), inputs)`.
        inputs: The flattened tensors, numbers and objects of the call.

    Returns:
        The graph, its guards and the concrete value of each node.

    Raises:
        UntraceableError: If the code of `root` itself can't be traced. Transient errors, such as an out-of-memory
            error, propagate unchanged.
    """
    tracer = _BlockTracer(root)
    input_copies: list[Any] = []
    initial_contents: dict[Any, Any] = {}
    parameter_overrides: dict[str, str] = {}

    def bind_arguments() -> CallArguments:
        with tracer.pause_tracing():
            input_copies[:] = clone_inputs(inputs)
            initial_contents.update(effects.snapshot_contents(input_copies))
        nodes = [tracer.create_placeholder(f"input{index}", value) for index, value in enumerate(input_copies)]
        args, kwargs = unflatten_arguments(signature, list(map(tracer.proxy, nodes)))
        parameter_overrides.update(
            {name: proxy.node.name for name, proxy in kwargs.pop(PARAMETER_OVERRIDES, {}).items()}
        )
        return args, kwargs

    overrides = {"gradient_checkpointing": False} if adapters.has_checkpoint_decorator(root) else {}
    try:
        graph = tracer.record_graph(root, bind_arguments, overrides)
    except UntraceableError as error:
        if fallbacks.is_strict_mode_enabled() and error.__cause__ and _is_valid_call(root, signature, inputs):
            fallbacks.raise_if_unexpected(type(root), error)
        raise
    changed_paths = [
        path
        for path, value in effects.snapshot_contents(input_copies).items()
        if path not in initial_contents or initial_contents[path] != value
    ]
    attribute_guard = tracer.module_proxies.build_guard()
    guards = Guards(graph, root, tracer.constants, attribute_guard, tracer.values, inputs, changed_paths)
    guards.check_guards(root, inputs, is_traced_call=True)
    remove_dead_nodes(graph)
    opaque_paths = [get_call_target(node)[1] for node in graph.nodes if get_node_metadata(node).opaque]
    observed = {path: adapters.is_observed(fetch_attr(root, path)) for path in opaque_paths}
    untraceable = {path: reason for path, reason in tracer.untraceable.items() if reason != _SELECTS_BY_VALUE}
    return Trace(graph, guards, tracer.constants, untraceable, observed, tracer.values, parameter_overrides)


def _is_valid_call(root: nn.Module, signature: tuple[Any, ...], inputs: list[Any]) -> bool:
    """Returns whether the original code of `root` accepts the inputs in a sandbox."""
    with enter_sandbox(Sandbox()), preserve_global_state(root):
        args, kwargs = unflatten_arguments(signature, clone_inputs(inputs))
        try:
            copy_module_sharing_parameters(root).forward(*args, **kwargs)
        except Exception:
            return False
    return True
