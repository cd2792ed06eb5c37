"""Builds each variant of a recipe's model, and measures it against the float model."""

import copy
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from composer.models import ComposerModel
from composer.utils import get_device, reproducibility
from torch import Tensor
from torch.nn import functional
from torchmetrics import Metric
from torchmetrics.classification import MulticlassF1Score
from tqdm import tqdm

from ... import fx
from ...configs import Recipe
from ...configs.errors import RecipeError, wrap_config_errors
from ...configs.trainer import is_calibration_only
from ...fx.calibration import sample_batches
from ...fx.numerics import PowerOfTwoScaling
from ...fx.passes import is_training_field, normalize_time
from ...fx.passes.quantization import FakeQuantizeConfig, QuantizedWeight
from ..training import (
    IGNORE_INDEX,
    TrainedModel,
    build_dataloaders,
    compute_logits,
    create_task,
    get_labels,
    get_module_inputs,
    get_quantization_options,
    load_float_weights,
    unwrap_module,
)
from .results import EvaluationResult
from .runtimes import load_export

DEFAULT_CALIBRATION_BATCH_COUNT = 16
FLOAT_DETAIL = "fp32"


class ModelComparison:
    """Evaluates variants of one model on the same held-out batches, in float32 arithmetic.

    Args:
        recipe: The recipe that names the model, the data and the number formats.
        trained: The result of training `recipe`, or None.
        batch_count: The number of held-out batches. By default `trainer.eval_subset_num_batches`.

    Attributes:
        float_source: Which weights the float model has, as a phrase.
        sample_count: The number of held-out samples that are evaluated.

    Raises:
        RecipeError: If the model or data can't be loaded, or the data's classes differ from the trained model's.
    """

    def __init__(self, recipe: Recipe, trained: TrainedModel | None, batch_count: int | None = None) -> None:
        self.recipe, self.trained, self.task = recipe, trained, create_task(recipe)
        self.splits = self.task.load_datasets()
        if trained and trained.classes != self.splits.class_names:
            raise RecipeError(f"data.path: has the classes {self.splits.class_names}, not {trained.classes}")
        self.device = get_device(recipe.trainer.get("device"))
        reproducibility.seed_all(recipe.seed)  # the weights that training starts from
        self.float_model = self.task.build_model(self.splits.class_names).eval()
        self.task.finalize_datasets(self.splits, self.float_model)
        self.float_source = load_float_weights(self.float_model, recipe, trained)
        self.device.module_to_device(self.float_model)
        train_spec, evaluator = build_dataloaders(self.splits, recipe)
        self.train_loader, self.eval_loader = train_spec.dataloader, evaluator.dataloader.dataloader
        eval_loader: Any = self.eval_loader
        batch_count = int(batch_count or recipe.trainer.get("eval_subset_num_batches", -1))
        self.batch_count: int = min(batch_count, len(eval_loader)) if batch_count > 0 else len(eval_loader)
        self.sample_count = min(self.batch_count * eval_loader.batch_size, len(self.splits.validation))

    def evaluate_variants(
        self, formats: Sequence[str] | None, calibration_batch_count: int | None, export_paths: Sequence[Path]
    ) -> list[EvaluationResult]:
        """Returns the results of the float model, each format, the trained model and each export.

        Args:
            formats: Each is `WEIGHTS` or `WEIGHTS/ACTIVATIONS`. None for the recipe's formats.
            calibration_batch_count: The training batches to calibrate on, 0 to omit it, or None for the recipe's.
            export_paths: The exported files and directories.

        Raises:
            RecipeError: If a format is invalid, or an export fails to load or run.
        """
        recipe_options = get_quantization_options(self.recipe)
        option_sets = [_build_options(recipe_options or {}, name) for name in formats or ()]
        if not formats and recipe_options is not None:
            option_sets = [_build_options(recipe_options, None)]
        uses_recipe_settings = not formats and calibration_batch_count is None
        is_already_calibrated = uses_recipe_settings and self._ends_with_calibration(recipe_options or {})
        if calibration_batch_count is None:
            calibration_batch_count = (recipe_options or {}).get("calibration_batches")
            calibration_batch_count = calibration_batch_count or DEFAULT_CALIBRATION_BATCH_COUNT

        results = [self._evaluate_majority_class()] if self.splits.class_names else []
        results.append(self._evaluate_model("float", FLOAT_DETAIL, self.float_model))
        for options in option_sets:
            model = fx.apply_aware_substitution(copy.deepcopy(self.float_model), **options)
            results.append(self._evaluate_model("rounded to nearest", _format_options(options), model))
            if calibration_batch_count and not is_already_calibrated:
                batches = sample_batches(self.train_loader, calibration_batch_count, self.recipe.seed)
                fx.calibrate_model(model, [(batch,) for batch in batches])
                results.append(self._evaluate_model("calibrated", _format_options(options), model))
        if self.trained:
            model = self.device.module_to_device(self.trained.model)
            detail = _format_options(recipe_options or {}) if self.trained.is_quantized else FLOAT_DETAIL
            result = self._evaluate_model("as trained", detail, model)
            if is_already_calibrated:
                results.append(dataclasses.replace(result, variant="calibrated"))
            results.append(result)
        return results + [self._evaluate_export(path) for path in export_paths]

    def _ends_with_calibration(self, options: dict[str, Any]) -> bool:
        """Returns whether calibration in the formats of `options` was the run's last change to the model."""
        if not (self.trained and self.trained.is_quantized and options.get("calibration_batches")):
            return False
        starts_at_end = normalize_time("start", options.get("start", 0)) == normalize_time("start", 1)
        return not options.get("select_formats") and (starts_at_end or is_calibration_only(self.recipe.trainer))

    def _iter_batches(self, description: str) -> Iterator[Any]:
        batches = itertools.islice(self.eval_loader, self.batch_count)
        return iter(tqdm(batches, description, self.batch_count, leave=False, disable=None))

    def _run_model(self, model: ComposerModel, batch: Any) -> Tensor:
        return compute_logits(unwrap_module(model), get_module_inputs(model, self.device.batch_to_device(batch)))

    def _evaluate_model(self, variant: str, detail: str, model: ComposerModel) -> EvaluationResult:
        with fx.cache_quantized_weights():
            metrics = self._compute_metrics(variant, functools.partial(self._run_model, model), model)
        return EvaluationResult(variant, detail, metrics, _estimate_size(model, detail != FLOAT_DETAIL))

    def _evaluate_export(self, path: Path) -> EvaluationResult:
        export = load_export(path, self.task.auto_class_name, self.recipe.data.max_length)

        def run_export(batch: Any) -> Tensor:
            with wrap_config_errors(f"{path}: {export.runtime} can't run it on this data", Exception):
                return export.compute_logits(get_module_inputs(self.float_model, batch))

        return EvaluationResult(
            str(path), export.runtime, self._compute_metrics(str(path), run_export), export.size_bytes
        )

    def _build_metrics(self) -> dict[str, Metric]:
        metrics = self.task.build_metrics(self.splits.class_names)
        if self.splits.class_names:
            metrics["macro_f1"] = MulticlassF1Score(len(self.splits.class_names), average="macro")
        return metrics

    @torch.no_grad()
    def _compute_metrics(
        self, variant: str, run_batch: Callable[[Any], Tensor], model: ComposerModel | None = None
    ) -> dict[str, float]:
        """The float model runs again for each variant, since the logits of all batches may not fit in memory."""
        metrics = {name: self.device.module_to_device(metric) for name, metric in self._build_metrics().items()}
        divergence_sum, target_count = 0.0, 0
        for batch in self._iter_batches(variant):
            logits = run_batch(batch)
            float_logits = logits if model is self.float_model else self._run_model(self.float_model, batch)
            if logits.shape != float_logits.shape:
                raise RecipeError(f"{variant}: its logits have shape {logits.shape}, not {float_logits.shape}")
            labels = get_labels(batch).to(float_logits.device)
            float_logits, targets = self.task.align_targets(float_logits, labels)
            is_target = targets != IGNORE_INDEX
            logits = self.task.align_targets(logits.to(float_logits), labels)[0][is_target]
            for metric in metrics.values():
                metric.update(logits, targets[is_target])
            expected = float_logits[is_target].log_softmax(-1)
            divergence = functional.kl_div(logits.log_softmax(-1), expected, reduction="sum", log_target=True)
            divergence_sum += divergence.item()
            target_count += len(logits)
        values = {name: float(metric.compute()) for name, metric in metrics.items()}
        return values | {"kl_divergence": max(divergence_sum / target_count, 0.0)}

    def _evaluate_majority_class(self) -> EvaluationResult:
        """Predicts the most frequent class of the training data for every sample."""
        class_names, table = self.splits.class_names or [], getattr(self.splits.train, "table", self.splits.train)
        ((majority_name, _),) = Counter(table["label"]).most_common(1)
        metrics = {name: metric for name, metric in self._build_metrics().items() if name != "loss"}
        for labels in map(get_labels, self._iter_batches("majority class")):
            for metric in metrics.values():
                metric.update(torch.full_like(labels, class_names.index(majority_name)), labels)
        values = {name: float(metric.compute()) for name, metric in metrics.items()}
        return EvaluationResult("majority class", majority_name, values)


