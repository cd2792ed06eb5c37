"""Applies passes to a model, captures it, reports on it and restores it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn
from torch.fx import GraphModule
from torch.nn.parallel import DistributedDataParallel

from .._torch_compat import REPLICATE_METHOD_NAME
from ..adapters import is_compile_wrapper
from ..errors import TransformError, raise_replication_error
from ..graph import join_path
from ..passes import GraphPass, ModelAttachment, PassManager, Report
from ..utils import clean_path
from .dry_run import DryRun
from .graph_module import GraphModuleForward
from .guarded_forward import GuardedForward, exclude_from_dynamo
from .installation import get_guarded_forward, get_guarded_forwards, install_forwards, uninstall_forward

T = TypeVar("T", bound=GraphPass[Any])
M = TypeVar("M", bound=nn.Module)


def unwrap_model(model: nn.Module) -> nn.Module:
    """Returns the module inside the wrappers of DDP and torch.compile."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, DistributedDataParallel):
        return unwrap_model(model.module)
    return unwrap_model(model.get_submodule("_orig_mod")) if is_compile_wrapper(model) else model


def register_pass(model: nn.Module, graph_pass: T) -> T:
    """Adds a pass to `model`, and returns the instance in effect: an equivalent previous one is kept."""
    model = unwrap_model(model)
    forward = _get_graph_module_forward(model) or get_guarded_forward(model)
    manager, path = (forward.manager, forward.path) if forward else (PassManager(), "")
    if not isinstance(forward, GraphModuleForward):
        _merge_descendant_passes(model, path, manager)
        vars(model)[REPLICATE_METHOD_NAME] = raise_replication_error
    graph_pass.selection = replace(graph_pass.selection, scope=path)
    previous_passes = list(manager.passes)
    registered = manager.add(graph_pass)
    install_forwards(model, path, manager)
    if (forward := get_guarded_forward(model)) and not path:
        forward.is_root = True
    if isinstance(forward, GraphModuleForward) and registered is graph_pass:
        try:
            forward.set_transformed_graph()
        except Exception:
            manager.reset(previous_passes)
            forward.set_transformed_graph()
            raise
    if isinstance(registered, ModelAttachment):
        registered.attach(model)
    return registered  # pyright: ignore[reportReturnType]


def _get_graph_module_forward(model: nn.Module) -> GraphModuleForward | None:
    """Returns the forward of a GraphModule to which passes are applied directly, and creates it if necessary."""
    if isinstance(forward := get_guarded_forward(model), GraphModuleForward) and forward.is_edited():
        forward.uninstall_all()
    if isinstance(model, GraphModule) and get_guarded_forward(model) is None:
        vars(model)["forward"] = GraphModuleForward(model, "", PassManager())
    return forward if isinstance(forward := get_guarded_forward(model), GraphModuleForward) else None


def rewrite_source(model: nn.Module, rewrite: Callable[[GraphModule], Callable[[], None]]) -> None:
    """If `model` is a GraphModule, changes its untransformed graph with `rewrite`, which returns an undo function."""
    if forward := _get_graph_module_forward(unwrap_model(model)):
        forward.set_source_graph()
        forward.undo_functions.append(rewrite(forward.gm))
        forward.source_graph = forward.gm.graph
        forward.manager.reset(forward.manager.passes)
        forward.set_transformed_graph()


def _may_be_shared(forward: GuardedForward) -> bool:
    """Returns whether the module is a stateless leaf, whose passes may be those of another model.

    Libraries put one global instance of an activation into all their models, as transformers does for XLM.
    """
    module = forward.ref.module
    return not (forward.is_root or module._modules or module._parameters or module._buffers)


