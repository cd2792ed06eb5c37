"""Reuse of quantized weights, within one `generate` call or one evaluation loop.

No tensor attribute shows every write: those through `.data`, NumPy views and fused optimizers leave the version counter
unchanged. The cache therefore exists only inside a scope in which the weights are constant.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import getattr_static
from types import MethodType
from typing import Any

from torch import nn

from ...utils import ActivityContext

WEIGHT_CACHE: ActivityContext[dict[Any, Any]] = ActivityContext()


@contextmanager
def cache_quantized_weights(cache: dict[Any, Any] | None = None) -> Iterator[None]:
    """Quantizes each weight once for all evaluation calls of this thread inside the context.

    The weights must not be modified inside the context. Their quantized copies are released on exit. `generate`
    enters this context by itself. Sharded and compiled models don't use the cache.

    Args:
        cache: A dict that stores the quantized weights, for a loop that enters the context once per batch.
    """
    if cache is None:
        cache = WEIGHT_CACHE.get_active()
    with WEIGHT_CACHE({} if cache is None else cache):
        yield


def cache_next_call(module: nn.Module, method_name: str, cache: dict[Any, Any]) -> None:
    """Runs only the next call of a method of `module` inside `cache_quantized_weights(cache)`.

    This serves a loop that reports events but can't enter a context: an exception leaves no context open.
    """
    method, is_instance_attribute = getattr(module, method_name), method_name in vars(module)

    def call_once(*args: Any, **kwargs: Any) -> Any:
        del vars(module)[method_name]
        if is_instance_attribute:
            vars(module)[method_name] = method
        with cache_quantized_weights(cache):
            return method(*args, **kwargs)

    vars(module)[method_name] = call_once


def _is_wrapped(method: Any) -> bool:
    return getattr(method, "weight_cache_wrapper", None) is getattr(method, "__func__", False)


def wrap_generate_methods(model: nn.Module) -> None:
    """Makes every `generate` method in `model` run inside `cache_quantized_weights`."""
    for module in model.modules():
        method = getattr_static(module, "generate", None) and module.generate
        if isinstance(method, MethodType) and method.__self__ is module and not _is_wrapped(method):
            # A bound method is pickled by its name, so a pickle of the model refers to the original `generate`.
            wrapper: Any = cache_quantized_weights()(method.__func__)
            wrapper.weight_cache_wrapper = wrapper
            vars(module)["generate"] = MethodType(wrapper, module)


def unwrap_generate_methods(model: nn.Module) -> None:
    """Reverts `wrap_generate_methods`."""
    for module in model.modules():
        if _is_wrapped(vars(module).get("generate")):
            function = vars(module).pop("generate").__wrapped__
            if function is not getattr(type(module), "generate", None):
                vars(module)["generate"] = MethodType(function, module)
