"""What the quantization pass knows about one model: its quantizers, its quantized weights and its float weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from ...graph import join_path
from ...numerics import Calibration, Format, Quantizer
from ...utils import clean_path, matches
from ..base import GraphPass
from ..report import Site
from .fake_quantize import BufferPool, FakeQuantize
from .operations import QuantizationAxes
from .optimizer_hook import OptimizerStepHook
from .rules import QConfig, Rules

# Stored state selects the sites that its model was trained with. In version 1, routers are quantized, and an untraced
# module quantizes only its own parameters, as the first or second argument of an op. Before version 3, the target's
# `vocabulary_format` doesn't apply.
SITE_VERSION = 3


@dataclass(frozen=True)
class QuantizedWeight:
    """A parameter that an op reads in a quantized format.

    Attributes:
        site: The name of the op in the report.
        kind: The kind of op, as in the `ops` of a rule.
        parameter_name: The name in the model, without the segments that wrappers add.
        parameter: The full-precision parameter.
        axes: The reduced dimensions of `parameter`. None if the op quantizes a tensor computed from it.
        quantizer: The quantizer of the weight.
        input_quantizer: The quantizer of the op's input, or None if the input is not quantized.
    """

    site: str
    kind: str
    parameter_name: str
    parameter: nn.Parameter
    axes: QuantizationAxes | None
    quantizer: Quantizer
    input_quantizer: Quantizer | None

    @property
    def format(self) -> Format:
        """The number format of the weight."""
        return self.quantizer.fmt


class EagerMatmul(NamedTuple):
    """A matmul that reads a parameter in an untraced module."""

    parameter_name: str
    parameter_rank: int
    input_axes: QuantizationAxes
    weight_axes: QuantizationAxes
    is_whole_parameter: bool  # whether `weight_axes` refer to the parameter, and not to a slice or copy of it
    is_in_version_1: bool  # see SITE_VERSION


class QuantizationState:
    """Per-model state of `graph_pass`. It refers to modules and parameters by name only.

    Attributes:
        merges_adapters: Whether LoRA layers compute Q(W + BA). Stored state without this flag has Q(W) + BA.
        merged_paths: Paths of the LoRA layers whose base layer is quantized.
        heads: Paths of the language model heads.
        copied_heads: Those in PEFT's `modules_to_save`, which state without `merges_adapters` has quantized.
        routers: Names of the weights of mixture-of-experts routers.
        source_dtypes: The dtype in which FSDP mixed precision provides each parameter in training.
        reported_uses: The (parameter name, module path) pairs that have a site in a graph.
        dispatched_uses: The op name for each such pair that a dry run has seen in a product op.
        canonical_names: For each name of a shared module or tied parameter, its first name.
        eager_weights: For each module that reads weights directly, the names of all that it may read.
        eager_sites: The sites of matmuls in untraced modules, by name.
    """

    def __init__(self, graph_pass: GraphPass, rules: Rules) -> None:
        self.graph_pass, self.rules = graph_pass, rules
        self.calibration, self.buffer_pool = Calibration(), BufferPool()
        self.optimizer_hook = OptimizerStepHook(self.calibration.commit)
        self.site_version, self.is_sharded = SITE_VERSION, False
        self.merges_adapters = True
        self.merged_paths: set[str] = set()
        self.heads: set[str] = set()
        self.copied_heads: set[str] = set()
        self.routers: set[str] = set()
        self.source_dtypes: dict[str, torch.dtype] = {}
        self.reported_uses: set[tuple[str, str]] = set()
        self.dispatched_uses: dict[tuple[str, str], str] = {}
        self.canonical_names: dict[str, str] = {}
        self.eager_weights: dict[str, list[str]] = {}
        self.eager_sites: dict[str, Site] = {}
        self._weights: dict[tuple[str, str], tuple[str, QuantizationAxes | None]] = {}

    def add_path_prefix(self, prefix: str) -> None:
        """Renames what a dry run can't find again, and clears the rest."""
        if not prefix:
            return
        self.calibration.rename_quantizers(lambda name: f"{prefix}{'.' if ':' in name else ':'}{name}")
        self.heads, self.routers = ({join_path(prefix, name) for name in names} for names in (self.heads, self.routers))
        self.source_dtypes = {join_path(prefix, name): dtype for name, dtype in self.source_dtypes.items()}
        self.rules.selected_formats = {
            join_path(prefix, path): fmt for path, fmt in self.rules.selected_formats.items()
        }
        self.merged_paths, self.reported_uses, self.dispatched_uses, self.canonical_names = set(), set(), {}, {}
        self.eager_weights, self.eager_sites, self._weights = {}, {}, {}

    def get_float_reason(self, owner: str, parameter_names: Iterable[str]) -> str | None:
        """Returns why `weights` and `activations` skip a linear op whose weights belong to the module `owner`."""
        routers = self.routers.intersection(parameter_names) if self.site_version > 1 else ()
        is_head = owner in self.heads and (self.merges_adapters or owner not in self.copied_heads)
        if not is_head and not routers:
            return None
        patterns = (pattern.rpartition(".")[2] for pattern in self.graph_pass.selection.include if "*" not in pattern)
        is_included = any(matches(owner.rpartition(".")[2], pattern) for pattern in patterns)
        if is_included and (not routers or join_path(owner, "weight") in routers):
            return None
        description = "the router of a mixture of experts" if routers else "the language model's output head"
        return f"it is {description}; a rule can set its formats"

    def choose_qconfig(self, path: str, kind: str, use_defaults: bool = True) -> QConfig:
        """Returns the settings for an op of `kind` at `path`. Without `use_defaults`, only rules apply."""
        is_vocabulary = self.site_version > 2 and (kind == "embedding" or (kind == "linear" and path in self.heads))
        return self.rules.choose_qconfig(path, kind, self.graph_pass.selection.scope, use_defaults, is_vocabulary)

    def create_fake_quantize(
        self,
        name: str,
        fmt: Format,
        role: str,
        axes: QuantizationAxes,
        training: bool | None,
        source_is_parameter: bool,
    ) -> FakeQuantize:
        """Returns a new module around the quantizer `name`."""
        module = FakeQuantize(self.calibration.get_quantizer(name, fmt), role, axes, training)
        module.source_is_parameter = source_is_parameter
        # FSDP frees a layer's weights after its call, and no full-size quantized copy may remain.
        module.buffer_pool = self.buffer_pool if source_is_parameter and not self.is_sharded else None
        module.on_observe = self.optimizer_hook.request_discovery if fmt.is_static else None
        return module

    def record_weight(self, site: str, kind: str, parameter_name: str, axes: QuantizationAxes | None) -> None:
        """Records that the weight quantizer of `site` reads a parameter."""
        self._weights[site, parameter_name] = kind, axes
        self.calibration[f"{site}.weight"].source_dtype = self.source_dtypes.get(parameter_name)
        if self.rules.target:
            compute_absmax = self.rules.shared_absmax.get(site.rpartition(":")[0])
            self.calibration[f"{site}.weight"].compute_shared_absmax = compute_absmax

    def set_source_dtypes(self, source_dtypes: dict[str, torch.dtype]) -> None:
        """Replaces `source_dtypes`, also in the existing quantizers."""
        self.source_dtypes = source_dtypes
        for (site, parameter_name), (kind, axes) in self._weights.items():
            self.record_weight(site, kind, parameter_name, axes)

    def get_quantized_weights(self, model: nn.Module, path: str) -> list[QuantizedWeight]:
        """Returns the quantized weights of `model`, the module at `path`."""
        named_parameters = model.named_parameters(remove_duplicate=False)
        parameters = {clean_path(join_path(path, name)): parameter for name, parameter in named_parameters}
        weights = []
        for (site, name), (kind, axes) in self._weights.items():
            if name in parameters:
                quantizers = self.calibration[f"{site}.weight"], self.calibration.get(f"{site}.input")
                weights.append(QuantizedWeight(site, kind, name, parameters[name], axes, *quantizers))
        return weights

    def get_float_weight_sites(self) -> list[Site]:
        """Returns a skipped site for every selected weight that reaches a product op outside all other sites."""
        reported_uses = {self._canonicalize_use(use) for use in self.reported_uses}
        sites = {}
        for (name, path), op_name in self.dispatched_uses.items():
            is_selected = name.rpartition(".")[0] in self.graph_pass.selection
            is_merged = self.merges_adapters and name.partition(".lora_")[0] in self.merged_paths
            if is_selected and not is_merged and self._canonicalize_use((name, path)) not in reported_uses:
                reason = f"stays in float: `{op_name}` in {path or 'the model'} reads it, not as a quantizable weight"
                sites[name] = Site(self.graph_pass.name, name, path, False, reason)
        return list(sites.values())

    def _canonicalize_use(self, use: tuple[str, str]) -> tuple[str, ...]:
        return tuple(self.canonical_names.get(name, name) for name in use)

    def record_unreached_linear(self, path: str) -> None:
        """Records the site and the quantizers that the `nn.Linear` at `path` gets when it is first called."""
        site, parameter_name = f"{path}:linear", f"{path}.weight"
        kind = "experts" if "experts" in path.split(".") else "linear"
        float_reason = self.get_float_reason(path, [parameter_name])
        is_selected = path in self.graph_pass.selection
        qconfig = self.choose_qconfig(path, kind, float_reason is None) if is_selected else QConfig()
        formats = {role: qconfig.get_format(role) for role in ("input", "weight", "output")}
        formats = {role: fmt for role, fmt in formats.items() if not fmt.is_identity}
        for role, fmt in formats.items():
            self.calibration.get_quantizer(f"{site}.{role}", fmt)
        if "weight" in formats:
            self.record_weight(site, kind, parameter_name, QuantizationAxes())
        detail = ", ".join(f"{role} {fmt}" for role, fmt in formats.items())
        reason = (float_reason or "no format is set") if is_selected else "excluded"
        self.eager_sites[site] = Site(self.graph_pass.name, site, path, bool(formats), detail or reason)

    def create_eager_modules(self, matmul: EagerMatmul, training: bool) -> dict[str, FakeQuantize]:
        """Records the site of a matmul in an untraced module, and returns its modules by role."""
        parameter_name, rank, input_axes, weight_axes, is_parameter, _ = matmul
        owner, _, local_name = parameter_name.rpartition(".")
        site = f"{owner}:{local_name}".lstrip(":")
        kind = "experts" if rank > 2 or "experts" in owner.split(".") else "linear"
        float_reason = self.get_float_reason(owner, [parameter_name]) if rank == 2 else None
        is_selected = owner in self.graph_pass.selection
        qconfig = self.choose_qconfig(owner, kind, float_reason is None) if is_selected else QConfig()
        if self.site_version == 1 and not matmul.is_in_version_1:
            qconfig, float_reason = QConfig(), "the loaded state was trained with this weight in float"
        if (
            qconfig.weight.is_identity
            and (parameter_name, owner) in self.reported_uses
            and site not in self.eager_sites
        ):
            return {}  # the owner's graph has handled this op, and passes the parameter on unchanged
        roles = zip(("input", "weight", "output"), (input_axes, weight_axes, QuantizationAxes()), strict=True)
        modules = {
            role: self.create_fake_quantize(
                f"{site}.{role}", fmt, role, role_axes, training, is_parameter and role == "weight"
            )
            for role, role_axes in roles
            if not (fmt := qconfig.get_format(role)).is_identity
        }
        if "weight" in modules:
            self.record_weight(site, kind, parameter_name, weight_axes if is_parameter else None)
        detail = ", ".join(f"{role} {module.quantizer.fmt}" for role, module in modules.items())
        reason = (float_reason or "no format is set") if is_selected else "excluded"
        self.eager_sites[site] = Site(self.graph_pass.name, site, owner, bool(modules), detail or reason)
        self.graph_pass.has_matched |= bool(modules)
        return modules
