"""Decorators that keep torch.compile out of a function. Dynamo is imported at the first call, not before."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar, cast, overload, runtime_checkable

from .._torch_compat import disable_dynamo_lazily

Fn = TypeVar("Fn", bound=Callable[..., Any])


@runtime_checkable
class DynamoSkip(Protocol):
    """A decorator whose function runs uncompiled, while the functions that it calls may be compiled."""

    @overload
    def __call__(self, fn: None = None) -> Callable[[Fn], Fn]: ...
    @overload
    def __call__(self, fn: Fn) -> Fn: ...


@runtime_checkable
class DynamoDisable(Protocol):
    """A decorator whose function runs uncompiled, and with `recursive` so does everything that it calls."""

    @overload
    def __call__(self, fn: None = None, recursive: bool = True) -> Callable[[Fn], Fn]: ...
    @overload
    def __call__(self, fn: Fn, recursive: bool = True) -> Fn: ...


dynamo_disable = cast(DynamoDisable, disable_dynamo_lazily)
dynamo_skip = cast(DynamoSkip, partial(disable_dynamo_lazily, recursive=False))


class _HostControl:
    is_enabled = False


# While enabled, the code that Dynamo traces is one block's, and may break the graph to take a decision on the host.
HOST_CONTROL = _HostControl()
