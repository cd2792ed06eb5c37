"""Export of a causal language model to a GGUF file, with its trained codes and scales."""

import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn

from ...adapters import is_pretrained_model
from ...numerics import CAST_OVERRIDE, Axis, Encoded, Format, Quantizer, decode, normalize_axes, parse_format
from ...runtime import get_guarded_forwards
from ...targets import GgufArchitecture, GgufHyperparameters, get_gguf_architecture, get_gguf_hyperparameters
from ..destination import check_not_directory, check_overwrite, commit_files, create_staging_directory
from ..errors import ExportError, format_root_cause
from ..model_copy import create_model_without_weights
from ..signature import FlatModel, get_input_ids
from ..transformers_copy import copy_transformers_model
from ..weight_folding import get_module_path, record_quantizer_calls
from ..workarounds import disable_kv_cache
from .packing import BLOCK_TYPES, PackedTensor, TensorType
from .tensors import convert_parameters
from .vocabulary import add_tokenizer

PRODUCER_NAME = "composer-fx"
_HEADER_BYTE_COUNT = 160  # includes the first two keys: the architecture and the producer
_MAX_EXAMPLE_LENGTH = 64
_FILE_TYPES = {
    TensorType.F32: gguf.LlamaFileType.ALL_F32,
    TensorType.F16: gguf.LlamaFileType.MOSTLY_F16,
    TensorType.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    TensorType.Q4_0: gguf.LlamaFileType.MOSTLY_Q4_0,
    TensorType.Q4_1: gguf.LlamaFileType.MOSTLY_Q4_1,
    TensorType.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
    TensorType.MXFP4: gguf.LlamaFileType.MOSTLY_MXFP4_MOE,
}


def export_gguf(
    model: nn.Module, example_inputs: Any, path: str | Path, *, tokenizer: Any, embedding_format: str = "none"
) -> Path:
    """Writes a causal language model, with its trained codes and scales, to a file that llama.cpp loads.

    Args:
        model: A transformers model of a supported architecture, which is not modified.
        example_inputs: Inputs whose `input_ids` are used for the verification. None uses the model's `dummy_inputs`.
        path: The file to write. If it exists, it must be a previous export.
        tokenizer: The model's tokenizer. The file holds its vocabulary and its chat template.
        embedding_format: How to store an embedding or a head that the model doesn't quantize. "none" keeps its
            values, and "q8_0" rounds it to 8 bits. "auto" is "q8_0" if the model has quantized weights.

    Returns:
        The path of the file.

    Raises:
        ExportError: If llama.cpp can't reproduce the architecture, a format or the tokenizer, or an unrelated file
            would be overwritten.
    """
    path = Path(path).expanduser()
    validate_options(embedding_format=embedding_format)
    check_destination(path)
    model_copy = copy_transformers_model(model)
    architecture, hyperparameters, writer = _convert_metadata(model_copy, tokenizer)
    writer.add_name(path.stem)
    destination = path.resolve()
    disable_kv_cache(model_copy)
    input_ids = get_input_ids(model_copy.dummy_inputs if example_inputs is None else example_inputs)
    input_ids = input_ids[:2, :_MAX_EXAMPLE_LENGTH]
    encodings = _encode_weights(model_copy, input_ids)
    is_quantized = any(encoded.fmt.is_scaled for encoded in encodings.values())
    rounds_embedding = is_quantized if embedding_format == "auto" else embedding_format == "q8_0"
    tensors = convert_parameters(
        model_copy, architecture, hyperparameters, encodings, parse_format("q8_0") if rounds_embedding else None
    )
    _verify_against_standard_model(model_copy, architecture, encodings, input_ids)
    with create_staging_directory(destination) as staging_directory:
        _write_file(writer, tensors, staging_directory / destination.name)
        commit_files(staging_directory, destination.parent, [destination.name], _list_previous_files(destination))
    if architecture.omitted_paths:
        warnings.warn(
            f"{path} holds only the text model, without {', '.join(architecture.omitted_paths)}", stacklevel=2
        )
    return path


def validate_options(embedding_format: str = "none") -> None:
    """Checks the keyword arguments of `export_gguf` that don't depend on the model."""
    if embedding_format not in ("auto", "q8_0", "none"):
        raise ValueError(f"embedding_format must be 'auto', 'q8_0' or 'none', not {embedding_format!r}")


def validate_model(model: nn.Module, tokenizer: Any) -> None:
    """Raises `ExportError` if llama.cpp can't reproduce the architecture, the config or the tokenizer."""
    _convert_metadata(next(filter(is_pretrained_model, model.modules()), model), tokenizer)


def _convert_metadata(model: Any, tokenizer: Any) -> tuple[GgufArchitecture, GgufHyperparameters, gguf.GGUFWriter]:
    """Returns the model's architecture and hyperparameters, and a writer that holds them and the tokenizer."""
    try:
        architecture = get_gguf_architecture(model)
        hyperparameters = get_gguf_hyperparameters(model, architecture)
    except ValueError as error:
        raise ExportError(str(error)) from None
    writer = gguf.GGUFWriter(None, architecture.gguf_name)
    writer.add_quantized_by(PRODUCER_NAME)
    for key, value in hyperparameters.values.items():
        add_value = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
        add_value(f"{architecture.gguf_name}.{key}", value)
    add_tokenizer(writer, tokenizer, hyperparameters.values["vocab_size"], model.generation_config)
    return architecture, hyperparameters, writer


