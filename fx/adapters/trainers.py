"""The wrappers that other trainers leave around a model's `forward`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


class TrainerForward:
    """The base class of a `forward` that equals `__wrapped__`, except for calls that only its trainer makes."""

    __wrapped__: Callable[..., Any]


@contextmanager
def remove_trainer_wrappers(model: nn.Module) -> Iterator[None]:
    """Removes each `TrainerForward` and Accelerate's mixed-precision wrapper inside the context.

    Copy a model inside it: the wrappers refer to the original module, so that a copy would run the original.
    """
    wrappers = []
    for module in model.modules():
        wrapper = vars(module).get("forward")
        forward = vars(module).get("_original_forward", wrapper)
        forward = forward.__wrapped__ if isinstance(forward, TrainerForward) else forward
        if wrapper is not None and forward is not wrapper:
            wrappers.append((module, wrapper))
            vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, wrapper in wrappers:
            vars(module)["forward"] = wrapper
