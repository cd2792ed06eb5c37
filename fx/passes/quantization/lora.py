"""Quantization of a LoRA layer as Q(W + BA): its base layer's graph runs on the merged parameters."""

import copy
import inspect
import warnings
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ...adapters import LoraMerger, get_base_layer, get_lora_op_kind, get_unmerged_adapters, is_lora_layer
from ...errors import TransformError
from ...graph import InstalledForward, get_forward_function, join_path, unwrap_installed_forward
from ...tracing import PARAMETER_OVERRIDES
from ...utils import ModuleRef
from ..context import PassContext
from ..ops import get_parameter
from .caching import WEIGHT_CACHE
from .fake_quantize import FakeQuantize
from .lowering import get_functional_form, lower_module_call
from .state import QuantizationState

_BASE_MODEL_NAME = "__base__"  # in PEFT's `adapter_names`, a sample without adapter


def _call_base_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return layer.base_layer(*args, **kwargs)


class MergedLoraForward(InstalledForward):
    """The `forward` of a LoRA layer whose base layer is quantized.

    Attributes:
        states: The states of the passes that quantize the base layer.
    """

    def __init__(self, layer: nn.Module, path: str) -> None:
        self.ref, self.path, self.replaced = ModuleRef(layer), path, None
        self.merger = LoraMerger(layer)
        self.states: list[QuantizationState] = []
        # Dry runs and traces need only the shapes. PEFT's forward would put a parametrization on a targeted parameter.
        self.sandbox_function = _call_base_layer if self.merger.kind == "parameter" else type(layer).forward

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle holds no pass objects. It gets PEFT's forward, which the model's first call replaces again.
        return getattr, (self.ref.module, "forward")

    def __deepcopy__(self, memo: dict[int, Any]) -> "MergedLoraForward":
        duplicate = memo[id(self)] = object.__new__(MergedLoraForward)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(type(self.ref.module).forward, self.ref.module))

    def get_active_state(self) -> QuantizationState | None:
        """Returns the state of the pass that now quantizes the merged weight, if there is one."""
        for state in self.states:
            if state.merges_adapters and state.graph_pass.is_active(self.ref.module.training):
                return state
        return None

    def check_adapters(self, names: Sequence[str]) -> None:
        """Raises `TransformError` if the adapters `names` have no merged form."""
        if names and (reason := self.merger.get_unsupported_reason(names)):
            raise TransformError(
                f"aware_substitution can't quantize {self.path} together with its LoRA adapters: {reason}. "
                "Change the adapters, or keep this layer in float with `exclude`."
            )

    def merge_parameters(self, state: QuantizationState, names: Sequence[str]) -> dict[str, Tensor]:
        """Returns the base layer's parameters with the adapters `names` merged, before quantization."""
        self.check_adapters(names)
        factor_name = f"lora_embedding_A.{names[0]}" if self.merger.kind == "embedding" else f"lora_A.{names[0]}.weight"
        dtypes = {}
        for key, name in (("base", self.merger.weight_name), ("adapter", factor_name)):
            if (dtype := state.source_dtypes.get(f"{self.path}.{name}")) is not None:
                dtypes[key] = dtype
        return self.merger.merge_parameters(names, dtypes)

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Returns the output that the layer has after merging, plus the noise of `lora_dropout` in training."""
        layer: Any = self.ref.module
        state = self.get_active_state()
        if state is None or layer.disable_adapters or layer.merged:
            return type(layer).forward(layer, x, *args, **kwargs)
        layer._check_forward_args(x, *args, **kwargs)
        sample_adapters = kwargs.pop("adapter_names", None)
        if sample_adapters is None:
            return self._call_base_layer(state, get_unmerged_adapters(layer), x, args, kwargs)
        outputs, order = [], []
        for name in dict.fromkeys(sample_adapters):
            indices = [index for index, sample_adapter in enumerate(sample_adapters) if sample_adapter == name]
            is_adapted = name != _BASE_MODEL_NAME and (name in layer.lora_A or name in layer.lora_embedding_A)
            outputs.append(self._call_base_layer(state, [name] if is_adapted else [], x[indices], args, kwargs))
            order += indices
        return torch.cat(outputs)[sorted(range(len(order)), key=order.__getitem__)]

    def _call_base_layer(
        self, state: QuantizationState, names: list[str], x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor:
        base_layer: Any = self.ref.module.base_layer
        if not names:
            return base_layer(x, *args, **kwargs)
        overrides = {**kwargs.get(PARAMETER_OVERRIDES, {}), **self._get_merged_parameters(state, names)}
        result = base_layer(x, *args, **{**kwargs, PARAMETER_OVERRIDES: overrides})
        return self.merger.add_dropout_noise(result, x, names)

    def _get_merged_parameters(self, state: QuantizationState, names: list[str]) -> dict[str, Tensor]:
        layer: Any = self.ref.module
        is_cacheable = not (torch.compiler.is_compiling() or layer.training or state.is_sharded)
        cache = WEIGHT_CACHE.get_active() if is_cacheable and not torch.is_grad_enabled() else None
        if cache is None:
            return self.merge_parameters(state, names)
        signature = [(name, layer.scaling[name]) for name in names]
        if self not in cache or cache[self][0] != signature:
            with torch.inference_mode(False), torch.no_grad():  # a later call may run outside inference mode
                cache[self] = signature, self.merge_parameters(state, names)
        return cache[self][1]


def get_merged_forward(layer: nn.Module) -> MergedLoraForward | None:
    """Returns the `MergedLoraForward` of `layer`, if it has one."""
    forward = unwrap_installed_forward(vars(layer).get("forward"))
    return forward if isinstance(forward, MergedLoraForward) else None


def is_base_layer_quantized(state: QuantizationState, layer: nn.Module, path: str) -> bool:
    """Returns whether the pass of `state` sets a format for the base layer of the PEFT layer `layer`."""
    if path not in state.graph_pass.selection:
        return False
    if get_lora_op_kind(layer) == "parameter":  # also for a router: its parametrized weight would not be recognized
        return not state.rules.is_empty
    base_layer = get_base_layer(layer)
    function = get_functional_form(base_layer)
    kind = get_lora_op_kind(layer) or (function.__name__ if function else "linear")
    float_reason = state.get_float_reason(path, [join_path(path, "weight")]) if kind == "linear" else None
    if kind == "linear" and "experts" in path.split("."):
        kind, float_reason = "experts", None
    return not state.choose_qconfig(path, kind, float_reason is None).is_unset


def update_merged_forward(state: QuantizationState, layer: nn.Module, path: str) -> None:
    """Makes the PEFT layer `layer` merge its adapters if the pass of `state` quantizes its base layer."""
    forward = get_merged_forward(layer)
    is_quantized = is_lora_layer(layer) and is_base_layer_quantized(state, layer, path)
    (state.merged_paths.add if is_quantized else state.merged_paths.discard)(path)
    if forward is None and is_quantized:
        if get_forward_function(layer) is not type(layer).forward:
            raise TransformError(f"another library has replaced the forward of the LoRA layer {path}")
        forward = vars(layer)["forward"] = MergedLoraForward(layer, path)
    if forward is not None:
        key = state.graph_pass.get_replacement_key()
        others = [other for other in forward.states if other.graph_pass.get_replacement_key() != key]
        forward.path, forward.states = path, [*others, state] if is_quantized else others


def remove_merged_forwards(model: nn.Module) -> None:
    """Gives the LoRA layers of `model` PEFT's forward again."""
    for layer in model.modules():
        if forward := get_merged_forward(layer):
            forward.states = []
            if vars(layer)["forward"] is forward:
                del vars(layer)["forward"]


