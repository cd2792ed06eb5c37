"""Detects torch.export and torch.jit.trace, and pauses their recording."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from .. import _torch_compat


def is_being_exported() -> bool:
    """Returns whether an exporter records this thread's ops. Strict export runs under Dynamo, and doesn't count."""
    if _torch_compat.get_jit_tracing_state() is not None:
        return True
    return torch.compiler.is_exporting() and _torch_compat.get_active_fake_mode() is not None


@contextmanager
def pause_exporter() -> Iterator[None]:
    """Runs real ops that no exporter records."""
    with ExitStack() as stack:
        stack.callback(_torch_compat.set_jit_tracing_state, _torch_compat.get_jit_tracing_state())
        _torch_compat.set_jit_tracing_state(None)
        for _ in _torch_compat.get_function_mode_stack():
            stack.enter_context(_torch_compat.pop_function_mode_temporarily())
        stack.enter_context(_torch_compat.disable_dispatch_modes())
        stack.enter_context(_torch_compat.revert_fx_patches())
        yield
