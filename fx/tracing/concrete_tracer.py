"""Recording of tensor operations into a graph, while also computing their concrete values."""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields, is_dataclass, replace
from numbers import Number
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn
from torch.fx import Node, Proxy, Tracer
from torch.overrides import TorchFunctionMode

from .._torch_compat import get_current_function_mode, pop_function_mode_temporarily, tree_leaves
from ..adapters import get_traceable_attention
from ..errors import TransformError, UntraceableError
from ..graph import (
    CONSTANT_TYPES,
    IS_OPAQUE_CALL,
    NODE_METADATA,
    WRAPPED_CALL,
    NodeMetadata,
    assert_condition,
    assert_type_signature,
    assert_value,
    get_node_metadata,
    get_type_signature,
    run_node,
)
from . import bytecode, effects
from .arguments import build_sequence, call_in_state, get_grad_and_autocast_state
from .fallbacks import must_propagate
from .patches import ABSENT, ACTIVE_TRACER
from .proxies import LEAKED_PROXY_MESSAGE, FloatProxy, IntProxy, ObjectProxy, SizeProxy, TensorProxy, ValueProxy
from .sandbox import get_torch_rng_states, has_state

BRANCHES_ON_VALUES = "branches on the values in a tensor"
READS_VALUE = "reads the value of a tensor or object in Python"

_STATIC_ATTRIBUTES = {"dtype", "device", "ndim", "layout", "itemsize", "_is_param"}
_STATIC_METHODS = {"dim", "ndimension", "is_floating_point", "is_complex", "element_size", "get_device"}
_AUTOGRAD_ATTRIBUTES = {"requires_grad", "grad", "grad_fn", "is_leaf", "backward", "register_hook", "retain_grad"}
_CONVERSION_METHODS = {f"__{name}__" for name in ("bool", "int", "float", "index", "complex", "array", "contains")}
_UNSUPPORTED_PACKAGES = (
    "torch.utils.checkpoint",
    "torch._functorch.vmap",
    "torch._functorch.eager",
    "torch.distributed",
)


