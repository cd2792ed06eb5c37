"""The pass that fake-quantizes the tensors around a model's ops."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...adapters import get_wrapped_child_name, is_adapter, is_builtin_leaf, is_sharded
from ...errors import TransformError
from ...graph import join_path
from ...numerics import parse_format
from ...tracing import SANDBOX
from ...utils import clean_path, strip_saved_module_segments
from ..base import GraphPass
from ..context import PassContext
from ..hooks import Metrics, TrainingHooks, TrainingLoop
from ..lm_head import find_head_paths
from ..report import Site
from ..schedule import is_zero_time
from .caching import cache_next_call, unwrap_generate_methods, wrap_generate_methods
from .config import FakeQuantizeConfig
from .coverage import record_weight_coverage
from .distillation import Distillation
from .eager_fallback import EagerFakeQuantizeMode
from .finalize import optimize_fake_quantize_nodes
from .format_budget import parse_format_budget
from .frozen_parameters import CalibratedParameters
from .lora import (
    apply_parameter_overrides,
    check_adapter_layer,
    is_base_layer_quantized,
    remove_merged_forwards,
    update_merged_forward,
)
from .rules import Rules
from .state import QuantizationState, QuantizedWeight
from .substitution import GraphQuantizer
from .target_layers import apply_target_constraints

_ROLES = ("input", "input2", "weight", "bias", "output", "output2")


class FakeQuantizePass(GraphPass[FakeQuantizeConfig], TrainingHooks):
    """Inserts fake quantization. `FakeQuantizeConfig` documents the options."""

    name = "aware_substitution"
    run_after = ("*",)
    match_description = "op to quantize"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.rules = Rules(self.config.weights, self.config.activations, self.config.rules, self.config.target)
        self.distillation: Distillation | None = None
        self.state = QuantizationState(self, self.rules)
        self.calibration = self.state.calibration
        self.enabled = True
        self.has_started = False  # whether a training loop has reached `start`
        self.start_listeners: list[Callable[[], None]] = []  # called then, while the weights are still the float ones
        self.calibrated_parameters = CalibratedParameters()
        self.calibration_details: dict[str, str] = {}  # by site, what `calibrate_model` did
        self._clear_graphs: Callable[[], None] | None = None
        self.follows_optimizer = True  # False if the training loop commits the static scales itself

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the model doesn't include the teacher.
        loop_state = {"distillation": None, "start_listeners": [], "_clear_graphs": None}
        return vars(self) | loop_state | {"config": replace(self.config, distill=None)}

    def get_settings(self) -> dict[str, Any]:
        """Returns the settings as plain values."""
        return {**super().get_settings(), **self.rules.to_spec()}

    def get_training_settings(self) -> dict[str, Any]:
        """Returns the settings without the teacher, which `load_state_dict` compares by its weights."""
        settings = super().get_training_settings()
        if self.config.distill is not None:
            distillation = Distillation(self.config.distill)
            settings["distill"] = {"weight": distillation.weight, "temperature": distillation.temperature}
        return settings

    def is_active(self, training: bool) -> bool:
        """Returns whether quantization has started."""
        return self.enabled

    def get_quantized_weights(self, model: nn.Module, path: str = "") -> list[QuantizedWeight]:
        """Returns the weights that this pass quantizes in the captured `model`, which is the module at `path`."""
        return self.state.get_quantized_weights(model, path)

    def attach(self, model: nn.Module) -> None:
        """Makes `generate` cache the quantized weights."""
        wrap_generate_methods(model)
        self.calibration.record_errors(self.config.record_errors)

    def detach(self, model: nn.Module) -> None:
        """Reverts `attach`, and removes the optimizer hooks."""
        unwrap_generate_methods(model)
        remove_merged_forwards(model)
        self.state.optimizer_hook.detach_model()

    def prepare_adapter(self, layer: nn.Module, path: str) -> None:
        """Makes a LoRA layer quantize the sum of its weight and its adapters."""
        update_merged_forward(self.state, layer, path)

    def quantizes_base_layer(self, layer: nn.Module, path: str) -> bool:
        """Returns whether a format is set for the layer that the PEFT layer `layer` adapts."""
        return is_base_layer_quantized(self.state, layer, path)

    def add_path_prefix(self, prefix: str) -> None:
        """Also renames the quantizers, so that they keep their scales."""
        super().add_path_prefix(prefix)
        self.state.add_path_prefix(prefix)
        self.calibrated_parameters.add_path_prefix(prefix)
        self.calibration_details = {join_path(prefix, site): text for site, text in self.calibration_details.items()}

    def attach_optimizer_hook(self, model: nn.Module) -> None:
        """Commits the static scales after each step of an optimizer that trains `model`."""
        if self.rules.has_static_scales and self.follows_optimizer:
            self.state.optimizer_hook.attach_model(model)

    def analyze_model(self, dry_run: Any) -> None:
        """Finds the output heads, the routers, and every weight that reaches a product op."""
        model, path, state = dry_run.origin.ref.module, dry_run.origin.path, self.state
        self._record_heads(model, path)
        state.is_sharded = state.is_sharded or any(map(is_sharded, model.modules()))
        if dry_run.origin.is_root or not state.optimizer_hook.is_attached:
            self.attach_optimizer_hook(model)
        if self.rules.is_empty:
            return
        coverage = record_weight_coverage(dry_run)
        for module_path in sorted(coverage.unchecked_paths):
            reason = "not checked for weights that stay in float: it fails under a dispatch mode"
            state.eager_sites[module_path] = Site(self.name, f"{module_path}:coverage", module_path, False, reason)
        state.routers |= coverage.router_detector.routers
        apply_target_constraints(state, model, path)
        for name, module in model.named_modules(prefix=path):
            if is_adapter(module):  # only now are the heads and routers known
                update_merged_forward(state, module, clean_path(name))
                check_adapter_layer(state, module, clean_path(name))
        state.canonical_names |= coverage.canonical_names
        state.dispatched_uses |= coverage.uses
        if state.is_sharded and model.training:
            dtypes = state.source_dtypes | coverage.dtypes
            state.set_source_dtypes({name: dtype for name, dtype in dtypes.items() if dtype.itemsize < 4})
        state.eager_weights |= coverage.find_direct_readers()
        for module_path in coverage.find_unreached_linears():
            state.record_unreached_linear(module_path)
        for matmul in coverage.eager_matmuls:
            state.create_eager_modules(matmul, model.training)

    def _record_heads(self, model: nn.Module, path: str) -> None:
        for head in find_head_paths(model):
            self.state.heads.add(clean_path(join_path(path, head)))
            if get_wrapped_child_name(model.get_submodule(head)) == "original_module":
                self.state.copied_heads.add(clean_path(join_path(path, head)))

    def run(self, context: PassContext) -> None:
        """Inserts the `FakeQuantize` modules of one graph."""
        if context.trace is None:
            self._record_heads(context.root, context.path)
            apply_target_constraints(self.state, context.root, context.path)
        GraphQuantizer(context, self.state).rewrite_graph()

    def finalize_graph(self, context: PassContext) -> None:
        """Optimizes the `FakeQuantize` nodes for the final graph."""
        apply_parameter_overrides(context)
        optimize_fake_quantize_nodes(context, pack_integers=self.state.is_sharded)

    def should_intercept(self, module: nn.Module, path: str) -> bool:
        """Returns whether `module` may read weights outside a graph."""
        return not self.rules.is_empty and not is_builtin_leaf(module)

    def intercept_call(self, module: nn.Module, path: str) -> AbstractContextManager[Any]:
        """Returns the mode that quantizes the matmuls of the untraced `module`."""
        weight_names = self.state.eager_weights.get(path)
        if not weight_names or SANDBOX.is_active():
            return nullcontext()
        return EagerFakeQuantizeMode(self.state, path, module, weight_names)

    def get_intercepted_sites(self) -> Iterable[Site]:
        """Returns the sites of untraced modules, and one skipped site per weight that no other site accounts for."""
        return [*self.state.eager_sites.values(), *self.state.get_float_weight_sites()]

    def describe_unmatched_options(self, paths: list[str]) -> list[str]:
        """Returns an error message for every pattern and rule that matches nothing."""
        return self.selection.describe_unmatched_patterns(paths) + self.rules.describe_unmatched_rules(
            paths, self.selection.scope
        )

    def describe_site(self, site: Site) -> Site:
        """Adds the missing static ranges and the largest recorded error to `site`."""
        target = self.rules.target
        if (
            target
            and site.detail == "no format is set"
            and (reason := self.rules.float_reasons.get(site.name.rpartition(":")[0]))
        ):
            return replace(site, detail=f"stays in float for target={target.name!r}: {reason}")
        if site.changed and site.name in self.calibration_details:
            site = replace(site, detail=f"{site.detail}; {self.calibration_details[site.name]}")
        quantizers = {
            role: self.calibration[name] for role in _ROLES if (name := f"{site.name}.{role}") in self.calibration
        }
        if roles := [role for role, quantizer in quantizers.items() if quantizer.uses_dynamic_fallback]:
            site = replace(
                site, detail=f"{site.detail}; no range observed for {', '.join(roles)}: dynamic scale per row"
            )
        errors = [(error, role) for role, quantizer in quantizers.items() if (error := quantizer.error) is not None]
        if not errors or not self.calibration.records_errors:
            return site
        error, role = max(errors)
        return replace(site, detail=f"{site.detail}; {role} error {error:.2%}", error=error)

    def on_setup(self, loop: TrainingLoop) -> None:
        """Loads the teacher."""
        self.follows_optimizer = False  # `on_step_end` commits instead, also for a step that a loss scaler skips
        self._clear_graphs = loop.clear_graphs
        self.calibrated_parameters.attach_model(loop.model)
        self.distillation = None if self.config.distill is None else Distillation(self.config.distill)
        if self.distillation:
            self.distillation.load_teacher(loop)

    def on_train_start(self, loop: TrainingLoop) -> None:
        """Disables quantization before `start`. Only calibration or a training step enables it."""
        if not loop.progress.has_reached(self.config.start):  # also a resumed run whose duration was extended
            self.enabled = self.has_started = False
        self._start_if_calibrating(loop)

    def _start_if_calibrating(self, loop: TrainingLoop) -> None:
        """Starts between two steps, so that evaluation and checkpoints at `start` see the calibrated model."""
        if self.config.calibration_batches and loop.progress.has_reached(self.config.start):
            self._start_quantizing(loop)

    def _start_quantizing(self, loop: TrainingLoop) -> None:
        if self.has_started:
            return
        for listener in self.start_listeners:
            listener()
        if self.distillation:
            self.distillation.copy_student_weights(loop.model)
        if self.config.select_formats is not None:
            formats, average_bits = parse_format_budget(self.config.select_formats, self.rules)
            rules = loop.select_formats(self.config.calibration_batches, formats, average_bits)
            self._set_selected_formats({path: rule["weight"] for rule in rules for path in rule["modules"]})
        if self.config.calibration_batches:
            loop.calibrate_model(self.config.calibration_batches)
        self.enabled = self.has_started = True

    def _set_selected_formats(self, specs: Mapping[str, Any]) -> None:
        formats = {path: parse_format(spec) for path, spec in specs.items()}
        if formats != self.rules.selected_formats:
            self.rules.selected_formats = formats
            if self._clear_graphs:
                self._clear_graphs()

    def on_step_start(self, loop: TrainingLoop) -> None:
        """Applies `start` and `freeze`."""
        self.enabled = loop.progress.has_reached(self.config.start)
        if self.enabled:
            self._start_quantizing(loop)
        self.calibration.freeze(self.config.freeze is not None and loop.progress.has_reached(self.config.freeze))

    def adjust_loss(self, loop: TrainingLoop, loss: torch.Tensor, batch: Any, outputs: Any) -> torch.Tensor:
        """Adds the distillation term."""
        return (
            self.distillation.compute_loss(loop, loss, batch, outputs) if self.distillation and self.enabled else loss
        )

    def adjusts_loss(self) -> bool:
        """Returns whether there is a teacher."""
        return self.distillation is not None

    def on_step_end(self, loop: TrainingLoop) -> Metrics | None:
        """Commits the static scales, calibrates if that is due, and returns the distillation term."""
        if self.enabled and self.rules.has_static_scales:
            self.calibration.commit()
        metrics = {"distillation": self.distillation.latest_term} if self.distillation and self.enabled else None
        self._start_if_calibrating(loop)
        return metrics

    def on_eval_batch_start(self, loop: TrainingLoop) -> None:
        """Shares the quantized weights between the batches of one evaluation loop."""
        cache_next_call(loop.model, loop.eval_method_name, loop.eval_cache)

    def state_dict(self) -> dict[str, Any]:
        """Returns the numerics state, whether quantization has started, and the teacher's fingerprint."""
        fingerprint = self.distillation and self.distillation.fingerprint
        state = {"enabled": self.enabled, "has_started": self.has_started, "teacher": fingerprint}
        if self.distillation and self.distillation.is_self and self.has_started:
            state["teacher_weights"] = self.distillation.get_teacher_weights()
        if self.calibrated_parameters.frozen_values:
            state["frozen_parameters"] = self.calibrated_parameters.frozen_values
        return state | self.get_numerics_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the result of `state_dict`, or raises `TransformError` if the teacher differs."""
        fingerprint = self.distillation and self.distillation.fingerprint
        if state.get("teacher") != fingerprint and not self.config.allow_settings_change:
            raise TransformError(
                f"{self.name} differs from the checkpoint's: the teacher has other weights. "
                "Pass allow_settings_change=True to resume anyway."
            )
        if self.distillation and self.distillation.is_self and "teacher_weights" in state:
            self.distillation.set_teacher_weights(state["teacher_weights"])
        if "calibration" in state:
            self.enabled = state["enabled"] or is_zero_time(self.config.start)
            self.has_started = state.get("has_started", state["enabled"])
            if self.distillation and self.distillation.is_self and "teacher_weights" not in state:
                self.has_started = False  # `allow_settings_change` has added the teacher
            self.calibrated_parameters.load_values(state.get("frozen_parameters", {}))
            self.load_numerics_state(state)

    def load_weights_state(self, state: Mapping[str, Any]) -> None:
        """Restores the static scales. They follow the new run's `freeze`."""
        if "calibration" in state:
            self.load_numerics_state(state)
            self.calibrated_parameters.load_values(state.get("frozen_parameters", {}))
            self.calibration.freeze(False)

    def get_model_state(self) -> dict[str, Any]:
        """Returns the numerics state, the output heads, and whether quantization has started."""
        return {"enabled": self.enabled, "heads": sorted(self.state.heads), **self.get_numerics_state()}

    def load_model_state(self, state: Mapping[str, Any]) -> None:
        """Restores the result of `get_model_state`."""
        self.enabled, self.state.heads = state["enabled"], set(state["heads"])
        self.load_numerics_state(state)

    def get_numerics_state(self) -> dict[str, Any]:
        """Returns the tensors and plain values that determine the quantized model, beside its weights."""
        source_dtypes = {name: str(dtype).removeprefix("torch.") for name, dtype in self.state.source_dtypes.items()}
        calibration = self.calibration.state_dict()
        selected_formats = {path: fmt.to_spec() for path, fmt in self.rules.selected_formats.items()}
        details = {"calibration_details": self.calibration_details, "selected_formats": selected_formats}
        versions = {"site_version": self.state.site_version, "merges_adapters": self.state.merges_adapters}
        return {"calibration": calibration, **versions, "source_dtypes": source_dtypes} | details

    def load_numerics_state(self, saved: Mapping[str, Any]) -> None:
        """Restores the result of `get_numerics_state`. State that has only "calibration" has site version 1."""
        sites = {strip_saved_module_segments(name): site for name, site in saved["calibration"]["sites"].items()}
        self.calibration.load_state_dict({**saved["calibration"], "sites": sites})
        self._set_selected_formats(saved.get("selected_formats", {}))
        self.calibration_details = dict(saved.get("calibration_details", {}))
        self.state.site_version = saved.get("site_version", 1)
        self.state.merges_adapters = saved.get("merges_adapters", False)
        self.state.set_source_dtypes(
            {name: getattr(torch, dtype) for name, dtype in saved.get("source_dtypes", {}).items()}
        )
