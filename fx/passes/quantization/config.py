"""The options of quantization-aware training."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ...numerics import FormatSpec
from ..config import PassConfig, time_field, training_field
from .distillation import Distillation, Teacher
from .format_budget import parse_format_budget
from .rules import Rules, RuleSpecs


@dataclass(frozen=True)
class FakeQuantizeConfig(PassConfig):
    """Rounds the tensors around a model's ops to number formats, in training and in evaluation.

    `start`, `calibration_batches`, `select_formats`, `freeze` and `distill` need a training loop. `PassConfig` has the
    common arguments.

    Args:
        weights: The format of the weights of linears and convolutions, except output heads and routers.
        activations: The format of their inputs.
        rules: Mappings that select ops by `modules` and `ops`, and set `input`, `weight`, `bias`, `output`,
            `approximation` or `value_axis`. A later rule overrides what it sets.
        target: The runtime that will serve the model: "vllm", "llama.cpp", "onnxruntime" or "transformers"; or vLLM on
            one GPU, as "vllm:a100", "vllm:h100" or "vllm:b200". It provides the format options that are omitted, and
            a setting that it can't serve is an error.
        start: Quantization is disabled until this time: a fraction of training, or a time such as "100ba".
        calibration_batches: The number of training batches, over all ranks, on which `calibrate_model` runs at `start`.
        select_formats: A mapping of `formats` and `average_bits`. At `start`, the function of that name chooses between
            `weights` and `formats` for each layer, on the calibration batches.
        freeze: Static scales are constant from this time on.
        distill: A frozen teacher (a model, a checkpoint file, a transformers name or directory, or "self" for the
            float model at `start`), or a mapping of `teacher`, `weight` and `temperature`. It applies from `start` on.
        record_errors: Whether to add each site's quantization error to `fx.report`.
    """

    weights: FormatSpec = None
    activations: FormatSpec = None
    rules: RuleSpecs = None
    _: KW_ONLY
    target: str | None = None
    start: float | str = time_field(0)
    calibration_batches: int = training_field(0)
    select_formats: Mapping[str, Any] | None = training_field(None)
    freeze: float | str | None = time_field()
    distill: Teacher | Mapping[str, Any] | None = training_field(None)  # noqa: RUF009
    record_errors: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.calibration_batches) is not int or self.calibration_batches < 0:
            raise ValueError(f"calibration_batches must be a whole number from 0, not {self.calibration_batches!r}")
        # The constructors validate their arguments.
        rules = Rules(self.weights, self.activations, self.rules, self.target)
        if self.select_formats is not None:
            parse_format_budget(self.select_formats, rules)
            if not self.calibration_batches:
                raise ValueError("select_formats needs calibration_batches, on which it measures each layer")
        if self.distill is not None:
            Distillation(self.distill)
