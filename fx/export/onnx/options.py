"""The options of an ONNX export."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._torch_compat import CustomOpDef, OpOverload, OpOverloadPacket

Converter = Callable[..., Any]
DynamicAxes = Mapping[str, Sequence[int] | Mapping[int, str]]


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Options for the conversion of operators and inputs.

    Attributes:
        aten_as_function: Ops to keep as local functions, named as for a `Dispatcher`; True keeps all.
        dynamic_axes: By input name, the axes whose size may vary. None means batch and length; {} fixes all.
        native_types: Use ONNX's own types and QuantizeLinear wherever they exist, even if onnxruntime lacks them.
        matmul_nbits: None uses onnxruntime's MatMulNBits operator, with float32 inputs, for integer weights of up to
            4 bits. False uses only standard operators. True uses standard operators that onnxruntime fuses into
            MatMulNBits, which then rounds its inputs to 8 bits.
        kv_cache: Export one decoding step of a causal language model, with past keys and values as inputs.
    """

    aten_as_function: Collection[Any] | bool = False
    dynamic_axes: DynamicAxes | None = None
    native_types: bool = False
    matmul_nbits: bool | None = None
    kv_cache: bool = False


@dataclass(frozen=True, kw_only=True)
class FunctionOptions:
    """Options for the local functions of preserved modules.

    Attributes:
        domain: The ONNX domain of the functions.
    """

    domain: str = "local_functions"


def get_overloads(op: Any) -> list[OpOverload]:
    """Returns the overloads of an op packet, an overload, a `custom_op`, or a name such as "aten::add.Tensor"."""
    target = op._opoverload if isinstance(op, CustomOpDef) else op
    if isinstance(op, str):
        target = torch.ops
        for part in (f"aten.{op[5:]}" if op.startswith("aten_") else op.replace("::", ".")).split("."):
            target = getattr(target, part, None)
    if isinstance(target, OpOverloadPacket):
        return [getattr(target, name) for name in target.overloads()]
    if isinstance(target, OpOverload):
        return [target]
    raise ValueError(f"{op!r} is not a torch op: name one as torch.ops.aten.gelu or 'aten::gelu'")


class Dispatcher:
    """A registry of converters for custom ops, which also override torch.onnx's converters.

    A converter takes the op's arguments, with ONNX values for tensors, and returns outputs of onnxscript operators.

    Args:
        registered_functions: Converters by op, in any form that `register` accepts.
    """

    def __init__(self, registered_functions: Mapping[Any, Converter] | None = None) -> None:
        self.registered_functions: dict[OpOverload, Converter] = {}
        for op, converter in (registered_functions or {}).items():
            self.register(op, converter)

    def register(self, op: Any, converter: Converter | None = None) -> Any:
        """Registers `converter` for an op, an overload or an op name. Without `converter`, returns a decorator."""
        overloads = get_overloads(op)
        if converter is None:
            return lambda function: self.register(op, function)
        if not callable(converter):
            raise TypeError(f"the converter for {op} must be a function, not {type(converter).__name__}")
        self.registered_functions.update(dict.fromkeys(overloads, converter))
        return converter

    def find_function(self, op: Any) -> Converter | None:
        """Returns the converter that is registered for `op`, or None."""
        return next(filter(None, map(self.registered_functions.get, get_overloads(op))), None)
