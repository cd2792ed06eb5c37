"""Proxies of a model's modules, on which the traced code runs.

A module proxy has the class of its module and none of its state. Each attribute that the code reads is fetched from
the real module and guarded, calls go to the tracer, and writes never reach the module. Tracing therefore needs no patch
on `nn.Module`, and other threads can keep using the model.
"""

import copy
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from ..adapters import get_inlinable_forward, has_global_hooks, has_hooks
from ..graph import MODULE_INTERNALS, CodeBuilder, GeneratedFunction, get_forward_function, join_path
from ..utils import is_submodule_or_same
from .arguments import build_sequence
from .global_state import SCALAR_TYPES, is_user_package
from .patches import ABSENT, is_bound_apply
from .proxies import FloatProxy, IntProxy

_REGISTRY_NAMES = ("_parameters", "_buffers", "_modules")


@dataclass(frozen=True)
class AttributeSource:
    """A real value, its path from the root, and the variable that holds it in the code of the guard."""

    value: Any
    path: str
    variable: str


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, dict | tuple | list | set | frozenset):
        return all(map(_is_plain_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, SCALAR_TYPES)


def _is_code_object(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | ModuleType | partial)


class ModuleProxyFactory:
    """Creates the module proxies of one trace, and generates the guard for every attribute read through them.

    Args:
        tracer: The `DmxHFTracer` that receives the calls.
        root: The traced module.
        overrides: Values that the traced code reads in place of attributes of `root`.
    """

    def __init__(self, tracer: Any, root: nn.Module, overrides: Mapping[str, Any]) -> None:
        self.tracer = tracer
        self.builder = CodeBuilder()
        self.sources: dict[int, AttributeSource] = {}  # by the id of the proxy
        self._attribute_cache = {("module", name): value for name, value in overrides.items()}
        self._proxies: dict[int, Any] = {}  # by the id of the module
        self._conditions = {"True"}
        self._variables: dict[str, str] = {}  # by the expression that they hold
        self._paths = {id(module): path for path, module in root.named_modules()}
        self._initial_states: list[tuple[Any, dict[str, Any], set[int]]] = []  # proxy, attributes, forward hook ids
        self._root = root
        self.root_writes: dict[str, int] = {}  # the attributes of `root` that the graph must set

    def create_root_proxy(self, root: nn.Module) -> Any:
        """Returns the proxy of the traced module."""
        return self._create_proxy(AttributeSource(root, "", "module"))

    def build_guard(self) -> GeneratedFunction:
        """Returns a function of `(module, inputs)` that checks all conditions."""
        self.builder.lines.append("return True")
        return self.builder.build_function()

    def add_condition(self, condition: str) -> None:
        """Adds the Python expression `condition` to the guard."""
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.builder.lines.append(f"if not ({condition}): return False")

    def guard_module_call(self, source: AttributeSource, is_opaque: bool) -> None:
        """Guards how a module is called, because hooks and wrappers can be added at any time."""
        literal, module, variable = self.builder.format_literal, source.value, source.variable
        self.add_condition(f"{literal(has_global_hooks)}() is {has_global_hooks()}")
        self.add_condition(f"{literal(get_inlinable_forward)}({variable}) is {literal(get_inlinable_forward(module))}")
        if is_opaque:  # a module that replaces it has no guarded forward yet
            self.add_condition(f"('forward' in {variable}.__dict__) == {'forward' in vars(module)}")
        else:
            for name in ("training", *module._parameters):
                self.guard_attribute(source, name, getattr(module, name))

    def read_attribute(self, owner: AttributeSource, name: str) -> Any:
        """Guards the attribute `name` of `owner`, and returns the value that the traced code receives or `ABSENT`."""
        key = (owner.variable, name)
        if key not in self._attribute_cache:
            with self.tracer.pause_tracing():
                value = _get_real_attribute(owner.value, name)
                source = self.guard_attribute(owner, name, value)
            self._attribute_cache[key] = value if value is ABSENT else self._wrap_value(source)
        return self._attribute_cache[key]

    def guard_attribute(self, owner: AttributeSource, name: str, value: Any) -> AttributeSource:
        """Guards that the attribute `name` of `owner` stays equivalent to `value`."""
        variable, key = owner.variable, self.builder.format_literal(name)
        expression = f"getattr({variable}, {key}, {self.builder.format_literal(ABSENT)})"
        if isinstance(owner.value, nn.Module):
            if value is ABSENT:  # `hasattr` is slow when it fails
                tables = ("__dict__", *_REGISTRY_NAMES)
                self.add_condition(" and ".join(f"{key} not in {variable}.{table}" for table in tables))
                return AttributeSource(value, "", "")
            if name in owner.value._modules:
                expression = f"{variable}._modules.get({key})"
            elif name in owner.value._parameters:  # FSDP1 moves parameters to __dict__
                expression = f"{variable}._parameters[{key}] if {key} in {variable}._parameters else {expression}"
        return self._bind_guard_variable(expression, value, join_path(owner.path, name))

    def _bind_guard_variable(self, expression: str, value: Any, path: str) -> AttributeSource:
        if expression in self._variables:
            return AttributeSource(value, path, self._variables[expression])
        literal = self.builder.format_literal
        variable = self._variables[expression] = f"x{len(self.builder.lines)}"
        self.builder.lines.append(f"{variable} = {expression}")
        if isinstance(value, torch.Tensor):
            properties = f"{variable}.dtype == {literal(value.dtype)} and {variable}.device == {literal(value.device)}"
            self.add_condition(f"isinstance({variable}, {literal(torch.Tensor)}) and {properties}")
        elif isinstance(value, MethodType):
            self.add_condition(f"getattr({variable}, '__func__', None) is {literal(value.__func__)}")
            if id(value.__self__) not in self._paths:
                self.add_condition(f"{variable}.__self__ is {literal(value.__self__)}")
        elif value is None or value is ABSENT or isinstance(value, bool) or _is_code_object(value):
            self.add_condition(f"{variable} is {literal(value)}")
        else:
            self.add_condition(f"type({variable}) is {literal(type(value))}")
            if _is_plain_data(value) and value == value:  # NaN would fail its own guard
                self.add_condition(f"{variable} == {literal(copy.deepcopy(value))}")
            elif isinstance(value, tuple | list | dict):
                self.add_condition(f"len({variable}) == {len(value)}")
        return AttributeSource(value, path, variable)

    def _wrap_value(self, source: AttributeSource, create_item_node: Callable[[], Node] | None = None) -> Any:
        """Returns what the traced code receives for `source`. An item of a container has `create_item_node`."""
        value = source.value
        if isinstance(value, nn.Module):
            if id(value) not in self._paths:
                return self._guard_external_module(source)
            if id(value) not in self._proxies and source.path != self._paths[id(value)] and create_item_node:
                return self._get_proxy(value)
            return self._proxies[id(value)] if id(value) in self._proxies else self._create_proxy(source)
        create_node = create_item_node or partial(self.tracer.get_attribute_node, source.path)
        if isinstance(value, torch.Tensor):
            return self.tracer.proxy(create_node())
        if is_bound_apply(value):
            return value.__self__.apply  # the intercepted method
        if isinstance(value, MethodType) and id(value.__self__) in self._paths:
            return MethodType(value.__func__, self._get_proxy(value.__self__))
        if isinstance(value, tuple | list | dict | set):
            container = copy.deepcopy(value) if _is_plain_data(value) else self._wrap_items(source, create_node)
            self.tracer.mark_read_only(container, source.path)
            return container
        if _is_plain_data(value) or _is_code_object(value):
            with self.tracer.pause_tracing():
                self.tracer.scan_value(value, source.path)
            return value
        if not hasattr(value, "__dict__") or create_item_node or isinstance(value, torch.Generator):
            self.tracer.abort_trace(f"uses {source.path}, of type {type(value).__name__}, which can't be guarded")
        proxy = _AttributeObjectProxy(self, source)
        self.sources[id(proxy)] = source
        return proxy

    def _guard_external_module(self, source: AttributeSource) -> nn.Module:
        """Accepts a module that is not a child of the root only if it is stateless, like a function."""
        module = source.value
        if module.state_dict() or has_hooks(module) or has_global_hooks():
            self.tracer.abort_trace("uses a module that isn't one of its children")
        if module._modules or vars(module).keys() - MODULE_INTERNALS:
            self.add_condition(f"{source.variable} is {self.builder.format_literal(module)}")
            with self.tracer.pause_tracing():
                self.tracer.scan_value(module, source.path)
        self.add_condition(f"{source.variable}.training is {module.training}")
        return module

    def _wrap_items(self, source: AttributeSource, create_container_node: Callable[[], Node]) -> Any:
        if isinstance(source.value, set):
            self.tracer.abort_trace(f"uses the set {source.path}, which can't be guarded")

        def wrap_item(key: Any) -> Any:
            expression = f"{source.variable}[{self.builder.format_literal(key)}]"
            return self._wrap_value(
                self._bind_guard_variable(expression, source.value[key], source.path),
                lambda: self.tracer.add_node("call_function", operator.getitem, create_container_node(), key),
            )

        if isinstance(source.value, dict):
            return {key: wrap_item(key) for key in source.value}
        return build_sequence(type(source.value), [wrap_item(index) for index in range(len(source.value))])

    def _get_proxy(self, module: Any) -> Any:
        """Returns the proxy of a descendant of the root, and guards the path to it."""
        proxy = self._proxies[id(self._root)]
        for name in filter(None, self._paths[id(module)].split(".")):
            proxy = self.read_attribute(self.sources[id(proxy)], name)
        return proxy

    def _create_proxy(self, source: AttributeSource) -> Any:
        module = source.value
        proxy = self._proxies[id(module)] = object.__new__(type(module))
        self.sources[id(proxy)] = source
        state = vars(proxy)
        state.update({name: copy.copy(vars(module)[name]) for name in MODULE_INTERNALS & vars(module).keys()})
        state.pop("training", None)
        state.update({name: _RegistryProxy(self, source, name) for name in _REGISTRY_NAMES})
        function = get_forward_function(module)
        state["_compiled_call_impl"] = lambda *args, **kwargs: self.tracer.call_module(
            proxy, proxy.forward, args, kwargs
        )
        state["forward"] = MethodType(function, proxy) if function else state["_compiled_call_impl"]
        # Python finds class attributes without calling `__getattr__`, so they are read and guarded in advance.
        code_names = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ()) if function else ()
        user_classes = [cls for cls in type(module).__mro__ if is_user_package(cls.__module__)]
        class_names = [name for cls in user_classes for name in vars(cls) if not name.startswith("__")]
        for name in dict.fromkeys((*vars(module), *code_names, *class_names)):
            class_value = inspect.getattr_static(type(module), name, ABSENT)
            if (
                name not in state
                and class_value is not ABSENT
                and (name in vars(module) or _is_plain_data(class_value))
            ):
                state[name] = self.read_attribute(source, name)
        self._initial_states.append((proxy, dict(state), set(proxy._forward_hooks)))
        return proxy

    def check_attribute_writes(self) -> None:
        """Aborts the trace if the code has registered a hook, or made a write that `_accept_write` rejects."""
        for proxy, initial_attributes, hook_ids in self._initial_states:
            if proxy._forward_hooks.keys() != hook_ids:
                self.tracer.abort_trace("registers a hook")
            for name, value in list(vars(proxy).items()):
                if initial_attributes.get(name, ABSENT) is not value:
                    if not self._accept_write(self.sources[id(proxy)], name, value):
                        self.tracer.abort_trace(f"sets its attribute {name}")
                    initial_attributes[name] = value

    def _accept_write(self, owner: AttributeSource, name: str, value: Any) -> bool:
        """Accepts a write of the scalar that the attribute already has, or one that clamps a size of the root.

        The guard requires the previous value, so any other write would need a new trace for every call.
        """
        previous = vars(owner.value).get(name, ABSENT)
        if name in MODULE_INTERNALS or type(previous) not in (bool, int, float, str, type(None)):
            return False
        called_paths = (str(node.target) for node in self.tracer.graph.nodes if node.op == "call_module")
        if any(is_submodule_or_same(owner.path, path) for path in called_paths):  # that call may change the attribute
            return False
        # A counter is computed from its previous value, and a clamp is an argument or a constant.
        is_clamp = (owner.variable, name) not in self._attribute_cache
        if issubclass(type(value), IntProxy | FloatProxy):
            is_clamp, value = value.node.op == "placeholder", self.tracer.specialize_number(value)
        if type(value) is not type(previous):
            return False
        self.read_attribute(owner, name)
        if not owner.path and name in self.root_writes:
            return value == self.root_writes[name]
        is_recordable = not owner.path and self.tracer.checks_guards_before_run and type(value) is int
        if is_recordable and is_clamp and 0 <= value < previous:
            self.root_writes[name] = value
            return True
        return value == previous


