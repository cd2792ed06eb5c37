"""Export to a directory that transformers loads, and reconstruction of the transformed model from it."""

import logging
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...numerics import Encoded, Scales, parse_format
from ...passes import PassManager
from ...passes.fusion import FusionPass
from ...passes.quantization import FakeQuantizePass
from ...runtime import get_guarded_forward, get_guarded_forwards, install_forwards, restore
from ...utils import Selection
from ..destination import check_overwrite, commit_files, create_staging_directory
from ..errors import ExportError, format_root_cause, require_extra
from ..model_copy import clone_parameter_storage
from ..parametrizations import materialize_parametrizations
from ..signature import FlatModel
from ..transformers_copy import copy_transformers_model
from ..weight_folding import fold_fake_quantize_into_weights, record_quantizer_calls
from ..workarounds import disable_kv_cache, get_configs
from .checkpoint import save_checkpoint
from .kv_cache import collect_kv_cache_scales
from .layers import HINT, QuantizedLayer, collect_layers
from .rotation import apply_transform_config, build_transform_config
from .serving import describe_vllm_support

logger = logging.getLogger(__name__)

METADATA_FILE_NAME, METADATA_VERSION = "composer_fx.pt", 1
# Files that from_pretrained reads, whether or not this export writes them.
_RESERVED_FILE_NAMES = ("config.json", "adapter_config.json", "model.safetensors", "model.safetensors.index.json")
_SERIALIZABLE_PASSES = {pass_class.name: pass_class for pass_class in (FakeQuantizePass, FusionPass)}


def export_pretrained(
    model: nn.Module, example_inputs: Any, folder: str | Path, *, packed: bool = False, tokenizer: Any = None
) -> Path:
    """Saves a transformers model with its quantized weight values, after loading and verifying the result.

    Args:
        model: The model, which is not modified.
        example_inputs: Keyword inputs for the verification. None uses the model's `dummy_inputs`.
        folder: The output directory. Only the files of a previous export are replaced.
        packed: Whether to write the codes and scales in the compressed-tensors format, rather than floats. The
            export then logs a warning if vLLM can't serve it; see `describe_serving`.
        tokenizer: A tokenizer or an image processor to save with the model.

    Returns:
        The output directory.

    Raises:
        ExportError: If the format can't represent the model, the result doesn't match the model, or an unrelated
            file would be overwritten.
    """
    directory = Path(folder).expanduser()
    check_destination(directory)
    model = copy_transformers_model(model)
    restore_parametrizations = materialize_parametrizations(model)
    cache_settings = [(config, config.use_cache) for config in get_configs(model) if hasattr(config, "use_cache")]
    disable_kv_cache(model)
    flat_model = FlatModel(model, model.dummy_inputs if example_inputs is None else example_inputs)
    weights, activations = record_quantizer_calls(flat_model)
    expected = _run_example(flat_model)
    transforms = _get_active_passes(model)
    encodings = fold_fake_quantize_into_weights(model, weights)
    metadata: dict[str, Any] = _build_metadata(model, transforms, encodings) | {"packed": packed}
    layers = _collect_packed_layers(model, transforms, weights, encodings, activations) if packed else []
    kv_cache_scales = collect_kv_cache_scales(model, activations) if packed else {}
    restore(model)
    restore_parametrizations()
    tolerances = [0.0] * len(expected)
    if packed and activations:  # compressed-tensors quantizes activations with its own formulas
        outputs = zip(_run_example(flat_model), expected, strict=True)
        tolerances = [3 * float((a - b).float().nan_to_num(0, 0, 0).norm()) for a, b in outputs]
    if any(layer.weight.tensor_scale for layer in layers):  # compressed-tensors rounds NVFP4 values to bfloat16
        norms = [float(output.float().nan_to_num(0, 0, 0).norm()) for output in expected]
        tolerances = [tolerance + 0.05 * norm for tolerance, norm in zip(tolerances, norms, strict=True)]
    for config, use_cache in cache_settings:
        config.use_cache = use_cache
    with create_staging_directory(directory.resolve()) as staging_directory:
        if packed:
            is_for_vllm = any(
                str(entry["settings"].get("target")).startswith("vllm") for entry in metadata["transforms"]
            )
            verify = partial(
                _verify_export,
                metadata=metadata,
                flat_model=flat_model,
                expected_outputs=expected,
                tolerances=tolerances,
                transform_config=build_transform_config(layers),
            )
            metadata["serving"] = _save_packed(model, layers, kv_cache_scales, staging_directory, is_for_vllm, verify)
        else:
            save_checkpoint(model, staging_directory, model.state_dict())
        if tokenizer is not None:
            tokenizer.save_pretrained(staging_directory)
        file_names = _list_files(staging_directory)
        torch.save(metadata | {"files": file_names}, staging_directory / METADATA_FILE_NAME)
        if not packed:
            _verify_export(staging_directory, metadata, flat_model, expected, tolerances)
        commit_files(staging_directory, directory, [*file_names, METADATA_FILE_NAME], _list_previous_files(directory))
    if packed:
        logger.log(
            logging.WARNING if metadata["serving"]["vllm_options"] is None else logging.INFO,
            describe_serving(directory),
        )
    return directory


