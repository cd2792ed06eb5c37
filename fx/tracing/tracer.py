"""The tracer: which modules and functions a graph inlines, and which it records as single nodes."""

import inspect
import math
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node
from torch.fx.proxy import Scope, ScopeContextManager, TraceError

from .. import adapters
from ..errors import UntraceableError
from ..graph import (
    CONTAINERS,
    assert_training_mode,
    assert_type_signature,
    assert_value,
    get_forward_function,
    remove_dead_nodes,
)
from . import bytecode, effects, fallbacks
from .arguments import get_grad_and_autocast_state
from .concrete_tracer import ConcreteValueTracer, TracingFunctionMode, contains_proxy
from .global_state import StateScanner, is_user_package, preserve_global_state
from .module_proxy import ModuleProxyFactory
from .patches import ACTIVE_TRACER, intercept_autograd_functions, intercept_function, is_bound_apply, resolve_global
from .proxies import TensorProxy, ValueProxy
from .sandbox import (
    SANDBOX,
    Sandbox,
    clone_inputs,
    copy_module_sharing_parameters,
    enter_sandbox,
    get_python_rng_states,
)
from .snapshots import ContainerSnapshot, Snapshot

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]
_USES_PYTHON_RNG = "draws random numbers outside torch"
_MAX_RETRIES = 2


def rebuild_object(object_type: type, attributes: dict[str, Any]) -> Any:
    """Creates an instance of `object_type` with `attributes`, without calling its constructor."""
    instance = object.__new__(object_type)
    vars(instance).update(attributes)
    return instance


