"""The copy of a model that an export modifies, so that the original stays unchanged."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..adapters import is_pretrained_model, is_sharded, remove_trainer_wrappers
from ..graph import MODULE_INTERNALS, InstalledForward
from ..runtime import unwrap_model
from .errors import ExportError
from .lora import merge_quantized_lora
from .workarounds import restrict_to_current_thread

Retriever = Callable[..., Tensor | None] | Mapping[str, Tensor]
_HALF_DTYPES = (torch.float16, torch.bfloat16)


def get_named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and buffers of `model`, with a tied tensor under each of its names."""
    return dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))


def get_storage_address(tensor: Tensor) -> int:
    """Returns the address of the storage of `tensor`, which its views share."""
    return tensor.untyped_storage().data_ptr()


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """Converts a half-precision tensor to float32, and returns any other tensor unchanged."""
    return tensor.float() if tensor.dtype in _HALF_DTYPES else tensor


def upcast_model_to_float32(model: nn.Module) -> dict[int, torch.dtype]:
    """Converts the half-precision tensors of `model` in place. Returns their original dtypes by storage address."""
    original_dtypes = {}
    attributes = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    for tensor in (*model.parameters(), *model.buffers(), *attributes):
        if (dtype := tensor.dtype) in _HALF_DTYPES:
            tensor.data = tensor.data.float()
            original_dtypes[get_storage_address(tensor)] = dtype
    return original_dtypes


def clone_parameter_storage(model: nn.Module) -> None:
    """Gives each parameter of `model` its own contiguous storage, so that it can be modified in place."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)


def call_with_name(function: Callable[..., Any], name: str, value: Any) -> Any:
    """Calls a user's callback as `function(name)` if its signature allows that, or else as `function(name, value)`."""
    try:
        inspect.signature(function).bind(name)
    except TypeError:
        return function(name, value)
    except ValueError:  # a builtin without a signature, such as dict.__getitem__
        pass
    return function(name)


def copy_model_for_export(model: nn.Module, retriever: Retriever | None = None) -> nn.Module:
    """Copies a model, with its transforms, to the CPU in evaluation mode, and merges its quantized LoRA layers.

    Args:
        model: The model, which may be wrapped by DDP or `torch.compile`.
        retriever: Supplies tensors by name, in place of those of `model`.

    Returns:
        The copy. It shares the storage of parameters that are already on the CPU.

    Raises:
        ExportError: If `model` is sharded, or has meta tensors that `retriever` doesn't supply.
    """
    model = unwrap_model(model)
    if any(map(is_sharded, model.modules())):
        raise ExportError("a model that FSDP has sharded can't be exported: export from a checkpoint of the run")
    aliases: dict[int, list[str]] = defaultdict(list)
    tensors = get_named_tensors(model)
    for name, tensor in tensors.items():
        aliases[id(tensor)].append(name)
    values = {names[0]: _retrieve_tensor(retriever, names, tensors[names[0]]) for names in aliases.values()}
    if meta_names := [name for name, value in values.items() if value.is_meta]:
        values |= _rebuild_nonpersistent_buffers(model, meta_names)
    if missing := [name for name, value in values.items() if value.is_meta]:
        raise ExportError(
            f"{len(missing)} tensors are on the meta device, and no retriever supplied them: {', '.join(missing[:5])}"
        )
    memo = _build_deepcopy_memo(model)
    for name, value in values.items():
        is_parameter = isinstance(tensors[name], nn.Parameter)
        value = value.detach().to("cpu", copy=not is_parameter)
        memo[id(tensors[name])] = nn.Parameter(value, requires_grad=False) if is_parameter else value
    with remove_trainer_wrappers(model):
        model_copy = copy.deepcopy(model, memo)
    for module in model_copy.modules():
        module._compiled_call_impl = None
        for name, child in module._modules.items():
            module._modules[name] = None if child is None else unwrap_model(child)
    merge_quantized_lora(model_copy.eval())
    return model_copy


def _build_deepcopy_memo(model: nn.Module) -> dict[int, Any]:
    """Returns a memo that shares bound-method hooks, tensor attributes and unpicklable attributes such as locks."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if name in MODULE_INTERNALS and "hooks" in name and isinstance(value, dict):
                owners = ((hook, getattr(hook, "__self__", None)) for hook in value.values())
                memo |= {id(hook): hook for hook, owner in owners if not isinstance(owner, nn.Module | type(None))}
            elif isinstance(value, Tensor):
                memo[id(value)] = value if value.is_meta else value.detach().cpu()
            elif name not in MODULE_INTERNALS and not isinstance(value, InstalledForward | MethodType | nn.Module):
                try:
                    value.__reduce_ex__(4)
                except TypeError:
                    memo[id(value)] = value
    return memo


def _retrieve_tensor(retriever: Retriever | None, names: list[str], default: Tensor) -> Tensor:
    if retriever is None:
        return default
    for name in names:
        try:
            value = retriever[name] if isinstance(retriever, Mapping) else call_with_name(retriever, name, default)
        except KeyError:
            continue
        if value is not None:
            value = torch.as_tensor(value)
            if value.shape != default.shape:
                raise ExportError(f"the retriever gave {name} shape {tuple(value.shape)}, not {tuple(default.shape)}")
            return value.to(default.dtype)
    return default


def _rebuild_nonpersistent_buffers(model: nn.Module, names: list[str]) -> dict[str, Tensor]:
    """Recomputes buffers that checkpoints omit, such as rotary frequencies, from a transformers model's config."""
    missing, buffers = set(names) - model.state_dict().keys(), {}
    for path, module in model.named_modules():
        prefix = f"{path}.".lstrip(".")
        if is_pretrained_model(module) and any(name.startswith(prefix) for name in missing):
            rebuilt = create_model_without_weights(type(module), module.config)
            buffers |= {prefix + name: buffer for name, buffer in rebuilt.named_buffers() if prefix + name in missing}
            missing -= buffers.keys()
    return buffers


def create_model_without_weights(model_class: Any, config: Any) -> Any:
    """Instantiates a transformers model with its parameters on the meta device and its buffers on the CPU."""
    hook = restrict_to_current_thread(_move_parameter_to_meta, lambda *_: None)
    with register_module_parameter_registration_hook(hook), torch.device("cpu"):
        return model_class(copy.deepcopy(config))


def _move_parameter_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