def _collect_packed_layers(model: Any, transforms: list[Any], *records: Any) -> list[QuantizedLayer]:
    quantizers = {
        name: quantizer
        for transform in transforms
        if isinstance(transform, FakeQuantizePass)
        for name, quantizer in transform.calibration.items()
    }
    layers = collect_layers(model, quantizers, *records)
    if not any(layer.matrices for layer in layers):
        raise ExportError(
            f"compressed-tensors packs nn.Linear and expert weights in whole groups, and found none: {HINT}"
        )
    head = model.get_output_embeddings()
    if any(layer.matrices and model.get_submodule(layer.module_name) is head for layer in layers):
        for config in get_configs(model):  # also if the embedding has the same quantized values
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False
    return layers


def _save_packed(
    model: Any,
    layers: list[QuantizedLayer],
    kv_cache_scales: dict[str, Tensor],
    directory: Path,
    is_for_vllm: bool,
    verify: Callable[[Path], None],
) -> dict[str, Any]:
    """Saves and verifies `model`. Returns the plain values from which `describe_serving` builds its text."""
    with require_extra("compressed-tensors"):
        from .compressed import can_transformers_load, requires_uniform_packing, save_packed, unpack_stacked_experts

    is_loadable, notes = can_transformers_load(model, layers), []
    if any(layer.weight.hadamard for layer in layers):
        if not is_for_vllm:
            raise ExportError(f"transformers would load hadamard=True weights without their transform: {HINT}")
        notes.append("Don't load it in transformers, which omits the Hadamard transform.")
    loadable_layers = layers if is_loadable else unpack_stacked_experts(layers)
    save_packed(model, loadable_layers, kv_cache_scales, directory)
    verify(directory)
    if not is_loadable and is_for_vllm:
        for path in directory.iterdir():
            path.unlink()
        save_packed(model, layers, kv_cache_scales, directory)
        notes.append(
            "Don't load it in transformers, which can't decode these experts; it was checked with float experts."
        )
    elif not is_loadable:
        layers = loadable_layers
        notes.append("The experts are stored as floats, because transformers can't decode their format.")
    if not is_for_vllm and any(layer.is_stacked and not layer.activation.is_identity for layer in layers):
        notes.append("transformers may leave the inputs of the experts in float.")
    sentences, vllm_options = describe_vllm_support(model, layers)
    if requires_uniform_packing(layers):
        sentences, vllm_options = ["vLLM can't serve it as trained: upgrade compressed-tensors and export again."], None
    return {"notes": [*notes, *sentences], "vllm_options": vllm_options}


