"""Transforms on a user's GraphModule.

Its `graph` is rewritten at once, so that it can be read, counted and copied with the transforms in it. Calls still
trace the original graph, because skipping samples and honoring later hooks need real values.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.fx import GraphModule

from ..passes import ModuleReport, PassContext, PassManager, copy_graph
from .guarded_forward import Args, GuardedForward, Kwargs
from .installation import get_guarded_forwards, uninstall_forward


class GraphModuleForward(GuardedForward):
    """The guarded forward of a GraphModule to which transforms are applied directly.

    Attributes:
        source_graph: The graph without transforms.
        undo_functions: They revert the changes that were made to `source_graph` itself.
    """

    def __init__(self, gm: GraphModule, path: str, manager: PassManager) -> None:
        super().__init__(gm, path, manager, None)
        manager.rewrites_graph_module = True
        self.gm, self.source_graph = gm, gm.graph
        self.undo_functions: list[Callable[[], None]] = []
        self._helper_names: list[str] = []
        self._expected_code = gm.code

    def restore_graph(self) -> None:
        """Reverts every change to the graph, unless the user has edited it since."""
        if not self.is_edited():
            self.set_source_graph()
            while self.undo_functions:
                self.undo_functions.pop()()
        self.replaced = None

    def set_source_graph(self) -> None:
        """Makes `source_graph` the module's graph."""
        for name in self._helper_names:
            delattr(self.gm, name)
        self.gm.graph, self._helper_names = self.source_graph, []
        self.replaced, self._expected_code = None, self.gm.code

    def set_transformed_graph(self) -> None:
        """Makes a transformed copy of `source_graph` the module's graph."""
        self.set_source_graph()
        original_forward = MethodType(type(self.gm).forward, self.gm)
        self.gm.graph = copy_graph(self.source_graph)
        context = PassContext(self.gm, self.gm, self.path)
        try:
            self.manager.rewrite(context, self.manager.passes)
        except Exception:
            self._helper_names = list(context.helpers)
            self.set_source_graph()
            raise
        self.gm.recompile()
        self._helper_names, self.replaced, self._expected_code = list(context.helpers), original_forward, self.gm.code
        self.manager.module_reports[self.path] = {self.gm.training: ModuleReport(context.sites, {})}
        self.manager.is_captured = True  # so a pass that matches nothing is no error

    def is_edited(self) -> bool:
        """Returns whether the user has changed and recompiled the graph."""
        return self.gm.code != self._expected_code

    def uninstall_all(self) -> None:
        """Removes the guarded forwards, so that the graph runs as the user has edited it."""
        self.replaced = None
        for forward in get_guarded_forwards(self.gm):
            uninstall_forward(forward)

    def call_eagerly(self, args: Args, kwargs: Kwargs) -> Any:
        """Dispatches a call, or runs the graph directly if the user has edited it."""
        if self.is_edited():
            self.uninstall_all()
            return self.gm.forward(*args, **kwargs)
        return super().call_eagerly(args, kwargs)
