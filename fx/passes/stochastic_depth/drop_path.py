"""Detecting a model's own DropPath: a random mask with one value per sample at the end of a residual branch."""

import math

from torch import nn
from torch.fx import Node

from ...graph import find_ancestors, get_called_module, get_node_metadata, get_op_name
from ..ops import get_data_inputs, is_add
from .residuals import Residual

_KEEP_PROBABILITY_OPS = {"bernoulli", "add", "iadd", "lt", "le"}  # as in `floor(rand() + keep_prob)`
_DROP_PROBABILITY_OPS = {"dropout", "stochastic_depth", "gt", "ge"}


def get_drop_path_rate(residual: Residual, layers: list[Node], root: nn.Module) -> float:
    """Returns the probability that the model's own code zeroes the branch after its `layers`; NaN if it is unknown."""
    ndim, boundary = len(get_node_metadata(residual.add).shape or ()), {*layers, residual.skip}

    def get_inputs(node: Node) -> list[Node]:
        return [] if node in boundary or (is_add(node) and node.all_input_nodes[1:]) else get_data_inputs(node)

    keep_probability = 1.0
    for node in sorted(find_ancestors([residual.branch], get_inputs) - boundary):
        metadata = get_node_metadata(node)
        shape = metadata.shape or ()
        is_per_sample = len(shape) == ndim and math.prod(shape[1:]) == 1
        # torchvision's function is a single node, because it is registered with `torch.fx.wrap`.
        if metadata.random and (is_per_sample or not shape or get_op_name(node) == "stochastic_depth"):
            keep_probability *= _get_keep_probability(node, root)
    return 1 - keep_probability


def _get_keep_probability(random_node: Node, root: nn.Module) -> float:
    if isinstance(module := get_called_module(random_node, root), nn.Dropout):
        return 1 - module.p
    # The probability is an argument of the draw, of the op that fills its input, or of the op that thresholds it.
    draw_name = get_op_name(random_node).rstrip("_")
    nodes = [random_node, *(random_node.all_input_nodes if draw_name == "bernoulli" else random_node.users)]
    for node in nodes:
        name = draw_name if draw_name == "bernoulli" else get_op_name(node).rstrip("_")
        constants = [arg for arg in (*node.args, *node.kwargs.values()) if isinstance(arg, float)]
        if constants and name in _KEEP_PROBABILITY_OPS | _DROP_PROBABILITY_OPS:
            return constants[0] if name in _KEEP_PROBABILITY_OPS else 1 - constants[0]
    return math.nan if draw_name in ("rand", "bernoulli", "uniform", "rand_like") else 1.0
