"""Sampling the part of a batch that a residual branch keeps."""

import hashlib
import math
from collections import OrderedDict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._torch_compat import maybe_mark_dynamic
from ...utils import HOST_CONTROL, dynamo_disable
from ..slicing import AxisLayout, IndexSelection, scatter_slices

_CAPACITY_STEPS = 20  # compiled code runs a fixed fraction of the batch, rounded up to a multiple of 1/20
_MAX_REPLAYED_CALLS = 1024
GeneratorStates = list[tuple[torch.Generator, Tensor]]


class StepSeed:
    """The position in training that all ranks agree on, set before each microbatch."""

    def __init__(self) -> None:
        self.value: tuple[int, int, int] | None = None  # seed, step, microbatch


def _hash_to_uniform(*key: object) -> float:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=6).digest(), "little") / 2**48


class DropRateState:
    """The drop rate of one residual, shared by all graphs that contain it."""

    def __init__(self, name: str, step_seed: StepSeed) -> None:
        self.name, self.step_seed = name, step_seed
        self.draw_group = name  # the residuals of one group have the same rate, and share a draw if they can
        self.layout: AxisLayout | None = AxisLayout(0)
        self.graph_position: tuple[str, int] = "", 0  # the arguments of `DepthIndex.get_sort_key`
        self.sort_key: tuple[int, ...] = ()  # its result
        self.drop_path_rate = 0.0  # of the model's own DropPath in the branch
        self._call_count = 0
        self._replayed_values: OrderedDict[float, float] = OrderedDict()
        self.set_rate(0.0, 1.0, 1.0)

    def set_rate(self, full_rate: float, factor: float, compiled_factor: float) -> None:
        """Drops at `full_rate * factor`. Compiled code skips at `full_rate * compiled_factor`, and masks the rest."""
        self.full_rate, self.keep_prob = full_rate, 1.0 - full_rate * factor
        with torch.inference_mode(False):
            self.keep_prob_tensor = torch.tensor(self.keep_prob, device="cpu")  # a float would be compiled in
        self.capacity = math.ceil(round((1.0 - full_rate * compiled_factor) * _CAPACITY_STEPS, 6))

    def sample_keep_count(self, batch_size: int) -> int:
        """Returns `batch_size * keep_prob`, rounded stochastically so that the keep probability is exact."""
        return min(batch_size, math.floor(batch_size * self.keep_prob + self._sample_shared_uniform()))

    def _sample_shared_uniform(self) -> float:
        """Returns the same value on every rank, so that none waits for another, and again in a recomputation."""
        if self.step_seed.value is not None:
            return _hash_to_uniform(*self.step_seed.value, self.name)
        value = torch.rand(1, device="cpu", dtype=torch.float64).tolist()[0]  # checkpointing replays the global RNG
        if not (dist.is_available() and dist.is_initialized()):
            return value
        if value not in self._replayed_values:
            self._call_count += 1
            self._replayed_values[value] = _hash_to_uniform(self._call_count, self.name)
            if len(self._replayed_values) > _MAX_REPLAYED_CALLS:
                self._replayed_values.popitem(last=False)
        return self._replayed_values[value]


class SampleSelection(IndexSelection):
    """The samples that a branch runs on, and those among them that it keeps."""

    def __init__(
        self,
        length: int,
        index: Tensor | None,
        scale: Tensor | float,
        keep_count: int,
        keep_index: Tensor | None = None,
    ) -> None:
        super().__init__(length, index, scale)
        self.keep_count, self.keep_index = keep_count, keep_index  # no `keep_index`: it keeps all of them, or none
        self.runs_branch, self.skips_branch = True, False
        self.draw: Any = None  # the random values from which `KeepIndexSampler` made it


