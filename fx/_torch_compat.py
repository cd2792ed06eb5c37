"""The private names of torch that this package uses. tests/fx/test_torch_compat.py checks their behavior."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx._symbolic_trace import _maybe_revert_all_patches as revert_fx_patches
from torch.overrides import _get_current_function_mode as get_current_function_mode
from torch.overrides import _get_current_function_mode_stack as get_function_mode_stack
from torch.overrides import _pop_mode_temporarily as pop_function_mode_temporarily
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "CustomOpDef", "DeviceContext", "FakeTensor", "FakeTensorMode", "OpOverload", "OpOverloadPacket",
    "TorchDispatchMode", "disable_dispatch_modes", "get_current_function_mode", "get_function_mode_stack",
    "no_dispatch", "pop_function_mode_temporarily", "pytree", "revert_fx_patches", "tree_leaves", "tree_map_only",
    "unset_fake_temporarily",
]  # fmt: skip

_C: Any = torch._C
DisableTorchFunction, DisableTorchFunctionSubclass = _C.DisableTorchFunction, _C.DisableTorchFunctionSubclass
# Makes a callback of Dynamo, or None, handle the frames that start from then on. It returns the previous one.
set_eval_frame = _C._dynamo.eval_frame.set_eval_frame
disabled_torch_function_impl = _C._disabled_torch_function_impl
make_wrapper_subclass: Any = Tensor._make_wrapper_subclass
functorch = _C._functorch
are_functorch_transforms_active = _C._are_functorch_transforms_active
is_forward_grad_enabled = _C._is_fwd_grad_enabled
get_current_backward_id = _C._current_graph_task_id  # negative outside a backward pass
queue_backward_callback = torch.autograd.Variable._execution_engine.queue_callback  # runs when the backward pass ends
get_dispatch_mode_count = _C._len_torch_dispatch_stack
get_storage_use_count = _C._storage_Use_Count
get_jit_tracing_state, set_jit_tracing_state = _C._get_tracing_state, _C._set_tracing_state
disable_dynamo_lazily = torch._disable_dynamo
CONV2D_FORWARD = nn.Conv2d._conv_forward
CPU_FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
REPLICATE_METHOD_NAME = "_replicate_for_data_parallel"


def get_active_fake_mode() -> Any:
    """Returns the FakeTensorMode of this thread, or None."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE)


def is_proxy_tracing() -> bool:
    """Returns whether `make_fx` records the ops of this thread."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def get_fake_tensor_sources(fake_mode: Any) -> dict[int, Tensor]:
    """Returns the real tensors that `fake_mode`, which may be None, has converted, by the id of their fake."""
    if fake_mode is None:
        return {}
    converter = fake_mode.fake_tensor_converter.meta_converter
    pairs = [(converter.tensor_memo.get(key), real) for real, key in converter.describer.lookup_tensor.items()]
    return {id(fake): real for fake, real in pairs if fake is not None and not isinstance(real, FakeTensor)}


def get_object_collective_device(group: Any) -> str:
    """Returns the device type on which `group` exchanges pickled objects."""
    return dist.distributed_c10d._get_object_coll_device(group)


# The functions below import Dynamo or the ONNX exporter, which takes seconds.


def get_comptime() -> Any:
    """Returns the function that makes Dynamo call its argument while it compiles."""
    from torch._dynamo.comptime import comptime

    return comptime


def get_comptime_variable(context: Any, name: str) -> Any:
    """Returns Dynamo's VariableTracker for the local variable `name` of a `comptime` call."""
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def can_break_graph() -> bool:
    """Returns, while Dynamo traces, whether a graph break is allowed and leaves the called code compiled."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    translator = InstructionTranslator.current_tx()
    return not translator.one_graph and translator.output.is_root_tracer()


can_break_graph._dynamo_marked_constant = True  # pyright: ignore[reportFunctionMemberAccess]


def patch_dynamo_config(**options: Any) -> Any:
    """Returns a context manager that overrides options of Dynamo."""
    from torch._dynamo import config

    return config.patch(**options)


def maybe_mark_dynamic(tensor: Tensor, dims: list[int]) -> None:
    """Asks Dynamo to compile for any length of `dims`."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, dims)


def get_onnx_op_recorder_class() -> Any:
    """Returns the onnxscript evaluator that records a converter's ops as ONNX nodes."""
    from torch.onnx._internal.exporter._building import OpRecorder

    return OpRecorder