class ConcreteValueTracer(Tracer):
    """The part of the tracer that handles values. A node whose inputs all have values gets a value and metadata."""

    decomposes_attention = False
    checks_guards_before_run = False  # otherwise they stay in the graph, where they can check any size
    values: dict[Node, Any]
    size_proxies: dict[Node, SizeProxy]
    module_copy: nn.Module  # the copy of the root on which values are computed
    training: bool  # of the module whose forward is running
    is_opaque_call: bool = False  # whether the leaf being called is more than one plain torch.nn operation
    error: BaseException | None  # the first error, which ends the trace even if the model catches it
    entry_frame: FrameType | None
    entry_state: tuple[Any, ...]
    entry_backend_flags: tuple[Any, ...]

    def abort_trace(self, reason: str) -> NoReturn:
        """Raises `UntraceableError`. `reason` is a predicate for the module, such as "calls itself"."""
        self.error = self.error or UntraceableError(reason)
        raise self.error

    def handle_exception(self, error: Exception) -> NoReturn:
        """Propagates `error` if it is transient, and otherwise aborts the trace with `error` as the cause."""
        if self.error is None and must_propagate(error):
            self.error = error
        elif self.error is None:
            first_line = str(error).partition("\n")[0]
            self.error = UntraceableError(f"fails when traced ({type(error).__name__}: {first_line})")
            self.error.__cause__ = error
        raise self.error

    @contextmanager
    def pause_tracing(self) -> Iterator[None]:
        """Lets the tracer's own code operate on concrete tensors."""
        is_mode_active = isinstance(get_current_function_mode(), TracingFunctionMode)
        with ACTIVE_TRACER(None), pop_function_mode_temporarily() if is_mode_active else nullcontext():
            yield

    def create_constant(self, value: Any) -> Node:
        """Returns a node for `value`, which doesn't depend on the inputs."""
        raise NotImplementedError

    def create_object_node(self, value: Any) -> Node:
        """Returns a node for `value`, an object that the traced code created."""
        raise NotImplementedError

    def visit_frame(self, frame: FrameType) -> None:
        """Receives each frame of traced code that is on the stack when an operation is recorded."""
        raise NotImplementedError

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, name: str | None = None, *_: Any, **__: Any
    ) -> Any:
        """Adds a node, and returns the value that the traced code receives as its result."""
        caller = self.check_call_context()
        node = self.create_wrapped_node(kind, target, args, kwargs, name)
        if not self.compute_value(node):
            return self.proxy(node)
        if args and isinstance(args[0], TensorProxy) and effects.writes_in_place(node, self.module_copy):
            args[0].__dict__["node"] = node  # later uses must depend on the write
        return self.wrap_node(node, caller)

    def create_wrapped_node(self, op: str, target: Any, args: Any, kwargs: Any, name: str | None = None) -> Node:
        """Adds a node, which goes through `call_in_state` if the code has changed the grad mode or autocast."""
        state = get_grad_and_autocast_state()
        node_args, node_kwargs = self.create_arg(tuple(args)), self.create_arg(dict(kwargs))
        if state != self.entry_state and op != "get_attr":
            callee = self.add_node("get_attr", target) if op == "call_module" else self.create_arg(target)
            node = self.create_node("call_function", call_in_state, (state, callee, *node_args), node_kwargs)
            WRAPPED_CALL[node] = (op, target)
        else:
            node = self.create_node(op, target, node_args, node_kwargs, name)
        IS_OPAQUE_CALL[node] = op == "call_module" and (self.is_opaque_call or node in WRAPPED_CALL)
        return node

    def add_node(self, op: str, target: Any, *args: Any) -> Node:
        """Adds a node that the tracer itself needs, and computes its value."""
        node = self.create_node(op, target, args, {})
        self.compute_value(node)
        return node

    def compute_value(self, node: Node) -> bool:
        """Runs `node` and records its value and metadata. Returns False if one of its inputs has no value."""
        if any(source not in self.values for source in node.all_input_nodes):
            return False
        with self.pause_tracing(), torch.no_grad():
            if effects.writes_shared_tensor(node, self.module_copy, self.root, self.values):
                self.abort_trace("writes to a parameter")
            tracker = effects.SideEffectTracker(node, self.module_copy, self.values)
            rng_states = get_torch_rng_states() if tracker.may_use_rng else []
            try:
                value = run_node(node, self.module_copy, self.values)
            except Exception as error:
                self.handle_exception(error)
            is_random = bool(rng_states) and not all(map(torch.equal, rng_states, get_torch_rng_states()))
            self.record_value(node, value, tracker.create_metadata(value, is_random))
        return True

    def record_value(self, node: Node, value: Any, metadata: NodeMetadata) -> None:
        """Stores the concrete `value` of `node`, and its `metadata` with the current scope."""
        self.values[node] = value
        scope = str(node.target) if node.op == "call_module" else self.scope.module_path
        NODE_METADATA[node] = replace(metadata, scope=scope, training=self.training)

    def wrap_node(self, node: Node, caller: FrameType | None = None) -> Any:
        """Returns a proxy, a guarded constant or a container of them for `node`, which the frame `caller` requested."""
        value, metadata = self.values[node], get_node_metadata(node)
        if metadata.from_object and not (value is None and metadata.effect):
            with self.pause_tracing():
                self.add_guard(assert_type_signature, node, get_type_signature(value))
        if isinstance(value, bool | torch.SymBool):
            if caller and metadata.data_dependent and bytecode.does_other_branch_raise(caller, bool(value)):
                source_location = f"{caller.f_code.co_filename}, line {caller.f_lineno}"
                self.add_assertion(assert_condition, node, bool(value), source_location)
            else:
                self.add_guard(assert_value, node, bool(value))
            return bool(value)
        if isinstance(value, CONSTANT_TYPES):
            return value
        if type(value) is dict and _is_user_result(node):
            return {key: self._wrap_item(node, key) for key in value}
        if isinstance(value, tuple) or (type(value) is list and not metadata.from_object):
            # The number of chunks that `split` returns depends on a size, unless the caller unpacks a fixed number.
            has_fixed_length = metadata.from_object or _is_user_result(node) or type(value) not in (tuple, list)
            if not (has_fixed_length or bytecode.is_result_unpacked(caller)):
                self.add_guard(assert_value, self.add_node("call_function", len, node), len(value))
            items = [self._wrap_item(node, index) for index in range(len(value))]
            return SizeProxy(items) if isinstance(value, torch.Size) else build_sequence(type(value), items)
        return self.proxy(node)

    def _wrap_item(self, node: Node, key: Any) -> Any:
        return self.wrap_node(self.add_node("call_function", operator.getitem, node, key))

    def proxy(self, node: Node) -> Proxy:
        """Returns a proxy for `node` that is an instance of the type of its value."""
        if node not in self.values:
            return Proxy(node, self)
        value = self.values[node]
        if isinstance(value, torch.Tensor):
            if get_node_metadata(node).kind != "tensor":
                self.abort_trace("uses a nested tensor")
            with self.pause_tracing():
                return TensorProxy(node, self)
        if isinstance(value, int | torch.SymInt):
            return IntProxy(node, self)
        return FloatProxy(node, self) if isinstance(value, float | torch.SymFloat) else ObjectProxy(node, self)

    def add_guard(self, assertion: Callable[[Any, Any], None], node: Node, expected: Any) -> None:
        """Adds `assertion(node, expected)`, or aborts if `node` can't be computed from sizes and flags alone."""
        if get_node_metadata(node).data_dependent and (
            self.checks_guards_before_run or effects.depends_on_tensor_values(node)
        ):
            self.abort_trace(BRANCHES_ON_VALUES)
        self.add_assertion(assertion, node, expected)

    def add_assertion(self, assertion: Callable[..., None], *args: Any) -> None:
        """Adds a node that calls `assertion(*args)`, and that dead code elimination keeps."""
        node = self.create_node("call_function", assertion, args, {})
        self.record_value(node, None, NodeMetadata(kind="other", effect=True))

    def specialize_number(self, proxy: ValueProxy) -> Any:
        """Returns the concrete value of a number proxy, and guards it."""
        if get_node_metadata(proxy.node).kind != "number":
            self.abort_trace(READS_VALUE)
        value = self.values[proxy.node]
        value = float(value) if isinstance(proxy, FloatProxy) else int(value)
        self.add_guard(assert_value, proxy.node, value)
        return value

    def to_bool(self, obj: Proxy) -> bool:
        """Returns the guarded truth value of the proxy `obj`."""
        if _is_disabled_layerdrop(obj.node):
            return False
        if obj.node not in self.values:
            self.abort_trace("branches on a value that it wasn't given")
        return self.create_proxy("call_function", bool, (obj,), {})

    def iter(self, obj: Proxy) -> Iterator[Any]:
        """Returns an iterator over the items of the proxy `obj`, and guards their number."""
        if isinstance(obj, TensorProxy):
            return iter([obj[index] for index in range(len(obj))])
        if obj.node not in self.values:
            self.abort_trace("iterates over a value of unknown length")
        return iter(self.create_proxy("call_function", tuple, (obj,), {}))

    def keys(self, obj: Proxy) -> Any:
        """Records `obj.keys()`."""
        return self.create_proxy("call_method", "keys", (obj,), {})

    def read_attribute(self, proxy: ValueProxy, name: str) -> Any:
        """Returns the value that the traced code receives for the attribute `name` of `proxy`."""
        is_tensor = isinstance(proxy, TensorProxy)
        if is_tensor and name in _AUTOGRAD_ATTRIBUTES:
            self.abort_trace(f"uses a tensor's {name}")
        with self.pause_tracing():
            value = self.values[proxy.node]
            member = ABSENT if name.startswith("__") else getattr(value, name, ABSENT)
            if is_tensor and name in _STATIC_METHODS:
                constant = member()  # pyright: ignore[reportCallIssue]
                return lambda: constant
        if member is ABSENT:
            if isinstance(proxy, ObjectProxy) and not name.startswith("__"):
                self.create_proxy("call_function", hasattr, (proxy, name), {})
            raise AttributeError(name)
        if is_tensor and name in ("shape", "size"):
            is_constant = self.param_shapes_constant and isinstance(value, nn.Parameter)
            sizes = torch.Size(get_node_metadata(proxy.node).shape or ()) if is_constant else self._get_size(proxy.node)
            return sizes if name == "shape" else lambda dim=None: sizes if dim is None else sizes[dim]
        if is_tensor and (name in _STATIC_ATTRIBUTES or (name.startswith("is_") and not callable(member))):
            return member
        if callable(member) and not isinstance(member, nn.Module):
            return lambda *args, **kwargs: self.create_proxy("call_method", name, (proxy, *args), kwargs)
        return self.create_proxy("call_function", getattr, (proxy, name), {})

    def _get_size(self, node: Node) -> SizeProxy:
        if node not in self.size_proxies:
            dims = range(len(get_node_metadata(node).shape or ()))
            sizes = [self.proxy(self.add_node("call_method", "size", node, dim)) for dim in dims]
            self.size_proxies[node] = SizeProxy(sizes)
        return self.size_proxies[node]

    def create_arg(self, a: Any) -> Any:
        """Converts the value `a` to a node argument."""
        if isinstance(a, Node):
            return a
        if isinstance(a, Proxy):
            return a.node
        if isinstance(a, tuple):
            items = [self.create_arg(item) for item in a]
            return build_sequence(type(a), items) if hasattr(a, "_fields") else tuple(items)
        if isinstance(a, list):
            return [self.create_arg(item) for item in a]
        if type(a) is dict:
            return {key: self.create_arg(item) for key, item in a.items()}
        if isinstance(a, slice):
            return slice(*self.create_arg((a.start, a.stop, a.step)))
        if a is ... or isinstance(a, (*CONSTANT_TYPES, Number, range)):
            return a
        if is_dataclass(a) and not isinstance(a, type):
            members = {field.name: self.create_arg(getattr(a, field.name)) for field in fields(a) if field.init}
            node = self.create_node("call_function", type(a), (), members)
            self.compute_value(node)
            return node
        if has_state(a) and not isinstance(a, torch.Tensor):
            return self.create_object_node(a)
        return self.create_constant(a)

    def _iter_traced_frames(self) -> Iterator[FrameType]:
        frame = sys._getframe(1)
        while frame is not None and frame is not self.entry_frame:
            yield frame
            frame = frame.f_back

    def check_call_context(self) -> FrameType | None:
        """Aborts in a context whose semantics a plain node would lose. Returns the frame that called the operation."""
        if self.entry_frame is None:
            raise TransformError(LEAKED_PROXY_MESSAGE)
        if effects.get_backend_flags() != self.entry_backend_flags:
            self.abort_trace("switches the attention backend, or calls an autograd function through a wrapper")
        caller = None
        for frame in self._iter_traced_frames():
            package = frame.f_globals.get("__name__", "")
            if package.startswith(_UNSUPPORTED_PACKAGES):
                self.abort_trace(f"goes through {package}")
            if not package.startswith((str(__package__), "torch.fx", "torch.overrides")):
                caller = caller or frame
                self.visit_frame(frame)
        return caller

    def is_importing(self) -> bool:
        """Returns whether the traced code is importing a Python module, which must not receive proxies."""
        return any(frame.f_code.co_name == "<module>" for frame in self._iter_traced_frames())


