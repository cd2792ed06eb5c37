"""Replacing each group in a user's GraphModule with one real `nn.Linear`."""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from ...utils import Selection
from ..context import PassContext, copy_graph
from ..ops import LinearCall
from .groups import adapt_users_to_view, find_groups


def merge_linears(gm: GraphModule, selection: Selection) -> Callable[[], None]:
    """Merges the groups, and returns a function that reverts it by copying the current values back.

    A group whose weights are tied, used elsewhere or partly frozen is left for `FusionPass`, which keeps parameters.
    """
    original, gm.graph = gm.graph, copy_graph(gm.graph)
    context = PassContext(gm, gm, "")
    use_counts = Counter(id(parameter) for _, parameter in gm.named_parameters(remove_duplicate=False))
    for node in gm.graph.nodes:
        if node.op in ("call_module", "get_attr"):
            attribute = operator.attrgetter(str(node.target))(gm)
            use_counts.update(map(id, attribute.parameters() if isinstance(attribute, nn.Module) else [attribute]))
    merged: dict[str, dict[str, nn.Linear]] = {}
    for calls in find_groups(context, selection)[0]:
        layers: list[Any] = [call.module for call in calls]
        if None in layers or any(use_counts[id(tensor)] != 2 for layer in layers for tensor in layer.parameters()):
            continue
        if len({tuple(tensor.requires_grad for tensor in layer.parameters()) for layer in layers}) == 1:
            merged[_merge_group(calls, layers, context)] = {
                str(call.node.target): layer for call, layer in zip(calls, layers, strict=True)
            }
    gm.recompile()

    def unmerge_linears() -> None:
        for name, layers in merged.items():
            for parameter_name, merged_parameter in gm.get_submodule(name).named_parameters():
                for layer, chunk in zip(
                    layers.values(),
                    merged_parameter.detach().split([layer.out_features for layer in layers.values()]),
                    strict=True,
                ):
                    layer.get_parameter(parameter_name).data = chunk.clone()
            gm.delete_submodule(name)
            for path, layer in layers.items():
                gm.add_submodule(path, layer)
        gm.graph = original

    return unmerge_linears


def _merge_group(calls: list[LinearCall], layers: list[nn.Linear], context: PassContext) -> str:
    gm, first = context.gm, calls[0].node
    paths, widths = [str(call.node.target) for call in calls], [layer.out_features for layer in layers]
    linear = nn.Linear(layers[0].in_features, sum(widths), calls[0].has_bias, device="meta").train(layers[0].training)
    for parameter_name, parameter in layers[0].named_parameters():
        values = torch.cat([layer.get_parameter(parameter_name).detach() for layer in layers])
        setattr(linear, parameter_name, nn.Parameter(values, parameter.requires_grad))
    vars(linear)["merged_from"] = tuple(paths)
    name = "_".join([paths[0], *(path.rpartition(".")[2] for path in paths[1:])])
    while name in dict(gm.named_modules()):
        name += "_"
    gm.add_submodule(name, linear)
    with gm.graph.inserting_before(first):
        chunks = gm.graph.call_function(
            torch.split, (gm.graph.call_module(name, (first.all_input_nodes[0],)), widths, -1)
        )
        for index, call in enumerate(calls):
            chunk = gm.graph.call_function(operator.getitem, (chunks, index))
            if not adapt_users_to_view(call.node, context):
                chunk = gm.graph.call_method("clone", (chunk,), {"memory_format": torch.contiguous_format})
            call.node.replace_all_uses_with(chunk)
    for call, path in zip(calls, paths, strict=True):
        gm.graph.erase_node(call.node)
        gm.delete_submodule(path)
    return name
