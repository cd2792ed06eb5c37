"""Draws calibration batches from a run's training data, without disturbing the loop's own iteration."""

import copy
from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from ..utils import is_distributed


def sample_batches(batches: Iterable[Any], batch_count: int, seed: int) -> list[Any]:
    """Returns this rank's part of `batch_count` batches, or fewer if `batches` is shorter.

    A DataLoader is not iterated, since its sampler and workers have state. A new one reads the same dataset.
    """
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)
    loader = getattr(batches, "base_dataloader", batches)  # inside Accelerate's wrapper
    if isinstance(loader, DataLoader):
        sampler: Any = loader.batch_sampler
        batch_size = loader.batch_size or (
            sampler and (getattr(sampler, "batch_size", None) or _get_first_length(sampler))
        )
        is_iterable = isinstance(loader.dataset, IterableDataset)
        batches = DataLoader(
            copy.copy(loader.dataset) if is_iterable else loader.dataset,
            batch_size or None,
            shuffle=not is_iterable,
            collate_fn=loader.collate_fn,
            generator=torch.Generator().manual_seed(seed + rank),
        )
    with torch.random.fork_rng([]):  # random augmentations must not shift the run's random numbers
        return list(islice(batches, -(-batch_count // world_size)))


def _get_first_length(batch_sampler: Iterable[Any]) -> int:
    with torch.random.fork_rng([]):
        return len(next(iter(copy.deepcopy(batch_sampler))))
