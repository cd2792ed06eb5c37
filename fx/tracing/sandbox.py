"""Running a model without side effects on it or on the process."""

import copy
import enum
import inspect
import random
import sys
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, Literal

import torch
from torch import nn

from .. import adapters
from .._torch_compat import disable_dispatch_modes
from ..graph import MODULE_INTERNALS, InstalledForward, unwrap_installed_forward
from ..utils import ActivityContext

Visitor = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@dataclass(frozen=True)
class Sandbox:
    """Options for the module copies that run in `enter_sandbox`.

    Attributes:
        visitor: If set, `visitor(guarded_forward, forward, args, kwargs)` replaces each call of a transformed module.
        keep_hooks: Whether the user's forward hooks run.
    """

    visitor: Visitor | None = None
    keep_hooks: bool = False


SANDBOX: ActivityContext[Sandbox] = ActivityContext()


def get_torch_rng_states() -> list[torch.Tensor]:
    """Returns the states of the CPU generator and, if CUDA is initialized, of the current GPU's generator."""
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def get_python_rng_states() -> tuple[Any, Any]:
    """Returns the states of `random` and of `numpy.random`, which is None if NumPy is not imported."""
    numpy_random = sys.modules.get("numpy.random")
    return random.getstate(), numpy_random and numpy_random.get_state()


