"""The guarded forward: its graph cache, the dry run, and the adapters for torch.compile and torch.export."""

from .api import (
    capture,
    get_pass_manager,
    register_pass,
    report,
    restore,
    rewrite_source,
    to_call_arguments,
    unwrap_model,
)
from .cache import CacheKey
from .distributed import capture_on_all_ranks
from .dry_run import DryRun, ModuleCall
from .graph_module import GraphModuleForward
from .guarded_forward import GuardedForward
from .installation import get_guarded_forward, get_guarded_forwards, install_forwards

__all__ = [
    "CacheKey",
    "DryRun",
    "GraphModuleForward",
    "GuardedForward",
    "ModuleCall",
    "capture",
    "capture_on_all_ranks",
    "get_guarded_forward",
    "get_guarded_forwards",
    "get_pass_manager",
    "install_forwards",
    "register_pass",
    "report",
    "restore",
    "rewrite_source",
    "to_call_arguments",
    "unwrap_model",
]
