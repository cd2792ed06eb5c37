"""Module wrappers of PEFT, FSDP, activation checkpointing and torch.compile.

A wrapper is recognized by its class. The name of its child is not sufficient: timm's DLA has a `base_layer`.
"""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

# By the name of the wrapped child: the Python module that defines the wrapper class, and the name of that class.
_WRAPPER_CLASSES = {
    "_orig_mod": ("torch._dynamo.eval_frame", "OptimizedModule"),
    "_fsdp_wrapped_module": ("torch.distributed.fsdp", "FullyShardedDataParallel"),
    "_checkpoint_wrapped_module": ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper"),
    "base_layer": ("peft.tuners.tuners_utils", "BaseTunerLayer"),
    "original_module": ("peft.utils.other", "ModulesToSaveWrapper"),
}


def is_library_instance(value: Any, module_name: str, class_name: str) -> bool:
    """Returns whether `value` is an instance of a library's class, without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def get_wrapped_child_name(module: nn.Module) -> str | None:
    """Returns the name of the child that `module` wraps, or None if `module` is not a known wrapper."""
    for name, class_location in _WRAPPER_CLASSES.items():
        if name in module._modules and is_library_instance(module, *class_location):
            return name
    return None


def is_compile_wrapper(module: nn.Module) -> bool:
    """Returns whether `module` is the result of `torch.compile`."""
    return get_wrapped_child_name(module) == "_orig_mod"


def is_fsdp_wrapper(module: nn.Module) -> bool:
    """Returns whether `module` is a `FullyShardedDataParallel` (FSDP1) wrapper."""
    return get_wrapped_child_name(module) == "_fsdp_wrapped_module"


def is_adapter(module: nn.Module) -> bool:
    """Returns whether `module` is a PEFT layer, which holds a `base_layer` and switches adapters at run time."""
    return get_wrapped_child_name(module) == "base_layer"


def get_base_layer(module: nn.Module) -> nn.Module:
    """Returns the layer that the PEFT layer `module` adapts, or `module` itself if it is not a PEFT layer."""
    return get_base_layer(module.get_submodule("base_layer")) if is_adapter(module) else module


def is_sharded(module: nn.Module) -> bool:
    """Returns whether `module` is an FSDP1 or FSDP2 unit."""
    return is_fsdp_wrapper(module) or is_library_instance(module, "torch.distributed.fsdp", "FSDPModule")


def is_tensor_parallel(module: nn.Module) -> bool:
    """Returns whether `module` has the hooks of `torch.distributed.tensor.parallel`."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return any((getattr(hook, "__module__", None) or "").startswith("torch.distributed.tensor") for hook in hooks)


def iter_transformable_children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields the named children of `module`, except adapters and parametrizations, which compute weights."""
    for name, child in module.named_children():
        is_parametrization = name == "parametrizations" and parametrize.is_parametrized(module)
        if name == "base_layer" or not (is_adapter(module) or is_parametrization):
            yield name, child
