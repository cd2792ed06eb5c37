"""Knowledge of transformers, PEFT, FSDP, einops and torch.nn, and the module classification built on it."""

from .checkpoint_layout import is_unstacked_on_load, split_into_checkpoint_tensors
from .einops import is_einops_function
from .lora import LoraMerger, get_lora_op_kind, get_unmerged_adapters, is_lora_layer
from .modules import (
    get_inlinable_forward,
    has_global_hooks,
    has_hooks,
    is_builtin_leaf,
    is_observed,
    is_single_operation,
    requires_module_call,
)
from .torch_nn import DisableFastPathMode, get_traceable_attention, has_fast_path
from .trainers import TrainerForward, remove_trainer_wrappers
from .transformers import (
    ROTARY_FUNCTIONS,
    broadcast_mask,
    get_use_cache_index,
    get_vmap_mask_locations,
    has_checkpoint_decorator,
    has_unrequested_cache,
    is_checkpointing_enabled,
    is_output_recorder,
    is_pretrained_model,
    is_transformers_base_class,
    isolate_recorded_outputs,
    link_output_recorders,
    remove_cache_arguments,
)
from .wrappers import (
    get_base_layer,
    get_wrapped_child_name,
    is_adapter,
    is_compile_wrapper,
    is_fsdp_wrapper,
    is_sharded,
    is_tensor_parallel,
    iter_transformable_children,
)

__all__ = [
    "ROTARY_FUNCTIONS",
    "DisableFastPathMode",
    "LoraMerger",
    "TrainerForward",
    "broadcast_mask",
    "get_base_layer",
    "get_inlinable_forward",
    "get_lora_op_kind",
    "get_traceable_attention",
    "get_unmerged_adapters",
    "get_use_cache_index",
    "get_vmap_mask_locations",
    "get_wrapped_child_name",
    "has_checkpoint_decorator",
    "has_fast_path",
    "has_global_hooks",
    "has_hooks",
    "has_unrequested_cache",
    "is_adapter",
    "is_builtin_leaf",
    "is_checkpointing_enabled",
    "is_compile_wrapper",
    "is_einops_function",
    "is_fsdp_wrapper",
    "is_lora_layer",
    "is_observed",
    "is_output_recorder",
    "is_pretrained_model",
    "is_sharded",
    "is_single_operation",
    "is_tensor_parallel",
    "is_transformers_base_class",
    "is_unstacked_on_load",
    "isolate_recorded_outputs",
    "iter_transformable_children",
    "link_output_recorders",
    "remove_cache_arguments",
    "remove_trainer_wrappers",
    "requires_module_call",
    "split_into_checkpoint_tensors",
]
