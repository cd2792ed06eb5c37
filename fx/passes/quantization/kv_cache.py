"""Finds where attention reads its keys and values, which a runtime holds in its KV cache."""

from collections.abc import Iterator

from .attention import is_sdpa
from .op_matching import OpMatcher
from .operations import Operation, match_operand


def find_kv_cache_reads(matcher: OpMatcher) -> Iterator[Operation]:
    """Yields an op for each attention in the graph, whose two operands are the key and the value.

    Their scales run along the head dimension, so that no token affects another.
    """
    keys = {}
    for node in matcher.context.gm.graph.nodes:
        operation = matcher.operations.get(node)
        if is_sdpa(node):
            yield Operation(
                "kv_cache", node, match_operand("input", node, 1, "key") + match_operand("input", node, 2, "value")
            )
        elif operation is None or operation.kind != "attention":
            continue
        elif operation.value_operand is None:
            keys.setdefault(matcher.score_softmaxes[node], operation.operands[1])
        else:
            value = operation.value_operand
            probabilities = next(operand for operand in operation.operands if operand is not value)
            ancestors = matcher.dataflow.find_nodes_since_layer(probabilities.source)
            if softmax := next((softmax for softmax in keys if softmax in ancestors), None):
                value.transpose_axes()
                yield Operation("kv_cache", node, [keys.pop(softmax), value])