def check_destination(path: Path) -> None:
    """Raises `ExportError` if `path` exists and is not a previous export."""
    check_not_directory(path, "model.gguf")
    path = path.resolve()
    check_overwrite(path.parent, [path.name], _list_previous_files(path))


def _list_previous_files(path: Path) -> list[str]:
    if not path.is_file():
        return []
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTE_COUNT)
    is_export = header.startswith(b"GGUF") and PRODUCER_NAME.encode() in header.partition(b"general.quantized_by")[2]
    return [path.name] if is_export else []


def _encode_weights(model: nn.Module, input_ids: Tensor) -> dict[str, Encoded]:
    """Returns the codes and scales by parameter name, after checking the formats of the activations."""
    weights, activations = record_quantizer_calls(FlatModel(model, {"input_ids": input_ids}))
    encodings = {name: weight.quantizer.encode(weight.view, weight.axis) for name, weight in weights.items()}
    for name, quantizer in activations.items():
        if not quantizer.fmt.is_identity and not _is_runtime_activation(name, quantizer.eval_format, encodings):
            raise ExportError(
                f"{name} is quantized to {quantizer.fmt}, but llama.cpp rounds only the inputs of "
                f"{', '.join(BLOCK_TYPES)} weights, to q8_0: train with activations=None or 'q8_0'"
            )
    module_names = {module: name for name, module in model.named_modules()}
    paths = {forward.path: module_names[forward.ref.module] for forward in get_guarded_forwards(model)}
    result = {}
    for name, weight in weights.items():
        rank = weight.view.ndim
        if weight.view.shape != weight.parameter.shape or normalize_axes(weight.axis, rank) != (rank - 1,):
            raise ExportError(f"{name} isn't quantized along the rows of a whole parameter, as GGUF requires")
        result[f"{paths[get_module_path(weight.quantizer)]}.{name.rpartition('.')[2]}"] = encodings[name]
    return result


def _is_runtime_activation(name: str, fmt: Format, encodings: Mapping[str, Encoded]) -> bool:
    """Returns whether llama.cpp applies `fmt` at the site `name`, as it does before a product with quantized blocks."""
    weight = encodings.get(f"{name.removesuffix('.input')}.weight")
    return weight is not None and weight.fmt.is_scaled and fmt == parse_format("q8_0", "activation")


def _verify_against_standard_model(
    model: Any, architecture: GgufArchitecture, encodings: Mapping[str, Encoded], input_ids: Tensor
) -> None:
    """Checks that `model` computes what transformers' own class does with the dequantized weights.

    The file holds only a config and weights, so it would lose a hook, a replaced module or an approximated op.
    """
    import transformers

    def quantize_weights_only(quantizer: Quantizer, tensor: Tensor, axis: Axis) -> Tensor:
        return decode(quantizer.encode(tensor, axis)) if quantizer.name.endswith(".weight") else tensor

    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
        with CAST_OVERRIDE(quantize_weights_only):
            expected = model(input_ids=input_ids, return_dict=True).logits
        try:
            standard_model = create_model_without_weights(getattr(transformers, architecture.class_name), model.config)
            state = model.state_dict() | {name: decode(encoded) for name, encoded in encodings.items()}
            for name, value in state.items():  # one Parameter each, because quantization may untie them
                path, _, key = name.rpartition(".")
                module = standard_model.get_submodule(path)
                if getattr(module, key).shape != value.shape:
                    raise ValueError(f"{name} has shape {tuple(value.shape)}, which the config doesn't describe")
                setattr(module, key, nn.Parameter(value, requires_grad=False))
            for name, buffer in standard_model.named_buffers():
                buffer.data = buffer.to(model.get_buffer(name).dtype)
            actual = standard_model.eval()(input_ids=input_ids, return_dict=True).logits
        except Exception as error:
            raise ExportError(
                f"the model isn't a standard {architecture.class_name}: {format_root_cause(error)}"
            ) from error
    tolerance = max(1e-4, 4 * torch.finfo(model.dtype).eps) * expected.float().norm()
    if actual.shape != expected.shape or not (actual - expected).float().norm() <= tolerance:
        raise ExportError(
            f"the model's logits differ from those of a standard {architecture.class_name} with the same weights: GGUF "
            "can't hold a hook, a replaced module or an approximated op"
        )


def _write_file(writer: gguf.GGUFWriter, tensors: Mapping[str, PackedTensor], path: Path) -> None:
    matrix_types = Counter(tensor.tensor_type for tensor in tensors.values() if tensor.data.ndim > 1)
    writer.add_file_type(_FILE_TYPES[matrix_types.most_common(1)[0][0]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.data.numpy(), raw_dtype=tensor.tensor_type)
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
