"""Detection of mixture-of-experts routers from the sequence of ops in a forward pass."""

from collections.abc import Mapping

from torch import Tensor, nn

from ...utils import is_submodule_or_same

SELECTION_OPS = {"topk", "sort", "argmax", "max", "multinomial", "_softmax", "_safe_softmax", "_log_softmax"}


def _get_ancestor_path(name: str, level_count: int) -> str:
    return ".".join(name.split(".")[:-level_count])


class RouterDetector:
    """Finds the weights of routers.

    A router is a linear op with E output features, followed by a softmax or top-k over E values, and then by a product
    with the weight of one of E nearby experts. The experts are the children of a container, the first dimension of a
    stacked parameter, or equal slices of a matrix.

    Args:
        modules: The modules of the model, by path.
    """

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.routers: set[str] = set()
        self._container_sizes = {
            path: len(module) for path, module in modules.items() if isinstance(module, nn.ModuleList | nn.ModuleDict)
        }
        self._latest_weights: dict[int, set[str]] = {}  # of the latest matmul with each number of output features
        self._previous_feature_count = -1
        self._candidates: dict[str, tuple[int, bool]] = {}  # the number of outputs, and whether a top-k read them

    def record_selection(self, op_name: str, scores: Tensor) -> None:
        """Records one of `SELECTION_OPS` on `scores`."""
        expert_count = scores.size(-1) if scores.ndim else 0
        for name in self._latest_weights.get(expert_count, ()) if expert_count > 1 else ():
            self._candidates[name] = expert_count, op_name == "topk" or self._candidates.get(name, (0, False))[1]

    def record_matmul(self, weights: Mapping[str, tuple[Tensor, Tensor]], result: Tensor) -> None:
        """Records a matmul. `weights` has, for each weight name, the parameter and the operand taken from it."""
        for router in [name for name in self._candidates if name not in weights]:
            if any(self._is_expert(router, name, *tensors) for name, tensors in weights.items()):
                self.routers.add(router)
                del self._candidates[router]
        names, feature_count = set(weights), result.size(-1) if result.ndim else 0
        if feature_count == self._previous_feature_count:  # noisy gating adds the outputs of sibling linears
            parents = {_get_ancestor_path(name, 2) for name in weights}
            names |= {name for name in self._latest_weights[feature_count] if _get_ancestor_path(name, 2) in parents}
        self._latest_weights[feature_count], self._previous_feature_count = names, feature_count

    def _is_expert(self, router: str, name: str, parameter: Tensor, operand: Tensor) -> bool:
        expert_count, is_top_k = self._candidates[router]
        if not is_submodule_or_same(name, _get_ancestor_path(router, 3)):
            return False
        if parameter.ndim == 3:  # a top-k router may have further outputs, for identity experts or other ranks
            return len(parameter) == expert_count or (is_top_k and 1 < len(parameter) < expert_count)
        ancestors = (_get_ancestor_path(name, level_count) for level_count in range(1, name.count(".") + 2))
        sizes = [self._container_sizes.get(path) for path in ancestors if not is_submodule_or_same(router, path)]
        return expert_count in sizes or operand.numel() * expert_count == parameter.numel()