def _get_real_attribute(owner: Any, name: str) -> Any:
    if not isinstance(owner, nn.Module):
        return getattr(owner, name, ABSENT)
    tables = (vars(owner), owner._parameters, owner._buffers, owner._modules)
    return next((table[name] for table in tables if name in table), getattr(type(owner), name, ABSENT))


class _RegistryProxy(Mapping[str, Any]):
    """The `_parameters`, `_buffers` or `_modules` of a module proxy.

    `Module.__getattr__` looks up every missing name in these three, so the last one also serves plain attributes.
    """

    def __init__(self, factory: ModuleProxyFactory, owner: AttributeSource, registry_name: str) -> None:
        self.factory, self.owner, self.registry_name = factory, owner, registry_name

    def __contains__(self, name: Any) -> bool:
        caller_name = sys._getframe(1).f_code.co_name
        if caller_name == "__setattr__":
            return False  # the value is stored on the proxy, where `check_attribute_writes` detects it
        if caller_name == "__getattr__":
            return self.registry_name == "_modules" and self.factory.read_attribute(self.owner, name) is not ABSENT
        return name in self._get_names()

    def __getitem__(self, name: str) -> Any:
        value = self.factory.read_attribute(self.owner, name)
        if value is ABSENT:
            raise KeyError(name)
        if name == "training":
            self.factory.tracer.guard_training_mode(join_path(self.owner.path, name))
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        self.factory.tracer.abort_trace(f"sets its attribute {name}")

    def _get_names(self) -> list[str]:
        names = list(getattr(self.owner.value, self.registry_name))
        expected = self.factory.builder.format_literal(names)
        self.factory.add_condition(f"list({self.owner.variable}.{self.registry_name}) == {expected}")
        return names

    def __iter__(self) -> Iterator[str]:
        return iter(self._get_names())

    def __len__(self) -> int:
        return len(self._get_names())


class _AttributeObjectProxy:
    """The proxy of any other object that a module holds, such as its config."""

    def __init__(self, factory: ModuleProxyFactory, source: AttributeSource) -> None:
        object.__setattr__(self, "_state", (factory, source))

    def __getattribute__(self, name: str) -> Any:
        factory, source = object.__getattribute__(self, "_state")
        if name == "__class__":
            return type(source.value)
        method = inspect.getattr_static(type(source.value), name, None)
        if isinstance(method, FunctionType) and name not in vars(source.value):
            return MethodType(method, self)
        value = factory.read_attribute(source, name)
        if value is ABSENT:
            raise AttributeError(name)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        factory, source = object.__getattribute__(self, "_state")
        factory.tracer.abort_trace(f"sets {source.path}.{name}")

    def __bool__(self) -> bool:
        return bool(object.__getattribute__(self, "_state")[1].value)


def _create_forwarding_method(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)


for _name in ("__call__", "__getitem__", "__contains__", "__iter__", "__len__"):
    setattr(_AttributeObjectProxy, _name, _create_forwarding_method(_name))
