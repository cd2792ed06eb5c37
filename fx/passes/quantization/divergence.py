"""The KL divergence of a student's predictions from a teacher's, computed in chunks.

A language model's logits are its largest tensor. Under autograd, the formula would keep six tensors of that size.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..deferred_logits import compute_chunked_loss, get_logit_rows

_CPU_CHUNK_NUMEL, _GPU_CHUNK_NUMEL = 2**19, 2**25  # fits a CPU core's cache; saturates a GPU


def compute_kl_divergence(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Returns KL(teacher || student) per position in float32, for logits with the classes on the last axis."""
    rows = _KLDivergence.apply(student.flatten(0, -2), teacher.flatten(0, -2), temperature)
    return rows.view(student.shape[:-1])  # pyright: ignore[reportOptionalMemberAccess]


def compute_deferred_kl_divergence(student: Tensor, teacher: Tensor, temperature: float, mask: Tensor | None) -> Tensor:
    """Returns the mean divergence over the positions in `mask`. The logits of `student` must be deferred."""
    student_rows, teacher_rows = get_logit_rows(student), get_logit_rows(teacher)
    assert student_rows is not None
    mask = torch.ones_like(student_rows.indices) if mask is None else mask
    positions = mask.flatten().nonzero().squeeze(1)
    teacher_rows = teacher_rows and teacher_rows.select_rows(positions)

    def compute_row_losses(logits: Tensor, chunk: slice) -> Tensor:
        targets = teacher_rows.compute_values(chunk) if teacher_rows else teacher.flatten(0, -2)[positions[chunk]]
        return compute_kl_divergence(logits, targets, temperature)

    requires_grad = torch.is_grad_enabled() and student.requires_grad
    rows = student_rows.select_rows(positions)
    total = compute_chunked_loss(rows, compute_row_losses, is_summed=True, requires_grad=requires_grad)
    return total / max(len(positions), 1)


class _KLDivergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        result, difference = student.new_empty(len(student), dtype=torch.float32), torch.empty_like(student)
        chunk_size = max(1, (_CPU_CHUNK_NUMEL if student.is_cpu else _GPU_CHUNK_NUMEL) // student.shape[1])
        for start in range(0, len(student), chunk_size):
            chunk = slice(start, start + chunk_size)
            log_student, log_teacher = (F.log_softmax(x[chunk].float() / temperature, 1) for x in (student, teacher))
            target = log_teacher.exp()
            result[chunk] = torch.where(log_teacher > -math.inf, (log_teacher - log_student).mul_(target), 0).sum(1)
            difference[chunk] = log_student.exp_().sub_(target)
        ctx.save_for_backward(difference)
        ctx.temperature = temperature
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        (difference,) = ctx.saved_tensors
        return torch.mul(difference, grad[:, None] / ctx.temperature, out=torch.empty_like(difference)), None, None