def check_adapter_layer(state: QuantizationState, layer: nn.Module, path: str) -> None:
    """Raises `TransformError` for a quantized LoRA layer that can't merge, and warns for other PEFT methods."""
    if not state.merges_adapters or not is_base_layer_quantized(state, layer, path):
        return
    if forward := get_merged_forward(layer):
        forward.check_adapters(get_unmerged_adapters(layer))
    elif state.rules.target and state.rules.target.name != "onnxruntime":
        raise TransformError(
            f"target={state.rules.target.name!r} can't serve the adapter of {path}, of type {type(layer).__module__}: "
            "it doesn't merge into the quantized weight. Use LoRA."
        )
    else:
        warnings.warn(
            f"adapters of type {type(layer).__module__} stay in float beside their quantized base layers: merging them "
            "changes the model's outputs, and only the ONNX export accepts them. LoRA adapters merge exactly.",
            stacklevel=2,
        )


def apply_parameter_overrides(context: PassContext) -> None:
    """Makes the graph of a base layer read the merged parameters of its call in place of its own."""
    overrides = context.trace.parameter_overrides if context.trace else {}
    if not overrides:
        return
    for node in list(context.graph.nodes):
        if (module := context.get_leaf_module(node)) is not None and get_functional_form(module):
            lower_module_call(node, module, context)
    placeholders = {node.name: node for node in context.graph.find_nodes(op="placeholder")}
    for node in context.graph.find_nodes(op="get_attr"):
        name = context.get_full_path(str(node.target)).removeprefix(f"{context.path}.")
        if name in overrides and (get_parameter(node, context) is not None or name == "weight"):
            for user in node.users:
                if isinstance(helper := context.helpers.get(str(user.target)), FakeQuantize):
                    helper.is_source_temporary = True
            node.replace_all_uses_with(placeholders[overrides[name]])
            context.graph.erase_node(node)
    if unused_names := [name for name, placeholder in overrides.items() if not placeholders[placeholder].users]:
        raise TransformError(f"the LoRA adapters of {context.path} can't merge: it doesn't read its {unused_names[0]}")


def merge_quantized_adapters(model: nn.Module) -> None:
    """Replaces each quantized LoRA layer of `model` by its base layer, which gets new, merged parameters.

    Unlike PEFT's `merge_and_unload`, this writes to no existing tensor, so a weight that was tied keeps its values in
    the other module, and it skips disabled adapters.
    """
    base_layers: dict[nn.Module, nn.Module] = {}  # a layer may have several parents
    for layer in list(model.modules()):
        if (forward := get_merged_forward(layer)) and (state := forward.get_active_state()):
            base_layer, names = get_base_layer(layer), get_unmerged_adapters(layer)
            with torch.no_grad():
                for name, tensor in forward.merge_parameters(state, names).items() if names else ():
                    base_layer._parameters[name] = nn.Parameter(tensor, requires_grad=False)
            base_layers[layer], forward.states = base_layer, []  # a shared scale may still refer to `layer`
    for parent in list(model.modules()):
        parent._modules.update(
            {name: base_layers[child] for name, child in parent._modules.items() if child in base_layers}
        )
