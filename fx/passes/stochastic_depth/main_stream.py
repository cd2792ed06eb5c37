"""Deciding which residuals are dropped: by default, those on the main stream of a repeated block."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch import nn
from torch.fx import Node

from ...graph import CONTAINERS, find_blocks, get_node_metadata, join_path
from ...utils import Selection, clean_path
from .residuals import Residual, ResidualFinder

_NESTED = "is inside the branch of another residual"


def get_module_path(graph_path: str, node: Node) -> str:
    """Returns the path, in the whole model, of the module that `node` calls or that created it."""
    return clean_path(join_path(graph_path, get_node_metadata(node).scope))


def iter_prefixes(path: str) -> Iterator[str]:
    """Yields `path` and the paths of its ancestors, from the longest to the empty one."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


class MainStreamFilter:
    """Classifies the residuals of each graph by their position in the whole model. It stores only module paths."""

    def __init__(self) -> None:
        self.is_restricted = False  # whether the model's residuals are in repeated blocks
        self.repeated_blocks: set[str] = set()
        self.enclosing_blocks: dict[str, str | None] = {}  # for each module, the innermost block that contains it
        self.list_elements: set[str] = set()  # modules that a loop in their owner's forward may call
        # For each opaque call in a branch, the `include` patterns that select that residual; None for any other call.
        self.caller_patterns: dict[str, set[str] | None] = {}

    def index_model(self, model: nn.Module, path: str, finders: dict[str, ResidualFinder | None]) -> None:
        """Records the blocks of `model`, at `path`, given the residuals of each module that a dry run called."""
        block_ids = find_blocks(model)
        modules = {clean_path(join_path(path, name)): module for name, module in model.named_modules()}
        block_types = {type(module) for module in model.modules() if id(module) in block_ids}
        blocks = {
            clean_path(join_path(path, name)) for name, module in model.named_modules() if id(module) in block_ids
        }
        residual_owners = {
            prefix for name, finder in finders.items() if finder and finder.residuals for prefix in iter_prefixes(name)
        }
        self.repeated_blocks |= blocks
        # LayerDrop can skip every block of a dry run.
        self.is_restricted |= bool(blocks) and (blocks.isdisjoint(finders) or not blocks.isdisjoint(residual_owners))
        stack_owners = {block.rpartition(".")[0].rpartition(".")[0] for block in blocks & residual_owners}
        # Wider than `find_blocks`: the layers of a hybrid stack, and sibling attributes of one class, also count.
        members = {path} if self.enclosing_blocks.get(path) == path else set()
        for name, module in modules.items():
            type_counts = Counter(type(child) for child in module.children())
            for child_name, child in module.named_children():
                child_path, is_repeated = clean_path(join_path(name, child_name)), type_counts[type(child)] > 1
                if isinstance(module, CONTAINERS) or is_repeated or type(child) in block_types:
                    members.add(child_path)
                if isinstance(module, CONTAINERS) and (is_repeated or not isinstance(module, nn.Sequential)):
                    self.list_elements.add(child_path)
            inherited = None if name in stack_owners else self.enclosing_blocks.get(name.rpartition(".")[0])
            self.enclosing_blocks[name] = name if name in members else inherited

    def get_skip_reasons(self, finder: ResidualFinder, graph_path: str, selection: Selection) -> dict[Node, str | None]:
        """Returns, for each add in `finder.residuals`, why it isn't dropped, or None if it is.

        Call it for a module's graph before the graphs of the modules that it calls.
        """
        reasons: dict[Node, str | None] = {}
        enclosing_patterns: dict[Node, set[str]] = {}
        caller = next((path for path in iter_prefixes(graph_path) if self.caller_patterns.get(path) is not None), None)
        for add, residual in reversed(finder.residuals.items()):  # an enclosing residual comes first
            add_path = get_module_path(graph_path, add)
            layer_paths = [get_module_path(graph_path, node) for node in finder.get_branch_layers(residual)]
            patterns = {
                pattern
                for pattern in selection.include
                if _is_selected(replace(selection, include=(pattern,)), add_path, layer_paths)
            }
            reason = finder.get_false_residual_reason(residual)
            if add in enclosing_patterns and (self.is_restricted or finder.ends_in_product(residual)):
                reason = reason or _NESTED
            elif self.is_restricted:
                reason = reason or self._get_position_reason(finder, residual, graph_path, caller)
            if reason is None:
                enclosing_patterns.update(dict.fromkeys(finder.get_paths(residual)[1], patterns))
            else:
                # A pattern that selects the enclosing residual, or whole blocks, only narrows the default.
                patterns -= enclosing_patterns.get(add, set())
                if reason == _NESTED and caller is not None:
                    patterns -= self.caller_patterns[caller] or set()
                is_named = any(not self._covers_block(selection, pattern, add_path) for pattern in patterns)
                reason = None if is_named else f"{reason}; name it in include to drop it"
            reasons[add] = reason or (None if _is_selected(selection, add_path, layer_paths) else "excluded")
        for node in finder.nodes:
            if get_node_metadata(node).opaque:
                self.caller_patterns[get_module_path(graph_path, node)] = enclosing_patterns.get(node)
        return reasons

    def _covers_block(self, selection: Selection, pattern: str, add_path: str) -> bool:
        selection = replace(selection, include=(pattern,), exclude=())
        return any(
            block in selection for block in (self.enclosing_blocks.get(add_path), *self.repeated_blocks) if block
        )

    def _get_position_reason(
        self, finder: ResidualFinder, residual: Residual, graph_path: str, caller: str | None
    ) -> str | None:
        """Returns why a residual isn't on a main stream. `caller` is the innermost opaque call in a branch, if any."""
        add_path = get_module_path(graph_path, residual.add)
        if caller is not None:
            paths_in_branch = [path for path in iter_prefixes(graph_path) if len(path) >= len(caller)]
            if self.repeated_blocks.isdisjoint(paths_in_branch):
                return _NESTED
        block = next((self.enclosing_blocks[p] for p in iter_prefixes(add_path) if p in self.enclosing_blocks), None)
        if block is None:
            skip_layers, branch_layers = map(finder.filter_layers, finder.get_paths(residual))
            is_loop_body = not skip_layers and self._is_one_iteration(graph_path, add_path, branch_layers)
            return None if is_loop_body else "is outside the model's repeated blocks"
        # Below untraced code, no enclosing residual is visible. An inner recurrence differs from the stream in shape.
        if caller is not None or (len(block) < len(graph_path) and graph_path not in self.caller_patterns):
            input_shapes = [get_node_metadata(node).shape for node in finder.nodes if node.op == "placeholder"]
            if get_node_metadata(residual.add).shape not in input_shapes:
                return "is not on the main stream of its block"
        return None

    def _is_one_iteration(self, graph_path: str, add_path: str, layers: Iterable[Node]) -> bool:
        """Returns whether all `layers` are at the same index of their lists, as in `x + self.attentions[i](x)`."""
        indices = set()
        for layer in layers:
            prefixes = [path for path in iter_prefixes(get_module_path(graph_path, layer)) if len(path) > len(add_path)]
            elements = [path for path in prefixes if path in self.list_elements]
            indices.add(elements[-1].rpartition(".")[2] if elements else None)
        return len(indices) == 1 and None not in indices


def _is_selected(selection: Selection, add_path: str, layer_paths: list[str]) -> bool:
    """A residual is matched by the module that adds it or by its branch: `*.mlp` names the residuals around MLPs."""
    is_branch_included = bool(layer_paths) and all(path in selection for path in layer_paths)
    is_branch_excluded = bool(layer_paths) and all(map(selection.excludes, layer_paths))
    return (add_path in selection or is_branch_included) and not (selection.excludes(add_path) or is_branch_excluded)
