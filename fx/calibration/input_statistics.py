"""The second moments of a layer's inputs, and the factorization that error-compensated rounding needs."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

MEDIAN_DAMPING, DIAGONAL_DAMPING = 0.01, 0.15
MAX_INPUT_NORM_RATIO, MAX_STREAM_NORM_RATIO = 4.0, 1.5  # over the median row


def _limit_row_norms(rows: Tensor, max_ratio: float) -> Tensor:
    """Returns a column of factors that reduce each row to at most `max_ratio` times the median nonzero row's norm."""
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    median = norms.masked_fill(norms == 0, torch.nan).nanmedian()
    return (max_ratio * median / norms).nan_to_num(1).clamp(max=1)


def _add_by_halves(totals: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left.T @ right` of the even rows to `totals[0]`, and that of the odd rows to `totals[1]`."""
    for start, total in enumerate(totals):
        total.addmm_(left[start::2].T, right[start::2])


class Factorization(NamedTuple):
    """The order in which GPTQ rounds a layer's columns, and the factor with which it compensates their errors.

    Attributes:
        order: The columns of each group, with shape (groups, columns).
        block_sizes: The number of columns in each block of `order`.
        factor: The upper triangular U with UᵀU = H⁻¹, in `order`.
        reasons: For each group, why its Hessian is unusable, or None. Such a group gets the factor of its diagonal,
            with which rounding has no error compensation.
    """

    order: Tensor
    block_sizes: list[int]
    factor: Tensor
    reasons: list[str | None]


class InputStatistics:
    """Sums over the calibration rows, for each group of a layer. Parallel linears share one instance.

    X is the float model's input, and Z the quantized model's, after its input quantizer. Rows that are far
    larger than the rest are scaled down: a decoder's first token can be 200 times the others, and would decide the fit.

    Attributes:
        hessian: ZᵀZ, with shape (groups, columns, columns).
        input_error: (X - Z)ᵀZ, for the even and for the odd rows, with shape (2, groups, columns, columns).
        stream_error: Likewise EᵀZ, where E is the error of the residual stream that the layer adds to, or zero.
        row_counts: The number of nonzero rows in each group.
    """

    def __init__(self, group_count: int, column_count: int, device: torch.device) -> None:
        self.hessian = torch.zeros(group_count, column_count, column_count, dtype=torch.float32, device=device)
        self.input_error = self.hessian.new_zeros(2, *self.hessian.shape)
        self.row_counts = torch.zeros(group_count, dtype=torch.float32, device=device)
        self.stream_error = self.hessian.new_zeros(())
        self._factorizations: dict[tuple[int, ...], Factorization] = {}

    def add_rows(
        self, quantized_rows: Sequence[Tensor], float_rows: Sequence[Tensor] | None, streams: Sequence[Tensor] | None
    ) -> None:
        """Adds one batch.

        Args:
            quantized_rows: Z, as one matrix per group.
            float_rows: X, or None if it is taken to equal Z.
            streams: The rows of the residual stream in the quantized and in the float model, if the layer adds to one.
        """
        for group, rows in enumerate(quantized_rows):
            reference = rows if float_rows is None else float_rows[group]
            weights = _limit_row_norms(reference, MAX_INPUT_NORM_RATIO)
            if streams is not None:
                weights = weights.minimum(_limit_row_norms(streams[1], MAX_STREAM_NORM_RATIO))
            weighted = rows * weights.square()
            self.hessian[group].addmm_(rows.T, weighted)
            self.row_counts[group] += rows.any(1).sum()
            if float_rows is not None:
                _add_by_halves(self.input_error[:, group], reference - rows, weighted)
            if streams is not None:
                if not self.stream_error.ndim:
                    self.stream_error = rows.new_zeros(2, 1, streams[0].shape[1], rows.shape[1])
                _add_by_halves(self.stream_error[:, 0], streams[1] - streams[0], weighted)

    @cached_property
    def importance(self) -> Tensor:
        """The damped diagonal of the Hessian, with shape (groups, columns). It is positive and finite."""
        diagonal = self.hessian.diagonal(dim1=1, dim2=2).nan_to_num(0, 0, 0)
        floor = MEDIAN_DAMPING * diagonal.median(1, keepdim=True).values + 1e-6 * diagonal.mean(1, keepdim=True)
        return diagonal * (1 + DIAGONAL_DAMPING) + torch.where(floor > 0, floor, 1)

    def get_factorization(self, column_blocks: Tensor) -> Factorization:
        """Returns the factorization with blocks, and the columns within each block, by descending importance.

        Args:
            column_blocks: For each column, an integer that identifies its block.
        """
        column_blocks = column_blocks.unique(return_inverse=True)[1]
        key = tuple(column_blocks.tolist())
        if key not in self._factorizations:
            self._factorizations[key] = self._factorize(column_blocks)
        return self._factorizations[key]

    def _factorize(self, column_blocks: Tensor) -> Factorization:
        block_sizes = column_blocks.bincount()
        by_block = self.importance.sum(0)[column_blocks.argsort(stable=True)].split(block_sizes.tolist())
        block_order = torch.stack([block.mean() for block in by_block]).argsort(descending=True, stable=True)
        block_sizes, block_ranks = block_sizes[block_order], block_order.argsort()[column_blocks]
        order = self.importance.argsort(dim=1, descending=True, stable=True)
        order = order.gather(1, block_ranks[order].argsort(dim=1, stable=True))
        order = order.flip(1)  # inverting the Cholesky factor of the reversed matrix gives U
        deviation = self.importance.gather(1, order).sqrt()
        reordered = self.hessian.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
        correlation = reordered / deviation[:, :, None] / deviation[:, None]
        correlation.diagonal(dim1=1, dim2=2).fill_(1)
        lower, status = torch.linalg.cholesky_ex(correlation)
        is_singular = (status != 0) | ~(lower + self.input_error.sum(0)).isfinite().all((1, 2))
        column_count = order.shape[1]
        reasons = [
            f"{count:.0f} calibration rows for {column_count} input channels"
            if count < column_count
            else ("its Hessian is singular" if singular else None)
            for count, singular in zip(self.row_counts.tolist(), is_singular.tolist(), strict=True)
        ]
        identity = torch.eye(column_count, dtype=lower.dtype, device=lower.device)
        lower[[reason is not None for reason in reasons]] = identity
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False) / deviation[:, None]
        return Factorization(order.flip(1), block_sizes.tolist(), inverse.flip(1, 2), reasons)
