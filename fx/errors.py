"""The errors that transforms raise."""

import re
from typing import NoReturn

import torch

_RESOURCE_ERROR_PATTERN = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED|CUDA error|NCCL|bad_alloc")


class TransformError(RuntimeError):
    """A transform can't be applied as requested."""


class NoMatchError(TransformError, ValueError):
    """A transform matched no site in the whole model."""


class UnexpectedFallbackError(TransformError):
    """In strict mode, tracing failed with an exception that the module's original code doesn't raise."""


class UntraceableError(BaseException):
    """Aborts a trace. It is not an `Exception`, so that a model's `except Exception` can't catch it.

    The message is a predicate for the module, such as "calls itself". `__cause__` is None for a deliberate abort, and
    otherwise the exception that made tracing fail.
    """


def is_transient_error(error: BaseException) -> bool:
    """Returns whether `error` comes from the state of the machine, so that the same call may succeed later."""
    error_types = (MemoryError, OSError, torch.OutOfMemoryError, getattr(torch.distributed, "DistError", OSError))
    return isinstance(error, error_types) or (
        isinstance(error, RuntimeError) and _RESOURCE_ERROR_PATTERN.search(str(error)) is not None
    )


def raise_replication_error() -> NoReturn:
    """Replaces the method with which `nn.DataParallel` copies a model. Pickled models refer to it by this name."""
    raise TransformError(
        "a transformed model can't be replicated by nn.DataParallel, because each replica would use the weights of "
        "the original: use DistributedDataParallel"
    )
