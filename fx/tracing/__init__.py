"""Conversion of module code into a graph and its guards."""

from .arguments import (
    build_sequence,
    call_in_state,
    flatten_arguments,
    get_grad_and_autocast_state,
    unflatten_arguments,
)
from .effects import is_external_object, is_torch_operation, writes_in_place
from .example_values import create_example_value
from .fallbacks import enable_strict_mode, is_strict_mode_enabled
from .global_state import preserve_global_state
from .meta_device import materialize_meta_inputs, meta_weight_mode
from .patches import ACTIVE_TRACER, patch_attribute
from .sandbox import (
    SANDBOX,
    Sandbox,
    Visitor,
    bind_sandbox_forward,
    clone_inputs,
    copy_module_sharing_parameters,
    enter_sandbox,
    has_state,
)
from .trace import PARAMETER_OVERRIDES, LeafModuleWrapper, Trace, trace_call
from .tracer import DmxHFTracer

__all__ = [
    "ACTIVE_TRACER",
    "PARAMETER_OVERRIDES",
    "SANDBOX",
    "DmxHFTracer",
    "LeafModuleWrapper",
    "Sandbox",
    "Trace",
    "Visitor",
    "bind_sandbox_forward",
    "build_sequence",
    "call_in_state",
    "clone_inputs",
    "copy_module_sharing_parameters",
    "create_example_value",
    "enable_strict_mode",
    "enter_sandbox",
    "flatten_arguments",
    "get_grad_and_autocast_state",
    "has_state",
    "is_external_object",
    "is_strict_mode_enabled",
    "is_torch_operation",
    "materialize_meta_inputs",
    "meta_weight_mode",
    "patch_attribute",
    "preserve_global_state",
    "trace_call",
    "unflatten_arguments",
    "writes_in_place",
]
