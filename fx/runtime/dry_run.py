"""A side-effect-free forward pass that traces every module it reaches, so that passes see the whole model."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx.node import map_arg

from ..adapters import has_hooks, is_tensor_parallel
from ..errors import TransformError, UntraceableError, is_transient_error
from ..graph import generate_function, get_node_metadata, join_path, to_mutable_containers
from ..passes import HostController, ModelAttachment
from ..tracing import (
    LeafModuleWrapper,
    Sandbox,
    Trace,
    Visitor,
    clone_inputs,
    copy_module_sharing_parameters,
    enter_sandbox,
    flatten_arguments,
    materialize_meta_inputs,
    meta_weight_mode,
    preserve_global_state,
    unflatten_arguments,
)
from ..utils import clean_path
from .cache import CacheKey
from .guarded_forward import Args, GuardedForward, Kwargs
from .installation import get_guarded_forwards, install_forwards

Shapes = list[tuple[int, ...] | None]


def _get_shapes(inputs: list[Any]) -> Shapes:
    return [tuple(value.shape) if torch.is_tensor(value) and not value.is_nested else None for value in inputs]


def _check_model_is_supported(model: nn.Module) -> None:
    for path, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise TransformError(f"{path} has no shape yet: call the model once before applying a transform to it")
    for path, module in model.named_modules():
        if is_tensor_parallel(module):  # its ranks would drop different rows, and take scales from their own shards
            raise TransformError(f"{path} is split by tensor parallelism, which the transforms don't support; use FSDP")


@dataclass
class ModuleCall:
    """One kind of call of one module: its input `shapes`, and either its `trace` or the `trace_error`."""

    guarded_forward: GuardedForward
    key: CacheKey
    shapes: Shapes
    trace: Trace | None = None
    trace_error: str = ""


class DryRun:
    """Captures a module and its descendants.

    Args:
        origin: The guarded forward of the outermost module.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        through_hooks: Whether to run that module's own hooks, which a call from its forward has already passed.

    Attributes:
        calls: The module calls, in execution order.
    """

    def __init__(self, origin: GuardedForward, args: Args, kwargs: Kwargs, through_hooks: bool) -> None:
        self.origin, self.through_hooks, self.manager = origin, through_hooks, origin.manager
        self.args, self.kwargs = materialize_meta_inputs((args, kwargs))
        self.calls: list[ModuleCall] = []
        self._was_grad_enabled = torch.is_grad_enabled()
        self._keeps_hooks = self._enables_grad = False
        self._results: list[tuple[Trace, Shapes, Any]] = []
        self._calls_by_forward: dict[GuardedForward, list[ModuleCall]] = {}

    def run(self) -> None:
        """Traces the modules, transforms their graphs, and checks that every pass has matched."""
        manager, origin, model = self.manager, self.origin, self.origin.ref.module
        _check_model_is_supported(model)
        install_forwards(model, origin.path, manager)
        forwards = get_guarded_forwards(model)
        for forward in forwards:
            forward.synchronize_with_manager()
        while origin.is_root and manager.unattached_passes:
            if isinstance(graph_pass := manager.unattached_passes.pop(), ModelAttachment):
                graph_pass.attach(model)
        self._trace_all_calls(any(map(has_hooks, model.modules())))
        manager.analyze_model(self)
        for call in self.calls:
            if call.trace is None:
                call.guarded_forward.add_untraceable_entry(call.key, call.trace_error)
            else:
                call.guarded_forward.add_traced_entry(call.key, call.trace)
        if origin.is_root and not manager.is_captured:
            manager.require_matches([clean_path(join_path(origin.path, path)) for path, _ in model.named_modules()])
            manager.is_captured = True
        for forward in forwards:
            modes = (False, True) if isinstance(forward.root, LeafModuleWrapper) else (forward.ref.module.training,)
            forward.captured_modes = tuple({*forward.captured_modes, *modes})
            controllers = [item for item in forward.passes if isinstance(item, HostController)]
            limits = (item.get_host_control_limit(forward.path) for item in controllers)
            forward.host_control_limit = max(limits, default=0)

    def _trace_all_calls(self, has_user_hooks: bool) -> None:
        """Retries with gradients, for a model that differentiates in its forward, and then with its hooks."""
        attempts = [(False, False), *[(False, True)] * self._was_grad_enabled]
        attempts += [(True, self._was_grad_enabled)] * has_user_hooks
        for attempt in attempts:
            self._keeps_hooks, self._enables_grad = attempt
            self.calls, self._calls_by_forward = [], {}
            try:
                return self.visit_modules(self._trace_call, self.args, self.kwargs)
            except Exception as error:
                if attempt == attempts[-1] or is_transient_error(error):
                    raise

    def get_input_shapes(self, args: Args, kwargs: Kwargs) -> dict[str, Shapes]:
        """Returns, by path, the shapes of each module's inputs when the model is called with other arguments."""
        shapes: dict[str, Shapes] = {}

        def record_shapes(guarded: GuardedForward, forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
            kwargs = guarded.disable_default_cache(args, kwargs)
            shapes.setdefault(guarded.path, _get_shapes(guarded.flatten_call(args, kwargs)[1]))
            return forward(*args, **kwargs)

        self.visit_modules(record_shapes, args, kwargs)
        return shapes

    def visit_modules(self, visitor: Visitor, args: Args, kwargs: Kwargs, mode: Any = None) -> None:
        """Calls a sandbox copy of the model, with `visitor` in place of each guarded forward, under any `mode`."""
        model = self.origin.ref.module
        with enter_sandbox(Sandbox(visitor, self._keeps_hooks)), meta_weight_mode(model), mode or nullcontext():
            model_copy, inputs = copy_module_sharing_parameters(model), []
            signature = flatten_arguments((args, kwargs), inputs)
            copies = clone_inputs(inputs)
            with preserve_global_state(model), torch.set_grad_enabled(self._enables_grad):
                for index, value in enumerate(inputs):
                    if self._enables_grad and getattr(value, "requires_grad", False) is True:
                        copies[index] = copies[index].requires_grad_().clone()
                args, kwargs = unflatten_arguments(signature, copies)
                (model_copy if self.through_hooks else model_copy.forward)(*args, **kwargs)

    def _trace_call(self, guarded: GuardedForward, forward: Any, args: Args, kwargs: Kwargs) -> Any:
        if guarded.manager is not self.manager or guarded.version != self.manager.version or not guarded.passes:
            return forward(*args, **kwargs)
        kwargs = guarded.disable_default_cache(args, kwargs)
        with torch.set_grad_enabled(self._was_grad_enabled):  # as in the real call
            key, inputs = guarded.flatten_call(args, kwargs)
            previous_calls = self._calls_by_forward.setdefault(guarded, [])
            call = next((call for call in previous_calls if call.key == key), None)
            if call is None:
                previous_calls.append(call := ModuleCall(guarded, key, _get_shapes(inputs)))
                self.calls.append(call)
            trace = None if call.trace_error else self._get_trace(call, inputs)
        if trace is None:
            with guarded.enter_interceptors(forward.__self__):
                return forward(*args, **kwargs)
        return self._compute_result(trace, guarded, forward.__self__, inputs)

    def _get_trace(self, call: ModuleCall, inputs: list[Any]) -> Trace | None:
        try:
            trace, is_new = self.manager.trace(call.guarded_forward.root, call.key, inputs)
        except UntraceableError as error:
            call.trace_error = str(error)
            return None
        if is_new:
            result = map_arg(trace.graph.output_node().args[0], trace.values.__getitem__)
            self._results.append((trace, _get_shapes(inputs), result))
            trace.values = {}
        call.trace = call.trace or trace
        return trace

    def _compute_result(self, trace: Trace, guarded: GuardedForward, module_copy: nn.Module, inputs: list[Any]) -> Any:
        """Reuses the result of an identical block where possible, since only shapes and dtypes matter here."""
        has_effects = any(get_node_metadata(node).effect for node in trace.graph.nodes)
        first_user = next((call.guarded_forward for call in self.calls if call.trace is trace), None)
        has_unvisited_leaves = first_user is not guarded and trace.observed
        if not (has_effects or self._enables_grad or has_unvisited_leaves):
            for cached_trace, shapes, result in self._results:
                if cached_trace is trace and shapes == _get_shapes(inputs):
                    return clone_inputs(to_mutable_containers(result))
        root = LeafModuleWrapper(module_copy) if isinstance(guarded.root, LeafModuleWrapper) else module_copy
        return generate_function(trace.graph, guarded.root, trace.constants)(root, inputs)
