"""The interface of a scaling rule, and the qparams that it chooses."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ..dtypes import Element, Float
from ..ops import OpsBackend, Value


class Scales(NamedTuple):
    """The qparams of a tensor: a value is (element - zero_point) * (scale * tensor_scale).

    Each is float32, or None if the format has none. It has the tensor's rank, with length 1 on the axes that it spans.
    Group scales have one entry per block along the blocked axis, as in ONNX. A rule that is not `is_affine`, such as
    that of `q4_1`, defines its own formula.
    """

    scale: Tensor | None = None
    zero_point: Tensor | None = None
    tensor_scale: Tensor | None = None


def map_scales(function: Callable[[Tensor], Any], scales: Scales) -> Scales:
    """Applies `function` to each qparam that is not None."""
    return Scales(*[None if qparam is None else function(qparam) for qparam in scales])


class ScalingRule(ABC):
    """How a format maps values to elements and back.

    A subclass implements `choose_qparams`. Its methods use only Python's operators and `ops`, so the same code trains,
    compiles and exports. Two rules are equal if their class and their attributes are.

    Attributes:
        symmetric: False if the rule chooses a zero point.
        scale_element: The type to which chosen qparams are rounded, or None for float32.
        tensor_scale: The granularity of a second scale above the block scales, or None.
        is_packable: Whether a NaN among the values makes their scale NaN, so that backward can save integer codes.
    """

    symmetric: bool = True
    scale_element: Float | None = None
    tensor_scale: Literal["tensor", "row"] | None = None
    is_packable: bool = False

    @abstractmethod
    def choose_qparams(self, ops: OpsBackend, values: Value, dims: tuple[int, ...], element: Element) -> Scales:
        """Chooses qparams from the values that share them.

        Args:
            ops: The backend to compute with.
            values: Float32 values, which must not be modified. A short last block is padded with zeros.
            dims: The dimensions of `values` that one scale spans.
            element: The format's element type.

        Returns:
            Qparams that have length 1 on `dims`.
        """

    def normalize(self, ops: OpsBackend, values: Value, scales: Scales) -> Value:
        """Returns a new tensor with `values` in units of the scale."""
        # The clamp applies to a scale of zero, and to 2**-127 where subnormals are flushed.
        return ops.multiply_input(values, ops.clip_(ops.reciprocal(scales.scale), -(2.0**127), 2.0**127))

    def quantize(self, ops: OpsBackend, values: Value, scales: Scales, element: Element) -> Value:
        """Returns a new tensor with the elements for `values`, minus the zero point."""
        return ops.round_to_element_(self.normalize(ops, values, scales), element, ops.stochastic, scales.zero_point)

    def quantize_dynamic(
        self, ops: OpsBackend, values: Value, dims: tuple[int, ...], element: Element, tensor_scale: Value | None
    ) -> tuple[Value, Scales]:
        """Chooses qparams and quantizes. Returns the elements, and the qparams as the format stores them."""
        scales, scale_element = self.choose_qparams(ops, values, dims, element), self.scale_element
        elements = self.quantize(ops, values, scales, element)
        if scale_element is not None:
            scales = map_scales(lambda qparam: ops.convert_to_element(qparam, ops.copy(qparam), scale_element), scales)
        return elements, scales

    def dequantize_(self, elements: Value, scales: Scales) -> Value:
        """Returns the values for the result of `quantize`, which it may overwrite."""
        scale, _, tensor_scale = scales
        if scale is not None:
            elements *= scale if tensor_scale is None else tensor_scale * scale
        return elements

    def choose_static_qparams(self, ops: OpsBackend, low: Value, high: Value, element: Element) -> Scales:
        """Chooses qparams for an observed range, low <= 0 <= high. Only a format with an observer needs this."""
        raise NotImplementedError(f"{type(self).__name__} does not implement choose_static_qparams")

    def can_overflow(self, element: Element) -> bool:
        """Whether finite values can dequantize to a magnitude beyond their dtype's maximum."""
        return True

    @property
    def is_affine(self) -> bool:
        """Whether values follow the formula of `Scales`, which is that of ONNX's DequantizeLinear."""
        return type(self).dequantize_ is ScalingRule.dequantize_

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))


class NoScaling(ScalingRule):
    """Rounds values to the element type directly."""

    def choose_qparams(self, ops: OpsBackend, values: Value, dims: tuple[int, ...], element: Element) -> Scales:
        """Returns no qparams."""
        return Scales()

    def quantize(self, ops: OpsBackend, values: Value, scales: Scales, element: Element) -> Value:
        """Rounds, and preserves infinity if the element type encodes it. A scale from the caller is applied."""
        if scales.scale is not None:
            return super().quantize(ops, values, scales, element)
        return ops.convert_to_element(values, ops.copy_input(values), element, ops.stochastic)
