"""Running a subgraph on selected indices of one axis, such as some samples of a batch or some tokens of a sequence.

`IndependenceChecker` determines which nodes process each index on its own, `InputGatherer` rewrites those nodes to read
gathered inputs, and the scatter functions restore the full length.
"""

from .bounds import BoundsCheckMode, check_bounds
from .gather_scatter import AxisLayout, IndexSelection, gather_slices, scatter_add_slices, scatter_slices
from .independence import PRODUCT_OPS, IndependenceChecker, IndependenceResult, are_tensors_close
from .subgraph import InputGatherer, create_number_node, find_conflicting_mutation, find_exclusive_ancestors

__all__ = [
    "PRODUCT_OPS",
    "AxisLayout",
    "BoundsCheckMode",
    "IndependenceChecker",
    "IndependenceResult",
    "IndexSelection",
    "InputGatherer",
    "are_tensors_close",
    "check_bounds",
    "create_number_node",
    "find_conflicting_mutation",
    "find_exclusive_ancestors",
    "gather_slices",
    "scatter_add_slices",
    "scatter_slices",
]
