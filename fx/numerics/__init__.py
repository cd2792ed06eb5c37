"""Number formats: parsing them, quantizing tensors to them, and calibrating their static scales."""

from .approximations import APPROXIMATE_OPS, approximate, get_approximation, register_approximation
from .blocks import Axis, get_reduction_dims, normalize_axes
from .calibration import Calibration
from .decompositions import CAST_OVERRIDE, decompose_cast, fake_quantize_value, get_cast_override, get_static_scales
from .dtypes import FLOATS, Element, Float, Integer
from .encoding import Encoded, decode, encode
from .fake_quantize import cast, quantize
from .formats import Format, Role
from .ops import OpsBackend, Value
from .options import FormatOptions, make_unknown_name_error
from .packing import PackedSavedTensor, is_packable
from .parsing import FormatSpec, parse_format, register_format
from .quantizer import Quantizer, UncalibratedError
from .rotation import create_hadamard_matrix, remove_rotation, rotate_blocks
from .scaling import PowerOfTwoScaling, RangeScaling, Scales, ScalingRule, SymmetricScaling, map_scales
from .straight_through import StraightThroughEstimator

__all__ = [
    "APPROXIMATE_OPS",
    "CAST_OVERRIDE",
    "FLOATS",
    "Axis",
    "Calibration",
    "Element",
    "Encoded",
    "Float",
    "Format",
    "FormatOptions",
    "FormatSpec",
    "Integer",
    "OpsBackend",
    "PackedSavedTensor",
    "PowerOfTwoScaling",
    "Quantizer",
    "RangeScaling",
    "Role",
    "Scales",
    "ScalingRule",
    "StraightThroughEstimator",
    "SymmetricScaling",
    "UncalibratedError",
    "Value",
    "approximate",
    "cast",
    "create_hadamard_matrix",
    "decode",
    "decompose_cast",
    "encode",
    "fake_quantize_value",
    "get_approximation",
    "get_cast_override",
    "get_reduction_dims",
    "get_static_scales",
    "is_packable",
    "make_unknown_name_error",
    "map_scales",
    "normalize_axes",
    "parse_format",
    "quantize",
    "register_approximation",
    "register_format",
    "remove_rotation",
    "rotate_blocks",
]
