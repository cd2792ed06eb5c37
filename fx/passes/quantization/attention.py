"""Decomposition of scaled dot-product attention into a matmul, a softmax and a matmul."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from ...graph import NODE_METADATA, WRAPPED_CALL, get_call_target, get_node_metadata
from ...tracing import call_in_state
from ..ops import get_data_inputs
from .operations import ArgumentRef

_SDPA_DEFAULTS = {"query": None, "key": None, "value": None, "attn_mask": None, "dropout_p": 0.0, "is_causal": False}
_SDPA_DEFAULTS |= {"scale": None, "enable_gqa": False}


def is_sdpa(node: Node) -> bool:
    """Returns whether `node` calls `scaled_dot_product_attention`."""
    return get_call_target(node)[1] is F.scaled_dot_product_attention


def get_sdpa_arguments(node: Node) -> dict[str, Any]:
    """Returns all arguments of a `scaled_dot_product_attention` node by name, in positional order."""
    return {
        name: ArgumentRef(node, index, name).get_value(default)
        for index, (name, default) in enumerate(_SDPA_DEFAULTS.items())
    }


def repeat_kv(tensor: Tensor, query: Tensor) -> Tensor:
    """Repeats the key or value heads in `tensor` to the head count of `query`."""
    return tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)


def mask_scores(scores: Tensor, query: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    """Scales and masks `scores`. The fill value is finite, so that a fully masked row produces no NaN."""
    scores = scores.float() if scores.element_size() < 4 else scores
    scores = scores * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    fill_value = torch.finfo(scores.dtype).min
    if is_causal:
        causal_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(causal_mask, fill_value)
    if mask is None:
        return scores
    return scores.masked_fill(~mask, fill_value) if mask.dtype == torch.bool else (scores + mask).clamp(min=fill_value)


def finalize_probabilities(probabilities: Tensor, mask: Tensor | None, dropout_p: float, value: Tensor) -> Tensor:
    """Zeroes fully masked rows, as the fused kernel does, applies dropout and converts to the dtype of `value`."""
    if mask is not None:
        probabilities = probabilities * (mask if mask.dtype == torch.bool else mask != -math.inf).any(-1, keepdim=True)
    return (F.dropout(probabilities, dropout_p) if dropout_p else probabilities).to(value.dtype)


def _build_attention_graph(enable_gqa: bool) -> Graph:
    graph = Graph()
    query, key, value, mask, dropout_p, is_causal, scale = map(graph.placeholder, list(_SDPA_DEFAULTS)[:-1])
    if enable_gqa:
        key, value = (graph.call_function(repeat_kv, (tensor, query)) for tensor in (key, value))
    scores = graph.call_function(torch.matmul, (query, graph.call_method("transpose", (key, -1, -2))))
    scores = graph.call_function(mask_scores, (scores, query, mask, is_causal, scale))
    probabilities = graph.call_function(torch.softmax, (scores, -1))
    probabilities = graph.call_function(finalize_probabilities, (probabilities, mask, dropout_p, value))
    graph.output(graph.call_function(torch.matmul, (probabilities, value)))
    return graph


def get_value_inputs(node: Node) -> list[Node]:
    """Returns the data inputs of `node`, without those of which this module's functions read only shape or dtype."""
    target = get_call_target(node)[1]
    if target not in (repeat_kv, mask_scores, finalize_probabilities):
        return get_data_inputs(node)
    arguments = [ArgumentRef(node, position).get_value() for position in ((0, 2) if target is mask_scores else (0,))]
    return [argument for argument in arguments if isinstance(argument, Node)]


def inline_graph(graph: Graph, subgraph: Graph, args: Sequence[Any], prefix: str = "") -> tuple[Any, list[Node]]:
    """Copies `subgraph`, applied to `args`, to the insertion point of `graph`. Returns its result and the new nodes."""
    copies: dict[Node, Any] = dict(zip(subgraph.find_nodes(op="placeholder"), args, strict=True))
    result = graph.graph_copy(subgraph, copies)
    new_nodes = [copies[node] for node in subgraph.nodes if node.op not in ("placeholder", "output")]
    for node in new_nodes:
        if prefix and node.op in ("call_module", "get_attr"):
            node.target = f"{prefix}.{node.target}"
    return result, new_nodes


def decompose_sdpa(node: Node) -> None:
    """Replaces a `scaled_dot_product_attention` node with its decomposition."""
    graph, (*args, enable_gqa) = node.graph, get_sdpa_arguments(node).values()
    with graph.inserting_before(node):
        result, new_nodes = inline_graph(graph, _build_attention_graph(bool(enable_gqa)), args)
    for new_node in new_nodes:
        NODE_METADATA[new_node] = replace(get_node_metadata(node), shape=None, storage_id=None)
        if node.target is call_in_state:
            callee: Any = new_node.target
            WRAPPED_CALL[new_node], new_node.args = (new_node.op, callee), (node.args[0], callee, *new_node.args)
            new_node.op, new_node.target = "call_function", call_in_state
    node.replace_all_uses_with(result)
    graph.erase_node(node)
