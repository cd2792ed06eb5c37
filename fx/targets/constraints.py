"""What a target requires of the layers of one model."""

from itertools import product

from torch import nn

from ..adapters import get_base_layer, is_pretrained_model
from ..graph import join_path
from ..numerics import Format
from ..utils import clean_path
from .base import Target


def _get_input_widths(module: nn.Module) -> list[int]:
    """Returns the lengths along which the weights of `module` may be grouped."""
    weights = [parameter for parameter in module.parameters(recurse=False) if parameter.ndim > 1]
    if isinstance(module, nn.Linear):
        return [module.in_features]
    if isinstance(module, nn.Embedding):
        return [module.embedding_dim]
    # The layout of stacked experts varies, but each trailing dimension is a multiple of some projection's input width.
    return [width for weight in weights if weight.ndim == 3 for width in weight.shape[1:]]


class LayerConstraints:
    """The layers of a model as `target` serves them.

    Attributes:
        layers: The modules that have weight matrices, by path. For an adapted layer, the PEFT layer around it.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.layers: dict[str, nn.Module] = {}
        self._float_reasons: dict[str, str | None] = {}
        self._widths: dict[str, list[int]] = {}

    def add_layers(self, model: nn.Module, path: str) -> None:
        """Adds the layers of `model`, the module at `path`."""
        root = next(filter(is_pretrained_model, model.modules()), model)
        local_names = {id(module): name for name, module in root.named_modules()}
        adapter_members: set[nn.Module] = set()
        for name, module in model.named_modules(remove_duplicate=False):
            layer, layer_path = get_base_layer(module), clean_path(join_path(path, name))
            has_matrix = isinstance(layer, nn.Linear) or any(weight.ndim > 1 for weight in layer.parameters(False))
            if has_matrix and module not in adapter_members:
                self.layers[layer_path], self._widths[layer_path] = module, _get_input_widths(layer)
                self._float_reasons[layer_path] = self.target.get_float_reason(
                    root, local_names.get(id(layer), ""), layer
                )
            if layer is not module:
                adapter_members.update(module.modules())

    def get_float_reason(self, path: str, formats: tuple[Format, ...]) -> str | None:
        """Returns why the layer at `path` can't be served in `formats`."""
        reason = self._float_reasons.get(path)
        for fmt, width in product(formats, self._widths.get(path, ())):
            if fmt.block_size and width % fmt.block_size:
                reason = reason or f"group_size={fmt.block_size} doesn't divide its width, {width}"
        return reason
