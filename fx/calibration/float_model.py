"""The untransformed view of a model on which calibration runs, and the way back to the model itself."""

import copy
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..adapters import is_fsdp_wrapper, is_sharded, remove_trainer_wrappers
from ..errors import TransformError
from ..graph import InstalledForward
from ..tracing import copy_module_sharing_parameters
from ..utils import collective_device, is_distributed


def create_float_model(model: nn.Module) -> nn.Module:
    """Returns a copy in evaluation mode, without transforms, user hooks or a KV cache.

    It shares the memory of the parameters. Those that FSDP2 has sharded are gathered, so every rank must call this.

    Raises:
        TransformError: If `model` is on the meta device or wrapped by FSDP1.
    """
    if any(map(is_fsdp_wrapper, model.modules())):
        raise TransformError("a model that FSDP1 wraps can't be calibrated: calibrate before wrapping, or use FSDP2")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise TransformError("calibration needs the model's weights, but some are on the meta device")
    for module in filter(is_sharded, model.modules()):
        module.reshard()  # pyright: ignore[reportCallIssue]
    with remove_trainer_wrappers(model):
        float_model = copy_module_sharing_parameters(model)
    full_parameters = {
        parameter: nn.Parameter(getattr(parameter, "full_tensor", parameter.detach)(), requires_grad=False)
        for parameter in model.parameters()
    }
    for path, module in float_model.named_modules():
        parameters = model.get_submodule(path)._parameters
        module._parameters = {
            name: None if value is None else full_parameters[value] for name, value in parameters.items()
        }
        module._compiled_call_impl = None
        if isinstance(forward := vars(module).get("forward"), InstalledForward):
            vars(module)["forward"] = forward.replaced
        if is_sharded(module):
            module._forward_pre_hooks.clear()
            module._forward_hooks.clear()
        if getattr(config := vars(module).get("config"), "use_cache", False):
            vars(module)["config"] = config = copy.copy(config)
            config.use_cache = False  # pyright: ignore[reportOptionalMemberAccess]
    return float_model.eval()


def broadcast_tensor(tensor: Tensor) -> Tensor:
    """Returns rank 0's value of `tensor`."""
    if not is_distributed():
        return tensor
    buffer = tensor.to(collective_device()).contiguous()
    dist.broadcast(buffer, 0)
    return buffer.to(tensor.device)


def shard_like(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Returns the full `tensor`, sharded as `parameter` is."""
    if not hasattr(parameter, "device_mesh"):
        return tensor
    from torch.distributed.tensor import distribute_tensor  # a slow import

    return distribute_tensor(tensor.to(parameter.device), parameter.device_mesh, parameter.placements)  # pyright: ignore


@torch.no_grad()
def copy_parameters(float_model: nn.Module, model: nn.Module, names: Iterable[str]) -> None:
    """Writes rank 0's values of the named parameters of `float_model` into `model`."""
    for name in sorted(names):
        parameter = model.get_parameter(name)
        parameter.copy_(shard_like(broadcast_tensor(float_model.get_parameter(name)), parameter))
