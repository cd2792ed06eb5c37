"""Saves, finds and verifies the checkpoint files of a run."""

import os
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from composer import Logger, State
from composer.callbacks import CheckpointSaver
from composer.utils import dist

from ...configs import RecipeError
from .progress import DivergedError, print_rank_zero

LATEST_FILENAME = "latest-rank0.pt"
"""A symbolic link that Composer updates once a checkpoint is completely written."""


def list_checkpoints(directory: Path) -> list[Path]:
    """Returns the checkpoint files in `directory`, oldest first, without verifying them."""
    matches = {path: re.fullmatch(r"ep\d+-ba(\d+)-rank0\.pt", path.name) for path in directory.glob("*.pt")}
    return [path for _, path in sorted((int(match[1]), path) for path, match in matches.items() if match)]


def _is_intact(path: Path) -> bool:
    """Whether the archive is complete and passes its CRC checks, which `torch.load` skips."""
    with path.open("rb") as file:
        try:
            return zipfile.ZipFile(file).testzip() is None
        except Exception:  # damaged headers raise many types, from struct.error to NotImplementedError
            return False


def _find_intact_checkpoint(directory: Path) -> tuple[Path | None, list[Path], list[Path]]:
    """Returns the newest intact checkpoint, and the newer files: interrupted writes, then files damaged later."""
    paths = list_checkpoints(directory)
    checkpoint = next(filter(_is_intact, reversed(paths)), None)
    newer_paths = paths[paths.index(checkpoint) + 1 :] if checkpoint else paths
    is_interrupted = checkpoint and checkpoint.resolve() == (directory / LATEST_FILENAME).resolve()
    return (checkpoint, newer_paths, []) if is_interrupted else (checkpoint, [], newer_paths)


def resolve_checkpoint(path: Path) -> Path:
    """Returns `path` if it is a file, or else the last checkpoint of a run directory or checkpoint directory.

    Raises:
        RecipeError: If there is no checkpoint, or it is truncated or corrupt.
    """
    if path.is_file():
        checkpoint, damaged_paths = path, [path] if path.suffix == ".pt" and not _is_intact(path) else []
    else:
        checkpoint, _, damaged_paths = _find_intact_checkpoint(next(path.glob("checkpoints"), path))
    if damaged_paths:
        alternative = f" The newest intact one is {checkpoint}." if checkpoint not in (None, path) else ""
        raise RecipeError(f"{damaged_paths[-1]}: the checkpoint is truncated or corrupt.{alternative}")
    if checkpoint is None:
        raise RecipeError(f"{path}: {'holds no checkpoint' if path.exists() else 'no such file or directory'}")
    return checkpoint


def find_resume_checkpoint(directory: Path, has_results: bool) -> Path | None:
    """Returns the newest intact checkpoint, and removes newer, unusable files from the rotation.

    Args:
        directory: The checkpoint directory of a run that this process has locked.
        has_results: Whether the run has finished before.

    Returns:
        The checkpoint, or None if the run stopped before it completed its first one.

    Raises:
        RecipeError: If the run had a checkpoint and none is intact. Nothing is changed in that case.
    """
    checkpoint, interrupted_paths, damaged_paths = _find_intact_checkpoint(directory)
    if checkpoint is None and (has_results or os.path.lexists(directory / LATEST_FILENAME)):
        cause = f"{damaged_paths[-1]} is truncated or corrupt" if damaged_paths else f"{directory} has no checkpoint"
        raise RecipeError(f"--resume: {cause}. Restore a copy, or start a new run from this run's recipe.yaml.")
    for path in interrupted_paths:
        path.unlink()
    for path in damaged_paths:
        print_rank_zero(f"{path} is truncated or corrupt; renamed it to {path.replace(f'{path}.corrupt').name}")
    return checkpoint


class RunCheckpointSaver(CheckpointSaver):
    """Saves only finite training state, and counts the checkpoints from before a resume in its rotation."""

    __qualname__ = "CheckpointSaver"  # Composer stores a callback's state under this key

    def __init__(self, directory: Path, save_interval: Any, keep_count: int) -> None:
        super().__init__(directory, save_interval=save_interval, num_checkpoints_to_keep=keep_count, overwrite=True)
        if dist.get_global_rank() == 0:
            self.saved_checkpoints = list(map(str, list_checkpoints(directory)))

    def save_checkpoint(self, state: State, logger: Logger) -> None:
        """Saves a checkpoint now, whatever the interval."""
        self._save_checkpoint(state, logger)

    def _save_checkpoint(self, state: State, logger: Logger) -> None:
        # The loss precedes the optimizer step, so a finite loss doesn't imply finite weights.
        optimizer_states = [entry for optimizer in state.optimizers for entry in optimizer.state.values()]
        tensors = [value for entry in optimizer_states for value in entry.values() if torch.is_tensor(value)]
        tensors += [parameter for parameter in state.model.parameters() if parameter.requires_grad]
        is_finite = all(getattr(tensor, "to_local", tensor.detach)().isfinite().all() for tensor in tensors)
        is_finite &= not any(buffer.isnan().any() for buffer in state.model.buffers())  # a mask may contain -inf
        if not all(dist.all_gather_object(is_finite)):
            step = state.timestamp.batch.value
            raise DivergedError(f"training diverged: the weights or optimizer state are not finite at step {step}")
        super()._save_checkpoint(state, logger)

    def _rotate_checkpoints(self, sharding_enabled: bool = False) -> None:
        with Path(self.saved_checkpoints[-1]).open("r+b") as file:
            os.fsync(file)  # the new checkpoint must be on disk before the previous one is deleted
        super()._rotate_checkpoints(sharding_enabled)