def _build_options(recipe_options: dict[str, Any], formats: str | None) -> dict[str, Any]:
    """Returns the arguments of `apply_aware_substitution`: the recipe's, with `formats` instead of its own."""
    training_names = {field.name for field in dataclasses.fields(FakeQuantizeConfig) if is_training_field(field)}
    options = {name: value for name, value in recipe_options.items() if name not in training_names}
    if formats is not None:
        weights, _, activations = formats.partition("/")
        options.pop("target", None)  # it would refuse the formats of other runtimes
        options |= {"weights": weights, "activations": activations or None}
        with wrap_config_errors("--formats"):
            FakeQuantizeConfig(**options)
    return options


def _format_options(options: dict[str, Any]) -> str:
    specs = [options.get("weights") or "fp32", options.get("activations")]
    names = "/".join(spec.get("format", "custom") if isinstance(spec, dict) else spec for spec in specs if spec)
    return f"{names} with rules" if options.get("rules") else names


def _estimate_size(model: ComposerModel, is_quantized: bool) -> int:
    """Returns the bytes of the parameters, counting a quantized one as its codes and qparams."""
    bit_counts = {parameter: parameter.numel() * parameter.element_size() * 8 for parameter in model.parameters()}
    embedding_weights = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    weights = fx.get_quantized_weights(model) if is_quantized else []
    # A quantized head that is tied to a float embedding still needs the float values.
    float_weights = embedding_weights - {weight.parameter for weight in weights if weight.kind == "embedding"}
    for weight in weights:
        if weight.axes is not None and weight.parameter not in float_weights:
            bit_counts[weight.parameter] = _count_bits(weight)
    return sum(bit_counts.values()) // 8


def _count_bits(weight: QuantizedWeight) -> int:
    """A scale without a declared type counts as 16 bits, as checkpoints for serving store it, or 8 if an exponent."""
    assert weight.axes is not None
    tensor, fmt = weight.parameter.detach(), weight.format
    scales = weight.quantizer.encode(tensor.reshape(weight.axes.shape or tensor.shape), weight.axes.dims).scales
    scale_element = fmt.scaling_rule.scale_element if fmt.is_scaled else None
    scale_bits = scale_element.bits if scale_element else 8 if isinstance(fmt.scaling_rule, PowerOfTwoScaling) else 16
    assert fmt.element is not None
    return tensor.numel() * fmt.element.bits + scale_bits * sum(item.numel() for item in scales if item is not None)
