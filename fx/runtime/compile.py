"""Dispatch under torch.compile. Dynamo traces this code, so it must stay simple."""

from typing import Any

import torch

from .. import _torch_compat
from ..errors import UntraceableError
from ..tracing import create_example_value
from .cache import CacheKey
from .guarded_forward import EAGER_ADAPTER, Args, EagerAdapter, GuardedForward, Kwargs
from .regional import call_regionally, should_compile_regionally

comptime = _torch_compat.get_comptime()
# Each of these causes a graph break.
_capture_eagerly: Any = torch.compiler.disable(lambda forward, args, kwargs: forward.capture_model(args, kwargs))
_call_eagerly: Any = torch.compiler.disable(lambda *arguments: EAGER_ADAPTER.call_graph(*arguments))


class CompileAdapter(EagerAdapter):
    """Lets Dynamo inline the generated function of the matching cache entry."""

    is_compiling = True

    def capture_model(self, forward: GuardedForward, args: Args, kwargs: Kwargs) -> None:
        """Runs the dry run outside Dynamo."""
        _capture_eagerly(forward, args, kwargs)

    def get_regional_call(self, forward: GuardedForward, args: Args, kwargs: Kwargs) -> Any:
        """Returns `call_regionally` where a pass needs graph breaks at this batch size."""
        return call_regionally if should_compile_regionally(forward, args, kwargs) else None

    def call_graph(self, forward: GuardedForward, args: Args, kwargs: Kwargs) -> Any:
        """Runs the matching entry, whose guards become Dynamo's."""
        key, inputs = forward.flatten_call(args, kwargs)
        key_fields = tuple(key)  # Dynamo converts and compares plain tuples in every version
        comptime(_build_missing_entry)
        for entry in forward.cache_entries:
            if entry.trace is None and forward.interceptors:
                continue
            if tuple(entry.key) == key_fields and (
                entry.trace is None or entry.trace.guards.check_guards_compiled(forward.root, inputs)
            ):
                if entry.function is None:
                    return forward.call_without_checkpoint(args, kwargs)
                # Calling the object itself would tie the compiled code to this one block.
                return entry.function.function(entry.function.constants, forward.root, inputs)
        return _call_eagerly(forward, args, kwargs)


COMPILE_ADAPTER = CompileAdapter()


def _build_missing_entry(context: Any) -> None:
    """Runs while Dynamo compiles `call_graph`. Models build other masks when compiled, so the key may be new."""
    forward = _torch_compat.get_comptime_variable(context, "forward").value
    variables = _torch_compat.get_comptime_variable(context, "inputs").items
    examples = [_get_example_value(variable.realize()) for variable in variables]
    if any(example is None for example in examples):  # an object such as a KV cache can't be synthesized
        return
    key = CacheKey(*context.get_local("key_fields").as_python_constant())
    with _torch_compat.unset_fake_temporarily(), _torch_compat.DisableTorchFunctionSubclass():
        inputs = [create_example_value(example) for example in examples]
        if forward.find_entry(key, inputs) is None:
            try:
                forward.build_entry(key, inputs)
            except UntraceableError as error:
                forward.add_untraceable_entry(key, str(error))


def _get_example_value(variable: Any) -> Any:
    if variable.is_python_constant() and isinstance(variable.as_python_constant(), int | float):
        return variable.as_python_constant()
    proxy = getattr(variable, "proxy", None)
    return None if proxy is None else proxy.node.meta["example_value"]
