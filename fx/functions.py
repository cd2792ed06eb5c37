"""The transforms as functions. Each changes a model in place and returns it."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any, ParamSpec, Protocol, TypeVar

from torch import nn

from .numerics import Calibration
from .passes import GraphPass, PassConfig, is_training_field
from .passes.fusion import FusionPass, merge_linears
from .passes.linear_cross_entropy import LinearCrossEntropyConfig, LinearCrossEntropyPass
from .passes.quantization import FakeQuantizeConfig, FakeQuantizePass, QuantizedWeight
from .passes.replace import ReplaceOpConfig, ReplaceOpPass
from .passes.skip_padding import SkipPaddingConfig, SkipPaddingPass
from .passes.stochastic_depth import StochasticDepthConfig, StochasticDepthPass
from .runtime import get_guarded_forward, get_pass_manager, register_pass, rewrite_source, unwrap_model
from .utils import Patterns

M = TypeVar("M", bound=nn.Module)
P = ParamSpec("P")


def apply_pass(model: M, graph_pass: GraphPass[Any]) -> M:
    """Applies a pass to a model in place. The graphs are rewritten at the first call, or by `capture`.

    Args:
        model: Any module, or a GraphModule, whose graph is rewritten at once.
        graph_pass: The pass. It replaces a previous one of the same name, `include` and `exclude`.

    Returns:
        `model`.

    Raises:
        ValueError: If the pass has an option set that needs a training loop, such as a schedule.
    """
    config = graph_pass.config
    for option in filter(is_training_field, fields(config)):
        if option.compare and getattr(config, option.name) not in (option.default, f"{option.default}dur"):
            raise ValueError(f"{option.name} needs a training loop: use the pass's Algorithm, or fx.TrainingDriver")
    register_pass(model, graph_pass)
    return model


class _TransformFunction(Protocol[P]):
    def __call__(self, gm: M, *args: P.args, **kwargs: P.kwargs) -> M: ...


def _create_function(
    name: str, config_class: Callable[P, PassConfig], pass_class: type[GraphPass[Any]]
) -> _TransformFunction[P]:
    """Returns the function that applies a pass. It takes `gm`, then the options that need no training loop."""
    omitted = {option.name for option in fields(pass_class.config_class) if is_training_field(option)}
    options = [option for option in inspect.signature(config_class).parameters.values() if option.name not in omitted]
    model_parameter = inspect.Parameter("gm", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=M)
    signature = inspect.Signature([model_parameter, *options], return_annotation=M)

    def apply_transform(*args: Any, **kwargs: Any) -> Any:
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{name}() {error}") from None
        return apply_pass(arguments.pop("gm"), pass_class(**arguments))

    apply_transform.__name__ = apply_transform.__qualname__ = name
    apply_transform.__doc__, vars(apply_transform)["__signature__"] = config_class.__doc__, signature
    return apply_transform


apply_aware_substitution = _create_function("apply_aware_substitution", FakeQuantizeConfig, FakeQuantizePass)
apply_stochastic_residual = _create_function("apply_stochastic_residual", StochasticDepthConfig, StochasticDepthPass)
fuse_linear_cross_entropy = _create_function(
    "fuse_linear_cross_entropy", LinearCrossEntropyConfig, LinearCrossEntropyPass
)
replace_op = _create_function("replace_op", ReplaceOpConfig, ReplaceOpPass)
skip_padding = _create_function("skip_padding", SkipPaddingConfig, SkipPaddingPass)


def fuse_parallel_linears(
    gm: M,
    keep_weights: bool = False,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    allow_no_match: bool = False,
) -> M:
    """Runs linears that share an input as one matmul.

    Args:
        gm: The model.
        keep_weights: Matters only for a GraphModule, where False replaces each group with one `nn.Linear` that holds
            the same values. Any other module always keeps its parameters.
        include: Patterns of the module paths to transform.
        exclude: Patterns of the module paths to skip.
        allow_no_match: Whether the model may have no parallel linears.

    Returns:
        `gm`.
    """
    graph_pass = FusionPass(include=include, exclude=exclude, allow_no_match=allow_no_match)
    if not keep_weights:
        rewrite_source(gm, lambda source: merge_linears(source, graph_pass.selection))
    return apply_pass(gm, graph_pass)


def _get_quantization_passes(model: nn.Module) -> list[FakeQuantizePass]:
    return [graph_pass for graph_pass in get_pass_manager(model).passes if isinstance(graph_pass, FakeQuantizePass)]


def calibrations(model: nn.Module) -> list[Calibration]:
    """Returns the quantizers of each quantization pass on `model`, to freeze, commit, save or load static scales."""
    return [graph_pass.calibration for graph_pass in _get_quantization_passes(model)]


def get_quantized_weights(model: nn.Module) -> list[QuantizedWeight]:
    """Returns the weights that `model` quantizes, in the ops that it has run or captured so far."""
    model = unwrap_model(model)
    path = forward.path if (forward := get_guarded_forward(model)) else ""
    return [weight for item in _get_quantization_passes(model) for weight in item.get_quantized_weights(model, path)]
