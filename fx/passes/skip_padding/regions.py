"""Grouping token-wise nodes into regions, and rewriting each region to run on packed tensors."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from ...graph import COPY_OF, NODE_METADATA, NodeMetadata, find_ancestors, get_node_metadata
from ..context import PassContext, create_node_like
from ..ops import get_data_inputs
from ..slicing import IndexSelection, gather_slices, scatter_slices
from .packing import (
    SelectionState,
    TokenSelection,
    create_packed_like,
    create_padded_like,
    find_sample_selection,
    find_selection,
    pack_tokens,
    unpack_tokens,
)
from .tokenwise import TokenFlow, is_tuple_item, reads_metadata_only


class SelectionLookup(nn.Module):
    """Returns the selection of the running call for a region's input, or None if the region must run padded."""

    def __init__(self, state: SelectionState, stream_names: tuple[str, ...]) -> None:
        super().__init__()
        self.state, self.stream_names = state, stream_names

    def forward(self, tensor: Tensor, samples: IndexSelection | None = None) -> TokenSelection | None:
        """Looks up the selection by the shape of `tensor`, which holds `samples` of the batch or all of it."""
        if samples is not None:
            return find_sample_selection(self.state.selections, self.stream_names, tensor, samples)
        return find_selection(self.state.selections, self.stream_names, tensor)


class RegionRewriter:
    """Finds and rewrites the regions of one graph. A region is a connected set of token-wise nodes with a product."""

    def __init__(self, context: PassContext, flow: TokenFlow) -> None:
        self.context, self.flow = context, flow
        self.mutated_storages = {key for node in context.graph.nodes for key in get_node_metadata(node).mutates}

    def _is_mutated(self, node: Node) -> bool:
        return get_node_metadata(node).storage_id in self.mutated_storages

    def _get_sources(self, node: Node) -> list[Node]:
        return node.all_input_nodes[:1] if is_tuple_item(node) else self.flow.get_token_inputs(node)

    def find_regions(self, candidates: set[Node], products: set[Node]) -> list[list[Node]]:
        """Returns the regions that `candidates` form around `products`, each in graph order."""
        nodes = set(candidates)
        while rejected := {node for node in nodes if not self._should_pack(node, nodes, products)}:
            nodes -= rejected
        groups: dict[Node, set[Node]] = {}  # by member, and by input that members share
        for node in sorted(nodes):
            keys = [node, *(source for source in self._get_sources(node) if not self._is_mutated(source))]
            group = set(keys).union(*(groups.get(key, ()) for key in keys))
            groups.update(dict.fromkeys(group, group))
        regions = {id(group): sorted(group & nodes) for group in groups.values()}
        return sorted(region for region in regions.values() if not products.isdisjoint(region))

    def _should_pack(self, node: Node, nodes: set[Node], products: set[Node]) -> bool:
        if is_tuple_item(node) and node.args[0] not in nodes:
            return False
        if get_node_metadata(node).kind != "tensor":
            return bool(node.users) and all(is_tuple_item(user) and user in nodes for user in node.users)
        if node in products:
            return True
        # A region ends at a product or at a module boundary, the values that `DependenceChecker` overwrites.
        has_packed_user = any(
            user.op == "output" or get_node_metadata(user).opaque or (user in nodes and node in self._get_sources(user))
            for user in node.users
        )
        return has_packed_user and not self._is_mutated(node)

    def rewrite_region(self, region: list[Node], lookup: SelectionLookup) -> None:
        """Packs the inputs of `region`, and unpacks the values that other nodes read."""
        graph, members = self.context.graph, set(region)
        with graph.inserting_before(region[0]):
            first_input = self._get_sources(region[0])[0]
            arguments = first_input, *_find_sample_selections(first_input)
            selection = graph.call_module(self.context.add_submodule(lookup), arguments)
            NODE_METADATA[selection] = NodeMetadata()
        packed: dict[Node, Node] = {node: node for node in region if not self._is_mutated(node)}
        sizes: dict[Node, Node] = {}
        for node in region:
            with graph.inserting_before(node):
                for source in self._get_sources(node):
                    replacement = packed.get(source) or self._insert_conversion(pack_tokens, source, selection)
                    node.replace_input_with(source, replacement)
                    if not self._is_mutated(source):  # otherwise each user must read the current values
                        packed[source] = replacement
                for source in node.all_input_nodes:
                    if get_node_metadata(source).kind == "number":
                        node.replace_input_with(source, self._repack_size(source, selection, packed, sizes))
        members.update(sizes.values())
        for node in region:
            users = [user for user in node.users if user not in members]
            readers = [user for user in users if reads_metadata_only(user, node)]
            data_users = [user for user in users if user not in readers]
            for function, group in ((create_padded_like, readers), (unpack_tokens, data_users)):
                if group:
                    with graph.inserting_before(min(group)):
                        replacement = self._insert_conversion(function, node, selection)
                    for user in group:
                        user.replace_input_with(node, replacement)

    def _insert_conversion(self, function: Any, source: Node, selection: Node) -> Node:
        node = create_node_like(self.context, source, "call_function", function, source, selection)
        NODE_METADATA[node] = replace(NODE_METADATA[node], storage_id=get_node_metadata(source).storage_id)
        if function is pack_tokens:
            COPY_OF[node] = COPY_OF.get(source) or source
        self.flow.input_dependent.add(node)
        return node

    def _repack_size(self, source: Node, selection: Node, packed: dict[Node, Node], sizes: dict[Node, Node]) -> Node:
        """Returns a node that computes the number `source` from the shapes of packed tensors."""
        kind = get_node_metadata(source).kind
        if source not in self.flow.input_dependent or (kind != "tensor" and source.op == "placeholder"):
            return source
        if kind == "tensor":
            return packed.get(source) or self._insert_conversion(create_packed_like, source, selection)
        if source not in sizes:
            inputs = {arg: self._repack_size(arg, selection, packed, sizes) for arg in source.all_input_nodes}
            sizes[source] = source.graph.node_copy(source, inputs.__getitem__)
        return sizes[source]


def _find_sample_selections(node: Node) -> list[Node]:
    """Returns the `IndexSelection` of the samples that `node` is computed from, if an earlier pass has made one."""

    def get_inputs(node: Node) -> list[Node]:
        return [] if node.target in (gather_slices, scatter_slices) else get_data_inputs(node)

    gathers = [source for source in find_ancestors([node], get_inputs) if source.target is gather_slices]
    selections = {gather.all_input_nodes[1] for gather in gathers}
    return list(selections) if len(selections) == 1 else []
