"""Properties of a module tree that don't depend on any library."""

import inspect
from collections import Counter
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
MODULE_INTERNALS = frozenset(vars(nn.Module()))


class InstalledForward:
    """Base class of a `forward` that this package sets on a module instance.

    Attributes:
        replaced: The instance attribute `forward` that the module had before, if any.
        sandbox_function: If set, the unbound forward of the module's copies in a sandbox.
    """

    replaced: MethodType | None
    sandbox_function: Callable[..., Any] | None = None


def unwrap_installed_forward(forward: Any) -> Any:
    """Returns the `InstalledForward` inside wrappers that torch.compile or another library put around `forward`."""
    return inspect.unwrap(forward, stop=lambda function: isinstance(function, InstalledForward))


def join_path(*parts: str) -> str:
    """Joins the non-empty `parts` into a qualified module name."""
    return ".".join(filter(None, parts))


def get_forward_function(module: nn.Module) -> Callable[..., Any] | None:
    """Returns the unbound original `forward` of `module`, or None if another library has wrapped it."""
    forward = module.__dict__.get("forward")
    if isinstance(forward, InstalledForward):
        forward = forward.replaced
    if forward is None:
        return type(module).forward
    return forward.__func__ if isinstance(forward, MethodType) and forward.__self__ is module else None


def find_blocks(root: nn.Module) -> set[int]:
    """Returns the ids of the repeated blocks below `root`. A block has its own graph, which its siblings reuse."""
    block_ids: set[int] = set()
    for container in root.modules():
        if not isinstance(container, CONTAINERS):
            continue
        type_counts = Counter(type(child) for child in container.children())
        for child in container.children():
            is_repeated = type_counts[type(child)] > 1 or len(container) == 1
            if is_repeated and not isinstance(child, CONTAINERS) and sum(p.ndim > 1 for p in child.parameters()) > 1:
                block_ids.add(id(child))
    return block_ids


def get_structure_key(root: nn.Module) -> tuple[Any, ...]:
    """Returns a hashable key that is equal for modules that can share a trace and its analysis results."""
    return tuple(
        (path, type(module), module.training, module.extra_repr(), *(p.shape for p in module.parameters(recurse=False)))
        for path, module in root.named_modules()
    )
