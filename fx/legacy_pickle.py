"""Opens whole-model pickles, including those of format version 1, which name classes that no longer exist."""

import os
import pickle
import zipfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ._torch_compat import tree_leaves
from .errors import TransformError
from .numerics import Format, Quantizer, Scales, parse_format
from .passes import PassManager
from .passes.fusion import FusedLinear
from .passes.quantization import Approximate, FakeQuantize, FakeQuantizePass, FusedFakeQuantize, QuantizationAxes
from .passes.slicing import AxisLayout
from .passes.stochastic_depth import BranchMask, DropRateState, StepSeed
from .serialization import rebuild_forward, rebuild_pass, rebuild_pass_manager

_HELPER_MODULE_NAMES = {"Cast", "JointCast", "FusedLinear", "Approximate", "MaskBranch", "Draw"}
# The functions that the code of a transformed GraphModule imports.
_IMPORT_RENAMES = {
    "passes.aware.attention import share_heads": "passes.quantization.attention import repeat_kv",
    "passes.aware.attention import finish_weights": "passes.quantization.attention import finalize_probabilities",
    "passes.aware.": "passes.quantization.",
}


def load_pickled_model(path: str | os.PathLike[str], map_location: Any = None) -> Any:
    """Loads a model that `torch.save` or `pickle.dump` wrote whole, with this or an earlier release.

    Unpickling runs code, so load only files that you trust.

    Args:
        path: The file.
        map_location: As for `torch.load`.

    Returns:
        The stored object: the model with its transforms, or the container in which it was saved.

    Raises:
        TransformError: If the file holds an object of an earlier release that has no equivalent.
    """

    def load_with_unpickler(unpickler_class: type[pickle.Unpickler]) -> Any:
        if zipfile.is_zipfile(path):
            pickle_module = SimpleNamespace(Unpickler=unpickler_class, __name__="pickle")
            return torch.load(path, map_location, pickle_module, weights_only=False)
        with Path(path).open("rb") as file:
            return unpickler_class(file).load()

    try:
        return load_with_unpickler(pickle.Unpickler)
    except (ImportError, AttributeError) as error:
        if f"{__package__}." not in str(error):
            raise
    loaded, converter = load_with_unpickler(_Version1Unpickler), _Version1Converter()
    models = [leaf for leaf in tree_leaves(loaded) if isinstance(leaf, nn.Module)]
    for module in [module for model in models for module in model.modules() if not isinstance(module, _Record)]:
        for table in (vars(module), module._modules):
            table.update(
                {name: converter.convert_record(value) for name, value in table.items() if isinstance(value, _Record)}
            )
    return loaded


class _Record:
    """The attributes of an instance of a version 1 class, whose name is the name of the subclass."""

    def __new__(cls, *tuple_fields: Any) -> "_Record":
        record = super().__new__(cls)
        vars(record)["tuple_fields"] = tuple_fields  # set if the class was a named tuple
        return record


class _Version1Unpickler(pickle.Unpickler):
    def find_class(self, module_name: str, global_name: str, /) -> Any:
        if module_name.startswith(f"{__package__}."):
            if global_name == "Scales":  # a named tuple, with the same fields as before
                return Scales
            return _get_record_class(global_name)
        target = super().find_class(module_name, global_name)
        if global_name != "reduce_graph_module":
            return target

        def rebuild_graph_module(body: Any, import_block: str) -> Any:
            for old, new in _IMPORT_RENAMES.items():
                import_block = import_block.replace(old, new)
            return target(body, import_block)

        return rebuild_graph_module


@cache
def _get_record_class(name: str) -> type:
    return type(name, (nn.Module, _Record) if name in _HELPER_MODULE_NAMES else (_Record,), {})


def _convert_format(record: Any) -> Format:
    return parse_format({"format": record.name, **dict(record.options)})


def _to_spec(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_to_spec, value))
    return _convert_format(value).to_spec() if isinstance(value, _Record) else value


