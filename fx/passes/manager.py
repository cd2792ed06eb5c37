"""The passes of one model, with the traces and reports that its guarded forwards share."""

import copy
import logging
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule

from ..errors import NoMatchError, TransformError
from ..graph import get_structure_key
from ..tracing import Sandbox, Trace, enter_sandbox, is_strict_mode_enabled, trace_call
from .base import GraphPass
from .context import PassContext, copy_graph
from .hooks import AdapterHandler, EagerInterceptor, ModelAnalyzer, SiteDescriber, TraceAnalyzer, TraceWrapper
from .ordering import sort_passes
from .report import Report, Site

MAX_TRACES = 256
logger = logging.getLogger(__name__)


@dataclass
class ModuleReport:
    """The report entries of one module's latest graph in one mode."""

    sites: list[Site]
    untraced: dict[str, str]


class PassManager:
    """Runs the passes of one model. It references no module, so copying a submodule doesn't copy the model."""

    def __init__(self) -> None:
        self.passes: list[GraphPass[Any]] = []
        self.version = 0  # guarded forwards clear their caches when it changes
        self.is_captured = False
        self.module_reports: dict[str, dict[bool, ModuleReport]] = {}  # by module path, then by `training`
        self.notes: dict[str, None] = {}  # an ordered set
        self.rewrites_graph_module = False
        self.unattached_passes: list[GraphPass[Any]] = []  # after unpickling; the next dry run attaches them
        self.lock = threading.RLock()
        self._traces: list[tuple[Any, Trace]] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "PassManager":
        duplicate = memo[id(self)] = PassManager()
        state = {name: value for name, value in vars(self).items() if name not in ("lock", "_traces")}
        vars(duplicate).update(copy.deepcopy(state, memo))
        return duplicate

    def add(self, graph_pass: GraphPass[Any]) -> GraphPass[Any]:
        """Adds a pass, and returns the instance in effect: an equivalent one keeps its state and takes the config."""
        for previous in self.passes:
            if graph_pass.is_equivalent(previous):
                previous.config = graph_pass.config
                return previous
        key = graph_pass.get_replacement_key()
        others = [previous for previous in self.passes if previous.get_replacement_key() != key]
        self.reset(sort_passes([*others, graph_pass]))
        return graph_pass

    def reset(self, passes: list[GraphPass[Any]]) -> None:
        """Replaces the passes, and clears the traces and the report."""
        self.passes, self.is_captured = passes, False
        for graph_pass in passes:
            graph_pass.has_matched = False
        self.module_reports, self.notes, self._traces = {}, {}, []
        self.version += 1

    def trace(self, root: nn.Module, key: tuple[Any, ...], inputs: list[Any]) -> tuple[Trace, bool]:
        """Returns a trace for this call, and whether it is new. Modules of the same structure share their traces.

        Raises:
            UntraceableError: If the forward of `root` can't be traced.
        """
        trace_key = (get_structure_key(root), key)
        for cached_key, trace in self._traces:
            if cached_key == trace_key and trace.guards.check_guards(root, inputs) and trace.check_observers(root):
                return trace, False
        with ExitStack() as stack:
            for graph_pass in self.passes:
                if isinstance(graph_pass, TraceWrapper):
                    stack.enter_context(graph_pass.wrap_trace())
            trace = trace_call(root, key[0], inputs)
        with enter_sandbox(Sandbox()):
            for graph_pass in self.passes:
                if isinstance(graph_pass, TraceAnalyzer):
                    graph_pass.analyze_trace(trace, root)
        self._traces = [*self._traces[1 - MAX_TRACES :], (trace_key, trace)]
        return trace, True

    def prepare_adapter(self, layer: nn.Module, path: str) -> None:
        """Shows a PEFT layer to the passes that handle adapters."""
        for graph_pass in self.passes:
            if isinstance(graph_pass, AdapterHandler):
                graph_pass.prepare_adapter(layer, path)

    def analyze_model(self, dry_run: Any) -> None:
        """Shows a completed `DryRun` to the passes that analyze the whole model."""
        for graph_pass in self.passes:
            if isinstance(graph_pass, ModelAnalyzer):
                graph_pass.analyze_model(dry_run)

    def rewrite(self, context: PassContext, passes: Iterable[GraphPass[Any]]) -> PassContext:
        """Runs `passes` on the graph of `context`, and returns `context`.

        Raises:
            TransformError: If two instances of a pass change the same site.
        """
        passes = list(passes)
        changed_sites: set[tuple[str, str]] = set()
        _check_graph(context, "tracing")
        for graph_pass in passes:
            start = len(context.sites)
            context.site_counts.clear()
            graph_pass.run(context)
            _check_graph(context, f"{graph_pass.name}.run")
            new_sites = {(site.transform, site.name) for site in context.sites[start:] if site.changed}
            if duplicates := new_sites & changed_sites:
                raise TransformError("{} is applied twice to {}; use include or exclude".format(*min(duplicates)))
            changed_sites |= new_sites
        for graph_pass in passes:
            graph_pass.finalize_graph(context)
            _check_graph(context, f"{graph_pass.name}.finalize_graph")
        return context

    def report(self) -> Report:
        """Returns the report over all graphs. A site that is changed in any graph counts as changed."""
        sites_by_name: dict[tuple[str, str], Site] = {}
        untraced: dict[str, str] = {}
        for reports in self.module_reports.values():
            for training in sorted(reports):
                untraced.update(reports[training].untraced)
            for site in reports[max(reports)].sites:
                previous = sites_by_name.get((site.transform, site.name))
                if previous is None or (site.changed and not previous.changed):
                    sites_by_name[site.transform, site.name] = site
        sites = list(sites_by_name.values())
        for graph_pass in self.passes:
            for site in graph_pass.get_intercepted_sites() if isinstance(graph_pass, EagerInterceptor) else ():
                graph_site = sites_by_name.get((site.transform, site.name))
                if graph_site is None or graph_site.changed != site.changed:
                    sites.append(site)
        for graph_pass in self.passes:
            if isinstance(graph_pass, SiteDescriber):
                sites = [
                    graph_pass.describe_site(site) if site.transform == graph_pass.name else site for site in sites
                ]
        sites.sort(key=lambda site: -(site.error or 0))
        names = tuple(dict.fromkeys(graph_pass.name for graph_pass in self.passes))
        return Report(names, tuple(sites), untraced, tuple(self.notes))

    def require_matches(self, paths: list[str]) -> None:
        """Raises `NoMatchError` if a pass has changed nothing, or one of its options matches none of `paths`."""
        for graph_pass in self.passes:
            name, config = graph_pass.name, graph_pass.config
            if config.allow_no_match:
                continue
            if errors := graph_pass.describe_unmatched_options(paths):
                raise NoMatchError(f"{name}: {'; '.join(errors)}")
            if not graph_pass.has_matched:
                report = self.report()
                lines = [f"{site.name}: {site.detail}" for site in report.sites if site.transform == name]
                lines += [f"{path or 'the model'} is not traced: it {text}" for path, text in report.untraced.items()]
                scope = " within include and exclude" if config.include or config.exclude else ""
                raise NoMatchError(
                    f"{name} found no {graph_pass.match_description}{scope}. "
                    "Pass allow_no_match=True to continue without it." + "".join(f"\n  {line}" for line in lines[:8])
                )


def _check_graph(context: PassContext, stage: str) -> None:
    """Logs the graph at DEBUG level. At that level and in strict mode, also lints it."""
    logger.debug("%s after %s:\n%s", context.path or "the model", stage, context.graph)
    if is_strict_mode_enabled() or logger.isEnabledFor(logging.DEBUG):
        try:
            context.graph.lint()
        except RuntimeError as error:
            raise TransformError(f"invalid graph of {context.path or 'the model'} after {stage}: {error}") from error


def create_graph_module(root: nn.Module, graph: Graph, constants: dict[str, Any]) -> GraphModule:
    """Returns a GraphModule with a copy of `graph`, which shares the submodules and parameters of `root`."""
    graph_copy = copy_graph(graph)
    gm = GraphModule(nn.Module(), Graph())
    gm.training = root.training
    for store in ("_modules", "_parameters", "_buffers"):
        getattr(gm, store).update(getattr(root, store))
    for node in graph_copy.find_nodes(op="get_attr"):
        name = str(node.target).partition(".")[0]
        if name in constants or name in vars(root):
            vars(gm)[name] = constants[name] if name in constants else vars(root)[name]
    gm._graph, graph_copy.owning_module = graph_copy, gm  # the `graph` setter would generate code that is rarely used
    return gm