class TracingFunctionMode(TorchFunctionMode):
    """Redirects every torch function, including tensor factories, to the active tracer."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = ACTIVE_TRACER.get_active(), kwargs or {}
        if tracer is None:
            return func(*args, **kwargs)
        name, has_proxy = getattr(func, "__name__", ""), contains_proxy((args, kwargs))
        if not has_proxy and tracer.is_importing():
            return func(*args, **kwargs)
        mutated = kwargs.get("out", args[0] if args and effects.is_in_place_name(name) else None)
        if isinstance(mutated, torch.Tensor) and not isinstance(mutated, Proxy):
            tracer.abort_trace("writes to a tensor that belongs to no module")
        if not has_proxy and name in _CONVERSION_METHODS:
            tracer.abort_trace(READS_VALUE)
        if not has_proxy and name not in effects.VALUE_READING_OPS:
            with ACTIVE_TRACER(None):
                result = func(*args, **kwargs)
            if name == "__get__" or not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
                return result
        if getattr(torch.Tensor, name, None) is func or torch.overrides.is_tensor_method_or_property(func):
            return tracer.create_proxy("call_method", name, args, kwargs)
        if func is torch.nn.functional.multi_head_attention_forward and tracer.decomposes_attention:
            with self:
                return get_traceable_attention()(*args, **kwargs)
        return tracer.create_proxy("call_function", func, args, kwargs)


def contains_proxy(value: Any) -> bool:
    """Returns whether `value` is a proxy, or a container or slice with a proxy in it."""
    if isinstance(value, Proxy):
        return True
    if isinstance(value, slice):
        return contains_proxy((value.start, value.stop, value.step))
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return any(map(contains_proxy, items))


def _is_disabled_layerdrop(node: Node) -> bool:
    """Returns whether `node` is `torch.rand([]) < 0`, which is false for every random number."""
    sample, limit = node.args if node.target is operator.lt else (None, None)
    return isinstance(sample, Node) and sample.target is torch.rand and isinstance(limit, int | float) and limit <= 0


def _is_user_result(node: Node) -> bool:
    """Returns whether `node` is part of the result of a module or user function, whose structure is assumed fixed."""
    while node.target is operator.getitem and isinstance(node.args[0], Node):
        node = node.args[0]
    return not effects.is_torch_operation(node)
