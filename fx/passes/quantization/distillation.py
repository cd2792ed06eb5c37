"""Knowledge distillation from a frozen teacher."""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from ...adapters import is_pretrained_model
from ...errors import TransformError
from ...numerics import make_unknown_name_error
from ..deferred_logits import DeferHeadMode, HeadOptions, get_logit_rows
from ..hooks import TrainingLoop
from ..lm_head import find_head_paths
from .divergence import compute_deferred_kl_divergence, compute_kl_divergence

Teacher = nn.Module | str | os.PathLike[str]
_DEFAULTS = {"teacher": None, "weight": 0.5, "temperature": 1.0}


def _parse_positive_float(option: str, value: Any, maximum: float) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, bool) and 0 < float(value) <= maximum and math.isfinite(float(value)):
            return float(value)
    raise ValueError(f"distill.{option} must be a number above 0{' and at most 1' * (maximum == 1)}, not {value!r}")


class Distillation:
    """Computes the loss (1 - weight) * task loss + weight * temperature**2 * KL(teacher || student).

    Args:
        spec: The teacher, or a mapping of `teacher`, `weight` and `temperature`.

    Attributes:
        is_self: Whether the teacher is the float model as it is when quantization starts. Checkpoints then hold it.
        fingerprint: A checksum of the teacher's weights. It identifies the teacher, as a file may move or change.
        latest_term: The distillation term of the latest loss, before weighting.
    """

    def __init__(self, spec: Teacher | Mapping[str, Any]) -> None:
        spec = spec if isinstance(spec, Mapping) else {"teacher": spec}
        options = _DEFAULTS | {str(key).lower(): value for key, value in spec.items()}
        if unknown_keys := sorted(options.keys() - _DEFAULTS.keys()):
            raise make_unknown_name_error("option of distill", unknown_keys[0], _DEFAULTS)
        self.source: Teacher = options["teacher"]
        if not isinstance(self.source, nn.Module | str | os.PathLike):
            raise ValueError(
                "distill needs a teacher: 'self', a model, a checkpoint file, or a transformers name or directory"
            )
        self.is_self = isinstance(self.source, str) and self.source.lower() == "self"
        self.weight = _parse_positive_float("weight", options["weight"], 1)
        self.temperature = _parse_positive_float("temperature", options["temperature"], math.inf)
        self.fingerprint: int | None = None
        self.latest_term: Tensor | None = None
        self._device: torch.device | None = None

    def load_teacher(self, loop: TrainingLoop) -> None:
        """Loads and validates the teacher."""
        if self.is_self:  # copied now, before FSDP or DDP wraps the model
            self.teacher = loop.copy_original_model()
            return
        teacher = self.source if isinstance(self.source, nn.Module) else _load_teacher(os.fspath(self.source), loop)
        if not set(map(id, loop.model.parameters())).isdisjoint(map(id, teacher.parameters())):
            raise TransformError("the teacher shares parameters with the model in training; pass a copy.deepcopy of it")
        self.teacher, self.fingerprint = teacher, _compute_fingerprint(teacher)
        self._teacher_head_paths = find_head_paths(teacher)

    def copy_student_weights(self, student: nn.Module) -> None:
        """Gives a "self" teacher the current weights of `student`. Under FSDP2, every rank must call it."""
        if self.is_self:
            tensors = (*student.parameters(), *student.buffers())
            self.set_teacher_weights([getattr(tensor, "full_tensor", tensor.detach)() for tensor in tensors])

    def get_teacher_weights(self) -> list[Tensor]:
        """Returns the teacher's parameters and buffers."""
        return [tensor.detach().cpu() for tensor in (*self.teacher.parameters(), *self.teacher.buffers())]

    def set_teacher_weights(self, weights: Sequence[Tensor]) -> None:
        """Restores the result of `get_teacher_weights`."""
        targets = (*self.teacher.parameters(), *self.teacher.buffers())
        if [target.shape for target in targets] != [weight.shape for weight in weights]:
            raise TransformError(
                "distill='self' needs a model whose parameters don't change after the transform is applied"
            )
        for target, weight in zip(targets, weights, strict=True):
            value = weight.detach().clone()
            torch.utils.swap_tensors(target, nn.Parameter(value, False) if isinstance(target, nn.Parameter) else value)
        self._device = None

    def compute_loss(self, loop: TrainingLoop, task_loss: Tensor, batch: Any, outputs: Any) -> Tensor:
        """Returns the weighted sum of `task_loss` and the distillation term."""
        student = _get_logits(outputs)
        if self._device != student.device:
            self.teacher, self._device = self.teacher.to(student.device), student.device
        student_rows = get_logit_rows(student) if student.ndim <= 3 else None
        mode = self._defer_teacher_logits(student_rows.head.chunk_size) if student_rows else contextlib.nullcontext()
        with torch.no_grad(), mode:
            teacher = _get_logits(loop.call_model(self.teacher.eval(), batch))
        if teacher.shape != student.shape:
            raise TransformError(
                f"the teacher's logits have shape {tuple(teacher.shape)}, the model's {tuple(student.shape)}"
            )
        mask = _get_loss_mask(batch, student, loop.model)
        if student_rows is None:
            class_dim = 1 if student.ndim > 3 else -1  # images have their classes before the pixels
            student, teacher = student.movedim(class_dim, -1), teacher.movedim(class_dim, -1)
            terms = compute_kl_divergence(student, teacher, self.temperature)
            term = terms.mean() if mask is None else (terms * mask).sum() / mask.sum().clamp(min=1)
        else:
            term = compute_deferred_kl_divergence(student, teacher, self.temperature, mask)
        term = term * self.temperature**2
        self.latest_term = term.detach()
        return (1 - self.weight) * task_loss + self.weight * term

    def _defer_teacher_logits(self, chunk_size: int) -> DeferHeadMode:
        weights = [getattr(self.teacher.get_submodule(path), "weight", None) for path in self._teacher_head_paths]
        return DeferHeadMode(filter(torch.is_tensor, weights), HeadOptions("the teacher", chunk_size))


