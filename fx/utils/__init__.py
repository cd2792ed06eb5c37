"""Small tools for working on models: nested state, module paths, fake tensors, and messages between ranks."""

from .context_stack import ActivityContext, ActivityContextDuplicateException, ActivityContextMaxDepthException
from .distributed import (
    collective_device,
    distributed_isend_obj,
    distributed_recv_obj,
    distributed_send_obj,
    is_distributed,
)
from .dynamo import HOST_CONTROL, DynamoDisable, DynamoSkip, dynamo_disable, dynamo_skip
from .exporters import is_being_exported, pause_exporter
from .fake import (
    MyFakeTensor,
    fake_tensor,
    fake_tensor_like,
    fake_tensors,
    has_fake_tensor,
    is_fake_tensor,
    real_tensors,
)
from .kernels import Kernel, can_use_compiled_kernel, get_memory_order, is_eager, is_plain_tensor
from .modules import ModuleRef, is_submodule_of, is_submodule_or_same
from .selection import Patterns, Selection, clean_path, matches, parse_patterns, strip_saved_module_segments

__all__ = [
    "HOST_CONTROL",
    "ActivityContext",
    "ActivityContextDuplicateException",
    "ActivityContextMaxDepthException",
    "DynamoDisable",
    "DynamoSkip",
    "Kernel",
    "ModuleRef",
    "MyFakeTensor",
    "Patterns",
    "Selection",
    "can_use_compiled_kernel",
    "clean_path",
    "collective_device",
    "distributed_isend_obj",
    "distributed_recv_obj",
    "distributed_send_obj",
    "dynamo_disable",
    "dynamo_skip",
    "fake_tensor",
    "fake_tensor_like",
    "fake_tensors",
    "get_memory_order",
    "has_fake_tensor",
    "is_being_exported",
    "is_distributed",
    "is_eager",
    "is_fake_tensor",
    "is_plain_tensor",
    "is_submodule_of",
    "is_submodule_or_same",
    "matches",
    "parse_patterns",
    "pause_exporter",
    "real_tensors",
    "strip_saved_module_segments",
]
