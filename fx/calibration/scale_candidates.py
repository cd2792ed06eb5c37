"""The qparams among which calibration chooses for each block of a weight."""

from dataclasses import replace

from torch import Tensor

from ..numerics import Format, Integer, PowerOfTwoScaling, Scales, SymmetricScaling, encode


def _get_range_factors(fmt: Format) -> tuple[float, ...]:
    """Returns the multiples of a block's range to try. The first wins a tie."""
    if isinstance(fmt.scaling_rule, PowerOfTwoScaling):
        return (1, 0.5, 2)
    if not isinstance(fmt.element, Integer):
        return (1, 0.95, 0.9, 0.85, 1.06, 1.13, 1.25, 1.37, 1.44, 1.5)
    if fmt.block_size is None:
        return (1, 1.07, 1.03, 0.97, 0.94, 0.9, 0.86, 0.8, 0.7, 0.6, 0.5)
    return (1, 1.1, 1.07, 1.045, 1.02, 0.98, 0.96, 0.94, 0.91, 0.88, 0.85, 0.8)


def _gains_from_negative_scales(fmt: Format, input_format: Format | None) -> bool:
    """Returns whether a negative scale can give a block's largest value the extra code, such as -8 in int4.

    Kernels for symmetric integer inputs may read scales as unsigned (vLLM issue 48905), so those layers get none.
    """
    element = fmt.element
    has_extra_code = isinstance(element, Integer) and element.bits <= 4 and -element.lowest > element.largest
    has_integer_input = (
        input_format is not None and isinstance(input_format.element, Integer) and input_format.symmetric
    )
    is_grouped = type(fmt.scaling_rule) is SymmetricScaling and fmt.block_size is not None
    return has_extra_code and is_grouped and not has_integer_input


class ScaleCandidates:
    """The candidates for a weight in the scaled format `fmt`, whose op reads an input in `input_format`."""

    def __init__(self, fmt: Format, input_format: Format | None) -> None:
        self._format = replace(fmt, sparsity=None)
        self._has_negative_scales = _gains_from_negative_scales(fmt, input_format)

    def create_scales(self, values: Tensor, dims: tuple[int, ...], tensor_scale: Tensor | None) -> list[Scales]:
        """Returns sets of qparams for `values`, as `encode` lays them out. All are relative to `tensor_scale`."""
        shared = Scales(tensor_scale=tensor_scale)
        factors = _get_range_factors(self._format)
        candidates = [encode(values * factor, self._format, dims, scales=shared).scales for factor in factors]
        if self._has_negative_scales:
            candidates += [Scales(-scales.scale) for scales in candidates if scales.scale is not None]
        return candidates