class _MatchInSandboxMeta(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return SANDBOX.is_active()


class _SandboxWarning(Warning, metaclass=_MatchInSandboxMeta):
    """Matches every warning, but only in a thread that is in a sandbox. `catch_warnings` is not thread-safe."""


@contextmanager
def enter_sandbox(sandbox: Sandbox) -> Iterator[None]:
    """Disables gradients, dispatch modes, warnings and autocast's weight cache, and restores the RNG states on exit."""
    torch_states, (python_state, numpy_state) = get_torch_rng_states(), get_python_rng_states()
    was_cache_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    filters: Any = warnings.filters
    filters.insert(0, warning_filter := ("ignore", None, _SandboxWarning, None, 0))
    try:
        with (
            SANDBOX(sandbox),
            disable_dispatch_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
            adapters.isolate_recorded_outputs(),
        ):
            yield
    finally:
        with suppress(ValueError):
            filters.remove(warning_filter)
        torch.set_autocast_cache_enabled(was_cache_enabled)
        with disable_dispatch_modes():
            for set_state, state in zip((torch.set_rng_state, torch.cuda.set_rng_state), torch_states, strict=False):
                set_state(state)
        random.setstate(python_state)
        if numpy_state:
            sys.modules["numpy.random"].set_state(numpy_state)


def _is_required_hook(hook: Callable[..., Any]) -> bool:
    # Sharding and weight normalization prepare weights in hooks, and transformers builds its outputs with them.
    return (getattr(hook, "__module__", None) or "").startswith("torch.") or adapters.is_output_recorder(hook)


@lru_cache(maxsize=1024)
def _may_write_parameters(module_type: type) -> bool:
    """Returns whether a method of `module_type` appears to update weights, as a moving-average codebook does."""
    for cls in module_type.__mro__:
        if cls.__module__.startswith("torch.") or adapters.is_transformers_base_class(cls):
            continue
        for name, method in vars(cls).items():
            is_setup_method = any(part in name for part in ("init", "reset", "load", "pretrained", "tie", "resize"))
            if isinstance(method, FunctionType) and not is_setup_method:
                code_names = {*method.__code__.co_names, *inspect.unwrap(method).__code__.co_names}
                bypasses_autograd = hasattr(method, "__wrapped__") or not code_names.isdisjoint(("no_grad", "detach"))
                has_in_place_op = any(code_name[-1] == "_" != code_name[0] for code_name in code_names)
                if "data" in code_names or (bypasses_autograd and has_in_place_op):
                    return True
    return False


def copy_module_sharing_parameters(
    module: nn.Module, memo: dict[int, Any] | None = None, parameters: Literal["shared", "cloned", "sharded"] = "shared"
) -> nn.Module:
    """Returns a temporary copy of `module` that has its own buffers and attributes, and runs no user hooks.

    Args:
        module: The root of the module tree to copy.
        memo: The copies made so far, by the id of the original, as in `copy.deepcopy`.
        parameters: How the copy holds parameters. Those of a module that may write to them are always cloned.
    """
    memo = {} if memo is None else memo
    if id(module) in memo:
        return memo[id(module)]
    if adapters.is_compile_wrapper(module):
        return copy_module_sharing_parameters(module.get_submodule("_orig_mod"), memo)
    if adapters.is_fsdp_wrapper(module):  # FSDP1 keeps its state in the wrapper
        return module
    if isinstance(module, torch.jit.ScriptModule):
        return copy.deepcopy(module)
    keep_hooks = (SANDBOX.get_active() or Sandbox()).keep_hooks
    module_copy = memo[id(module)] = object.__new__(type(module))
    state = module_copy.__dict__
    state.update(module.__dict__)
    # FSDP's hooks swap parameters in the `_parameters` of the real module, so the copy must use the same dict.
    if adapters.is_sharded(module):
        parameters = "sharded"
    elif parameters == "shared" and _may_write_parameters(type(module)):
        parameters = "cloned"
    if parameters != "sharded":
        state["_parameters"] = {
            name: copy.deepcopy(parameter, memo) if parameters == "cloned" else parameter
            for name, parameter in module._parameters.items()
        }
    state["_modules"] = {
        name: child if child is None else copy_module_sharing_parameters(child, memo, parameters)
        for name, child in module._modules.items()
    }
    for name in state.keys() - MODULE_INTERNALS:
        state[name] = _copy_attribute(state[name], memo)
    state.update({name: copy.copy(state[name]) for name in MODULE_INTERNALS if "hooks" in name and name in state})
    state["_buffers"] = _copy_attribute(dict(module._buffers), memo)
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        state[name] = OrderedDict(item for item in state[name].items() if keep_hooks or _is_required_hook(item[1]))
    state.update(_backward_hooks=OrderedDict(), _backward_pre_hooks=OrderedDict())
    if isinstance(module, nn.SyncBatchNorm):  # other ranks may not be tracing now
        state["training"] = False
    forward = state.get("forward")
    if hasattr(forward, "_torchdynamo_orig_callable"):  # set by Composer's compile_config
        forward = unwrap_installed_forward(forward)
    if isinstance(forward, InstalledForward):
        function = forward.sandbox_function
        state["forward"] = MethodType(function, module_copy) if function else bind_sandbox_forward(forward, module_copy)
    state["_compiled_call_impl"] = partial(_call_without_global_hooks, module_copy)
    adapters.link_output_recorders(module_copy, module)
    return module_copy


def _call_without_global_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not (module._forward_pre_hooks or module._forward_hooks):
        return module.forward(*args, **kwargs)
    return module._call_impl(*args, **kwargs)


def bind_sandbox_forward(guarded_forward: InstalledForward, module_copy: nn.Module) -> Callable[..., Any]:
    """Returns the forward that `guarded_forward` replaced, bound to `module_copy` and routed through the visitor."""
    function = guarded_forward.replaced.__func__ if guarded_forward.replaced else type(module_copy).forward
    return _SandboxForward(MethodType(function, module_copy), guarded_forward)


class _SandboxForward(InstalledForward):
    def __init__(self, forward: MethodType, guarded_forward: InstalledForward) -> None:
        self.__wrapped__ = self.replaced = forward
        self.guarded_forward = guarded_forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sandbox = SANDBOX.get_active()
        if sandbox is None or sandbox.visitor is None:
            return self.__wrapped__(*args, **kwargs)
        return sandbox.visitor(self.guarded_forward, self.__wrapped__, args, kwargs)


def _copy_attribute(value: Any, memo: dict[int, Any]) -> Any:
    """Copies the values that a forward is likely to mutate, and redirects references to modules to their copies."""
    if isinstance(value, torch.Tensor):
        return value if value.requires_grad else value.clone()
    if isinstance(value, nn.Module):
        return copy_module_sharing_parameters(value, memo)
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        return MethodType(value.__func__, copy_module_sharing_parameters(value.__self__, memo))
    if type(value) in (list, set):
        return type(value)([_copy_attribute(item, memo) for item in value])  # pyright: ignore
    if type(value) is dict:
        return {key: _copy_attribute(item, memo) for key, item in value.items()}
    if isinstance(value, dict | deque):
        result = copy.copy(value)
        for key in result if isinstance(result, defaultdict) else ():
            result[key] = _copy_attribute(result[key], memo)
        return result
    return value


def has_state(value: Any) -> bool:
    """Returns whether `value` is an object whose attributes a call may change, such as a KV cache."""
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType | enum.Enum)


def clone_inputs(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """Returns a detached copy of the arguments `value` that a call may mutate. `memo` is as in `copy.deepcopy`."""
    memo = {} if memo is None else memo
    if id(value) in memo:
        return memo[id(value)]
    clone_item = partial(clone_inputs, memo=memo)
    if isinstance(value, torch.Tensor):
        result = value.detach().clone()
    elif isinstance(value, nn.Module):
        return copy_module_sharing_parameters(value, memo)
    elif type(value) in (tuple, list):
        result = type(value)(map(clone_item, value))
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        result = type(value)(*map(clone_item, value))
    elif isinstance(value, dict) or has_state(value):
        result = memo[id(value)] = copy.copy(value)
        if isinstance(result, dict):
            for key, item in list(result.items()):
                result[key] = clone_item(item)
        for name, item in getattr(value, "__dict__", {}).items():
            result.__dict__[name] = clone_item(item)
    else:
        return value
    memo[id(value)] = result
    return result
