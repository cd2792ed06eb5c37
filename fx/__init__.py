"""FX graph transforms for unedited PyTorch models. Importing this package doesn't import Composer."""

from typing import TYPE_CHECKING, Any

from . import export
from .driver import TrainingDriver
from .errors import NoMatchError, TransformError
from .functions import (
    apply_aware_substitution,
    apply_pass,
    apply_stochastic_residual,
    calibrations,
    fuse_parallel_linears,
    replace_op,
)
from .inspection import block_graphs, count_op_instances
from .numerics import (
    Calibration,
    Encoded,
    Float,
    Format,
    FormatOptions,
    Integer,
    OpsBackend,
    Quantizer,
    Scales,
    ScalingRule,
    UncalibratedError,
    cast,
    decode,
    encode,
    parse_format,
    quantize,
    register_approximation,
    register_format,
)
from .passes import (
    GraphPass,
    PassConfig,
    PassContext,
    Report,
    Site,
    TrainingHooks,
    TrainingLoop,
    TrainingProgress,
    time_field,
    training_field,
)
from .passes.quantization import DMXAwareTransformer
from .runtime.api import capture, report, restore
from .savings import Savings, estimate_savings
from .tracing.tracer import DmxHFTracer
from .utils import (
    ActivityContext,
    ActivityContextDuplicateException,
    ActivityContextMaxDepthException,
    DynamoDisable,
    DynamoSkip,
    ModuleRef,
    MyFakeTensor,
    collective_device,
    distributed_isend_obj,
    distributed_recv_obj,
    distributed_send_obj,
    dynamo_disable,
    dynamo_skip,
    fake_tensor,
    fake_tensor_like,
    fake_tensors,
    has_fake_tensor,
    is_fake_tensor,
    is_submodule_of,
    is_submodule_or_same,
    real_tensors,
)

if TYPE_CHECKING:
    from .export import (
        Dispatcher,
        DynamoInterpreter,
        ExportError,
        ExportOptions,
        FunctionOptions,
        GraphBuilder,
        export_onnx,
        export_pretrained,
        load_pretrained,
    )


def __getattr__(name: str) -> Any:
    if name in export.__all__:  # loaded at first use, as most need the `export` extra
        return getattr(export, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "ActivityContext",
    "ActivityContextDuplicateException",
    "ActivityContextMaxDepthException",
    "Calibration",
    "DMXAwareTransformer",
    "Dispatcher",
    "DmxHFTracer",
    "DynamoDisable",
    "DynamoInterpreter",
    "DynamoSkip",
    "Encoded",
    "ExportError",
    "ExportOptions",
    "Float",
    "Format",
    "FormatOptions",
    "FunctionOptions",
    "GraphBuilder",
    "GraphPass",
    "Integer",
    "ModuleRef",
    "MyFakeTensor",
    "NoMatchError",
    "OpsBackend",
    "PassConfig",
    "PassContext",
    "Quantizer",
    "Report",
    "Savings",
    "Scales",
    "ScalingRule",
    "Site",
    "TrainingDriver",
    "TrainingHooks",
    "TrainingLoop",
    "TrainingProgress",
    "TransformError",
    "UncalibratedError",
    "apply_aware_substitution",
    "apply_pass",
    "apply_stochastic_residual",
    "block_graphs",
    "calibrations",
    "capture",
    "cast",
    "collective_device",
    "count_op_instances",
    "decode",
    "distributed_isend_obj",
    "distributed_recv_obj",
    "distributed_send_obj",
    "dynamo_disable",
    "dynamo_skip",
    "encode",
    "estimate_savings",
    "export_onnx",
    "export_pretrained",
    "fake_tensor",
    "fake_tensor_like",
    "fake_tensors",
    "fuse_parallel_linears",
    "has_fake_tensor",
    "is_fake_tensor",
    "is_submodule_of",
    "is_submodule_or_same",
    "load_pretrained",
    "parse_format",
    "quantize",
    "real_tensors",
    "register_approximation",
    "register_format",
    "replace_op",
    "report",
    "restore",
    "time_field",
    "training_field",
]