def describe_serving(folder: str | Path) -> str:
    """Returns whether vLLM can serve the export in `folder` as trained, and the command or call that loads it."""
    directory = Path(folder).expanduser()
    metadata = _read_metadata(directory)
    serving = metadata.get("serving", {"notes": [], "vllm_options": None})
    if serving["vllm_options"] is not None:
        # Without this variable, Humming falls back to 16-bit activations for weights in groups.
        environment = ["VLLM_STRICT_QUANT_SCHEME=1"] if "humming" in serving["vllm_options"] else []
        arguments = [*environment, "vllm", "serve", str(directory), *serving["vllm_options"]]
        command = f"Serve it with: {shlex.join(arguments)}"
    else:
        loader = f"transformers.{metadata['class']}.from_pretrained" if metadata["packed"] else "fx.load_pretrained"
        command = f"Load it with: {loader}({str(directory)!r})"
    return "\n".join([*serving["notes"], command])


def load_pretrained(folder: str | Path, model_class: type | None = None) -> nn.Module:
    """Rebuilds the transformed model that `export_pretrained` saved.

    Args:
        folder: The directory of an export without `packed`.
        model_class: The model's class, if transformers doesn't define it.

    Returns:
        The model in evaluation mode. Its weights keep the saved scales, also during further training.

    Raises:
        ExportError: If `folder` is not such an export.
    """
    directory = Path(folder).expanduser()
    metadata = _read_metadata(directory)
    if metadata["packed"]:
        raise ExportError(f"{directory} holds packed weights: load it with transformers' from_pretrained")
    model = _load_model(directory, metadata, model_class)
    clone_parameter_storage(model)  # the alignment of a memory-mapped file can change a matmul's last bit
    manager = PassManager()
    for saved in metadata["transforms"]:
        transform = manager.add(_rebuild_pass(saved))
        if isinstance(transform, FakeQuantizePass):
            transform.state.heads = set(saved["heads"])
            transform.load_numerics_state(saved | {"merges_adapters": True})  # an export has no adapters yet
            transform.attach(model)
            for name, site in saved["weights"].items():  # scales recomputed from quantized values would differ
                quantizer = transform.calibration.get_quantizer(name, parse_format(site["format"]))
                quantizer.stored_scales = Scales(**site["scales"])
    if manager.passes:
        install_forwards(model, metadata["path"], manager)
        get_guarded_forward(model).is_root = True  # pyright: ignore[reportOptionalMemberAccess]
    return model


def check_destination(directory: Path) -> None:
    """Raises `ExportError` if `directory` is a file, or holds a model that is not a previous export."""
    if directory.exists() and not directory.is_dir():
        raise ExportError(f"{directory} is a file; this format needs a directory")
    check_overwrite(directory, _RESERVED_FILE_NAMES, _list_previous_files(directory))


def _list_files(directory: Path) -> list[str]:
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())


def _list_previous_files(directory: Path) -> set[str]:
    """Returns the files of a previous export that still exist inside `directory`."""
    if not (directory / METADATA_FILE_NAME).is_file():
        return set()
    return {METADATA_FILE_NAME, *_read_metadata(directory)["files"]} & set(_list_files(directory))


def _rebuild_pass(saved: dict[str, Any]) -> Any:
    transform = _SERIALIZABLE_PASSES[saved["name"]](**saved["settings"], allow_no_match=True)
    selection: Selection = transform.selection
    transform.selection = replace(selection, scope=saved["scope"])
    return transform


def _run_example(flat_model: FlatModel) -> list[Tensor]:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return flat_model(flat_model.get_example_tensors())


def _get_active_passes(model: nn.Module) -> list[Any]:
    forwards = get_guarded_forwards(model)
    transforms = (
        [transform for transform in forwards[0].manager.passes if transform.is_active(False)] if forwards else []
    )
    if names := [transform.name for transform in transforms if transform.name not in _SERIALIZABLE_PASSES]:
        raise ExportError(f"{names[0]} changes the model's code, which this format can't store: export to ONNX")
    return transforms


