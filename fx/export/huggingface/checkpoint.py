"""Writing of a transformers checkpoint, in 16 bits where that is exact."""

import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file
from torch import Tensor

_WEIGHTS_FILE_NAME = "model.safetensors"


def _is_exact_in(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == torch.float32 and torch.equal(tensor.to(dtype).float(), tensor)


def save_checkpoint(
    model: Any,
    directory: Path,
    state: dict[str, Tensor],
    entries: dict[str, Tensor] | None = None,
    config_updates: dict[str, Any] | None = None,
) -> None:
    """Saves `model` as `save_pretrained` does.

    Weights that were loaded from 16 bits into float32, and still have those values, are stored in 16 bits again. If all
    do, that is the dtype in the config too.

    Args:
        model: A transformers model.
        directory: An empty directory.
        state: The part of the model's `state_dict` to save.
        entries: Further tensors, by their keys in the checkpoint.
        config_updates: Values that replace those in the config.
    """
    model.save_pretrained(directory, state_dict=state, max_shard_size=2**60)
    tensors = load_file(directory / _WEIGHTS_FILE_NAME) | (entries or {})
    # Runtimes keep scalar scales in float32, and transformers decodes stacked experts in the dtype of their scales.
    float_keys = [
        key
        for key, tensor in tensors.items()
        if tensor.dtype == torch.float32 and tensor.numel() > 1 and not (".experts." in key and key.endswith("_scale"))
    ]
    updates, is_changed = {}, bool(entries or config_updates)
    for dtype in (torch.bfloat16, torch.float16) if model.dtype == torch.float32 else (model.dtype,):
        exact_keys = [key for key in float_keys if _is_exact_in(tensors[key], dtype)]
        if any(tensors[key].ndim > 1 for key in exact_keys):
            tensors |= {key: tensors[key].to(dtype) for key in exact_keys}
            updates = {"dtype": str(dtype).removeprefix("torch.")} if exact_keys == float_keys else {}
            is_changed = True
            break
    if not is_changed:
        return
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}  # they may be mapped from the file
    (directory / _WEIGHTS_FILE_NAME).unlink()
    save_torch_state_dict(tensors, directory)
    config_path = directory / "config.json"
    config = json.loads(config_path.read_text(encoding="utf-8")) | updates | (config_updates or {})
    if "torch_dtype" in config and "dtype" in config:  # the key of transformers 4
        config["torch_dtype"] = config.pop("dtype")
    config_path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
