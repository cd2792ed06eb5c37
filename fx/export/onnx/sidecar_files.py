"""The files beside an ONNX file: the tokenizer or image processor, the model's configs and the class names.

They have fixed names, which other files in the directory may have too. A manifest records the hash of each file that
an export created, so that a later export replaces no file of the user's and none that another model needs.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ...adapters import is_pretrained_model
from ..destination import commit_files, create_staging_directory

_MANIFEST_SUFFIX = ".composer_fx.json"


def write_sidecar_files(path: Path, model: nn.Module, tokenizer: Any, class_names: Sequence[str] | None) -> None:
    """Writes the files beside the ONNX file at `path`, or in `path` + ".files" if that would replace another file."""
    directory, manifest_path = path.parent, path.with_name(path.name + _MANIFEST_SUFFIX)
    other_manifests = set(directory.glob(f"*{_MANIFEST_SUFFIX}")) - {manifest_path}
    shared_names = {name for other in other_manifests for name in _read_manifest(other)}
    previous_names = {
        name
        for name, digest in _read_manifest(manifest_path).items()
        if digest and name not in shared_names and _hash_file(directory / name) == digest
    }
    with create_staging_directory(path) as staging_directory:
        source_directory = staging_directory / f"{path.name}.files"
        source_directory.mkdir()
        _save_files(source_directory, model, tokenizer, class_names)
        digests = _hash_directory(source_directory)
        if any(_hash_file(directory / name) not in (None, digests[name]) for name in digests.keys() - previous_names):
            source_directory, digests = staging_directory, _hash_directory(staging_directory)
        # An identical file that this export didn't create is used, but is never replaced or deleted.
        reused_names = {
            name for name in digests.keys() - previous_names if _hash_file(directory / name) == digests[name]
        }
        commit_files(source_directory, directory, sorted(digests.keys() - reused_names), previous_names)
    manifest_path.unlink(missing_ok=True)
    if digests:
        manifest_path.write_text(json.dumps({"files": digests | dict.fromkeys(reused_names)}, indent=2))


def list_sidecar_files(path: Path) -> list[Path]:
    """Returns the files that belong to the ONNX file at `path`."""
    return [path.parent / name for name in _read_manifest(path.with_name(path.name + _MANIFEST_SUFFIX))]


def _save_files(directory: Path, model: nn.Module, tokenizer: Any, class_names: Sequence[str] | None) -> None:
    if tokenizer is not None:
        tokenizer.save_pretrained(directory)
        pretrained_model: Any = next(filter(is_pretrained_model, model.modules()), None)
        if pretrained_model is not None:
            pretrained_model.config.to_json_file(directory / "config.json")
            if pretrained_model.can_generate():
                pretrained_model.generation_config.to_json_file(directory / "generation_config.json")
    if class_names is not None:
        (directory / "classes.json").write_text(json.dumps(list(class_names), ensure_ascii=False), encoding="utf-8")


def _hash_directory(directory: Path) -> dict[str, str | None]:
    return {file.relative_to(directory).as_posix(): _hash_file(file) for file in directory.rglob("*") if file.is_file()}


def _hash_file(path: Path) -> str | None:
    """Returns the SHA-256 of a file, None if nothing is at `path`, and "" for a directory."""
    if not path.exists():
        return None
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""


def _read_manifest(path: Path) -> dict[str, str | None]:
    """Returns the hashes by relative path. A missing or corrupt manifest lists nothing."""
    try:
        files = dict(json.loads(path.read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return {
        name: digest for name, digest in files.items() if not Path(name).is_absolute() and ".." not in Path(name).parts
    }