def _merge_descendant_passes(model: nn.Module, path: str, manager: PassManager) -> None:
    """Adds to `manager` the passes that were applied to submodules, each still limited to its submodule."""
    merged_managers = {manager}
    for name, module in model.named_modules():
        forward = get_guarded_forward(module)
        if forward is None or forward.manager in merged_managers or _may_be_shared(forward):
            continue
        merged_managers.add(forward.manager)
        # A container has no guarded forward, so the first one of a manager may be below that manager's root.
        root_path = clean_path(join_path(path, name)).removesuffix(forward.path).rstrip(".")
        for graph_pass in forward.manager.passes:
            graph_pass.add_path_prefix(root_path)
            manager.add(graph_pass)


def get_pass_manager(model: nn.Module) -> PassManager:
    """Returns the manager of the passes on `model`, or raises `TransformError` if it has none."""
    forwards = get_guarded_forwards(unwrap_model(model))
    if not forwards or not forwards[0].manager.passes:
        raise TransformError("no transform has been applied to this model")
    return forwards[0].manager


def to_call_arguments(example_inputs: Any, model: nn.Module | None = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the positional and keyword arguments for which `example_inputs` stands.

    A dict holds keyword arguments, and a tuple or list positional ones. Anything else is the only argument, as is any
    value for a `model` whose forward takes a single `batch`, like a ComposerModel.
    """
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    args, kwargs = ((), dict(example_inputs)) if isinstance(example_inputs, Mapping) else (args, {})
    takes_batch = model is not None and list(inspect.signature(model.forward).parameters) == ["batch"]
    if takes_batch and len(args) != 1 and "batch" not in kwargs:
        return (example_inputs,), {}
    return args, kwargs


def capture(model: M, example_inputs: Any) -> M:
    """Traces and transforms a model now, instead of at its first call.

    Args:
        model: A transformed model, in the mode and under the autocast to be used. It may be on the meta device.
        example_inputs: A dict of keyword arguments, a tuple of positional ones, or a single argument.

    Returns:
        `model`.

    Raises:
        TransformError: If no transform has been applied, or one can't be applied to this model.
        NoMatchError: If a transform matches nothing.
    """
    module, manager = unwrap_model(model), get_pass_manager(model)
    if getattr(get_guarded_forward(module), "manager", None) is not manager:
        manager = PassManager()  # the transformed model has since been wrapped, as by PEFT
        _merge_descendant_passes(module, "", manager)
        install_forwards(module, "", manager)
    origin = get_guarded_forward(module) or GuardedForward(module, "", manager, None)  # a wrapper keeps its forward
    origin.is_root = origin.is_root or not origin.path
    with manager.lock:
        exclude_from_dynamo(DryRun(origin, *to_call_arguments(example_inputs, module), through_hooks=True).run)()
    return model


def report(model: nn.Module) -> Report:
    """Lists the sites that the transforms changed, and those that they skipped, with the reason.

    Args:
        model: A transformed model that has been called or captured.

    Returns:
        A printable report.

    Raises:
        TransformError: If `model` has no transforms, or hasn't been captured.
    """
    manager = get_pass_manager(model)
    if not manager.module_reports and not manager.is_captured:
        raise TransformError(
            "the model hasn't been captured yet: call it once, or use fx.capture(model, example_inputs)"
        )
    return manager.report()


def restore(model: M) -> M:
    """Removes all transforms from a model. Its parameters keep their values.

    Args:
        model: Any module.

    Returns:
        `model`.
    """
    forwards = get_guarded_forwards(unwrap_model(model))
    own_managers = {forward.manager for forward in forwards if forward is forwards[0] or not _may_be_shared(forward)}
    for forward in (forward for forward in forwards if forward.manager in own_managers):
        if isinstance(forward, GraphModuleForward):
            forward.restore_graph()
        for graph_pass in forward.manager.passes:
            if isinstance(graph_pass, ModelAttachment):
                graph_pass.detach(model)
        forward.manager.reset([])
        uninstall_forward(forward)
    for module in model.modules():
        vars(module).pop(REPLICATE_METHOD_NAME, None)
    return model
