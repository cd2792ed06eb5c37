"""Conversion of a model's parameters into GGUF tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ...numerics import Encoded, Format, encode
from ...targets import GgufArchitecture, GgufHyperparameters
from ..errors import ExportError
from .packing import BLOCK_SIZE, PackedTensor, pack_encoded, pack_floats

EMBEDDING, HEAD = "token_embd", "output"


def convert_parameters(
    model: nn.Module,
    architecture: GgufArchitecture,
    hyperparameters: GgufHyperparameters,
    encodings: Mapping[str, Encoded],
    embedding_format: Format | None,
) -> dict[str, PackedTensor]:
    """Returns the tensors of the file by GGUF name.

    Args:
        model: The transformers model.
        architecture: Its entry in the table.
        hyperparameters: The result of `get_gguf_hyperparameters`.
        encodings: The codes and scales of the quantized parameters, by parameter name.
        embedding_format: The format for an embedding or a head without an encoding, or None to keep its values.

    Raises:
        ExportError: If llama.cpp doesn't load one of the parameters, or has no type for it.
    """
    module_names = _map_module_names(architecture, hyperparameters.values["block_count"])
    tensors = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name.startswith(architecture.omitted_paths):
            continue
        path, _, suffix = name.rpartition(".")
        role = module_names.get(path, "").rpartition(".")[2]
        if not role or not (suffix == "weight" or (suffix == "bias" and role in architecture.biased_modules)):
            raise ExportError(f"llama.cpp's {architecture.gguf_name} has no tensor for the parameter {name}")
        values, encoded = parameter.detach(), encodings.get(name)
        if not values.isfinite().all():
            raise ExportError(f"the parameter {name} contains NaN or infinity")
        if encoded is not None and values.ndim != 2:
            raise ExportError(f"{name} is quantized to {encoded.fmt}, but llama.cpp keeps norms and biases in float32")
        if encoded is None and embedding_format and role in (EMBEDDING, HEAD) and values.shape[1] % BLOCK_SIZE == 0:
            encoded = encode(values, embedding_format)
        if role.endswith("norm"):
            query_scale = hyperparameters.query_scale if role == "attn_q_norm" else 1.0
            values = (values.float() + architecture.norm_offset) * query_scale
        packed = pack_floats(values) if encoded is None else pack_encoded(encoded, name)
        if architecture.interleaves_rope and role in ("attn_q", "attn_k"):
            rows = packed.data.reshape(len(values), -1)
            packed = PackedTensor(
                _interleave_rows(rows, hyperparameters.head_dim).reshape(packed.data.shape), packed.tensor_type
            )
        tensors[f"{module_names[path]}.{suffix}"] = packed
    if tensors[f"{HEAD}.weight"].has_same_contents(tensors[f"{EMBEDDING}.weight"]):
        del tensors[f"{HEAD}.weight"]  # llama.cpp then uses the embedding
    if hyperparameters.rope_divisors is not None:
        tensors["rope_freqs.weight"] = pack_floats(hyperparameters.rope_divisors)
    return tensors


def _map_module_names(architecture: GgufArchitecture, layer_count: int) -> dict[str, str]:
    prefix = architecture.decoder_path
    return {f"{prefix}.embed_tokens": EMBEDDING, f"{prefix}.norm": "output_norm", "lm_head": HEAD} | {
        f"{prefix}.layers.{index}.{path}": f"blk.{index}.{name}"
        for index in range(layer_count)
        for path, name in architecture.layer_modules.items()
    }


def _interleave_rows(rows: Tensor, head_dim: int) -> Tensor:
    """Alternates the rows of the two halves of each head."""
    return rows[torch.arange(len(rows)).reshape(-1, 2, head_dim // 2).transpose(1, 2).flatten()]
