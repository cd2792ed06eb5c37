"""Rounds the weights in execution order, each against the inputs of the model that is quantized up to it.

Every batch runs twice, as the float model and as the quantized one. Each forward pass is suspended at the next weight,
until all have arrived and that weight is rounded. So the model runs once per pass, whatever its structure, and only the
activations that are live at one layer are held.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..numerics import Quantizer
from ..passes.quantization import QuantizedWeight
from .batches import Batch
from .coroutine import Coroutine
from .input_statistics import InputStatistics
from .rounding import WeightRounder
from .weight_ops import WeightCall, WeightCallMode, WeightKey


@dataclass
class _Request:
    """A forward pass that waits for a weight."""

    call: WeightCall
    rounded_input: Tensor  # after the input quantizer, in a quantized pass
    residual: Tensor | None  # the tensor to which the op's output will be added


class SequentialRounding:
    """Runs the forward passes in lockstep.

    Args:
        model: The float model, without transforms.
        weights: The site of each parameter to round, by name.
        rounders: The rounder of each of those parameters.
        residual_sources: For a parameter whose op writes to a residual stream, a module whose input is that stream.

    Attributes:
        fallback_reasons: By parameter name, why it got scale search without error compensation.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, QuantizedWeight],
        rounders: Mapping[str, WeightRounder],
        residual_sources: Mapping[str, nn.Module],
    ) -> None:
        self._model, self._weights, self._rounders, self._residual_sources = model, weights, rounders, residual_sources
        self.fallback_reasons: dict[str, str] = {}
        self._rounded_keys: set[WeightKey] = set()
        self._thread_state = threading.local()
        self._shared_statistics: tuple[Any, list[Tensor], InputStatistics] | None = None

    def run(self, batches: Sequence[Batch], order: Sequence[WeightKey], show_progress: bool) -> None:
        """Rounds every slice that `batches` reach. `order` lists the slices as the model uses them."""
        positions = {key: position for position, key in enumerate(order)}
        with ExitStack() as stack:
            for module in set(self._residual_sources.values()):
                stack.enter_context(module.register_forward_pre_hook(self._record_residual, with_kwargs=True))
            # cuBLAS allocates a workspace for each thread that calls it, so one thread runs all the weight ops.
            executor = stack.enter_context(ThreadPoolExecutor(1))
            passes = [
                [
                    stack.enter_context(closing(Coroutine(partial(self._run_forward, batch, is_quantized, executor))))
                    for batch in batches
                ]
                for is_quantized in (False, True)
            ]
            progress = stack.enter_context(
                tqdm(desc="Calibrating", total=len(order), disable=not show_progress or None)
            )
            resumable = [*passes[0], *passes[1]]
            while not self._rounded_keys.issuperset(order):
                for coroutine in resumable:
                    coroutine.resume()
                keys = {coroutine.request.call.key for coroutine in passes[1] if coroutine.request}
                if not keys:
                    break
                key = min(keys, key=lambda key: (positions.get(key, -1), key))  # an unlisted key is a rare expert
                self._round_slice(key, batches, *([coroutine.request for coroutine in group] for group in passes))
                self._rounded_keys.add(key)
                progress.update(key in positions)
                resumable = [
                    coroutine
                    for coroutine in (*passes[0], *passes[1])
                    if coroutine.request and positions.get(coroutine.request.call.key, -1) <= positions.get(key, -1)
                    if coroutine.request.call.key == key or coroutine in passes[0]
                ]

    def _record_residual(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._thread_state.module_inputs[module] = next(iter((*args, *kwargs.values())))

    def _run_forward(
        self, batch: Batch, is_quantized: bool, executor: ThreadPoolExecutor, coroutine: Coroutine
    ) -> None:
        self._thread_state.module_inputs = module_inputs = {}

        def handle_call(call: WeightCall) -> Tensor:
            activation, weight = call.activation, self._weights[call.name]
            rounded_input = activation.tensor
            if is_quantized and weight.input_quantizer is not None:  # a static format gets a dynamic scale here
                rounded_input = Quantizer(weight.input_quantizer.fmt)(rounded_input, False, activation.dims)
            run_op: Callable[[], Tensor] = partial(torch.no_grad()(call.call_op), {activation.key: rounded_input})
            float_result = None if is_quantized else executor.submit(run_op).result()  # before the weight changes
            residual = module_inputs.pop(self._residual_sources.get(call.name), None)
            if call.key not in self._rounded_keys and call.is_view_of(self._rounders[call.name].parameter):
                coroutine.suspend(_Request(call, rounded_input, residual))
            return executor.submit(run_op).result() if float_result is None else float_result

        parameters = {name: self._model.get_parameter(name) for name in self._rounders}
        with torch.no_grad(), WeightCallMode(parameters, handle_call):
            batch.call_model(self._model)

    def _round_slice(
        self,
        key: WeightKey,
        batches: Sequence[Batch],
        float_requests: Sequence[_Request | None],
        quantized_requests: Sequence[_Request | None],
    ) -> None:
        name, weight = key[0], self._weights[key[0]]
        samples = []
        for batch, reference, request in zip(batches, float_requests, quantized_requests, strict=True):
            if request is not None and request.call.key == key:
                # The two models route different tokens to an expert, so their rows don't correspond.
                is_aligned = reference is not None and reference.call.key == key and weight.kind != "experts"
                is_aligned = is_aligned and reference.rounded_input.shape == request.rounded_input.shape  # pyright: ignore
                samples.append((batch, request, reference if is_aligned else None))
        statistics = self._get_statistics(weight, samples)
        if reason := self._rounders[name].round_slice(samples[0][1].call, statistics):
            self.fallback_reasons[name] = reason
        module_path = name.rpartition(".")[0]
        for other_name, rounder in self._rounders.items():  # a loop over experts alternates between their matrices
            if other_name.rpartition(".")[0] != module_path:
                rounder.release_buffers()

    def _get_statistics(
        self, weight: QuantizedWeight, samples: Sequence[tuple[Batch, _Request, _Request | None]]
    ) -> InputStatistics:
        """Returns the statistics of the previous slice if it was a parallel linear, and otherwise computes them."""
        call, inputs = samples[0][1].call, [request.call.activation.tensor for _, request, _ in samples]
        group_count, _, column_count = call.to_matrices(call.weight.tensor).shape
        input_format = weight.input_quantizer and weight.input_quantizer.fmt
        rotation_size = weight.format.hadamard and weight.format.block_size
        signature = input_format, rotation_size, call.channel_dim, group_count, column_count, list(map(id, inputs))
        signature += (self._residual_sources.get(call.name) and call.name,)  # a stream's error belongs to one weight
        if call.groups is None and self._shared_statistics is not None and self._shared_statistics[0] == signature:
            return self._shared_statistics[2]
        statistics = InputStatistics(group_count, column_count, inputs[0].device)
        self._shared_statistics = signature, inputs, statistics  # holding `inputs` keeps their ids unique
        for batch, request, reference in samples:
            streams = None
            if reference is not None and reference.residual is not None and request.residual is not None:
                residuals = request.residual, reference.residual
                streams = [
                    _pad_to_even_length(batch.zero_padding(residual).flatten(0, -2).float(), request.call)
                    for residual in residuals
                ]
            statistics.add_rows(self._get_rows(batch, request), reference and self._get_rows(batch, reference), streams)
        return statistics

    def _get_rows(self, batch: Batch, request: _Request) -> list[Tensor]:
        call = request.call
        groups = call.to_input_rows(batch.zero_padding(request.rounded_input, call.channel_dim))
        return [_pad_to_even_length(self._rounders[call.name].rotate_columns(rows), call) for rows in groups]


def _pad_to_even_length(rows: Tensor, call: WeightCall) -> Tensor:
    """Gives each sequence an even number of rows, so that a token's parity doesn't depend on the rest of its batch."""
    shape = call.activation.tensor.shape
    if call.groups is not None or call.weight.tensor.ndim != 2 or len(shape) != 3 or call.channel_dim not in (-1, 2):
        return rows
    return F.pad(rows.unflatten(0, shape[:2]), (0, 0, 0, 1)).flatten(0, 1) if shape[1] % 2 else rows
