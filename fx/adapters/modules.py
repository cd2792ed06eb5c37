"""Classification of modules by how tracing must treat them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_globals
from torch.nn.utils import parametrize

from ..graph import CONTAINERS, get_forward_function
from .transformers import is_inactive_output_recorder
from .wrappers import is_adapter, is_sharded

_BUILTIN_PACKAGES = ("torch.nn.", "torch.ao.", "einops.layers.")
_MODULE_TRACKERS = ("torch.utils.module_tracker", "torch.distributed._tools.mod_tracker")
_GLOBAL_HOOKS = (
    module_globals._global_forward_hooks,
    module_globals._global_forward_pre_hooks,
    module_globals._global_backward_hooks,
    module_globals._global_backward_pre_hooks,
)


def has_hooks(module: nn.Module) -> bool:
    """Returns whether a hook that is registered on `module` would act if the module were called now."""
    state = module.__dict__  # guards call this for every child in every forward pass, and Module attributes are slow
    if state["_forward_pre_hooks"] or state["_backward_hooks"] or state["_backward_pre_hooks"]:
        return True
    return bool(state["_forward_hooks"]) and not all(map(is_inactive_output_recorder, state["_forward_hooks"].values()))


def has_global_hooks() -> bool:
    """Returns whether a hook is registered for all modules, as by `register_module_forward_hook`.

    The hooks with which torch's profilers, such as `FlopCounterMode`, label operations don't count: a measurement must
    not change the code that it measures.
    """
    forward, forward_pre, backward, backward_pre = _GLOBAL_HOOKS
    if not (forward or forward_pre or backward or backward_pre):
        return False
    hooks = [hook for table in _GLOBAL_HOOKS for hook in table.values()]
    return any(getattr(hook, "__module__", None) not in _MODULE_TRACKERS for hook in hooks)


def get_inlinable_forward(module: nn.Module) -> Callable[..., Any] | None:
    """Returns the unbound `forward` of `module`, or None if calling the module also runs hooks or a wrapper."""
    return None if has_hooks(module) or module._compiled_call_impl is not None else get_forward_function(module)


def requires_module_call(module: nn.Module) -> bool:
    """Returns whether inlining the `forward` of `module` would bypass a hook, a wrapper or a parametrization."""
    is_wrapper = is_adapter(module) or is_sharded(module) or isinstance(module, torch.jit.ScriptModule)
    has_call_logic = has_global_hooks() or get_inlinable_forward(module) is None
    return is_wrapper or has_call_logic or parametrize.is_parametrized(module)


def is_observed(root: nn.Module) -> bool:
    """Returns whether a hook or a collective at or below `root` must receive every call with all its samples."""
    return has_global_hooks() or any(
        has_hooks(module) or isinstance(module, nn.SyncBatchNorm) or is_sharded(module) for module in root.modules()
    )


def is_builtin_leaf(module: nn.Module) -> bool:
    """Returns whether `module` is a single torch.nn or einops operation, which a graph holds as one node."""
    package = getattr(get_forward_function(module), "__module__", None) or ""
    if not package.startswith(_BUILTIN_PACKAGES) or isinstance(module, CONTAINERS):
        return False
    return len(module._modules) == parametrize.is_parametrized(module)


def is_single_operation(module: nn.Module) -> bool:
    """Returns whether `module` is a built-in leaf or a PEFT layer, whose output shape follows from its input shape."""
    return (is_builtin_leaf(module) or is_adapter(module)) and not is_sharded(module)
