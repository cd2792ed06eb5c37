"""The pass interface. Each pass is a subpackage or module beside it, and imports no other pass."""

from .base import GraphPass
from .checkpoint import get_pass_state, load_pass_state, load_weights_state
from .config import PassConfig, is_training_field, time_field, to_plain_value, training_field
from .context import PassContext, copy_graph
from .hooks import CallWrapper, EagerInterceptor, HostController, Metrics, ModelAttachment, TrainingHooks, TrainingLoop
from .lm_head import find_head_paths
from .manager import ModuleReport, PassManager, create_graph_module
from .report import Report, Site
from .schedule import TrainingProgress, normalize_time

__all__ = [
    "CallWrapper",
    "EagerInterceptor",
    "GraphPass",
    "HostController",
    "Metrics",
    "ModelAttachment",
    "ModuleReport",
    "PassConfig",
    "PassContext",
    "PassManager",
    "Report",
    "Site",
    "TrainingHooks",
    "TrainingLoop",
    "TrainingProgress",
    "copy_graph",
    "create_graph_module",
    "find_head_paths",
    "get_pass_state",
    "is_training_field",
    "load_pass_state",
    "load_weights_state",
    "normalize_time",
    "time_field",
    "to_plain_value",
    "training_field",
]