class _Version1Converter:
    """Converts records to the current classes. Records that were one object stay one object."""

    def __init__(self) -> None:
        self._converted: dict[int, Any] = {}

    def convert_record(self, record: Any) -> Any:
        if id(record) not in self._converted:
            self._converted[id(record)] = converted = self._create_object(record)
            if isinstance(converted, nn.Module):
                converted.train(record.training)
        return self._converted[id(record)]

    def _create_object(self, record: Any) -> Any:
        match type(record).__name__:
            case "Region":
                manager = self.convert_record(record.plan)
                return rebuild_forward(record.ref.module, record.path, manager, record.function, record.is_root)
            case "Plan":
                return self._create_manager(record)
            case "Quantizer" | "PinnedQuantizer":
                pinned = getattr(record, "pinned", None)
                quantizer = Quantizer(_convert_format(record.fmt), record.name, pinned)
                quantizer.frozen, quantizer.min_max = record.frozen, record.reach
                quantizer.pending_min_max = record.pending
                return quantizer
            case "Cast":
                axes = QuantizationAxes(record.layout.axes, record.layout.shape)
                return FakeQuantize(self.convert_record(record.quantizer), record.role, axes, None, record.masked)
            case "JointCast":
                return FusedFakeQuantize(list(map(self.convert_record, record.casts)))
            case "FusedLinear":
                return FusedLinear(record.copied)
            case "Approximate":
                return Approximate(record.kind, record.name)
            case "MaskBranch":
                state = DropRateState(record.draw.site.name, StepSeed())
                state.set_rate(1 - record.draw.site.keep, 1.0, 1.0)
                state.layout = record.draw.site.layout and AxisLayout(record.draw.site.layout.tuple_fields[0])
                return BranchMask(state, record.whole_batch)
        raise TransformError(
            f"the pickle holds a {type(record).__name__} of an earlier release, which can't be converted"
        )

    def _create_manager(self, plan: Any) -> PassManager:
        site_fields = ("transform", "name", "block", "changed", "detail", "error")
        reports = [
            (path, training, [[getattr(site, name) for name in site_fields] for site in report.sites], report.untraced)
            for path, reports_by_mode in plan.findings.items()
            for training, report in reports_by_mode.items()
        ]
        return rebuild_pass_manager(
            {"version": 1, "passes": map(self._create_pass, plan.transforms), "reports": reports}
        )

    def _create_pass(self, record: Any) -> Any:
        selection, state = record.selection, {}
        options = {"include": selection.include, "exclude": selection.exclude, "allow_no_match": record.allow_no_match}
        match type(record).__name__:
            case "StochasticPass":
                name, state = "stochastic_residual", {"rate_factor": record.share}
                options |= {"drop_rate": record.drop_rate, "skip_compute": record.skip_compute}
                options |= {"stochastic_method": record.method, "drop_distribution": record.distribution}
            case "ReplaceOpPass":
                name = "replace_op"
                options |= {"src_ops": list(record.sources), "tgt_op": record.target_class or record.target}
            case "AwarePass":
                name, rules = "aware_substitution", record.rules
                rule_values = [{"modules": rule.modules, "ops": rule.ops, **rule.sets} for rule in rules.rules]
                options["rules"] = [{key: _to_spec(value) for key, value in rule.items()} for rule in rule_values]
                options |= {"weights": _to_spec(rules.weights), "activations": _to_spec(rules.activations)}
                options["record_errors"] = record.calibration.records_errors
                calibration = {"version": 1, "frozen": record.calibration._frozen, "sites": {}}
                state = {"enabled": record.enabled, "heads": record.heads, "calibration": calibration}
            case _:
                name = "fuse_parallel_linears"
        graph_pass = rebuild_pass({"pass": name, "options": options, "scope": selection.scope, "state": state})
        if isinstance(graph_pass, FakeQuantizePass):
            graph_pass.calibration.add_quantizers(map(self.convert_record, record.calibration._quantizers.values()))
        return graph_pass
