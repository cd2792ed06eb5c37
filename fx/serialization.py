"""How a transformed model is pickled: as versioned plain settings and state, from which its passes are rebuilt.

Pickles refer to `rebuild_forward` and `rebuild_pass_manager` by this module's name, so neither may move.
"""

import copyreg
from collections.abc import Mapping
from dataclasses import astuple, fields, replace
from types import MethodType
from typing import Any

from torch import nn
from torch.fx import GraphModule

from .errors import TransformError
from .passes import GraphPass, ModuleReport, PassManager, Site, TrainingHooks, is_training_field, to_plain_value
from .runtime import GraphModuleForward, GuardedForward

PICKLE_VERSION = 2  # version 1 stored the objects themselves; see legacy_pickle.py


def _is_builtin(pass_class: type) -> bool:
    return pass_class.__module__.startswith(f"{__package__}.")


def _describe_pass(graph_pass: GraphPass[Any]) -> dict[str, Any]:
    names = [option.name for option in fields(graph_pass.config) if not is_training_field(option)]
    return {
        "pass": graph_pass.name if _is_builtin(type(graph_pass)) else type(graph_pass),
        "options": {name: to_plain_value(getattr(graph_pass.config, name)) for name in names},
        "scope": graph_pass.selection.scope,
        "state": graph_pass.get_model_state() if isinstance(graph_pass, TrainingHooks) else {},
    }


def rebuild_pass(description: Mapping[str, Any]) -> GraphPass[Any]:
    """Returns the pass for one entry of a pickle: its name or class, options, scope and state."""
    builtin_classes = {item.name: item for item in GraphPass.__subclasses__() if _is_builtin(item)}
    pass_class: Any = builtin_classes.get(description["pass"], description["pass"])
    graph_pass: GraphPass[Any] = pass_class(**description["options"])
    graph_pass.selection = replace(graph_pass.selection, scope=description["scope"])
    if isinstance(graph_pass, TrainingHooks):
        graph_pass.load_model_state(description["state"])
    return graph_pass


def rebuild_pass_manager(state: Mapping[str, Any]) -> PassManager:
    """Returns the manager that was pickled as `state`, or raises `TransformError` if a later release wrote it."""
    if state["version"] > PICKLE_VERSION:
        raise TransformError(f"this model was pickled in format {state['version']}, by a later release of composer-fx")
    manager = PassManager()
    manager.reset([item if isinstance(item, GraphPass) else rebuild_pass(item) for item in state["passes"]])
    manager.unattached_passes = list(manager.passes)
    for path, training, sites, untraced in state["reports"]:
        manager.module_reports.setdefault(path, {})[training] = ModuleReport([Site(*site) for site in sites], untraced)
    return manager


def rebuild_forward(module: nn.Module, path: str, manager: PassManager, function: Any, is_root: bool) -> GuardedForward:
    """Returns the guarded forward of `module`, whose own state may not be unpickled yet."""
    forward = GuardedForward(module, path, manager, function and MethodType(function, module))
    forward.is_root = is_root
    return forward


def _reduce_pass_manager(manager: PassManager) -> tuple[Any, ...]:
    # A GraphModule stores its rewritten graph, whose helper modules share state with the passes.
    passes = manager.passes if manager.rewrites_graph_module else list(map(_describe_pass, manager.passes))
    reports = [
        (path, training, list(map(astuple, report.sites)), report.untraced)
        for path, reports_by_mode in manager.module_reports.items()
        for training, report in reports_by_mode.items()
    ]
    return rebuild_pass_manager, ({"version": PICKLE_VERSION, "passes": passes, "reports": reports},)


def _reduce_forward(forward: GuardedForward) -> tuple[Any, ...]:
    if isinstance(forward.ref.module, GraphModule):  # it is pickled as code, and its state can't refer back to it
        return type(None), ()
    # pickle would look up a bound method by its name, and find the guarded forward.
    function = forward.replaced and forward.replaced.__func__
    return rebuild_forward, (forward.ref.module, forward.path, forward.manager, function, forward.is_root)


copyreg.pickle(PassManager, _reduce_pass_manager)
copyreg.pickle(GuardedForward, _reduce_forward)
copyreg.pickle(GraphModuleForward, _reduce_forward)
