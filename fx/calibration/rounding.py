"""Chooses a weight's scales and codes: scale search, a least-squares correction, and GPTQ (Frantar et al., 2022)."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..numerics import Format, Scales, cast, map_scales, normalize_axes, remove_rotation, rotate_blocks
from ..passes.quantization import QuantizationAxes, QuantizedWeight
from .input_statistics import Factorization, InputStatistics
from .scale_candidates import ScaleCandidates
from .weight_ops import WeightCall

COLUMNS_PER_UPDATE = 64  # GPTQ applies the errors of this many columns to the later ones in one matmul
CORRECTION_STRENGTH = 0.7  # of the least-squares step; a full one costs more on text from another domain
MAX_JOINT_BLOCK_SIZE = 128  # rounding a block once for each candidate scale costs the square of its size


class WeightRounder:
    """Calibrates one parameter, a slice at a time. A scale is fixed by the first slice that uses it.

    Args:
        weight: The site, whose `axes` must not be None.
        parameter: The full, unsharded parameter, which `round_slice` overwrites.
    """

    def __init__(self, weight: QuantizedWeight, parameter: Tensor) -> None:
        self.parameter, self._axes = parameter.detach(), weight.axes or QuantizationAxes()
        self._site_format = weight.format
        self._format = replace(remove_rotation(weight.format), observer=None, rounding="nearest")
        self._elementwise_format = replace(self._format, granularity="tensor", block_size=None, sparsity=None)
        self._candidates = ScaleCandidates(self._format, weight.input_quantizer and weight.input_quantizer.fmt)
        scales = weight.quantizer.encode(self._to_quantizer_shape(self.parameter), self._axes.dims).scales
        self.scales = map_scales(lambda qparam: qparam.clone(memory_format=torch.contiguous_format), scales)
        scale = self.scales.scale
        self._is_fixed = torch.zeros(1 if scale is None else scale.numel(), dtype=torch.bool, device=parameter.device)
        if weight.quantizer.compute_shared_absmax and not weight.format.tensor_scale:
            self._is_fixed[:] = True  # the runtime needs this one scale for all weights of a fused group
        self._scale_indices: Tensor | None = None
        self._whole_candidates: list[Scales] = []

    def _to_quantizer_shape(self, tensor: Tensor) -> Tensor:
        return tensor if self._axes.shape is None else tensor.reshape(self._axes.shape)

    def _get_rotated_parameter(self) -> Tensor:
        """Returns the values that the format rounds, in the quantizer's shape."""
        return rotate_blocks(self._to_quantizer_shape(self.parameter), self._site_format, self._axes.dims[0])

    def rotate_columns(self, matrices: Tensor) -> Tensor:
        """Applies the format's Hadamard transform, if any, to rows that are laid out as the weight's matrices are."""
        shape = self._to_quantizer_shape(self.parameter).shape
        kernel_size = math.prod(shape[dim] for dim in self._axes.dims[1:])
        channels = matrices.unflatten(-1, (matrices.shape[-1] // kernel_size, kernel_size))
        return rotate_blocks(channels, self._site_format, -2).flatten(-2)

    def _get_scale_indices(self) -> Tensor:
        """Returns the index of each element's scale, with the parameter's strides."""
        if self._scale_indices is None:
            values, dims = self._to_quantizer_shape(self.parameter), self._axes.dims
            indices = torch.arange(len(self._is_fixed), dtype=torch.int32, device=values.device)
            if self.scales.scale is not None:
                indices = indices.view(self.scales.scale.shape)
                if size := self._format.block_size:
                    dim = normalize_axes(dims, values.ndim)[0]
                    indices = indices.repeat_interleave(size, dim).narrow(dim, 0, values.shape[dim])
            self._scale_indices = torch.empty_like(self.parameter, dtype=torch.int32)
            self._scale_indices.copy_(indices.expand(values.shape).reshape(self.parameter.shape))
        return self._scale_indices

    def _expand_scales(self, scales: Scales, scale_indices: Tensor) -> Scales:
        """Returns one set of qparams per element of `scale_indices`."""
        assert self.scales.scale is not None or scales.scale is None
        shape = (1,) if self.scales.scale is None else self.scales.scale.shape
        return map_scales(lambda qparam: qparam.expand(shape).flatten()[scale_indices], scales)

    def _search_scales(self, values: Tensor, scale_indices: Tensor, importance: Tensor | float) -> None:
        """Fixes each open scale in `scale_indices` to the candidate with the least weighted squared error."""
        if not self._format.is_scaled:
            self._is_fixed[:] = True
            return
        self._whole_candidates = self._whole_candidates or self._candidates.create_scales(
            self._get_rotated_parameter(), self._axes.dims, self.scales.tensor_scale
        )
        flat_indices = scale_indices.flatten()
        least_error = torch.full_like(self._is_fixed, torch.inf, dtype=torch.float32)
        is_open = torch.zeros_like(self._is_fixed).index_fill_(0, flat_indices.long(), True) & ~self._is_fixed
        for candidate in self._whole_candidates:
            rounded = cast(values, self._elementwise_format, scales=self._expand_scales(candidate, scale_indices))
            squared_error = rounded.sub_(values).square_().mul_(importance).flatten()
            error = torch.zeros_like(least_error).index_add_(0, flat_indices, squared_error)
            is_better = is_open & (error < least_error)
            least_error = torch.where(is_better, error, least_error)
            scale, zero_point = (
                None if new is None else torch.where(is_better.view(new.shape), new, current)  # pyright: ignore
                for new, current in zip(candidate[:2], self.scales[:2], strict=True)
            )
            self.scales = self.scales._replace(scale=scale, zero_point=zero_point)
        self._is_fixed |= is_open

    def release_buffers(self) -> None:
        """Frees the memory that scale search keeps between the slices of the parameter."""
        self._scale_indices, self._whole_candidates = None, []

    def search_remaining_scales(self) -> bool:
        """Searches, without calibration data, the scales that no slice has fixed. Returns whether there were any."""
        if self._is_fixed.all():
            return False
        values = self._get_rotated_parameter().float().reshape(self.parameter.shape)
        self._search_scales(values, self._get_scale_indices(), 1.0)
        self.release_buffers()
        return True

    def round_slice(self, call: WeightCall, statistics: InputStatistics) -> str | None:
        """Overwrites the slice of the parameter that `call` reads with representable values.

        Args:
            call: An op whose weight operand is a view of the parameter.
            statistics: The moments of the op's inputs, after `rotate_columns`.

        Returns:
            Why the slice was rounded without error compensation, or None.
        """

        def select_matrices(tensor: Tensor) -> Tensor:
            return call.to_matrices(call.select_view(tensor, self.parameter))

        values = self.rotate_columns(select_matrices(self.parameter).float())
        scale_indices = select_matrices(self._get_scale_indices())
        is_joint = 0 < (self._format.block_size or 0) <= MAX_JOINT_BLOCK_SIZE
        factorization = statistics.get_factorization(scale_indices[0, 0] * is_joint)
        order, _, factor, reasons = factorization

        def reorder_columns(matrices: Tensor) -> Tensor:
            return matrices.take_along_dim(order[:, None], 2)

        gradients = values @ statistics.input_error + statistics.stream_error
        even, odd = (reorder_columns(gradient) @ factor.mT for gradient in gradients)
        # The halves of the rows differ by noise alone, so each whitened column shrinks by its share of noise.
        noise_share = (even - odd).square().sum(1, keepdim=True) / (even + odd).square().sum(1, keepdim=True)
        correction = ((even + odd) * (1 - noise_share.nan_to_num(1)).clamp(min=0) * CORRECTION_STRENGTH) @ factor
        correction[[reason is not None for reason in reasons]] = 0
        values, scale_indices = reorder_columns(values) + correction, reorder_columns(scale_indices)

        if not is_joint:
            self._search_scales(values, scale_indices, reorder_columns(statistics.importance[:, None]))
        is_kept = None
        if self._format.sparsity is not None:
            pruned = cast(
                self._to_quantizer_shape(self.parameter), Format(sparsity=self._format.sparsity), self._axes.dims
            )
            pruned = torch.empty_like(self.parameter).copy_(pruned.reshape_as(self.parameter))
            is_kept = reorder_columns(select_matrices(pruned)).mT != 0
        rounded = self._round_columns(values.mT.contiguous(), scale_indices.mT, factorization, is_joint, is_kept).mT
        view = call.select_view(self.parameter, self.parameter)
        view.copy_(call.from_matrices(self.rotate_columns(rounded.take_along_dim(order.argsort(1)[:, None], 2))))
        return next(filter(None, reasons), None)

    def _round_columns(
        self,
        columns: Tensor,
        scale_indices: Tensor,
        factorization: Factorization,
        is_joint: bool,
        is_kept: Tensor | None,
    ) -> Tensor:
        """Rounds `columns`, of shape (groups, columns, outputs), in place. The later ones cancel each one's error.

        If `is_joint`, each block is rounded with every candidate scale, and each output keeps its best result.
        """
        factor, stop = factorization.factor, 0
        for chunk in columns.split(factorization.block_sizes if is_joint else COLUMNS_PER_UPDATE, 1):
            start, stop = stop, stop + chunk.shape[1]
            indices = scale_indices[:, start : start + 1] if is_joint else scale_indices[:, start:stop]
            scales = map_scales(lambda qparam: qparam[None], self._expand_scales(self.scales, indices))
            if is_joint:
                scales = self._stack_candidates(chunk, scales, self._is_fixed[indices])
            chunk_mask = None if is_kept is None else is_kept[:, start:stop]
            step = chunk.shape[1] if all(factorization.reasons) else 1  # a diagonal factor couples no columns
            rounded, errors = self._round_chunk(chunk, scales, factor[:, start:stop, start:stop], chunk_mask, step)
            best = errors.square().sum(2, keepdim=True).argmin(0, keepdim=True)
            chunk.copy_(rounded.take_along_dim(best, 0)[0])
            columns[:, stop:].baddbmm_(factor[:, start:stop, stop:].mT, errors.take_along_dim(best, 0)[0], alpha=-1)
            if is_joint:
                for stored, stacked in zip(self.scales[:2], scales[:2], strict=True):
                    if stored is not None and stacked is not None:
                        stored.view(-1)[indices] = stacked.take_along_dim(best, 0)[0]
                self._is_fixed[indices] = True
        return columns

    def _stack_candidates(self, block: Tensor, stored: Scales, is_fixed: Tensor) -> Scales:
        """Returns the candidate qparams of one block along a new first dimension, and `stored` where it is fixed."""
        candidates: list[Any] = self._candidates.create_scales(
            block[None].to(self.parameter.dtype), (2,), stored.tensor_scale
        )
        scale, zero_point = (
            None if current is None else torch.where(is_fixed, current, torch.cat([item[index] for item in candidates]))
            for index, current in enumerate(stored[:2])
        )
        return stored._replace(scale=scale, zero_point=zero_point)

    def _round_chunk(
        self, chunk: Tensor, scales: Scales, factor: Tensor, is_kept: Tensor | None, step: int
    ) -> tuple[Tensor, Tensor]:
        """Rounds `step` columns at a time. Returns them and their output errors, for each candidate in `scales`."""
        rounded = chunk.repeat(1 if scales.scale is None else len(scales.scale), 1, 1, 1)
        scales = map_scales(lambda qparam: qparam.expand(rounded.shape), scales)
        errors = torch.empty_like(rounded)
        diagonal = factor.diagonal(dim1=1, dim2=2)[:, :, None]
        for start in range(0, chunk.shape[1], step):
            span, stop = slice(start, start + step), start + step
            columns, error = rounded[:, :, span], errors[:, :, span]
            column_scales = map_scales(lambda qparam, span=span: qparam[:, :, span], scales)
            result = cast(columns, self._elementwise_format, scales=column_scales)
            if is_kept is not None:
                result *= is_kept[:, span]
            torch.div(columns - result, diagonal[:, span], out=error)
            if stop < chunk.shape[1]:
                rounded[:, :, stop:].addcmul_(factor[:, start, stop:, None], error, value=-1)
            columns.copy_(result)
        return rounded, errors
