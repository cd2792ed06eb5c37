"""Small functions that torch.compile turns into single GPU kernels, inside a model that isn't compiled."""

import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch_compat
from .._torch_compat import DeviceContext, get_function_mode_stack, maybe_mark_dynamic

DEVICE_TYPE = "cuda"


def is_plain_tensor(tensor: Tensor) -> bool:
    """Returns whether `tensor` has real memory, and no compiler, exporter, functorch transform or subclass sees it."""
    if torch.compiler.is_compiling() or type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
        return False
    is_traced = _torch_compat.get_jit_tracing_state() is not None or _torch_compat.is_proxy_tracing()
    return not (is_traced or _torch_compat.are_functorch_transforms_active())


def is_eager(tensor: Tensor) -> bool:
    """Returns whether `tensor` is a plain tensor, not a Parameter, whose ops no dispatch mode observes either."""
    return is_plain_tensor(tensor) and type(tensor) is Tensor and not _torch_compat.get_dispatch_mode_count()


def can_use_compiled_kernel(tensor: Tensor) -> bool:
    """Returns whether a `Kernel` may process `tensor`."""
    if tensor.device.type != DEVICE_TYPE or not is_eager(tensor):
        return False
    return all(isinstance(mode, DeviceContext) for mode in get_function_mode_stack())


def get_memory_order(tensor: Tensor) -> list[int]:
    """Returns the dimensions of `tensor` by descending stride."""
    axes = list(range(tensor.ndim))
    return axes if tensor.is_contiguous() else sorted(axes, key=lambda axis: -tensor.stride(axis))


class Kernel:
    """Calls `write(out, ...)` eagerly `compile_after_call_count` times, and compiled from then on.

    One compilation serves any length of the `dynamic_dims` of the tensors that it is called with.
    """

    def __init__(
        self, write: Callable[..., None], dynamic_dims: tuple[int, ...], compile_after_call_count: float = 0
    ) -> None:
        self.write, self.dynamic_dims, self.compile_after_call_count = write, dynamic_dims, compile_after_call_count
        self.compiled: Callable[..., None] | None = None
        self.call_count = 0

    def __call__(self, out: Tensor, *args: Any) -> None:
        """Writes the result for `args` into `out`."""
        self.call_count += 1
        if self.compiled is None and self.call_count <= self.compile_after_call_count:
            return self.write(out, *args)
        try:
            return (self.compiled or self._compile_and_run)(out, *args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # such as an old GPU, or no C compiler for Triton
            warnings.warn(f"{self.write.__name__} runs op by op, which is slower: {error}", stacklevel=2)
            self.compiled = self.write
        return self.write(out, *args)

    def verify_result(self, out: Tensor, *args: Any) -> None:
        """Verifies the result of the first compiled call. If it raises, the kernel runs eagerly from then on."""

    def _compile_and_run(self, out: Tensor, *args: Any) -> None:
        if out.is_cuda and torch.cuda.is_current_stream_capturing():
            return self.write(out, *args)
        # Dynamo allows few compilations of one code object, so each kernel gets its own.
        source: Any = self.write
        code = source.__code__.replace(co_name=f"{source.__name__}_{id(self)}")
        compiled = torch.compile(FunctionType(code, source.__globals__, closure=source.__closure__), fullgraph=True)
        for argument in (out, *args):
            if isinstance(argument, Tensor):
                maybe_mark_dynamic(argument, [axis for axis in self.dynamic_dims if axis < argument.ndim])
        compiled(out, *args)
        self.verify_result(out, *args)
        self.compiled = compiled
