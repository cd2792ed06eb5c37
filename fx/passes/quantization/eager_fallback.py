"""Quantization of the matmuls in which an untraced module reads weights directly, as a loop over experts does."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...graph import fetch_attr, join_path
from ...numerics import StraightThroughEstimator
from ...utils import ActivityContext, clean_path
from ..ops import VIEWS
from .fake_quantize import FakeQuantize
from .operations import MATMULS, QuantizationAxes, get_matmul_arguments
from .state import EagerMatmul, QuantizationState

# Function modes nest, and only that of the innermost module handles an op. None disables all of them.
ACTIVE_MODE: ActivityContext[Any] = ActivityContext()
_COPYING_OPS = VIEWS | {"get", "index_select", "clone", "double"}  # `__get__` implements `.T`, `.mT` and `.data`
_LINEAR_ARGUMENTS = [(0, "input", (-1,)), (1, "weight", (-1,))]


class EagerOperand(NamedTuple):
    """An operand of an eager matmul, with its index in `args` or its key in `kwargs`."""

    key: int | str
    tensor: Tensor
    dims: tuple[int, ...]


class WeightMatmulMode(TorchFunctionMode):
    """Calls `run_matmul` for each matmul that has exactly one operand that is a named weight, or a part of one.

    Args:
        path: The path of the module in the model.
        module: The untraced module.
        weight_names: The names of parameters in `module`.
    """

    def __init__(self, path: str, module: nn.Module, weight_names: Iterable[str]) -> None:
        super().__init__()
        self.path, self.training = path, module.training
        self.weights: dict[str, Tensor] = {}
        self._weight_names = WeakIdKeyDictionary()  # of the weights, and of their views and copies
        for name in weight_names:
            with suppress(AttributeError):  # the module tree has changed since capture
                self.add_weight(name, fetch_attr(module, name))

    def add_weight(self, name: str, weight: Tensor) -> None:
        """Makes the mode handle the matmuls that read `weight`."""
        self.weights[name], self._weight_names[weight] = weight, name

    def __enter__(self) -> Any:
        self._activation = ACTIVE_MODE(self)
        self._activation.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._activation.__exit__(None, None, None)

    def get_weight_name(self, value: Any) -> str | None:
        """Returns the name of the weight of which `value` is a view or a copy."""
        if not isinstance(value, Tensor) or value.ndim < 2:
            return None
        return self._weight_names.get(value) or (None if value._base is None else self._weight_names.get(value._base))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op_name, kwargs = getattr(func, "__name__", "").strip("_").partition(".")[0], kwargs or {}
        if op_name in _COPYING_OPS and args and (name := self.get_weight_name(args[0])):
            result = func(*args, **kwargs)
            for tensor in result if isinstance(result, tuple | list) else (result,):
                if isinstance(tensor, Tensor):
                    self._weight_names[tensor] = name
            return result
        if (op_name == "linear" or op_name in MATMULS) and ACTIVE_MODE.get_active() is self:
            arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
            specs = _LINEAR_ARGUMENTS if op_name == "linear" else get_matmul_arguments(op_name, args)
            keys = [(position if position < len(args) else keyword, dims) for position, keyword, dims in specs]
            operands = [EagerOperand(key, arguments[key], dims) for key, dims in keys if key in arguments]
            names = [self.get_weight_name(operand.tensor) for operand in operands]
            if len(names) == 2 and names.count(None) == 1:

                def call_op(replacements: dict[Any, Tensor]) -> Tensor:
                    values = list((arguments | replacements).values())
                    return func(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

                index = names.index(None)
                with ACTIVE_MODE(None):
                    return self.run_matmul(call_op, str(names[1 - index]), operands[1 - index], operands[index])
        return func(*args, **kwargs)

    def run_matmul(self, call_op: Any, name: str, weight: EagerOperand, activation: EagerOperand) -> Tensor:
        """Returns the result of the matmul. `call_op` runs it, with a dict of replaced operands by key."""
        raise NotImplementedError

    def describe_matmul(self, name: str, weight: EagerOperand, activation: EagerOperand) -> EagerMatmul:
        """Returns what determines the quantization of a matmul that reads the weight `name`."""
        parameter_name, parameter = clean_path(join_path(self.path, name)), self.weights[name]
        input_axes = QuantizationAxes(activation.dims if activation.tensor.ndim > 1 else (-1,))
        parameter_axes = _get_parameter_axes(parameter, weight.tensor, weight.dims)
        weight_axes = parameter_axes or QuantizationAxes(weight.dims)
        is_in_version_1 = "." not in name and {weight.key, activation.key} == {0, 1}
        axes = input_axes, weight_axes
        return EagerMatmul(parameter_name, parameter.ndim, *axes, parameter_axes is not None, is_in_version_1)


def _get_parameter_axes(parameter: Tensor, view: Tensor, dims: tuple[int, ...]) -> QuantizationAxes | None:
    """Returns the axes of `parameter` that correspond to `dims` of `view`, or None if there are none."""
    if view is parameter:
        return QuantizationAxes(dims)
    is_view = view.untyped_storage() is parameter.untyped_storage()
    if len(dims) != 1 or not is_view or not parameter.is_contiguous():
        return None
    reduced_dim = dims[0] % view.ndim
    size, stride = view.shape[reduced_dim], view.stride(reduced_dim)
    for dim in range(-1, -1 - parameter.ndim, -1):
        if (parameter.shape[dim], parameter.stride(dim)) == (size, stride):
            return QuantizationAxes((dim,))
    # The view may be one of several equal chunks of a dimension, as for experts that are concatenated in one matrix.
    span = size * stride
    if span == 0 or parameter.numel() % span:
        return None
    inner_dims = [dim for dim in range(view.ndim) if dim != reduced_dim and view.stride(dim) % span]
    first_offset = (view.storage_offset() - parameter.storage_offset()) % span
    if first_offset + sum((view.shape[dim] - 1) * view.stride(dim) for dim in inner_dims) >= stride:
        return None
    return QuantizationAxes((-1,), (-1, size)) if stride == 1 else QuantizationAxes((-2,), (-1, size, stride))


class EagerFakeQuantizeMode(WeightMatmulMode):
    """Quantizes the input, weight and output of each matmul with a named weight, during one call of a module."""

    def __init__(self, state: QuantizationState, path: str, module: nn.Module, weight_names: Iterable[str]) -> None:
        super().__init__(path, module, weight_names)
        self.state = state
        self._modules: dict[EagerMatmul, dict[str, FakeQuantize]] = {}
        self._quantized_weights: dict[FakeQuantize, Tensor] = {}

    def run_matmul(self, call_op: Any, name: str, weight: EagerOperand, activation: EagerOperand) -> Tensor:
        """Returns the result of the matmul with its operands and output quantized."""
        matmul = self.describe_matmul(name, weight, activation)
        if matmul not in self._modules:
            self._modules[matmul] = self.state.create_eager_modules(matmul, self.training)
        modules, replacements = self._modules[matmul], {}
        if "input" in modules:
            replacements[activation.key] = modules["input"].forward(activation.tensor)
        if "weight" in modules:
            replacements[weight.key] = self._quantize_weight(modules["weight"], self.weights[name], weight.tensor)
        result = call_op(replacements)
        return modules["output"].forward(result) if "output" in modules else result

    def _quantize_weight(self, module: FakeQuantize, parameter: Tensor, view: Tensor) -> Tensor:
        """Returns the same view of the quantized parameter, which is computed once per module call."""
        if not module.source_is_parameter:
            return module.forward(view)
        if module not in self._quantized_weights:
            self._quantized_weights[module] = module.forward(parameter).detach()
        values = self._quantized_weights[module]
        if view is not parameter:
            values = values.as_strided(view.shape, view.stride(), view.storage_offset() - parameter.storage_offset())
        return StraightThroughEstimator.apply(lambda _: values.view_as(values), view)  # pyright: ignore
