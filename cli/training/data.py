"""The training and validation datasets of a run, and their data loaders."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from composer import DataSpec, Evaluator
from composer.utils import dist
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

from ...configs import Recipe, RecipeError
from ...configs.schema import Data

IGNORE_INDEX = -100
"""The label of a position that has no loss."""
BATCHES_PER_LENGTH_GROUP = 50


@dataclass
class DatasetSplits:
    """The datasets that a task builds.

    Attributes:
        train: The map-style training dataset.
        validation: The map-style held-out dataset.
        collate_fn: Combines samples of either dataset into a batch.
        class_names: The name of each class index, or None if the task has no classes.
        lengths: The length of each training sample, or None if all are equal.
        is_padded: Whether batches come from `collate_padded`, so that samples differ in their number of targets.
        data_format: `chat` if the chat template was applied, `completion` for concatenated pairs, or else `text`.
    """

    train: Any
    validation: Any
    collate_fn: Callable[[list[Any]], Any]
    class_names: list[str] | None = None
    lengths: Sequence[int] | None = None
    is_padded: bool = False
    data_format: str = "text"

    def __str__(self) -> str:
        classes = (
            f", in {len(self.class_names)} classes: {', '.join(self.class_names):.200}" if self.class_names else ""
        )
        return f"{len(self.train):,} training and {len(self.validation):,} held-out samples{classes}"

    def get_example_batch(self) -> Any:
        """Returns a batch of two validation samples, without advancing the random number generator."""
        with torch.random.fork_rng(devices=[]):
            return self.collate_fn([self.validation[index % len(self.validation)] for index in range(2)])


def get_holdout_count(sample_count: int, fraction: float) -> int:
    """Returns how many of `sample_count` samples to hold out, leaving at least one on either side."""
    return min(max(1, round(sample_count * fraction)), sample_count - 1)


def split_table(train_table: Dataset, eval_table: Dataset | None, data_config: Data) -> tuple[Dataset, Dataset]:
    """Returns both tables. Without `eval_table`, random rows of `train_table` are held out.

    Raises:
        RecipeError: If there is only one row to split.
    """
    if eval_table is not None:
        return train_table, eval_table
    if len(train_table) < 2:
        raise RecipeError(f"{data_config.path}: has one usable row, but training and evaluation each need one")
    # The seed is fixed, so that runs with different seeds are evaluated on the same rows.
    indices = np.random.default_rng(0).permutation(len(train_table))
    count = get_holdout_count(len(train_table), data_config.holdout)
    return train_table.select(np.sort(indices[count:])), train_table.select(np.sort(indices[:count]))


def collate_padded(pad_token_id: int, samples: list[dict[str, Any]]) -> dict[str, Tensor]:
    """Pads `input_ids` and `labels` on the right, and adds `attention_mask`."""
    input_ids, labels = ([torch.tensor(sample[key]) for sample in samples] for key in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(input_ids, batch_first=True, padding_value=pad_token_id),
        "attention_mask": pad_sequence(list(map(torch.ones_like, input_ids)), batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORE_INDEX),
    }


class LengthGroupedSampler(DistributedSampler[int]):
    """Shuffles the samples, sorts each group of 50 batches by length, and shuffles the batches.

    Composer sets the epoch of a `DistributedSampler` only, so transformers' sampler would not resume exactly.
    """

    def __init__(self, lengths: Sequence[int], global_batch_size: int, world_size: int, rank: int, seed: int) -> None:
        self.lengths, self.global_batch_size = np.asarray(lengths), global_batch_size
        used_indices: Any = range(len(lengths) // global_batch_size * global_batch_size)
        super().__init__(used_indices, world_size, rank, seed=seed, drop_last=True)

    def __iter__(self) -> Iterator[int]:
        generator = np.random.default_rng([self.seed, self.epoch])
        indices = generator.permutation(len(self.lengths))[: self.total_size]
        group_numbers = np.arange(len(indices)) // (BATCHES_PER_LENGTH_GROUP * self.global_batch_size)
        batches = indices[np.lexsort((self.lengths[indices], group_numbers))].reshape(-1, self.global_batch_size)
        return iter(generator.permutation(batches)[:, self.rank :: self.num_replicas].flatten().tolist())


def build_dataloaders(splits: DatasetSplits, recipe: Recipe) -> tuple[DataSpec, Evaluator]:
    """Builds this rank's training loader and evaluator.

    Raises:
        RecipeError: If `data.batch_size` is not a multiple of the world size, or exceeds the training set.
    """
    batch_size, world_size, rank = recipe.data.batch_size, dist.get_world_size(), dist.get_global_rank()
    if batch_size % world_size:
        raise RecipeError(f"data.batch_size: {batch_size} is not divisible by the {world_size} processes")
    if len(splits.train) < batch_size:
        raise RecipeError(f"data.batch_size: {batch_size} is more than the {len(splits.train)} training samples")
    if recipe.data.group_by_length and splits.lengths is None:
        raise RecipeError("data.group_by_length: the samples of this data all have the same length")

    def build_loader(dataset: Any, global_batch_size: int, is_train: bool) -> DataLoader[Any]:
        sampler = DistributedSampler(dataset, world_size, rank, is_train, seed=recipe.seed, drop_last=is_train)
        if is_train and recipe.data.group_by_length and splits.lengths is not None:
            sampler = LengthGroupedSampler(splits.lengths, global_batch_size, world_size, rank, recipe.seed)
        return DataLoader(
            dataset,
            batch_size=max(1, global_batch_size // world_size),
            sampler=sampler,
            drop_last=is_train,
            collate_fn=splits.collate_fn,
            num_workers=recipe.data.num_workers,
            pin_memory=torch.cuda.is_available(),
            # Without its own generator a loader draws from the global one, and evaluation would change training.
            generator=torch.Generator().manual_seed(recipe.seed + rank),
        )

    # By default, evaluation processes no more samples at once than a training microbatch does.
    microbatch_size = recipe.trainer.get("device_train_microbatch_size")
    eval_batch_size = min(batch_size, microbatch_size * world_size) if isinstance(microbatch_size, int) else batch_size
    evaluator = Evaluator(
        label="eval",
        dataloader=build_loader(splits.validation, recipe.data.eval_batch_size or eval_batch_size, is_train=False),
        device_eval_microbatch_size="auto" if microbatch_size == "auto" else None,
    )

    def count_tokens(batch: Any) -> dict[str, int]:
        labels = batch["labels"][:, 1:] if recipe.task == "causal_lm" else batch["labels"]
        return {"total": int(batch["attention_mask"].sum()), "loss_generating": int((labels != IGNORE_INDEX).sum())}

    train_loader = build_loader(splits.train, batch_size, is_train=True)
    return DataSpec(train_loader, get_num_tokens_in_batch=count_tokens if splits.is_padded else None), evaluator