def _get_loss_mask(batch: Any, logits: Tensor, model: nn.Module) -> Tensor | None:
    """Returns the token positions that the task loss counts, or None for all."""
    if not isinstance(batch, Mapping) or logits.ndim != 3:
        return None
    labels, mask = batch.get("labels"), batch.get("attention_mask")
    if isinstance(labels, Tensor) and labels.shape == logits.shape[:2]:
        return (F.pad(labels[:, 1:], (0, 1), value=-100) if _shifts_labels(model) else labels) != -100
    return mask if isinstance(mask, Tensor) and mask.shape == logits.shape[:2] else None


def _shifts_labels(model: nn.Module) -> bool:
    """Reads the flag of Composer's HuggingFaceModel, or else detects a decoder-only transformers model."""
    for module in model.modules():
        if isinstance(shift_labels := getattr(module, "shift_labels", None), bool):
            return shift_labels
        if is_pretrained_model(module):
            pretrained: Any = module
            return pretrained.can_generate() and not pretrained.config.is_encoder_decoder
    return False


def _get_logits(outputs: Any) -> Tensor:
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", outputs)
    if isinstance(logits, tuple | list):
        logits = next((output for output in logits if isinstance(output, Tensor) and output.ndim > 1), None)
    if not isinstance(logits, Tensor) or logits.ndim < 2 or logits.shape[-1 if logits.ndim < 4 else 1] < 2:
        raise TransformError("distill needs logits over two or more classes: as the output, or under the key 'logits'")
    return logits


def _compute_fingerprint(model: nn.Module) -> int:
    """Hashes integer sums of the parameters' bits, which are the same on every device and release."""
    fingerprint = 0
    for parameter in model.parameters():
        bits = parameter.detach().float().flatten().view(torch.int32)
        fingerprint = (fingerprint * 1_000_003 + int(bits.sum(dtype=torch.int64))) % (2**61 - 1)
    return fingerprint


def _load_teacher(source: str, loop: TrainingLoop) -> nn.Module:
    path = Path(source).expanduser()
    if path.is_file():
        weights = load_file(path) if path.suffix == ".safetensors" else loop.read_weights(path)
        return _load_weights(loop.copy_original_model(), weights, source)
    student: Any = next(filter(is_pretrained_model, loop.model.modules()), None)
    if student is None or path.suffix in (".pt", ".pth", ".bin", ".safetensors"):
        raise FileNotFoundError(f"the teacher's checkpoint {source} is not a file")
    teacher, info = type(student).from_pretrained(path if path.is_dir() else source, output_loading_info=True)
    if missing_keys := sorted(info["missing_keys"]):
        raise TransformError(
            f"the teacher {source} has no weights for {', '.join(missing_keys[:4])}, which would be random. "
            f"Name a trained {type(student).__name__}"
        )
    return teacher


def _load_weights(teacher: nn.Module, weights: dict[str, Tensor], source: str) -> nn.Module:
    """Loads the weights of a wrapper such as a ComposerModel, or of its child. Tied weights may be listed once."""
    for module in (teacher, *teacher.children()):
        state = module.state_dict(keep_vars=True)
        values_by_id = {id(state[key]): value for key, value in weights.items() if key in state}
        if weights.keys() <= state.keys() and values_by_id.keys() == set(map(id, state.values())):
            is_meta = any(parameter.is_meta for parameter in teacher.parameters())
            module.load_state_dict({key: values_by_id[id(value)] for key, value in state.items()}, assign=is_meta)
            return teacher
    key = min(weights.keys() ^ teacher.state_dict().keys())
    raise TransformError(
        f"{source} doesn't hold this model's weights (see {key!r}); pass another architecture as a model"
    )
