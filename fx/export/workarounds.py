"""Workarounds for transformers and torch code that exporters can't capture, and for their console output.

Where a workaround must replace a global, the replacement acts only in the exporting thread.
"""

import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..adapters import broadcast_mask, get_vmap_mask_locations
from ..tracing import patch_attribute

_EXPORT_LOCK = threading.RLock()  # torch.export and torch.onnx keep global state, so threads take turns


def restrict_to_current_thread(function: Callable[..., Any], fallback: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls `function` in the current thread, and `fallback` in every other thread."""
    thread_id = threading.get_ident()
    return lambda *args, **kwargs: (function if threading.get_ident() == thread_id else fallback)(*args, **kwargs)


def get_configs(model: nn.Module) -> list[Any]:
    """Returns the transformers configs of `model` and its submodules."""
    return [config for module in model.modules() if hasattr(config := vars(module).get("config"), "to_dict")]


def disable_kv_cache(model: nn.Module) -> None:
    """Sets `use_cache=False` in each config, because a cache object can't be flattened into tensors."""
    for config in get_configs(model):
        if getattr(config, "use_cache", False):
            config.use_cache = False


def iter_fallback_implementations(model: nn.Module) -> Iterator[None]:
    """Yields with `model` unchanged, then after each switch to an equivalent implementation that exports better."""
    yield
    for setting, fallback in (("_experts_implementation", "batched_mm"), ("_attn_implementation", "eager")):
        configs = [config for config in get_configs(model) if getattr(config, setting, None) not in (None, fallback)]
        for config in configs:
            setattr(config, setting, fallback)
        if configs:
            yield


class OnnxRewriteMode(TorchFunctionMode):
    """Rewrites `as_strided` and `scaled_dot_product_attention`, whose default conversions are slow or incorrect."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.as_strided and not kwargs and (permutation := _find_permutation(*args)):
            return args[0].permute(permutation)  # ONNX has no strides, and would gather each element
        result = func(*args, **(kwargs or {}))
        if func is F.scaled_dot_product_attention:
            # For a fully masked query (left padding), torch returns zeros and the ONNX conversion the mean value.
            mask = args[3] if len(args) > 3 else (kwargs or {}).get("attn_mask")
            if isinstance(mask, Tensor) and mask.dtype == torch.bool:
                return result * mask.to(result.dtype).amax(-1, keepdim=True)
        return result


def _find_permutation(tensor: Tensor, size: Any, stride: Any, offset: Any = None) -> list[int] | None:
    source, target = list(zip(tensor.shape, tensor.stride(), strict=True)), list(zip(size, stride, strict=True))
    if (
        offset
        or tensor.storage_offset()
        or not all(isinstance(value, int) for value in (*tensor.shape, *size, *stride))
    ):
        return None
    return [source.index(dim) for dim in target] if sorted(set(source)) == sorted(source) == sorted(target) else None


@contextmanager
def patch_libraries_for_export(model: nn.Module) -> Iterator[None]:
    """Replaces, for the current thread, the library functions that `model` calls and torch.export mishandles."""
    patches = [(namespace, name, broadcast_mask) for namespace, name in get_vmap_mask_locations()]
    # A scripted function specializes on each size argument, so its Python source runs instead.
    for module_name in {cls.__module__ for module in model.modules() for cls in type(module).__mro__}:
        namespace = vars(sys.modules.get(module_name, sys))
        for name, value in list(namespace.items()):
            if type(value) is torch.jit.ScriptFunction and (source := getattr(value, "_torchdynamo_inline", None)):
                patches.append((namespace, name, source))
    with ExitStack() as stack:
        for namespace, name, replacement in patches:
            function = restrict_to_current_thread(replacement, namespace[name])
            stack.enter_context(patch_attribute(namespace, name, lambda function=function: function))
        stack.enter_context(OnnxRewriteMode())
        yield


class _FilteredStream:
    """A text stream that discards what its creating thread writes."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.write = restrict_to_current_thread(len, stream.write)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def suppress_exporter_output() -> Iterator[None]:
    """Discards the current thread's log records, warnings and stderr output.

    torch logs each failed export strategy and warns about its own internals, and torch 2.7 prints the partial graph
    at a data-dependent branch.
    """
    silenced_thread_ids = {threading.get_ident()}

    def is_other_thread(_: Any) -> bool:
        return threading.get_ident() not in silenced_thread_ids

    # A warning filter tests its category with issubclass, which is the only place to test the thread.
    metaclass = type("ThreadFilter", (type,), {"__subclasscheck__": lambda _, category: not is_other_thread(category)})
    warning_filter = ("ignore", None, metaclass("CurrentThreadWarning", (Warning,), {}), None, 0)
    with _EXPORT_LOCK, ExitStack() as stack:
        stack.callback(silenced_thread_ids.clear)  # disables any filter that another thread has copied
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        for handler in {handler for logger in loggers for handler in getattr(logger, "handlers", ())}:
            handler.addFilter(is_other_thread)
            stack.callback(handler.removeFilter, is_other_thread)
        filters: Any = warnings.filters
        filters.insert(0, warning_filter)
        stack.callback(lambda: warning_filter in filters and filters.remove(warning_filter))
        stack.enter_context(redirect_stderr(_FilteredStream(sys.stderr)))  # pyright: ignore[reportArgumentType]
        yield
