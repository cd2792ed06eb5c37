"""Pointing at modules, by object and by path."""

from typing import Generic, TypeVar

from torch import nn

TModule = TypeVar("TModule", bound=nn.Module)


class ModuleRef(Generic[TModule]):
    """Holds a module without making it a child of whichever module holds the reference.

    The target adds nothing to the holder's `parameters()` or `state_dict()`. When the two are copied or pickled
    together, the new reference points at the new module.
    """

    def __init__(self, module: TModule) -> None:
        self.module = module

    def __repr__(self) -> str:
        return f"ModuleRef({type(self.module).__name__})"


def is_submodule_of(module_name: str, other_module_name: str) -> bool:
    """Whether the first path lies strictly below the second, by whole segments. The root's path is ""."""
    return module_name != other_module_name and is_submodule_or_same(module_name, other_module_name)


def is_submodule_or_same(module_name: str, other_module_name: str) -> bool:
    """Whether the first path is the second or lies below it."""
    return not other_module_name or f"{module_name}.".startswith(f"{other_module_name}.")
