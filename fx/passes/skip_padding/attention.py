"""Attention on groups of samples of similar length, each cut to a window around its computed positions.

It applies on a CPU only. On a GPU, reading the mask would synchronize, and more kernels would cost more than they save.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from ...graph import get_node_metadata, get_op_name
from ..ops import MASK_THRESHOLD
from .packing import TokenSelection, pack_tokens
from .tokenwise import reads_metadata_only

MIN_SKIPPED_MULTIPLICATIONS = 2**23  # of QKᵀ. Below it, the extra ops cost more than they save.
_GROUP_LENGTH_RATIO, _MAX_GROUP_COUNT = 0.7, 4


class _Group(NamedTuple):
    samples: Tensor  # with shape (count,)
    positions: Tensor  # each sample's window, with shape (count, window length)


def use_grouped_attention(graph: Graph) -> None:
    """Rewrites each `scaled_dot_product_attention` of whose result only the computed positions are read."""
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        selection = _find_reader_selection(node)
        if selection is not None and selection < node:
            node.target, node.args = attend_in_groups, (selection, *node.args)


def _find_reader_selection(node: Node) -> Node | None:
    """Follows (batch, heads, length, features) through the merge of its heads. Returns the selection that packs it."""
    is_transposed = False
    while (shape := get_node_metadata(node).shape) is not None:
        users = [user for user in node.users if not reads_metadata_only(user, node)]
        if len(users) != 1 or users[0].args[:1] != (node,):
            return None
        node, name, new_shape = users[0], get_op_name(users[0]), get_node_metadata(users[0]).shape
        if node.target is pack_tokens:
            return node.all_input_nodes[1] if is_transposed and len(shape) < 4 else None
        if (name, *node.args[1:]) in (("transpose", 1, 2), ("transpose", 2, 1), ("permute", 0, 2, 1, 3)):
            is_transposed = not is_transposed
            continue
        if name not in ("contiguous", "reshape", "view", "flatten") or new_shape is None:
            return None
        merges_heads = is_transposed and len(shape) == 4 and new_shape[-1] == shape[2] * shape[3]
        if new_shape != shape and not merges_heads:
            return None
    return None


def _get_groups(selection: TokenSelection) -> list[_Group]:
    if selection.attention_groups is None:
        is_kept, length = ~selection.is_skipped, selection.is_skipped.shape[1]
        starts = is_kept.byte().argmax(1)
        spans = (length - is_kept.flip(1).byte().argmax(1) - starts).tolist()
        members: list[list[int]] = []
        for sample in sorted(range(len(spans)), key=lambda sample: -spans[sample]):
            is_shorter = not members or spans[sample] <= _GROUP_LENGTH_RATIO * spans[members[-1][0]]
            if is_shorter and len(members) < _MAX_GROUP_COUNT:
                members.append([])
            members[-1].append(sample)
        selection.attention_groups = []
        for samples in members:
            span, indices = spans[samples[0]], torch.tensor(samples, device="cpu")
            positions = starts[indices, None].clamp(max=length - span) + torch.arange(span, device="cpu")
            selection.attention_groups.append(_Group(indices, positions))
    return selection.attention_groups


def _reads_only_windows(selection: TokenSelection, index: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    """Returns whether each computed query attends to some key, and to none outside the flat positions `index`."""
    is_skipped = selection.is_skipped
    is_outside = torch.ones_like(is_skipped).view(-1).index_fill_(0, index, False).view_as(is_skipped)
    if mask is None:
        return is_causal and not is_outside[:, 0].any()
    if is_causal or mask.ndim != 4 or mask.shape[3] != is_skipped.shape[1]:
        return False
    is_read = (mask if mask.dtype == torch.bool else mask > MASK_THRESHOLD).byte()  # `any` is slower than `amax`
    has_key, has_outer_key = is_read.amax(3), (is_read * is_outside[:, None, None]).amax(3)
    return not ((has_key == 0) | (has_outer_key != 0)).logical_and(~is_skipped[:, None]).any()


def attend_in_groups(
    selection: TokenSelection | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Returns `scaled_dot_product_attention` at the computed positions of `selection`, and finite values elsewhere."""
    groups, index = [], None
    if selection is not None and query.is_cpu and not torch.compiler.is_compiling():
        batch_size, length = selection.is_skipped.shape
        if all(tensor.ndim == 4 and tensor.shape[::2] == (batch_size, length) for tensor in (query, key, value)):
            groups = _get_groups(selection)
        score_count = sum(group.positions.numel() * group.positions.shape[1] for group in groups)
        skipped_count = batch_size * length**2 - score_count
        if groups and skipped_count * query.shape[1] * query.shape[3] >= MIN_SKIPPED_MULTIPLICATIONS:
            index = torch.cat([(group.samples[:, None] * length + group.positions).flatten() for group in groups])
    if selection is None or index is None or not _reads_only_windows(selection, index, attn_mask, is_causal):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)

    batch_size, length = selection.is_skipped.shape
    sizes = [group.positions.numel() for group in groups]
    parts = [tensor.transpose(1, 2).flatten(0, 1).index_select(0, index).split(sizes) for tensor in (query, key, value)]
    outputs = []
    for (samples, positions), *tensors in zip(groups, *parts, strict=True):
        mask = attn_mask
        if mask is not None:
            mask = mask.expand(batch_size, -1, length, length)
            mask = mask[samples[:, None, None], :, positions[:, :, None], positions[:, None]].movedim(3, 1)
        queries, keys, values = (tensor.unflatten(0, positions.shape).transpose(1, 2) for tensor in tensors)
        output = F.scaled_dot_product_attention(queries, keys, values, mask, dropout_p, is_causal, **options)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    rows = torch.cat(outputs)
    padded = rows.new_zeros(batch_size * length, *rows.shape[1:]).index_copy_(0, index, rows)
    return padded.unflatten(0, (batch_size, length)).transpose(1, 2)
