"""Temporary wrappers around functions whose calls the tracer can't intercept otherwise.

A wrapper acts only in a thread that is tracing, and calls the original function in any other thread.
"""

import builtins
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.autograd import Function

from ..utils import ActivityContext

# The `ConcreteValueTracer` whose model code is running; None while a tracer computes a concrete value.
ACTIVE_TRACER: ActivityContext[Any] = ActivityContext()
ABSENT = object()

_lock = threading.Lock()
_patches: dict[tuple[int, str], list[Any]] = {}  # (id of the owner, name) -> [reference count, original value]


@contextmanager
def patch_attribute(owner: Any, name: str, create_replacement: Callable[[], Any]) -> Iterator[None]:
    """Replaces `name` in `owner`, a dict of globals or a class, until the last context that requested it exits."""
    key, is_dict = (id(owner), name), isinstance(owner, dict)
    set_value = owner.__setitem__ if is_dict else functools.partial(setattr, owner)
    with _lock:
        if key not in _patches:
            _patches[key] = [0, (owner if is_dict else vars(owner)).get(name, ABSENT)]
            set_value(name, create_replacement())
        _patches[key][0] += 1
    try:
        yield
    finally:
        with _lock:
            _patches[key][0] -= 1
            if not _patches[key][0]:
                original = _patches[key][1]
                if original is not ABSENT:
                    set_value(name, original)
                elif is_dict:
                    del owner[name]
                else:
                    delattr(owner, name)
                del _patches[key]


def is_patched(namespace: Any, name: Any) -> bool:
    """Returns whether `name` in `namespace` is currently replaced by `patch_attribute`."""
    return (id(namespace), name) in _patches


def get_unpatched(namespace: Any, name: Any) -> Any:
    """Returns the value that `name` has in `namespace` when it is not patched, or `ABSENT`."""
    return _patches.get((id(namespace), name), (0, namespace.get(name, ABSENT)))[1]


def resolve_global(namespace: dict[str, Any], name: str) -> Any:
    """Returns the unpatched value of the global or builtin `name`, or None."""
    original = get_unpatched(namespace, name)
    return getattr(builtins, name, None) if original is ABSENT else original


def intercept_function(namespace: dict[str, Any], name: str) -> AbstractContextManager[None]:
    """Redirects calls of the global function `name` to `call_intercepted` of the active tracer."""
    original = resolve_global(namespace, name)

    @functools.wraps(original, updated=())
    def call_function(*args: Any, **kwargs: Any) -> Any:
        tracer = ACTIVE_TRACER.get_active()
        return tracer.call_intercepted(original, args, kwargs) if tracer else original(*args, **kwargs)

    return patch_attribute(namespace, name, lambda: call_function)


def apply_autograd_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function.apply`. This is the node target for a custom `torch.autograd.Function`."""
    return function.apply(*args, **kwargs)


def is_bound_apply(function: Any) -> bool:
    """Returns whether `function` is the bound `apply` method of a `torch.autograd.Function` subclass."""
    owner = getattr(function, "__self__", None) if inspect.isroutine(function) else None
    return isinstance(owner, type) and issubclass(owner, Function) and function.__name__ == "apply"


def intercept_autograd_functions() -> AbstractContextManager[None]:
    """Records `Function.apply` as one node, because tracing through it would lose the custom backward."""

    def create_apply() -> Any:
        original = vars(Function)["apply"]

        def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            tracer = ACTIVE_TRACER.get_active()
            if tracer is None:
                return original.__get__(None, cls)(*args, **kwargs)
            return tracer.create_proxy("call_function", apply_autograd_function, (cls, *args), kwargs)

        return classmethod(apply)

    return patch_attribute(Function, "apply", create_apply)