class DmxHFTracer(ConcreteValueTracer):
    """A `torch.fx.Tracer` whose proxies carry concrete values, so that code can branch on sizes, types and flags.

    Args:
        autowrap_modules: Python modules whose functions become single nodes.
        autowrap_functions: Functions, or names of functions, that become single nodes.
        param_shapes_constant: Whether the shapes of parameters are constants in the graph.
        leaf_modules: Classes or paths of modules that become single nodes, in addition to those of torch.nn.

    Attributes:
        untraceable: The modules that became single nodes because they can't be traced: the reason, by path.
    """

    def __init__(
        self,
        autowrap_modules: Sequence[ModuleType] = (math,),
        autowrap_functions: Sequence[Callable[..., Any] | str] = adapters.ROTARY_FUNCTIONS,
        param_shapes_constant: bool = False,
        leaf_modules: Collection[type[nn.Module] | str] = (),
    ) -> None:
        super().__init__(autowrap_modules=(), param_shapes_constant=param_shapes_constant)  # pyright: ignore
        self.leaf_modules = tuple(leaf_modules)
        self.autowrap_modules = tuple(autowrap_modules)
        self.autowrap_names = {name for name in autowrap_functions if isinstance(name, str)}
        members = [
            resolve_global(vars(module), name) for module in autowrap_modules for name in vars(module) if name[0] != "_"
        ]
        self._autowrapped = {
            id(member): member for member in (*autowrap_functions, *members) if inspect.isroutine(member)
        }
        self.untraceable: dict[str, str] = {}
        self.outlined_functions: dict[Any, Any] = {}  # by the original function
        self.entry_frame = None

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        """Returns whether the module `m`, at the path `module_qualified_name`, becomes a single node."""
        classes = tuple(leaf for leaf in self.leaf_modules if isinstance(leaf, type))
        if module_qualified_name in self.leaf_modules or isinstance(m, classes):
            return True
        return type(m).__module__.startswith(("torch.nn", "torch.ao.nn")) and not isinstance(m, CONTAINERS)

    def requires_module_call(self, module: nn.Module) -> bool:
        """Returns whether the graph must call `module` through `__call__`, for its hooks or its wrapper."""
        return adapters.requires_module_call(module)

    def trace(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        root: nn.Module | Callable[..., Any],
        concrete_args: Mapping[str, Any] | None = None,
        dummy_inputs: Mapping[str, Any] | Sequence[Any] | None = None,
    ) -> Graph:
        """Traces all of `root` into one graph.

        Where the code branched on a size or a flag, or read `self.training`, the graph asserts that the traced value
        still applies.

        Args:
            root: A module or a function.
            concrete_args: Arguments that are constants in the graph, as are the defaults of omitted arguments.
            dummy_inputs: Examples of the arguments that the graph takes, at any size. Without them, every argument is
                a proxy without a value, as in torch.fx.

        Returns:
            A graph for `torch.fx.GraphModule(root, graph)`.

        Raises:
            TraceError: If the code of `root` itself can't be traced.
        """
        module = root if isinstance(root, nn.Module) else _FunctionModule(root)
        signature = inspect.signature(module.forward)
        if dummy_inputs is None and adapters.is_pretrained_model(module):
            dummy_inputs = getattr(module, "dummy_inputs", None)
        if isinstance(dummy_inputs, torch.Tensor):
            dummy_inputs = (dummy_inputs,)
        if dummy_inputs is not None and not isinstance(dummy_inputs, Mapping):
            dummy_inputs = signature.bind_partial(*dummy_inputs).arguments
        try:
            graph = self.record_graph(
                module, lambda: self._bind_arguments(signature, concrete_args or {}, dummy_inputs)
            )
        except UntraceableError as error:
            raise TraceError(f"{type(root).__name__} can't be traced: its forward {error}") from error.__cause__
        vars(module).update(self.constants)  # where GraphModule(root, graph) looks them up
        remove_dead_nodes(graph)
        self.values = {}
        return graph

    def _bind_arguments(
        self, signature: inspect.Signature, concrete_args: Mapping[str, Any], dummy_inputs: Mapping[str, Any] | None
    ) -> CallArguments:
        variadic_kinds = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
        names = [name for name, parameter in signature.parameters.items() if parameter.kind not in variadic_kinds]
        kwargs = dict(concrete_args)
        if dummy_inputs is None and not names:  # `forward(*args)`
            return (self.proxy(self.create_node("placeholder", "input", (), {})),), kwargs
        for name in dict.fromkeys([*names, *(dummy_inputs or ())]):
            if name in concrete_args:
                continue
            if dummy_inputs is None:
                default = signature.parameters[name].default
                node_args = () if default is inspect.Parameter.empty else (default,)
                kwargs[name] = self.proxy(self.create_node("placeholder", name, node_args, {}))
            elif name in dummy_inputs:
                value = dummy_inputs[name]
                with self.pause_tracing():
                    node = self.create_placeholder(name, clone_inputs(value))
                if value is None or isinstance(value, str):
                    self.add_guard(assert_type_signature if value is None else assert_value, node, value)
                kwargs[name] = self.wrap_node(node)
        return (), kwargs

    def create_placeholder(self, name: str, value: Any) -> Node:
        """Adds a graph input whose concrete value is `value`."""
        node = self.create_node("placeholder", name, (), {})
        with self.pause_tracing():
            self.record_value(node, value, effects.get_value_metadata(value))
        return node

    def record_graph(
        self, root: nn.Module, bind_arguments: Callable[[], CallArguments], overrides: Mapping[str, Any] | None = None
    ) -> Graph:
        """Traces `root`. A child that can't be traced becomes a leaf, and tracing restarts.

        Args:
            root: The module to trace.
            bind_arguments: Creates the placeholders, and returns the arguments of `root.forward`.
            overrides: Values that the traced code reads in place of attributes of `root`.

        Raises:
            UntraceableError: If the code of `root` itself can't be traced.
        """
        self.root, self.untraceable = root, {}
        self._errors_by_type: dict[type, UntraceableError] = {}
        self.entry_state, retry_count = get_grad_and_autocast_state(), 0
        with enter_sandbox(SANDBOX.get_active() or Sandbox()):
            while True:
                try:
                    with preserve_global_state(root) as snapshots:
                        graph = self._trace_once(bind_arguments, overrides or {}, snapshots)
                    break
                except UntraceableError as error:
                    # The failure may not recur: another thread may have used the generator, or an op failed once.
                    if (str(error) == _USES_PYTHON_RNG or error.__cause__) and retry_count < _MAX_RETRIES:
                        retry_count += _MAX_RETRIES if error.__cause__ else 1
                        continue
                    failed_module = root if self.failed_module is None else self.failed_module
                    if self.try_recovery(failed_module, error):
                        continue
                    fallbacks.log_fallback(type(failed_module), error)
                    if failed_module is root:
                        raise
                    self._errors_by_type[type(failed_module)] = error
                finally:
                    self.entry_frame = None
        errors_by_type, self._errors_by_type = self._errors_by_type, {}  # their tracebacks hold activations
        for module_type, error in errors_by_type.items():
            fallbacks.raise_if_unexpected(module_type, error)
        return graph

    def try_recovery(self, module: nn.Module, error: UntraceableError) -> bool:
        """Returns whether the tracer has adapted so that a new attempt may trace `module` despite `error`."""
        return False

    def _trace_once(
        self, bind_arguments: Callable[[], CallArguments], overrides: Mapping[str, Any], snapshots: dict[Any, Snapshot]
    ) -> Graph:
        self.graph, self.scope, self.node_name_to_scope = Graph(), Scope("", type(self.root)), {}
        self.module_stack.clear()
        self.values, self.size_proxies, self.error, self.training = {}, {}, None, self.root.training
        self.constants: dict[str, Any] = {}
        self.module_copy = copy_module_sharing_parameters(self.root)
        self.failed_module: nn.Module | None = None
        self._attribute_nodes: dict[str, Node] = {}
        self._read_only_containers: list[Snapshot] = []
        self._scanner = StateScanner(snapshots, self.outlined_functions)
        self.changed_state_key = None
        self._rng_key, self._context_variables = _get_python_rng_key(), effects.get_context_variables()
        self.module_proxies = ModuleProxyFactory(self, self.root, overrides)
        with (
            self.patch_for_tracing(self.root),
            ACTIVE_TRACER(self),
            TracingFunctionMode(),
            torch.set_grad_enabled(self.entry_state[0]),
        ):
            self.entry_frame, self.entry_backend_flags = sys._getframe(), effects.get_backend_flags()
            args, kwargs = bind_arguments()
            self.mark_read_only((args, tuple(kwargs.values())), "an argument")
            root_proxy = self.module_proxies.create_root_proxy(self.root)
            result = self._inline_module(root_proxy, args, kwargs)
            self._is_returning = True
            for name, value in self.module_proxies.root_writes.items():
                self.add_assertion(operator.setitem, self.get_attribute_node("__dict__"), name, value)
            self.create_node("output", "output", (self.create_arg(result),), {})
            for snapshot in self._scanner.read_snapshots.values():
                self.module_proxies.add_condition(snapshot.format_guard(self.module_proxies.builder.format_literal))
        effects.mark_effects(self.graph, self.root)
        return self.graph

    @contextmanager
    def patch_for_tracing(self, root: nn.Module) -> Iterator[None]:
        """Intercepts autowrapped functions and `autograd.Function.apply`, for this thread only."""
        self._patches, self._patched_namespace_ids, self._is_returning = ExitStack(), set(), False
        with self._patches:
            self._patches.enter_context(intercept_autograd_functions())
            for namespace, name in adapters.get_vmap_mask_locations():
                self._patches.enter_context(intercept_function(namespace, name))
            for module in (*self.autowrap_modules, *filter(None, [sys.modules.get("einops")])):
                self._patch_globals(vars(module))
            for function in list(self._autowrapped.values()):
                if inspect.isfunction(function):
                    self._patch_globals(function.__globals__)
            yield

    def _patch_globals(self, namespace: dict[str, Any]) -> None:
        if id(namespace) in self._patched_namespace_ids or namespace.get("__name__", "").startswith("torch."):
            return
        self._patched_namespace_ids.add(id(namespace))
        for name in {*namespace, "len"}:
            function = resolve_global(namespace, name)
            if (name in self.autowrap_names and callable(function)) or adapters.is_einops_function(function):
                is_function = inspect.isroutine(function)
                self._autowrapped[id(function)] = function if is_function else _wrap_as_function(function, name)
            if id(function) in self._autowrapped or function is len or is_bound_apply(function):
                self._patches.enter_context(intercept_function(namespace, name))

    def call_intercepted(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handles a call of a global function that `patch_for_tracing` has wrapped."""
        if function is len:
            return args[0].size(0) if isinstance(args[0], TensorProxy) else len(*args)
        if is_bound_apply(function):
            return function.__self__.apply(*args, **kwargs)  # pyright: ignore[reportFunctionMemberAccess]
        if any(function is resolve_global(*location) for location in adapters.get_vmap_mask_locations()):
            return adapters.broadcast_mask(*args, **kwargs)
        if id(function) in self._autowrapped and contains_proxy((args, kwargs)):
            return self.create_proxy("call_function", self._autowrapped[id(function)], args, kwargs)
        return function(*args, **kwargs)

    def path_of_module(self, mod: nn.Module) -> str:
        """Returns the qualified name of the module or module proxy `mod`."""
        source = self.module_proxies.sources.get(id(mod))
        return source.path if source else super().path_of_module(mod)

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Inlines the call of the module proxy `m`, or records it as one node."""
        source = self.module_proxies.sources[id(m)]
        module, path = source.value, source.path
        self._check_side_effects()
        self.check_call_context()  # here, so that an unsupported `with` statement is attributed to the caller
        if module is self.root:
            self.abort_trace("calls itself")
        if type(module) in self._errors_by_type:
            self.untraceable[path] = str(self._errors_by_type[type(module)])
        with self.pause_tracing():
            requires_call = self.requires_module_call(module)
            is_leaf = path in self.untraceable or requires_call or self.is_leaf_module(module, path)
            is_opaque = is_leaf and (requires_call or not adapters.is_builtin_leaf(module))
            self.module_proxies.guard_module_call(source, is_opaque)
        with ScopeContextManager(self.scope, Scope(path, type(module))):
            self.module_stack[path] = (path, type(module))
            try:
                if not is_leaf:
                    return self._inline_module(m, args, kwargs)
                self.mark_read_only((args, tuple(kwargs.values())), "an argument")
                runs_other_code = is_opaque and (adapters.has_hooks(module) or not adapters.is_single_operation(module))
                if runs_other_code and effects.get_context_variables() != self._context_variables:
                    self.abort_trace("sets a context variable for its children")
                self.is_opaque_call = is_opaque
                result = self.create_proxy("call_module", path, args, kwargs)
                if is_opaque:
                    self._rng_key = _get_python_rng_key()
                    self._check_side_effects()
                return result
            finally:
                self.module_stack.pop(path, None)

    def _inline_module(self, module_proxy: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source, outer_training = self.module_proxies.sources[id(module_proxy)], self.training
        try:
            self.training = source.value.training
            self.module_proxies.guard_attribute(source, "training", self.training)
            self._scan_forward(source.value)
            try:
                result = self.get_traced_forward(source.value)(module_proxy, *args, **kwargs)
            except Exception as error:
                self.handle_exception(error)
            self._check_side_effects()
            return result
        except UntraceableError:
            self.failed_module = source.value if self.failed_module is None else self.failed_module
            for snapshot in (*self._scanner.snapshots.values(), *self._read_only_containers):
                with self.pause_tracing():
                    snapshot.restore_value()  # it may hold proxies by now
            raise
        finally:
            self.training = outer_training

    def get_traced_forward(self, module: nn.Module) -> Any:
        """Returns the unbound function that is traced for a call of `module`."""
        function = get_forward_function(module)
        return self.outlined_functions.get(function, function)

    def _scan_forward(self, module: nn.Module) -> None:
        """Snapshots the global state that `module` can reach, and autowraps the functions that it can call."""
        function = inspect.unwrap(get_forward_function(module))  # pyright: ignore[reportArgumentType]
        if not hasattr(function, "__code__"):
            self.abort_trace("has been replaced by another library's wrapper")
        if reason := bytecode.get_unsupported_reason(function.__code__):
            self.abort_trace(reason)
        with self.pause_tracing():
            self._scanner.scan_module(module)
            self._scanner.scan_code(function.__code__, function.__globals__, scalars_only=True)
        for namespace in (function.__globals__, *self._scanner.namespaces.values()):
            self._patch_globals(namespace)

    def visit_frame(self, frame: FrameType) -> None:
        """Scans a user function that the static search can't reach, such as a callback in a library's registry."""
        if is_user_package(frame.f_globals.get("__name__")):
            with self.pause_tracing():
                self._scanner.scan_code(frame.f_code, frame.f_globals)

    def scan_value(self, value: Any, label: str) -> None:
        """Guards the state behind `value`, such as a bound method, which the traced code receives without a proxy."""
        self._scanner.scan_value(value, label)

    def guard_training_mode(self, path: str) -> None:
        """Asserts in the graph that the `training` flag at `path`, which the code has read, keeps its value."""
        node = self.get_attribute_node(path)
        self.add_assertion(assert_training_mode, node, self.values[node], path)

    def mark_read_only(self, value: Any, label: str) -> None:
        """Makes the trace abort if the code changes a list, dict or set in `value`, which messages call `label`."""
        if type(value) in (list, dict, set):
            self._read_only_containers.append(ContainerSnapshot(value, label))
        if type(value) in (list, tuple, dict):
            for item in value.values() if type(value) is dict else value:
                self.mark_read_only(item, label)

    def _check_side_effects(self) -> None:
        """Aborts the trace if the code has had a side effect that the graph would not repeat."""
        if self.error:
            raise self.error
        self.module_proxies.check_attribute_writes()
        if _get_python_rng_key() != self._rng_key:
            self.abort_trace(_USES_PYTHON_RNG)
        if self._scanner.unsupported_reason:
            self.abort_trace(self._scanner.unsupported_reason)
        with self.pause_tracing():
            for key, snapshot in (*enumerate(self._read_only_containers), *self._scanner.snapshots.items()):
                if snapshot.has_changed():
                    self.changed_state_key = key
                    self.abort_trace(f"changes {snapshot.label}")

    def get_attribute_node(self, path: str) -> Node:
        """Returns the `get_attr` node for `path`, and creates it on first use."""
        if path not in self._attribute_nodes:
            self._attribute_nodes[path] = self.add_node("get_attr", path)
        return self._attribute_nodes[path]

    def create_constant(self, value: Any) -> Node:
        """Returns a `get_attr` node for `value`, which is stored in `constants` unless the model owns it."""
        if isinstance(value, torch.Tensor):
            for path, tensor in (*self.root.named_parameters(), *self.root.named_buffers()):
                if tensor is value:
                    return self.get_attribute_node(path)
        closure = inspect.getclosurevars(value).nonlocals if inspect.isfunction(value) else {}
        if any(issubclass(type(item), ValueProxy) for item in closure.values()):
            self.abort_trace("passes on a function that holds traced values")
        name = next((name for name, constant in self.constants.items() if constant is value), None)
        if name is None:
            used_names = {*self.constants, *vars(self.root)}
            candidates = (f"_traced_constant{index}" for index in range(len(used_names) + 1))
            name = next(candidate for candidate in candidates if candidate not in used_names)
            self.constants[name] = vars(self.module_copy)[name] = value
        return self.get_attribute_node(name)

    def create_arg(self, a: Any) -> Any:
        """Converts the value `a` to a node argument. A module or object proxy becomes a `get_attr` node."""
        source = self.module_proxies.sources.get(id(a))
        if source is None:
            return super().create_arg(a)
        if not source.path:
            self.abort_trace("passes itself on")
        self.module_proxies.check_attribute_writes()  # the node receives the real module
        return self.get_attribute_node(source.path)

    def create_object_node(self, value: Any) -> Node:
        """Returns a node that rebuilds `value`, an object that the traced code created and returns."""
        if not self._is_returning or isinstance(value, dict):  # a leaf could change it without the trace noticing
            self.abort_trace(f"passes on an object of type {type(value).__name__} that the graph can't rebuild")
        return self.add_node("call_function", rebuild_object, *self.create_arg((type(value), vars(value))))


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()

        def forward(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        self_parameter = inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [self_parameter, *inspect.signature(function).parameters.values()]
        vars(forward).update(__wrapped__=function, __signature__=inspect.Signature(parameters))
        self.forward = forward.__get__(self)


@lru_cache(maxsize=256)
def _wrap_as_function(callee: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Gives `callee` the `__name__` that a node target needs. transformers 5 turns some functions into modules."""

    def call_target(*args: Any, **kwargs: Any) -> Any:
        return callee(*args, **kwargs)

    call_target.__name__ = call_target.__qualname__ = name
    return call_target


def _get_python_rng_key() -> Any:
    python_state, numpy_state = get_python_rng_states()
    return python_state, numpy_state and (numpy_state[1].tobytes(), numpy_state[2:])
