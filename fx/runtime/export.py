"""Dispatch under torch.export and torch.jit.trace.

The exporter is paused while the graph is found or built, on real tensors. Then it records that graph's run.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode

from .._torch_compat import FakeTensor, get_active_fake_mode, get_fake_tensor_sources
from ..errors import TransformError, UntraceableError
from ..graph import fetch_attr, generate_function, get_node_metadata
from ..tracing import Trace, build_sequence, create_example_value, has_state, patch_attribute
from ..utils import clean_path, pause_exporter
from .cache import CacheEntry
from .guarded_forward import Args, EagerAdapter, GuardedForward, Kwargs, exclude_from_dynamo

_SCOPE_PREFIX = "composer_fx:"


class ExportAdapter(EagerAdapter):
    """Selects graphs with real tensors, and runs them on the exporter's fake ones."""

    wraps_calls = False

    def capture_model(self, forward: GuardedForward, args: Args, kwargs: Kwargs) -> None:
        """Runs the dry run on real tensors."""
        with _use_real_tensors(forward.ref.module) as materialize:
            super().capture_model(forward, *materialize((args, kwargs)))

    def call_graph(self, forward: GuardedForward, args: Args, kwargs: Kwargs) -> Any:
        """Runs the graph that an eager call of the same shapes would run."""
        training = forward.ref.module.training
        for graph_pass in forward.passes:
            if graph_pass.is_active(training) and not graph_pass.is_active(False):
                raise TransformError(f"{graph_pass.name} can't be exported in training mode: call model.eval() first")
        # Libraries skip their value checks in an export, so code that eager calls leave untraced might trace here.
        report = forward.manager.module_reports.get(forward.path, {}).get(training)
        if report is not None and forward.path in report.untraced and not forward.has_changed_sites():
            return forward.call_untraced(args, kwargs)
        has_symbolic_sizes = not torch.jit.is_tracing()
        with _use_real_tensors(forward.ref.module) as materialize:
            entry = _get_entry(forward, *materialize((args, kwargs)))
            function = _add_module_scopes(forward, entry) if entry.function and has_symbolic_sizes else entry.function
        if function is None or entry.trace is None:
            return forward.call_fallback(entry, args, kwargs)
        inputs = list(_iter_graph_inputs(entry.key.signature, (args, kwargs)))
        if has_symbolic_sizes:
            _replay_guards(entry.trace, forward.root, inputs)
        return function(forward.root, inputs)


EXPORT_ADAPTER = ExportAdapter()


def _get_entry(forward: GuardedForward, args: Args, kwargs: Kwargs) -> CacheEntry:
    key, inputs = forward.flatten_call(args, kwargs)
    try:
        return forward.find_entry(key, inputs) or exclude_from_dynamo(forward.build_entry)(key, inputs)
    except UntraceableError as error:
        if forward.has_changed_sites():
            path = forward.path or "the model"
            raise TransformError(f"{path} would lose its transforms in the export: it {error}") from error
        return CacheEntry(key)


def _iter_graph_inputs(signature: tuple[Any, ...], value: Any) -> Iterator[Any]:
    """Yields what `flatten_arguments` would collect from `value`, without comparing symbolic sizes."""
    if signature[0] == "input":
        yield value
    elif signature[0] == "sequence":
        for part, item in zip(signature[2], value, strict=True):
            yield from _iter_graph_inputs(part, item)
    elif signature[0] == "dict":
        for key, part in signature[1]:
            yield from _iter_graph_inputs(part, value[key])


def _replay_guards(trace: Trace, root: nn.Module, inputs: list[Any]) -> None:
    """Evaluates the guards on symbolic sizes, so that the exporter records for which sizes the graph holds."""
    replayed = vars(get_active_fake_mode()).setdefault("_composer_fx_replayed_guards", {})
    key = id(trace), str([getattr(value, "shape", value) for value in inputs])
    if key not in replayed:
        replayed[key] = trace
        # Guards compare a condition with True or False, which sympy rejects for a symbolic one.
        comparable = patch_attribute(torch.SymBool, "__ne__", lambda: lambda symbol, other: bool(symbol) != other)
        with disable_proxy_modes_tracing(), comparable:
            trace.guards.check_guards_compiled(root, inputs)


def _add_module_scopes(forward: GuardedForward, entry: CacheEntry) -> Callable[..., Any]:
    """Returns the entry's function, with calls that tell the exporter which inlined child each op belongs to."""
    assert entry.trace is not None
    context = forward.rewrite_trace(entry.trace, forward.get_active_passes(entry.key))
    graph, current_scopes = context.gm.graph, ()
    for node in list(graph.nodes):
        if node.op in ("placeholder", "get_attr"):
            continue
        metadata = get_node_metadata(node)
        segments = metadata.scope.split(".") if node.op != "output" and clean_path(metadata.scope) else []
        paths = [".".join(segments[: end + 1]) for end in range(len(segments) - metadata.opaque)]
        scopes = tuple((path, type(fetch_attr(forward.root, path))) for path in paths)
        if scopes != current_scopes:
            with graph.inserting_before(node):
                graph.call_function(_bind_scopes(scopes))
            current_scopes = scopes
    return generate_function(graph, forward.root, context.helpers)


def _bind_scopes(scopes: tuple[tuple[str, type], ...]) -> Callable[[], None]:
    def enter_scopes() -> None:
        stack = getattr(getattr(get_proxy_mode(), "tracer", None), "module_stack", None)
        while stack and next(reversed(stack)).startswith(_SCOPE_PREFIX):
            stack.popitem()
        if stack:
            base_path = next(reversed(stack.values()))[0]
            for path, module_class in scopes:
                full_path = f"{base_path}.{path}".lstrip(".")
                stack[_SCOPE_PREFIX + full_path] = (full_path, module_class)

    return enter_scopes


@contextmanager
def _use_real_tensors(module: nn.Module) -> Iterator[Callable[[Any], Any]]:
    """Pauses the exporter and restores the module's real weights. Yields a function that materializes fake values."""
    materialize = partial(_materialize_value, memo=get_fake_tensor_sources(get_active_fake_mode()))
    tables: list[Any] = [table for item in module.modules() for table in (item._parameters, item._buffers, vars(item))]
    fakes = [(table, name, value) for table in tables for name, value in table.items() if isinstance(value, FakeTensor)]
    with pause_exporter():
        try:
            for table, name, fake in fakes:
                table[name] = materialize(fake)
            yield materialize
        finally:
            for table, name, fake in fakes:
                table[name] = fake


def _materialize_value(value: Any, memo: dict[int, Any]) -> Any:
    """Returns `value` with each fake tensor replaced by its entry in `memo`, or else by an example tensor."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, FakeTensor | torch.SymBool | torch.SymInt | torch.SymFloat):
        result = create_example_value(value)
    elif isinstance(value, tuple | list):
        result = build_sequence(type(value), [_materialize_value(item, memo) for item in value])
    elif (isinstance(value, dict) or has_state(value)) and not isinstance(value, torch.Tensor):
        result = memo[id(value)] = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else ():
            result[key] = _materialize_value(item, memo)
        for name, item in getattr(value, "__dict__", {}).items():
            vars(result)[name] = _materialize_value(item, memo)
    else:
        return value
    memo[id(value)], memo[~id(value)] = result, value  # the second entry keeps the id from being reused
    return result
