"""Access to the graphs that a model runs."""

import copy
from collections.abc import Iterator

from torch import nn
from torch.fx import GraphModule
from torch.fx.proxy import TraceError

from .adapters import is_builtin_leaf
from .graph import fetch_attr
from .passes import PassContext, create_graph_module
from .passes.replace import Ops, is_call_of, resolve_ops
from .runtime import GuardedForward, get_guarded_forward, get_pass_manager, unwrap_model
from .tracing import DmxHFTracer, LeafModuleWrapper, Trace


def _get_latest_trace(module: nn.Module) -> tuple[GuardedForward, Trace] | None:
    """Returns the module's latest trace, from the mode that it is in now if there is one."""
    forward = get_guarded_forward(module)
    entries = forward.cache_entries if forward is not None and forward.version == forward.manager.version else ()
    entry = min(entries, key=lambda entry: entry.key.training != module.training, default=None)
    return None if forward is None or entry is None or entry.trace is None else (forward, entry.trace)


def _iter_traces(module: nn.Module) -> Iterator[tuple[GuardedForward, Trace]]:
    latest = _get_latest_trace(module)
    if latest is not None:
        yield latest
    for child in (
        module.children() if latest is None else (fetch_attr(latest[0].root, path) for path in latest[1].observed)
    ):
        yield from _iter_traces(child)


def _iter_transformed_graphs(module: nn.Module) -> Iterator[GraphModule]:
    """Yields graphs that together cover the module. A part that hasn't been captured is traced now, without inputs."""
    if (latest := _get_latest_trace(module)) is not None:
        yield latest[0].rewrite_trace(latest[1], latest[0].passes).gm
        uncovered_modules = [fetch_attr(latest[0].root, path) for path in latest[1].observed]
    else:
        uncovered_modules = list(module.children())
        if not any(map(_get_latest_trace, module.modules())) and (gm := _trace_without_inputs(module)) is not None:
            yield gm
            uncovered_modules = []
    for child in uncovered_modules:
        yield from _iter_transformed_graphs(child)


def _trace_without_inputs(module: nn.Module) -> GraphModule | None:
    root, tracer = LeafModuleWrapper(module) if is_builtin_leaf(module) else module, DmxHFTracer()
    try:
        gm = create_graph_module(root, tracer.trace(root), {})
    except TraceError:
        return None
    if (forward := get_guarded_forward(module)) is not None:
        forward.manager.rewrite(PassContext(gm, root, forward.path), copy.deepcopy(forward.manager.passes))
    return gm


def block_graphs(model: nn.Module) -> dict[str, tuple[GraphModule, GraphModule]]:
    """Returns the graphs that the transforms changed.

    Args:
        model: A transformed model that has been called or captured.

    Returns:
        For the path of each module with a changed graph, read-only GraphModules from before and after the passes.
    """
    get_pass_manager(model)
    graphs = {}
    for forward, trace in _iter_traces(unwrap_model(model)):
        context = forward.rewrite_trace(trace, forward.passes)
        if context.is_edited():
            graphs[forward.path] = (create_graph_module(forward.root, trace.graph, trace.constants), context.gm)
            for gm in graphs[forward.path]:
                gm.recompile()
    return graphs


def count_op_instances(gm: nn.Module, ops: Ops) -> int:
    """Counts the nodes that call one of `ops`.

    Args:
        gm: A GraphModule. Any other model is counted with its transforms, in the graphs that it was captured as.
        ops: Functions, names of tensor methods, or module classes.

    Returns:
        The number of calls.
    """
    resolved_ops, model = resolve_ops("ops", ops), unwrap_model(gm)
    graphs = [model] if isinstance(model, GraphModule) else _iter_transformed_graphs(model)
    return sum(
        is_call_of(node, resolved_ops, graph_module) for graph_module in graphs for node in graph_module.graph.nodes
    )
