"""Proxies that have a concrete value, and that `isinstance` accepts as the type of that value."""

# Emulating another type requires overriding its members with other signatures.
# pyright: reportIncompatibleMethodOverride=false, reportIncompatibleVariableOverride=false, reportAssignmentType=false

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.fx import Node, Proxy

from .._torch_compat import disabled_torch_function_impl, make_wrapper_subclass
from ..errors import TransformError, UntraceableError

LEAKED_PROXY_MESSAGE = "the model stored a proxy from its trace in external state; exclude the module that stores it"
IN_PLACE_OPERATORS = tuple(
    f"i{name}"
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
)


def assign_item(target: Any, key: Any, value: Any) -> Any:
    """Performs `target[key] = value`, and returns `target` so that later nodes depend on the write."""
    target[key] = value
    return target


def _create_recording_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: self.tracer.create_proxy("call_function", function, (self, *args), {})


def _create_specializing_method(convert: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: convert(self.tracer.specialize_number(self), *args)


class ValueProxy(Proxy):
    """Base class of the proxies of a `ConcreteValueTracer`."""

    tracer: Any

    def __init__(self, node: Node, tracer: Any) -> None:
        self.__dict__.update(node=node, tracer=tracer)

    def __getattr__(self, name: str) -> Any:
        return self.tracer.read_attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.tracer.abort_trace(f"sets the attribute {name} on a traced value")

    def __deepcopy__(self, memo: Any) -> Any:
        self.tracer.abort_trace("copies a traced value")

    def __bool__(self) -> bool:
        return self.tracer.to_bool(self)

    def __iter__(self) -> Iterator[Any]:
        return self.tracer.iter(self)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        # While tracing, `TracingFunctionMode` handles every call first.
        raise TransformError(LEAKED_PROXY_MESSAGE)


class TensorProxy(ValueProxy, torch.Tensor):
    """A real Tensor subclass without data, so that `isinstance` and torch's argument parser accept it."""

    def __new__(cls, node: Node, tracer: Any) -> "TensorProxy":
        """Creates a tensor without storage that has the shape and dtype of the value of `node`."""
        value = tracer.values[node]
        shape = [size if isinstance(size, int) else 2 for size in value.shape]
        return make_wrapper_subclass(cls, shape, dtype=value.dtype, device="cpu")  # pyright: ignore

    def __getattribute__(self, name: str) -> Any:
        if name in ("node", "tracer") or name.startswith("__"):
            return object.__getattribute__(self, name)
        raise AttributeError(name)  # hides Tensor's own methods, so that `__getattr__` records them

    def __len__(self) -> int:
        return operator.index(self.size(0))

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:
        raise UntraceableError(f"calls {func} in a way that can't be recorded")

    __hash__ = object.__hash__
    __setitem__ = _create_recording_method(assign_item)
    __index__ = __int__ = __float__ = __array__ = __contains__ = _create_specializing_method(id)

    def __format__(self, _: str) -> str:
        return self.tracer.specialize_number(self)


for _name in IN_PLACE_OPERATORS:
    setattr(TensorProxy, f"__{_name}__", _create_recording_method(getattr(operator, _name)))


class _NumberProxy(ValueProxy):
    """Arithmetic is recorded. Any operation that needs the concrete number specializes and guards it."""

    __class__ = property(lambda self: float if issubclass(type(self), FloatProxy) else int)
    __torch_function__ = disabled_torch_function_impl  # or `ones(rows, columns)` wouldn't parse
    __hash__ = _create_specializing_method(hash)
    __index__ = _create_specializing_method(operator.index)
    __int__ = _create_specializing_method(int)
    __float__ = _create_specializing_method(float)
    __format__ = _create_specializing_method(format)
    __str__ = _create_specializing_method(str)
    __round__ = _create_recording_method(round)

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        numbers = [
            self.tracer.specialize_number(value) if isinstance(value, _NumberProxy) else value for value in inputs
        ]
        return getattr(function, method)(*numbers, **kwargs)


# torch's argument parser takes these two types wherever it takes a number, without asking for the value.
class IntProxy(_NumberProxy, torch.SymInt):
    """The proxy of an integer."""


class FloatProxy(_NumberProxy, torch.SymFloat):
    """The proxy of a float."""


class SizeProxy(tuple[Any, ...]):
    """A `torch.Size` of proxies."""

    __class__ = property(lambda _: torch.Size)

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return SizeProxy(item) if isinstance(index, slice) else item

    def __add__(self, other: Any) -> "SizeProxy":
        return SizeProxy((*self, *other))

    def numel(self) -> Any:
        """Returns the product of the sizes."""
        return functools.reduce(lambda count, size: size * count, self, 1)


class ObjectProxy(ValueProxy):
    """The proxy of any other object, such as a KV cache. Its attribute accesses and method calls become nodes."""

    __class__ = property(lambda self: type(self.tracer.values[self.node]))
    __hash__ = __float__ = __int__ = _create_specializing_method(hash)  # these abort the trace
    __setitem__ = _create_recording_method(assign_item)
    __contains__ = _create_recording_method(operator.contains)
    keys = property(lambda self: self.tracer.read_attribute(self, "keys"))  # pyright: ignore  # a cache layer's tensor

    def __setattr__(self, name: str, value: Any) -> None:
        self.tracer.create_proxy("call_function", setattr, (self, name, value), {})

    def __len__(self) -> int:
        return operator.index(self.tracer.create_proxy("call_function", len, (self,), {}))
