"""Compiles a model block by block, from inside torch.compile, for a pass that takes decisions on the host.

One graph for the whole model would need a variant for each combination of all blocks' decisions. So the outermost
module breaks the graph, and runs the code around the blocks eagerly. The blocks, and the modules beside them, are
compiled with the settings of the enclosing torch.compile. Identical blocks share their variants.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn

from .. import _torch_compat
from ..adapters import is_builtin_leaf
from ..graph import GeneratedFunction
from ..utils import HOST_CONTROL
from .guarded_forward import EAGER_ADAPTER, Args, EagerAdapter, GuardedForward, Kwargs
from .installation import get_guarded_forward, get_guarded_forwards

RECOMPILE_LIMIT = 32  # a branch has a variant for no, one, several and all samples, in each mode


def _get_batch_size(value: Any) -> Any:
    """Returns the length of the first tensor in `value`, or None. A wrong guess only costs time."""
    if isinstance(value, Tensor):
        return value.shape[0] if value.ndim else None
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        size = _get_batch_size(item)
        if size is not None:
            return size
    return None


def should_compile_regionally(forward: GuardedForward, args: Args, kwargs: Kwargs) -> bool:
    """Returns whether the call that Dynamo is tracing should go through `call_regionally`."""
    if not (forward.host_control_limit and forward.ref.module.training and _torch_compat.can_break_graph()):
        return False
    size = _get_batch_size((args, kwargs))
    return size is not None and size <= forward.host_control_limit


@dataclass
class _Region:
    """How one module runs. It outlives the call, since activation checkpointing must repeat it with the same code."""

    callback: Any  # Dynamo's, with the backend and options of the enclosing torch.compile
    call_module: Callable[[Args, Kwargs], Any]
    is_entered: bool = False

    def dispatch(self, forward: GuardedForward, args: Args, kwargs: Kwargs) -> Any:
        if forward.is_root and not self.is_entered:  # the model is called without torch.compile
            for descendant in get_guarded_forwards(forward.ref.module):
                descendant.region = None
        elif forward.ref.module.training:
            return self.call_module(args, kwargs)
        return forward.dispatch(EAGER_ADAPTER, args, kwargs)


def _call_regionally(forward: GuardedForward, args: Args, kwargs: Kwargs) -> Any:
    callback = _torch_compat.set_eval_frame(None)
    if forward.region is None or forward.region.callback is not callback:
        _assign_regions(forward.ref.module, callback)
    region = cast(_Region, forward.region)
    try:
        region.is_entered = True
        return forward.call_eagerly(args, kwargs)
    finally:
        region.is_entered = False
        _torch_compat.set_eval_frame(callback)


call_regionally: Any = torch.compiler.disable(_call_regionally, recursive=False)


def _assign_regions(module: nn.Module, callback: Any) -> None:
    forward = get_guarded_forward(module)
    is_outer = forward is None or any(
        item.host_control_limit for item in get_guarded_forwards(module) if item is not forward
    )
    if forward is not None:
        if is_outer or is_builtin_leaf(module):
            call_module = partial(forward.dispatch, EAGER_ADAPTER)
        elif forward.host_control_limit:
            call_module = partial(forward.dispatch, _BlockAdapter(callback))
        else:
            call_module = partial(_call_compiled, callback, _get_entry_point(type(module)), forward)
        forward.region = _Region(callback, call_module)
    for child in module.children() if is_outer else ():
        _assign_regions(child, callback)


def _call_compiled(callback: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    with _torch_compat.patch_dynamo_config(recompile_limit=RECOMPILE_LIMIT):
        previous = _torch_compat.set_eval_frame(callback)
        try:
            return function(*arguments)
        finally:
            _torch_compat.set_eval_frame(previous)


def _dispatch_call(forward: GuardedForward, args: Args, kwargs: Kwargs) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return forward(*args, **kwargs)
    return forward.dispatch(EAGER_ADAPTER, args, kwargs)


@cache
def _get_entry_point(module_class: type) -> Callable[..., Any]:
    """Returns a copy of `_dispatch_call`. Dynamo limits the variants of each code object."""
    return FunctionType(_dispatch_call.__code__.replace(co_name=f"call_{module_class.__name__}"), globals())


class _BlockAdapter(EagerAdapter):
    """Compiles the generated function of a block, with `HOST_CONTROL` enabled."""

    def __init__(self, callback: Any) -> None:
        self._callback = callback

    def run_function(self, function: GeneratedFunction, root: nn.Module, inputs: list[Any]) -> Any:
        was_enabled, HOST_CONTROL.is_enabled = HOST_CONTROL.is_enabled, True
        try:
            return _call_compiled(self._callback, function.function, function.constants, root, inputs)
        finally:
            HOST_CONTROL.is_enabled = was_enabled
