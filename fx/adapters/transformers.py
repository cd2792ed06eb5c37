"""Conventions of transformers that tracing and the runtime depend on."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ..graph import get_forward_function
from .wrappers import is_library_instance

# Every transformers model defines its own copy of these functions, so they are matched by name.
ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "apply_rotary_emb")
_OUTPUT_CAPTURING = "transformers.utils.output_capturing"
_INSTALLED_FLAG = "_output_capturing_hooks_installed"


def is_pretrained_model(module: nn.Module) -> bool:
    """Returns whether `module` is a transformers `PreTrainedModel`."""
    return is_library_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_transformers_base_class(cls: type) -> bool:
    """Returns whether `cls` is a base class or mixin of transformers, and not the class of a specific model."""
    return cls.__module__.startswith("transformers.") and not cls.__module__.startswith("transformers.models.")


def is_output_recorder(hook: Callable[..., Any]) -> bool:
    """Returns whether `hook` is a forward hook with which transformers 5 records outputs such as hidden states."""
    return getattr(hook, "__module__", None) == _OUTPUT_CAPTURING


def is_inactive_output_recorder(hook: Callable[..., Any]) -> bool:
    """Returns whether `hook` records outputs and no enclosing model requests any. Such hooks are never removed."""
    return is_output_recorder(hook) and not sys.modules[_OUTPUT_CAPTURING]._active_collector.get()


@contextmanager
def isolate_recorded_outputs() -> Iterator[None]:
    """Redirects the output recorders to a temporary copy of the outputs that an enclosing model has collected."""
    collector: Any = getattr(sys.modules.get(_OUTPUT_CAPTURING), "_active_collector", None)
    if collector is None or not (outputs := collector.get()) or collector.compiling:
        yield
        return
    token = collector.set({key: copy.copy(values) for key, values in outputs.items()})
    try:
        yield
    finally:
        collector.reset(token)


class _RecorderInstallationFlag:
    """Stands for `_output_capturing_hooks_installed`, which transformers tests only when it needs the recorders."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __bool__(self) -> bool:
        if not getattr(self.model, _INSTALLED_FLAG, False):  # transformers tests the flag again under its lock
            sys.modules[_OUTPUT_CAPTURING].maybe_install_capturing_hooks(self.model)
        return False


def link_output_recorders(module_copy: nn.Module, module: nn.Module) -> None:
    """Makes transformers install its output recorders on `module` when it installs them on `module_copy`.

    The first real call would install them anyway. Tracing reads the hooks of `module`, so it needs them before that.
    """
    if (
        _OUTPUT_CAPTURING in sys.modules
        and is_pretrained_model(module)
        and vars(module).get(_INSTALLED_FLAG) is not True
    ):
        vars(module_copy)[_INSTALLED_FLAG] = _RecorderInstallationFlag(module)


def get_vmap_mask_locations() -> list[tuple[dict[str, Any], str]]:
    """Returns the namespace and name of the function that builds attention masks with `vmap` in transformers 4."""
    namespace = vars(sys.modules.get("transformers.masking_utils", sys))
    return [(namespace, "_vmap_for_bhqkv")] if "_vmap_for_bhqkv" in namespace else []


def broadcast_mask(mask_function: Callable[..., Any], bh_indices: bool = True) -> Callable[..., Any]:
    """Replaces `_vmap_for_bhqkv`, which a graph can't represent, by broadcasting the index vectors."""

    def build_mask(*indices: Any) -> Any:
        mapped = indices if bh_indices else indices[2:]
        dims = range(len(mapped))
        views = [index.view([-1 if dim == axis else 1 for dim in dims]) for axis, index in enumerate(mapped)]
        mask = mask_function(*indices[: len(indices) - len(mapped)], *views)
        return mask.expand([index.shape[0] for index in mapped])

    return build_mask


def has_checkpoint_decorator(module: nn.Module) -> bool:
    """Returns whether transformers 5 has decorated the `forward` of `module` with activation checkpointing."""
    function: Any = get_forward_function(module)
    is_decorated = hasattr(function, "__code__") and hasattr(function, "__wrapped__")
    return is_decorated and "_gradient_checkpointing_func" in function.__code__.co_names


def is_checkpointing_enabled(module: nn.Module) -> bool:
    """Returns whether the checkpoint decorator of `module` is currently active."""
    return bool(module.training and module.gradient_checkpointing)


def remove_cache_arguments(module: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns `kwargs` without a KV cache, as the checkpoint decorator does: recomputation would update it twice."""
    kwargs = {**kwargs, "use_cache": False} if kwargs.get("use_cache") else kwargs
    if getattr(module, "_can_checkpoint_with_cache", False):
        return kwargs
    return {name: None if _is_cache(value) else value for name, value in kwargs.items()}


def _is_cache(value: Any) -> bool:
    return not isinstance(value, Tensor) and hasattr(value, "get_seq_length")


def get_use_cache_index(module: nn.Module) -> int | None:
    """Returns the index of `use_cache` among the `forward` parameters of a transformers model, or None."""
    function = get_forward_function(module)
    if function is None or not is_pretrained_model(module):
        return None
    names = list(inspect.signature(function).parameters)[1:]
    return names.index("use_cache") if "use_cache" in names else None


def has_unrequested_cache(use_cache_index: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns whether a call passes neither `use_cache` nor a KV cache, so that the config's default applies."""
    if use_cache_index is None or len(args) > use_cache_index or kwargs.get("use_cache") is not None:
        return False
    return not any(_is_cache(value) for value in (*args, *kwargs.values()))
