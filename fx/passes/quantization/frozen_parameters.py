"""The frozen parameters that calibration has changed, which a checkpoint of PEFT adapters alone would lose."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ...adapters import is_adapter
from ...errors import TransformError
from ...graph import join_path
from ...utils import clean_path


def _get_parameters(model: nn.Module, path: str) -> dict[str, nn.Parameter]:
    """Returns the parameters by clean name. A frozen module takes precedence over its copy in `modules_to_save`."""
    named_parameters = sorted(model.named_parameters(path), key=lambda item: not item[1].requires_grad)
    return {clean_path(name): parameter for name, parameter in named_parameters}


class CalibratedParameters:
    """The parameters that calibration has changed. A copy keeps only their names.

    Attributes:
        names: Their names in the model.
        frozen_values: If the model has adapters, the values of those that don't train, on the CPU.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.frozen_values: dict[str, Tensor] = {}
        self._model: nn.Module | None = None

    def __getstate__(self) -> dict[str, object]:
        return {"names": self.names, "frozen_values": {}, "_model": None}

    def add_path_prefix(self, prefix: str) -> None:
        """Renames the parameters of a model that has become the submodule `prefix`."""
        self.names = {join_path(prefix, name) for name in self.names}
        self.frozen_values = {join_path(prefix, name): value for name, value in self.frozen_values.items()}

    def read_values(self, model: nn.Module, path: str = "") -> None:
        """Updates `frozen_values` from `model`, the module at `path`. Under FSDP2, every rank must call it."""
        parameters = _get_parameters(model, path) if self.names and any(map(is_adapter, model.modules())) else {}
        self.frozen_values = {
            name: getattr(parameter, "full_tensor", parameter.detach)().cpu()
            for name, parameter in parameters.items()
            if name in self.names and not parameter.requires_grad
        }

    def attach_model(self, model: nn.Module) -> None:
        """Sets the model of a training run, before FSDP wraps it."""
        self._model = model
        self.read_values(model)

    @torch.no_grad()
    def load_values(self, values: Mapping[str, Tensor]) -> None:
        """Writes saved `frozen_values` into the model of the run.

        Raises:
            TransformError: If the model has no parameter with such a name and shape.
        """
        parameters = _get_parameters(self._model, "") if values and self._model is not None else {}
        for name, value in values.items():
            parameter = parameters.get(name)
            if parameter is None or parameter.shape != value.shape:
                raise TransformError(
                    f"the checkpoint holds the calibrated parameter {name} of shape {tuple(value.shape)}, which the "
                    "model doesn't have. A model that FSDP1 wraps can't load it: use FSDP2."
                )
            if hasattr(parameter, "device_mesh"):
                from torch.distributed.tensor import distribute_tensor  # a slow import

                value = distribute_tensor(value.to(parameter.device), parameter.device_mesh, parameter.placements)  # pyright: ignore
            parameter.copy_(value)
        self.names |= values.keys()
        self.frozen_values |= values
