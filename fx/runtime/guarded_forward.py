"""The `forward` of a transformed module, which dispatches each call to a cached graph or to the original code."""

import copy
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from .. import adapters
from ..errors import UntraceableError
from ..graph import (
    CONTAINERS,
    GeneratedFunction,
    InstalledForward,
    RuntimeAssertionError,
    find_blocks,
    generate_function,
    join_path,
)
from ..passes import (
    CallWrapper,
    EagerInterceptor,
    GraphPass,
    ModuleReport,
    PassContext,
    PassManager,
    create_graph_module,
)
from ..tracing import (
    ACTIVE_TRACER,
    PARAMETER_OVERRIDES,
    SANDBOX,
    LeafModuleWrapper,
    Trace,
    bind_sandbox_forward,
    copy_module_sharing_parameters,
    flatten_arguments,
    get_grad_and_autocast_state,
)
from ..utils import ModuleRef, clean_path, dynamo_disable, is_being_exported
from .cache import MAX_CACHE_ENTRIES, CacheEntry, CacheKey

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def exclude_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps torch.compile out of `function`, without importing Dynamo if nothing else has."""
    return dynamo_disable(lambda *args: function(*args)) if "torch._dynamo" in sys.modules else function


class EagerAdapter:
    """The steps of `GuardedForward.dispatch` that differ under torch.compile and torch.export."""

    is_compiling = False
    wraps_calls = True  # whether the passes' `CallWrapper` hooks run

    def capture_model(self, forward: "GuardedForward", args: Args, kwargs: Kwargs) -> None:
        """Traces the module and its descendants in a dry run."""
        exclude_from_dynamo(forward.capture_model)(args, kwargs)

    def call_graph(self, forward: "GuardedForward", args: Args, kwargs: Kwargs) -> Any:
        """Finds or builds the cache entry for a call, and runs it."""
        key, inputs = forward.flatten_call(args, kwargs)
        entry = forward.find_entry(key, inputs)
        if entry is None:
            try:
                entry = exclude_from_dynamo(forward.build_entry)(key, inputs)
            except UntraceableError as error:
                result = forward.call_untraced(args, kwargs)  # an invalid input raises here, and isn't cached
                forward.add_untraceable_entry(key, str(error))
                return result
        if entry.function is None:
            return forward.call_fallback(entry, args, kwargs)
        try:
            return self.run_function(entry.function, forward.root, inputs)
        except RuntimeAssertionError:
            forward.call_without_checkpoint(args, kwargs)  # raises the model's own error
            raise

    def run_function(self, function: GeneratedFunction, root: nn.Module, inputs: list[Any]) -> Any:
        """Runs the code of a cache entry."""
        return function(root, inputs)

    def get_regional_call(self, forward: "GuardedForward", args: Args, kwargs: Kwargs) -> Callable[..., Any] | None:
        """Returns the function that compiles this call block by block, if it should be."""
        return None


EAGER_ADAPTER = EagerAdapter()


class GuardedForward(InstalledForward):
    """Replaces `forward` in a module's `__dict__`, and imitates the original bound method.

    Args:
        module: The module.
        path: Its path in the model.
        manager: The model's passes.
        replaced: The instance's previous `forward`, or None if it used that of its class.

    Attributes:
        is_root: Whether the transforms were applied to this module, rather than to an ancestor.
        notes: What the passes keep about this module from one trace to the next.
        root: The module that the graphs' targets start from.
        passes: The passes that select this module or a descendant.
        cache_entries: The graphs, the latest first.
        captured_modes: The values of `training` for which a dry run has covered this module.
        bypassed_modes: The results of `get_mode` for which the original forward serves every call.
        host_control_limit: The largest result of the passes' `HostController` hooks for this module.
        region: The module's part in a model that is compiled block by block, from `regional.py`, or None.
    """

    host_control_limit = 0
    region: Any = None

    def __init__(self, module: nn.Module, path: str, manager: PassManager, replaced: MethodType | None) -> None:
        self.ref, self.path, self.manager, self.replaced = ModuleRef(module), path, manager, replaced
        self.is_root = False
        self.notes: dict[Any, Any] = {}
        self.version = -1

    def __deepcopy__(self, memo: dict[int, Any]) -> "GuardedForward | None":
        if isinstance(self.ref.module, GraphModule):  # it is copied through its rewritten graph
            return None
        duplicate = memo[id(self)] = object.__new__(GuardedForward)
        module, manager, notes = copy.deepcopy((self.ref.module, self.manager, self.notes), memo)
        duplicate.__init__(module, self.path, manager, self.replaced and MethodType(self.replaced.__func__, module))
        duplicate.is_root, duplicate.notes = self.is_root, notes
        return duplicate

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or MethodType(type(self.ref.module).forward, self.ref.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    __self__ = property(lambda self: self.ref.module)
    __name__ = property(lambda self: "forward")  # pyright: ignore[reportAssignmentType]
    __code__ = property(lambda self: self.__wrapped__.__code__)

    @property
    def __globals__(self) -> Any:
        # torch.jit.script reads this, and would then compile the original source.
        raise AttributeError(
            "a transformed model can't be scripted, as it would lose its transforms: use torch.jit.trace"
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the module's forward with its transforms."""
        if torch.compiler.is_dynamo_compiling():
            from .compile import COMPILE_ADAPTER  # imports Dynamo

            return self.dispatch(COMPILE_ADAPTER, args, kwargs)
        if SANDBOX.is_active():  # reached through a closure or wrapper that holds the real module
            if tracer := ACTIVE_TRACER.get_active():
                tracer.abort_trace("calls a module that isn't one of its children")
            return bind_sandbox_forward(self, copy_module_sharing_parameters(self.ref.module))(*args, **kwargs)
        if self.version == self.manager.version and self.is_idle:  # most calls in evaluation
            return self.call_original_forward(args, kwargs)
        if is_being_exported():
            from .export import EXPORT_ADAPTER

            return self.dispatch(EXPORT_ADAPTER, args, kwargs)
        return self.call_eagerly(args, kwargs)

    def call_eagerly(self, args: Args, kwargs: Kwargs) -> Any:
        """Dispatches a call that no compiler or exporter records."""
        if self.version == self.manager.version and self._child_tables != self._child_snapshots:
            self._install_on_descendants()
        if self.region is not None:
            return self.region.dispatch(self, args, kwargs)
        return self.dispatch(EAGER_ADAPTER, args, kwargs)

    def dispatch(self, adapter: EagerAdapter, args: Args, kwargs: Kwargs) -> Any:
        """Runs a call through a graph if a pass is active, and otherwise through the original forward."""
        if self.needs_capture():
            adapter.capture_model(self, args, kwargs)
        if adapter.is_compiling and (call_regionally := adapter.get_regional_call(self, args, kwargs)):
            return call_regionally(self, args, kwargs)
        for wrapper in self._call_wrappers:
            if adapter.wraps_calls and wrapper.wraps_call(self.path, self.ref.module.training):
                return wrapper.wrap_call(self.path, self, args, kwargs)
        kwargs = self.disable_default_cache(args, kwargs, adapter.is_compiling)
        training, active_passes = mode = self.get_mode()
        if True not in active_passes:
            return self.call_original_forward(args, kwargs)
        if self._has_fast_path and not training and not adapter.is_compiling:
            with adapters.DisableFastPathMode():
                return self._call_in_checkpoint(adapter, mode, args, kwargs)
        return self._call_in_checkpoint(adapter, mode, args, kwargs)

    def _call_in_checkpoint(self, adapter: EagerAdapter, mode: Any, args: Args, kwargs: Kwargs) -> Any:
        """Calls the graph inside the activation checkpointing that transformers puts around a block's forward."""
        if mode in self.bypassed_modes:
            return self.call_original_forward(args, kwargs)
        module: Any = self.ref.module
        if not (self._may_checkpoint and adapters.is_checkpointing_enabled(module) and torch.is_grad_enabled()):
            return adapter.call_graph(self, args, kwargs)
        kwargs = adapters.remove_cache_arguments(module, kwargs)
        return module._gradient_checkpointing_func(lambda *values: adapter.call_graph(self, values, kwargs), *args)

    def call_original_forward(self, args: Args, kwargs: Kwargs) -> Any:
        """Calls the forward that this one replaced."""
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.ref.module).forward(self.ref.module, *args, **kwargs)

    def call_without_checkpoint(self, args: Args, kwargs: Kwargs) -> Any:
        """Calls the original forward without its checkpointing decorator, which `dispatch` has applied."""
        module = self.ref.module
        if self._may_checkpoint and adapters.is_checkpointing_enabled(module):
            return type(module).forward.__wrapped__(module, *args, **kwargs)  # pyright: ignore
        return self.call_original_forward(args, kwargs)

    def call_untraced(self, args: Args, kwargs: Kwargs) -> Any:
        """Calls the original forward under the passes' interceptors."""
        if PARAMETER_OVERRIDES in kwargs:
            return self._call_with_parameters(args, dict(kwargs))
        with self.enter_interceptors(self.ref.module):
            return self.call_without_checkpoint(args, kwargs)

    def _call_with_parameters(self, args: Args, kwargs: Kwargs) -> Any:
        """Runs a shallow copy of the module, whose parameters are those in `kwargs[PARAMETER_OVERRIDES]`."""
        module = object.__new__(type(self.ref.module))
        vars(module).update(vars(self.ref.module), **kwargs.pop(PARAMETER_OVERRIDES))
        with self.enter_interceptors(module):
            return self.__wrapped__.__func__(module, *args, **kwargs)  # pyright: ignore[reportFunctionMemberAccess]

    def call_fallback(self, entry: CacheEntry, args: Args, kwargs: Kwargs) -> Any:
        """Runs a call whose entry has no generated function."""
        return self.call_untraced(args, kwargs) if entry.trace is None else self.call_without_checkpoint(args, kwargs)

    @contextmanager
    def enter_interceptors(self, module: nn.Module) -> Iterator[None]:
        """Lets the passes act on code that has no graph. `module` is this forward's module, or its sandbox copy."""
        with ExitStack() as stack:
            for interceptor in self.interceptors:
                if SANDBOX.is_active() or interceptor.is_active(module.training):
                    stack.enter_context(interceptor.intercept_call(module, self.path))
            yield

    def synchronize_with_manager(self) -> None:
        """If the model's passes have changed, clears the graph cache and reselects those that match this module."""
        if self.version == self.manager.version:
            return
        module = self.ref.module
        is_leaf = adapters.is_builtin_leaf(module)
        self.root = LeafModuleWrapper(module) if is_leaf else module
        paths = [clean_path(join_path(self.path, path)) for path, _ in module.named_modules()]
        self.passes = [
            graph_pass
            for graph_pass in self.manager.passes
            if (graph_pass.changes_single_operations or not is_leaf)
            and any(path in graph_pass.selection for path in paths)
        ]
        self.is_idle = is_leaf and not self.passes and not self.is_root
        self.interceptors: list[Any] = [
            graph_pass
            for graph_pass in self.passes
            if isinstance(graph_pass, EagerInterceptor) and graph_pass.should_intercept(module, self.path)
        ]
        self._call_wrappers = [graph_pass for graph_pass in self.passes if isinstance(graph_pass, CallWrapper)]
        self.cache_entries: tuple[CacheEntry, ...] = ()
        self.captured_modes: tuple[bool, ...] = (False, True) if is_leaf and self.manager.is_captured else ()
        self.bypassed_modes: tuple[Any, ...] = ()
        self.host_control_limit, self.region = 0, None
        self._use_cache_index = adapters.get_use_cache_index(module)
        changes_leaves = any(graph_pass.changes_single_operations for graph_pass in self.passes)
        self._has_fast_path = changes_leaves and adapters.has_fast_path(module)
        self._may_checkpoint = adapters.has_checkpoint_decorator(module)
        self.snapshot_children()
        self.version = self.manager.version

    def snapshot_children(self) -> None:
        """Records the module's children, so that a later call notices one that was added or replaced."""
        module = self.ref.module
        parents = [module, *(child for child in module.children() if isinstance(child, CONTAINERS))]
        self._child_tables = [parent._modules for parent in parents if parent._modules]
        self._child_snapshots = [dict(table) for table in self._child_tables]

    def _install_on_descendants(self) -> None:
        from .installation import install_forwards  # it creates instances of this class

        install_forwards(self.ref.module, self.path, self.manager)

    def get_mode(self) -> tuple[bool, tuple[bool, ...]]:
        """Returns `training`, and for each of `passes` whether it is active."""
        training = self.ref.module.training
        # Branching makes Dynamo specialize a result that depends on a symbolic option, which `bool` would not.
        return training, tuple([True if item.is_active(training) else False for item in self.passes])  # noqa: SIM210

    def needs_capture(self) -> bool:
        """Returns whether a dry run must precede the next call."""
        if self.version != self.manager.version:
            return True
        if self.ref.module.training in self.captured_modes:
            return False
        return True in self.get_mode()[1] or (not self.manager.is_captured and len(self.manager.passes) > 0)

    def capture_model(self, args: Args, kwargs: Kwargs) -> None:
        """Runs a dry run from this module, unless another thread has just done so."""
        from .dry_run import DryRun  # it visits instances of this class

        with self.manager.lock:
            self.synchronize_with_manager()
            if self.needs_capture():
                DryRun(self, args, kwargs, through_hooks=False).run()

    def disable_default_cache(self, args: Args, kwargs: Kwargs, is_compiling: bool = False) -> Kwargs:
        """Returns `kwargs` with `use_cache=False`, if a pass needs that and the call hasn't requested a KV cache."""
        module: Any = self.ref.module
        if self._use_cache_index is None or not module.training or not self.passes:
            return kwargs
        is_needed = is_compiling or any(item.disables_kv_cache and item.is_active(True) for item in self.passes)
        if not is_needed or not adapters.has_unrequested_cache(self._use_cache_index, args, kwargs):
            return kwargs
        if not is_compiling and getattr(module.config, "use_cache", False):
            self.manager.notes["use_cache is off in training unless a call asks for it: a cache needs every row"] = None
        return {**kwargs, "use_cache": False}

    def flatten_call(self, args: Args, kwargs: Kwargs) -> tuple[CacheKey, list[Any]]:
        """Returns the cache key of a call, and the inputs of its graph."""
        inputs: list[Any] = []
        signature = flatten_arguments((args, kwargs), inputs)
        training, active_passes = self.get_mode()
        return CacheKey(signature, get_grad_and_autocast_state(), training, active_passes), inputs

    def find_entry(self, key: CacheKey, inputs: list[Any]) -> CacheEntry | None:
        """Returns the latest entry whose key and guards match."""
        for entry in self.cache_entries:
            if entry.key == key:
                trace = entry.trace
                if trace is None or (
                    trace.guards.check_guards(self.root, inputs)
                    and (entry.function is None or trace.check_observers(self.root))
                ):
                    return entry
        return None

    def build_entry(self, key: CacheKey, inputs: list[Any]) -> CacheEntry:
        """Traces and transforms a call, and caches the result. Raises `UntraceableError` if it can't be traced."""
        with self.manager.lock:
            self._install_on_descendants()
            trace, _ = self.manager.trace(self.root, key, inputs)
            trace.values = {}
            return self.add_traced_entry(key, trace)

    def get_active_passes(self, key: CacheKey) -> list[GraphPass[Any]]:
        """Returns the passes that apply to the calls with `key`."""
        return [graph_pass for graph_pass, is_active in zip(self.passes, key.active_passes, strict=True) if is_active]

    def rewrite_trace(self, trace: Trace, passes: list[GraphPass[Any]]) -> PassContext:
        """Runs `passes` on a copy of the traced graph."""
        graph_module = create_graph_module(self.root, trace.graph, trace.constants)
        return self.manager.rewrite(PassContext(graph_module, self.root, self.path, trace, self.notes), passes)

    def add_traced_entry(self, key: CacheKey, trace: Trace) -> CacheEntry:
        """Transforms `trace` for this module, and adds the result to the cache and to the report."""
        active_passes = self.get_active_passes(key)
        context = self.rewrite_trace(trace, active_passes)
        sites = context.sites if active_passes == self.passes else self.rewrite_trace(trace, self.passes).sites
        function = generate_function(context.gm.graph, self.root, context.helpers) if context.is_edited() else None
        untraced = {context.get_full_path(path): reason for path, reason in trace.untraceable.items()}
        self.manager.module_reports.setdefault(self.path, {})[key.training] = ModuleReport(sites, untraced)
        # Tracing runs the children. Sharded ones communicate with other ranks, which may not be tracing at that time.
        descendants = (module for child in self.root.children() for module in child.modules())
        is_final = function is None and any(map(adapters.is_sharded, descendants))
        return self._add_entry(CacheEntry(key, trace, function), is_final)

    def add_untraceable_entry(self, key: CacheKey, reason: str) -> CacheEntry:
        """Records that the original forward serves the calls with `key`."""
        if self.has_changed_sites():
            warnings.warn(
                f"the own code of {self.path or 'the model'} isn't transformed in this call: it {reason}", stacklevel=2
            )
        reports = self.manager.module_reports.setdefault(self.path, {})
        reports.setdefault(key.training, ModuleReport([], {})).untraced[self.path] = reason
        # Each new attempt to trace the code around the blocks would cost a forward pass of the whole model.
        is_final = not any(entry.function for entry in self.cache_entries) and bool(find_blocks(self.root))
        return self._add_entry(CacheEntry(key), is_final)

    def has_changed_sites(self) -> bool:
        """Returns whether a pass has changed an op in the module's own code, as opposed to that of a child."""
        sites = (site for report in self.manager.module_reports.get(self.path, {}).values() for site in report.sites)
        return any(site.changed and site.name.rpartition(":")[0] == self.path for site in sites)

    def _add_entry(self, entry: CacheEntry, bypasses_mode: bool) -> CacheEntry:
        self.cache_entries = (entry, *self.cache_entries[: MAX_CACHE_ENTRIES - 1])
        if bypasses_mode:
            self.bypassed_modes = (*self.bypassed_modes, (entry.key.training, entry.key.active_passes))
        return entry
