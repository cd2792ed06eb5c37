"""Optimizer step notification for a training loop that doesn't report its steps."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook


class OptimizerStepHook:
    """Calls `callback` after each step of an optimizer that holds parameters of the model.

    The hook is registered on those optimizers only. A model has no reference to its optimizers, so `request_discovery`
    registers a temporary pre-step hook with torch.optim, which is removed by the model's next optimizer step.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback = callback
        self._model: weakref.ref[nn.Module] | None = None
        self._remove_discovery_hook: weakref.finalize | None = None
        self._handles: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return OptimizerStepHook, (self.callback,)

    @property
    def is_attached(self) -> bool:
        """Whether a model is attached."""
        return self._model is not None

    def attach_model(self, model: nn.Module) -> None:
        """Starts to follow the optimizers of `model`."""
        self._model = weakref.ref(model)
        self.request_discovery()

    def detach_model(self) -> None:
        """Removes all hooks."""
        self._model = None
        self._stop_discovery()
        while self._handles:
            self._handles.popitem()[1].remove()

    def request_discovery(self) -> None:
        """Registers the hook on the next optimizer of the model that takes a step."""
        if self._model is not None and self._remove_discovery_hook is None:
            handle = register_optimizer_step_pre_hook(_make_weak_hook(self._register_on_optimizer))
            self._remove_discovery_hook = weakref.finalize(self, handle.remove)

    def _stop_discovery(self) -> None:
        if self._remove_discovery_hook is not None:
            self._remove_discovery_hook()
            self._remove_discovery_hook = None

    def _register_on_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._handles and (model := self._model and self._model()) is not None:
            parameter_ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            if not parameter_ids.isdisjoint(map(id, model.parameters())):
                self._handles[optimizer] = optimizer.register_step_post_hook(_make_weak_hook(self._run_callback))

    def _run_callback(self, optimizer: Optimizer) -> None:
        self._stop_discovery()
        self.callback()


def _make_weak_hook(method: Callable[[Optimizer], None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)
    return lambda optimizer, *_: (live_method := reference()) and live_method(optimizer)