def _build_metadata(model: Any, transforms: list[Any], encodings: dict[str, Encoded]) -> dict[str, Any]:
    entries = []
    for transform in transforms:
        entry = {"name": transform.name, "settings": transform.get_settings(), "scope": transform.selection.scope}
        if isinstance(transform, FakeQuantizePass):
            entry["weights"] = {
                name: {"format": quantizer.fmt.to_spec(), "scales": encodings[name].scales._asdict()}
                for name, quantizer in transform.calibration.items()
                if name in encodings
            }
            entry |= {"heads": sorted(transform.state.heads), **transform.get_numerics_state()}
        entries.append(entry)
    forward = get_guarded_forward(model)
    return {
        "format_version": METADATA_VERSION,
        "class": type(model).__name__,
        "dtype": str(model.dtype).removeprefix("torch."),
        "attention": model.config._attn_implementation,
        "path": forward.path if forward else "",
        "transforms": entries,
    }


def _read_metadata(directory: Path) -> dict[str, Any]:
    path = directory / METADATA_FILE_NAME
    if not path.is_file():
        raise ExportError(f"{directory} has no {METADATA_FILE_NAME}, so composer-fx didn't export it")
    try:
        metadata = torch.load(path, map_location="cpu", weights_only=True)
        version = metadata["format_version"]
    except Exception as error:
        raise ExportError(f"{path} is corrupt, or composer-fx didn't export it: {format_root_cause(error)}") from error
    if version > METADATA_VERSION:
        raise ExportError(f"{directory} comes from a newer release of composer-fx; upgrade to read it")
    return metadata


def _load_model(directory: Path, metadata: dict[str, Any], model_class: Any) -> Any:
    import transformers

    model_class = model_class or getattr(transformers, metadata["class"], None)
    if model_class is None:
        raise ExportError(f"transformers has no class {metadata['class']}: pass it as model_class")
    dtype = getattr(torch, metadata["dtype"]) if "dtype" in metadata else "auto"
    dtype_option = {"torch_dtype" if transformers.__version__.startswith("4.") else "dtype": dtype}
    return model_class.from_pretrained(directory, attn_implementation=metadata["attention"], **dtype_option).eval()


def _cast_decoded_weights(dtype: torch.dtype, model: nn.Module, _: Any) -> None:
    """Converts the weights that compressed-tensors' own forward pre-hook has decoded to bfloat16."""
    for parameter in model.parameters():
        if parameter.dtype == torch.bfloat16:
            parameter.data = parameter.data.to(dtype)


def _verify_export(
    directory: Path,
    metadata: dict[str, Any],
    flat_model: FlatModel,
    expected_outputs: list[Tensor],
    tolerances: list[float],
    transform_config: dict[str, Any] | None = None,
) -> None:
    """Loads `directory` into `flat_model`. The norm of each output's error may be its tolerance, plus rounding."""
    model_class = type(flat_model.model)
    try:
        with torch.random.fork_rng(devices=[]):
            if metadata["packed"]:
                flat_model.model = _load_model(directory, metadata, model_class)
                flat_model.model.register_forward_pre_hook(partial(_cast_decoded_weights, flat_model.model.dtype))
                if transform_config:
                    apply_transform_config(flat_model.model, transform_config)
            else:
                flat_model.model = load_pretrained(directory, model_class)
            disable_kv_cache(flat_model.model)
            outputs = _run_example(flat_model)
    except Exception as error:
        raise ExportError(f"transformers can't load and run the export: {format_root_cause(error)}") from error
    for name, actual, expected, tolerance in zip(
        flat_model.output_names, outputs, expected_outputs, tolerances, strict=True
    ):
        rtol = max(1e-4, 4 * torch.finfo(expected.dtype).eps) if expected.is_floating_point() else 0
        tolerance += rtol * expected.float().nan_to_num(0, 0, 0).norm()
        if not torch.equal(actual, expected) and not (actual - expected).float().norm() <= tolerance:
            max_error = float((actual - expected).abs().max())
            raise ExportError(f"the loaded export doesn't match the model: {name} is off by up to {max_error:.3g}")