class KeepIndexSampler(nn.Module):
    """Samples a `SampleSelection`. It masks if `gathers` is False or fewer than `min_keep_count` samples are kept."""

    def __init__(self, state: DropRateState, gathers: bool, min_keep_count: int = 1) -> None:
        super().__init__()
        self.state, self.gathers, self.min_keep_count = state, gathers, min_keep_count
        self.can_skip_branch = False  # set once the branch is conditional in the graph

    def forward(
        self, batch: int | SampleSelection, device: torch.device, shared: SampleSelection | None = None
    ) -> SampleSelection:
        """Samples from a batch size, or from the samples that the selection of an enclosing branch keeps.

        With `shared`, the selection of another branch at the same rate, it keeps the samples that this one keeps.
        """
        if torch.compiler.is_compiling() and HOST_CONTROL.is_enabled:
            return self._sample_on_host(batch, device, shared)
        if isinstance(batch, SampleSelection):
            length, candidate_count, index = batch.size, batch.keep_count, batch.keep_index
        else:
            length, candidate_count, index = batch, batch, None
        if torch.compiler.is_compiling():
            draw = self._draw_with_static_shapes(length, device) if shared is None else shared.draw
            selection = self._select_with_static_shapes(length, *draw)
        else:
            draw: Any = self._draw_samples(candidate_count, index, device) if shared is None else shared.draw
            selection = self._select_samples(length, *draw, device=device)
        selection.draw = draw
        return selection

    @dynamo_disable
    def _sample_on_host(self, *arguments: Any) -> SampleSelection:
        """Samples as in eager mode. The compiled branch then depends on neither the rate nor the exact count."""
        selection = self.forward(*arguments)
        if not isinstance(selection.scale, Tensor):
            selection.scale = torch.full((selection.size,), selection.scale, device=arguments[1])
        if selection.index is not None and selection.size > 1:
            for tensor in (selection.index, selection.scale):
                maybe_mark_dynamic(tensor, [0])
        return selection

    def _draw_samples(
        self, candidate_count: int, index: Tensor | None, device: torch.device
    ) -> tuple[int, Tensor | None]:
        """Returns the number of kept samples, and their indices."""
        count = self.state.sample_keep_count(candidate_count)
        if 0 < count < candidate_count:
            subset = torch.randperm(candidate_count, device=device)[:count]
            index = subset if index is None else index[subset]
        return count, index

    def _select_samples(self, length: int, count: int, index: Tensor | None, device: torch.device) -> SampleSelection:
        scale = 1.0 / self.state.keep_prob
        if count == 0:
            selection = SampleSelection(length, None, 0.0, 0)
            selection.runs_branch, selection.skips_branch = not self.can_skip_branch, self.can_skip_branch
            return selection
        if index is None or (self.gathers and count >= self.min_keep_count):
            return SampleSelection(length, index, scale, count)
        return SampleSelection(
            length, None, torch.zeros(length, device=device).index_fill_(0, index, scale), count, index
        )

    def _draw_with_static_shapes(self, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns a permutation of the samples, with the kept ones first, and the scale for each of its entries."""
        keep_prob = self.state.keep_prob_tensor
        is_kept = torch.arange(1, length + 1, device=device) <= length * keep_prob + torch.rand((), device=device)
        return torch.rand(length, device=device).argsort(), is_kept / keep_prob

    def _select_with_static_shapes(self, length: int, permutation: Tensor, scale: Tensor) -> SampleSelection:
        """Runs the most samples that can be kept, and scales the surplus by zero, so that one compilation suffices."""
        size = (length * self.state.capacity + _CAPACITY_STEPS - 1) // _CAPACITY_STEPS
        if self.gathers and max(2, self.min_keep_count) <= size < length:
            return SampleSelection(length, permutation[:size], scale[:size], size)
        return SampleSelection(length, None, scale.scatter(0, permutation, scale), length)


def fork_rng_state(device: torch.device) -> GeneratorStates:
    """Reseeds the global generators from the CPU's, and returns their states for `restore_rng_state`.

    Dropout in a branch consumes random numbers in proportion to the samples that it runs on. Without the fork, later
    branches would keep different samples when skipping than when masking.
    """
    if torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return []
    seed = torch.randint(2**62, (1,), device="cpu").tolist()[0]
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [(generator, generator.get_state()) for generator in generators]
    for generator in generators:
        generator.manual_seed(seed ^ generator.initial_seed())
    return states


def restore_rng_state(states: GeneratorStates) -> None:
    """Ends a fork that `fork_rng_state` began."""
    for generator, state in states:
        generator.set_state(state)


class BranchMask(nn.Module):
    """Masks a branch in a user's GraphModule, whose shapes are unknown until it runs."""

    def __init__(self, state: DropRateState, drops_whole_batch: bool) -> None:
        super().__init__()
        self.sampler, self.drops_whole_batch = KeepIndexSampler(state, gathers=False), drops_whole_batch

    def forward(self, branch: Tensor, skip: Tensor) -> Tensor:
        """Returns `branch`, scaled for the kept samples and zero for the others."""
        state = self.sampler.state
        if not self.training or state.keep_prob == 1 or branch.shape != skip.shape or not branch.ndim:
            return branch
        if self.drops_whole_batch or branch.ndim < 2 or state.layout is None:
            return scatter_slices(branch, self.sampler(1, branch.device), None)
        axis = state.layout.axis
        return scatter_slices(branch, self.sampler(branch.shape[axis], branch.device), AxisLayout(axis))
