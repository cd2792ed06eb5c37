"""Calibrates a quantized model on sample data: smoothing, scale search, rounding and static activation ranges."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._torch_compat import tree_leaves, tree_map_only
from ..errors import TransformError
from ..functions import get_quantized_weights
from ..graph import join_path
from ..numerics import Format, map_scales
from ..passes.quantization import FakeQuantizePass, QuantizedWeight, cache_quantized_weights
from ..runtime import get_guarded_forward, get_pass_manager, unwrap_model
from ..utils import clean_path, is_distributed
from .batches import Batch, prepare_batches, zero_input_padding
from .float_model import broadcast_tensor, copy_parameters, create_float_model, shard_like
from .lora import MergedLayers
from .rounding import WeightRounder
from .sequential import SequentialRounding
from .smoothing import Fold, apply_verified_folds, compute_smoothing_scale, find_folds, scale_along_dim
from .weight_profile import WeightProfile

M = TypeVar("M", bound=nn.Module)
_FLOAT_PRESERVING_PASSES = ("aware_substitution", "fuse_parallel_linears", "fuse_linear_cross_entropy")
PROFILE_BATCH_COUNT = 8  # a per-channel RMS converges much sooner than a Hessian
# The power of the gradient in each state of torch's optimizers.
_GRADIENT_POWERS = {"exp_avg": 1, "momentum_buffer": 1, "grad_avg": 1, "exp_inf": 1}
_GRADIENT_POWERS |= {"exp_avg_sq": 2, "max_exp_avg_sq": 2, "square_avg": 2, "sum": 2}


def calibrate_model(
    model: M,
    batches: Iterable[Any],
    *,
    smooth: bool = True,
    optimizers: Iterable[torch.optim.Optimizer] = (),
    show_progress: bool = True,
) -> M:
    """Adjusts the weights and scales of a quantized model so that its outputs stay close to the float model's.

    Args:
        model: A model to which `apply_aware_substitution` has been applied. Its parameters are changed in place.
        batches: Calibration inputs. Each is a dict of keyword arguments, a tuple of positional ones, or a tensor.
            Under torch.distributed, every rank must call this, and the batches of all ranks are used.
        smooth: Whether to fold per-channel scales into the modules that produce the inputs of quantized weights.
        optimizers: Optimizers whose moment estimates are rescaled to match the smoothed parameters.
        show_progress: Whether to show a progress bar on a terminal.

    Returns:
        `model`.

    Raises:
        TransformError: If `model` is not quantized, has non-finite outputs, or fails after parameters have changed.
        ValueError: If `batches` is empty.
    """
    module = unwrap_model(model)
    passes = [graph_pass for graph_pass in get_pass_manager(module).passes if isinstance(graph_pass, FakeQuantizePass)]
    if not passes:
        raise TransformError("calibrate_model needs a quantized model: call apply_aware_substitution first")
    prepared = prepare_batches(_gather_batches(batches), module)
    modes = {submodule: submodule.training for submodule in module.modules()}
    calibrator = _Calibrator(module, passes, prepared)
    try:
        with torch.random.fork_rng([]), torch.no_grad(), torch.autocast(prepared[0].device.type, enabled=False):
            module.eval()
            calibrator.run(smooth, optimizers, show_progress)
    except BaseException as error:
        if not calibrator.has_changed_parameters:
            raise
        message = "calibration stopped after it had changed some parameters: reload the model's weights"
        if isinstance(error, Exception):
            raise TransformError(f"{message}. The cause was {error!r}") from error
        raise type(error)(message) from error
    finally:
        for submodule, training in modes.items():
            submodule.training = training
    return model


def _gather_batches(batches: Iterable[Any]) -> Iterable[Any]:
    if not is_distributed() or isinstance(batches, Mapping | Tensor):
        return batches
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, tree_map_only(Tensor, Tensor.cpu, list(batches)))
    return [batch for rank_batches in gathered for batch in rank_batches]


def _has_coarse_input(weight: QuantizedWeight) -> bool:
    """Returns whether the input's format, with at most 4 bits or one static scale, causes much of the site's error."""
    fmt = weight.input_quantizer.fmt if weight.input_quantizer else Format()
    return fmt.element is not None and (fmt.element.bits <= 4 or (fmt.is_static and not fmt.tensor_scale))


def _compute_outputs(model: nn.Module, batch: Batch) -> list[Tensor]:
    outputs = tree_leaves(batch.call_model(model))
    return [
        batch.zero_padding(output.float())
        for output in outputs
        if torch.is_tensor(output) and output.is_floating_point()
    ]


class _Calibrator:
    """The steps of one `calibrate_model` call."""

    def __init__(self, model: nn.Module, passes: Sequence[FakeQuantizePass], batches: Sequence[Batch]) -> None:
        self.model, self.passes, self.batches = model, passes, batches
        self.has_changed_parameters = False

    def run(self, smooth: bool, optimizers: Iterable[torch.optim.Optimizer], show_progress: bool) -> None:
        for graph_pass in self.passes:
            graph_pass.enabled = True
        self.batches[0].capture_model(self.model)
        sites = self._get_sites_by_parameter()
        float_model = create_float_model(self.model)
        merged_layers = MergedLayers(float_model)
        notes = {name: reason for name, weights in sites.items() if (reason := self._get_fallback_reason(weights))}
        weights = {name: group[0] for name, group in sites.items() if name not in notes}
        # The parent of the experts is the last module whose input has the layout of the attention mask.
        expert_names = [name for name, weight in weights.items() if weight.kind == "experts"]
        for path in {name.rpartition("experts.")[0].rpartition(".")[0] for name in expert_names} - {""}:
            float_model.get_submodule(path).register_forward_pre_hook(zero_input_padding)
        profile = WeightProfile(float_model, list(weights), self.batches[:PROFILE_BATCH_COUNT])
        if invalid := [name for name, squares in profile.input_mean_squares.items() if not squares.isfinite().all()]:
            raise TransformError(f"the calibration batches give non-finite inputs to `{invalid[0]}`")

        self.has_changed_parameters = True
        fold_scales = self._apply_smoothing(float_model, weights, profile, merged_layers) if smooth and weights else {}
        updates = [update for fold, scale in fold_scales.items() for update in fold.iter_updates(scale)]
        updates += merged_layers.rescale_adapters(updates)
        changed_names = {*weights, *(name for name, *_ in updates)}
        merged_layers.write_base_parameters(changed_names)  # scales that layers share are computed from the model
        for weight in (weight for group in sites.values() for weight in group):
            weight.quantizer.stored_scales = None
        rounders = {name: WeightRounder(weight, float_model.get_parameter(name)) for name, weight in weights.items()}
        rounding = SequentialRounding(float_model, weights, rounders, profile.residual_sources)
        rounding.run(self.batches, profile.order, show_progress)
        notes |= rounding.fallback_reasons

        for name, group in sites.items():
            for weight in (weight for weight in group if weight.axes is not None):
                rounder = rounders.get(name) or WeightRounder(weight, float_model.get_parameter(name))
                if rounder.search_remaining_scales():
                    notes.setdefault(name, "no calibration batch reaches it as a plain matmul or convolution")
                if weight.format.is_scaled:
                    weight.quantizer.stored_scales = map_scales(broadcast_tensor, rounder.scales)
        changed_names |= merged_layers.write_base_parameters(changed_names)
        merged_layers.unmerge_layers()
        copy_parameters(float_model, self.model, changed_names)
        path = forward.path if (forward := get_guarded_forward(self.model)) else ""
        for graph_pass in self.passes:
            graph_pass.calibrated_parameters.names |= {clean_path(join_path(path, name)) for name in changed_names}
            graph_pass.calibrated_parameters.read_values(self.model, path)
        for optimizer in optimizers:
            for name, dim, factors, _ in updates:
                _rescale_optimizer_state(optimizer, self.model.get_parameter(name), dim, factors)
        self._observe_static_ranges()
        self._record_results(sites, notes, fold_scales)

    def _get_sites_by_parameter(self) -> dict[str, list[QuantizedWeight]]:
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        sites: dict[str, list[QuantizedWeight]] = {}
        for weight in get_quantized_weights(self.model):
            sites.setdefault(names[weight.parameter], []).append(weight)
        return dict(sorted(sites.items()))

    def _get_fallback_reason(self, sites: Sequence[QuantizedWeight]) -> str | None:
        """Returns why the values of the parameter that these sites share must not change."""
        first = sites[0]
        if any(weight.axes is None for weight in sites):
            return "its op reads a tensor that is computed from it"
        if any((weight.format, weight.axes) != (first.format, first.axes) for weight in sites):
            return "several ops read it in different formats"
        owners = [
            module for module in self.model.modules() for own in module.parameters(False) if own is first.parameter
        ]
        return "it is tied to another module's weight" if len(owners) > 1 else None

    def _apply_smoothing(
        self,
        float_model: nn.Module,
        weights: Mapping[str, QuantizedWeight],
        profile: WeightProfile,
        merged_layers: MergedLayers,
    ) -> dict[Fold, Tensor]:
        """Applies the folds to `float_model`, and returns the scale of each."""
        if not all(
            graph_pass.name in _FLOAT_PRESERVING_PASSES or not graph_pass.is_active(False)
            for graph_pass in get_pass_manager(self.model).passes
        ):
            return {}  # the folds would be checked against ops that the model doesn't run
        batch, scales = self.batches[0], {}
        for fold in filter(merged_layers.supports_fold, find_folds(float_model, batch)):
            if consumers := [weights[name] for name in fold.consumers if name in profile.input_mean_squares]:
                exponent = 0.5 if any(map(_has_coarse_input, consumers)) else 0.25
                scale = compute_smoothing_scale(fold, float_model, profile.input_mean_squares, exponent)
                scales[fold] = broadcast_tensor(scale)
        expected = _compute_outputs(float_model, batch)
        epsilon = max(torch.finfo(weight.parameter.dtype).eps for weight in weights.values())

        def is_output_unchanged() -> bool:
            pairs = zip(_compute_outputs(float_model, batch), expected, strict=True)
            tolerance = max(1e-3, 8 * epsilon)
            return all(
                (new - old).nan_to_num().norm() <= tolerance * old.nan_to_num(0, 0, 0).norm() for new, old in pairs
            )

        return {fold: scales[fold] for fold in apply_verified_folds(float_model, scales, is_output_unchanged)}

    def _observe_static_ranges(self) -> None:
        """Replaces the range of every static activation scale with that of the calibration batches."""
        calibrations = [graph_pass.calibration for graph_pass in self.passes if graph_pass.rules.has_static_scales]
        quantizers = [quantizer for calibration in calibrations for quantizer in calibration.values()]
        for quantizer in quantizers:
            quantizer.min_max = quantizer.pending_min_max = None
        try:
            with cache_quantized_weights():
                for batch in self.batches if calibrations else ():
                    for quantizer in quantizers:
                        quantizer.observation_filter = batch.zero_padding
                    batch.call_model(self.model)
        finally:
            for quantizer in quantizers:
                quantizer.observation_filter = None
        for calibration in calibrations:
            calibration.commit()

    def _record_results(
        self,
        sites: Mapping[str, Sequence[QuantizedWeight]],
        notes: Mapping[str, str],
        folds: Iterable[Fold],
    ) -> None:
        producers = {name: fold.path for fold in folds for name in fold.consumers}
        details = {}
        for name, group in sites.items():
            method = f"scale search only, because {notes[name]}" if name in notes else "calibrated"
            for weight in group:
                details[weight.site] = method if weight.axes else f"not calibrated, because {notes[name]}"
                details[weight.site] += f", smoothed into {producers[name]}" if name in producers else ""
        for graph_pass in self.passes:
            graph_pass.calibration_details = details


def _rescale_optimizer_state(optimizer: torch.optim.Optimizer, parameter: Tensor, dim: int, factors: Tensor) -> None:
    """Divides the gradient moments of a parameter that was multiplied by `factors`, as its gradient now is."""
    for key, state in optimizer.state.get(parameter, {}).items():
        if key in _GRADIENT_POWERS and isinstance(state, Tensor) and state.shape == parameter.shape:
            ones = torch.ones(parameter.shape, dtype=state.dtype, device=state.device)
            state.mul_(shard_like(scale_along_dim(ones, dim, factors ** -_GRADIENT_POWERS[key]), state))
