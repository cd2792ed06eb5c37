"""Puts guarded forwards on a model's modules, finds them, and removes them."""

import torch
from torch import nn

from ..adapters import get_wrapped_child_name, is_adapter, iter_transformable_children
from ..graph import get_forward_function, join_path, unwrap_installed_forward
from ..passes import PassManager
from ..utils import strip_saved_module_segments
from .guarded_forward import GuardedForward


def get_guarded_forward(module: nn.Module) -> GuardedForward | None:
    """Returns the guarded forward of `module`, also from inside another library's wrapper."""
    forward = unwrap_installed_forward(vars(module).get("forward"))
    return forward if isinstance(forward, GuardedForward) and forward.ref.module is module else None


def get_guarded_forwards(model: nn.Module) -> list[GuardedForward]:
    """Returns the guarded forwards of `model` and its descendants."""
    return [forward for module in model.modules() if (forward := get_guarded_forward(module))]


def _has_python_forward(module: nn.Module) -> bool:
    return get_forward_function(module) not in (None, nn.Module.forward)


def install_forwards(module: nn.Module, path: str, manager: PassManager) -> None:
    """Gives `module`, which is at `path`, and each descendant a guarded forward of `manager`, unless it has one."""
    wrapped_name = get_wrapped_child_name(module)
    if forward := get_guarded_forward(module):
        if forward.manager is not manager:
            forward.manager, forward.path, forward.is_root, forward.version = manager, path, False, -1
        forward.snapshot_children()
    elif not (wrapped_name or isinstance(module, torch.jit.ScriptModule)) and _has_python_forward(module):
        vars(module)["forward"] = GuardedForward(module, path, manager, vars(module).get("forward"))
    if is_adapter(module):
        manager.prepare_adapter(module, path)
    for name, child in iter_transformable_children(module):
        child_path = path if name == wrapped_name else strip_saved_module_segments(join_path(path, name))
        install_forwards(child, child_path, manager)


def uninstall_forward(forward: GuardedForward) -> None:
    """Gives the module its previous forward back."""
    attributes = vars(forward.ref.module)
    if attributes["forward"] is not forward:  # another library has wrapped it, so it stays, without passes
        forward.manager = PassManager()
    elif forward.replaced is None:
        del attributes["forward"]
    else:
        attributes["forward"] = forward.replaced
