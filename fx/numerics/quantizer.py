"""The quantizer of one tensor site: its format, and the state of its static or stored qparams."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .blocks import Axis, normalize_axes
from .decompositions import get_cast_override
from .eager_ops import EagerOps
from .encoding import Encoded, encode
from .fake_quantize import cast
from .formats import Format
from .observers import observe_range
from .packing import PackedSavedTensor
from .scaling import Scales, TwoLevelScaling, map_scales
from .single_row import cast_single_row, supports_single_row_cast
from .straight_through import StraightThroughEstimator

UNOBSERVED = -1.0  # less than any magnitude, so a maximum ignores it


class UncalibratedError(RuntimeError):
    """Static scales were requested from a quantizer that has observed no tensor."""


def _to_dynamic_format(fmt: Format) -> Format:
    """Returns `fmt` with dynamic scales that span at most one row, so that no sample or token affects another."""
    if not fmt.is_static:
        return fmt
    if fmt.tensor_scale:
        return replace(fmt, observer=None, scaling_rule=TwoLevelScaling("row"))
    return replace(fmt, observer=None, granularity="group" if fmt.block_size else "row")


def _copy_to_cpu(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().to("cpu", copy=True)


class Quantizer:
    """Quantizes the tensors of one site. It is not a module, so it adds no key to a model's `state_dict`.

    A training call never changes a static scale. It merges the tensor's range into `pending_min_max` by a maximum, so
    a recomputation under activation checkpointing uses the same scale and has no effect. `commit` applies the pending
    range between steps; across ranks, use `Calibration.commit`. Until there is a range, each row gets a dynamic scale.
    Evaluation rounds to nearest, as the deployed model does.

    Attributes:
        fmt: The format.
        name: The site's name, for messages and checkpoints.
        stored_scales: Qparams, laid out as `encode` returns them, that replace dynamic and static ones.
        source_dtype: If set, the tensor is converted to this dtype before it is quantized, as mixed precision did in
            training. The result keeps the tensor's own dtype.
        compute_shared_absmax: If set, returns the magnitude that determines the scale of the whole tensor, which other
            sites then share.
        observation_filter: If set, evaluation calls observe a range too: that of the tensor that this returns.
        frozen: Whether the static range is fixed, once there is one.
        record_error: Whether calls compute `error`.
        min_max: The committed range, as the stack of -min and max.
        pending_min_max: The range observed since the last commit.
    """

    compute_shared_absmax: Callable[[], Tensor] | None = None

    def __init__(self, fmt: Format, name: str = "", stored_scales: Scales | None = None) -> None:
        self.fmt = fmt
        self.name = name
        self.stored_scales = stored_scales
        self.source_dtype: torch.dtype | None = None
        self.observation_filter: Callable[[Tensor], Tensor] | None = None
        self.frozen = False
        self.record_error = False
        self.min_max: Tensor | None = None
        self.pending_min_max: Tensor | None = None
        self._squared_norms: Tensor | None = None  # of the last recorded error, and of its tensor
        self._formats = replace(fmt, rounding="nearest"), replace(fmt, exact_zeros=False)  # indexed by `training`
        self._dynamic_formats = tuple(map(_to_dynamic_format, self._formats))
        self._supports_single_row_cast = supports_single_row_cast(fmt)

    @property
    def is_calibrated(self) -> bool:
        """False while the format has a static scale for which no range is committed."""
        return not self.fmt.is_static or self.min_max is not None or self.stored_scales is not None

    @property
    def uses_dynamic_fallback(self) -> bool:
        """Whether evaluation uses a dynamic scale per row, because no training call has provided a range."""
        return not self.is_calibrated and self.pending_min_max is None

    @property
    def eval_format(self) -> Format:
        """The format that evaluation currently applies."""
        return (self._dynamic_formats if self.uses_dynamic_fallback else self._formats)[0]

    @property
    def error(self) -> float | None:
        """The relative L2 error of the last recorded call. Reading it synchronizes with the device."""
        if self._squared_norms is None:
            return None
        error, signal = self._squared_norms.tolist()
        return (error / signal) ** 0.5 if signal else 0.0

    def __call__(
        self,
        tensor: Tensor,
        training: bool,
        axis: Axis = -1,
        *,
        out: Tensor | None = None,
        packed: PackedSavedTensor | None = None,
        sharing: Sequence["Quantizer"] = (),
    ) -> Tensor:
        """Fake-quantizes a tensor.

        Args:
            tensor: A floating-point tensor.
            training: Whether to observe the tensor's range, and to use the format's rounding mode.
            axis: As in `quantize`.
            out: As in `cast`.
            packed: As in `cast`.
            sharing: The quantizers of other sites that use this result. They record the same range and error.

        Returns:
            `out`, or else a new tensor with a straight-through gradient.
        """
        if override := get_cast_override(training):
            return override(self, tensor, axis) if out is None else out.copy_(override(self, tensor, axis))
        if self.fmt.is_identity:
            return tensor if out is None else out.copy_(tensor.detach())
        observation_filter = self.observation_filter
        if (training or observation_filter) and self.fmt.is_static and self.stored_scales is None and tensor.numel():
            self._observe_tensor(observation_filter(tensor) if observation_filter else tensor, axis, sharing)
        is_dynamic = not self.is_calibrated if training else self.uses_dynamic_fallback
        fmt = (self._dynamic_formats if is_dynamic else self._formats)[1 if training else 0]
        scales = None if is_dynamic else self.get_scales(tensor)

        def cast_source(values: Tensor) -> Tensor:
            target = torch.empty_like(values) if out is None else out
            return cast(self._to_source_dtype(values), fmt, axis, out=target, scales=scales, packed=packed)

        needs_grad = out is None and tensor.requires_grad and torch.is_grad_enabled()
        result: Any = StraightThroughEstimator.apply(cast_source, tensor) if needs_grad else cast_source(tensor)
        if self.record_error and tensor.numel():
            exact = tensor.detach().float()
            # An attention mask holds infinities, which would make both norms NaN.
            terms = [term.nan_to_num(0, 0, 0).double().square().sum() for term in (result.detach() - exact, exact)]
            for quantizer in (self, *sharing):
                quantizer._squared_norms = torch.stack(terms)
        return result

    def cast_token(self, tensor: Tensor) -> Tensor | None:
        """Returns `self(tensor, training=False)` by a faster path for a single row, or None if that does not apply."""
        if not self._supports_single_row_cast or self.record_error or get_cast_override(False):
            return None
        if not (self.stored_scales is self.source_dtype is self.compute_shared_absmax is None):
            return None
        return cast_single_row(tensor, self._formats[0])

    def _to_source_dtype(self, tensor: Tensor) -> Tensor:
        return tensor if self.source_dtype is None else tensor.to(self.source_dtype)

    def _observe_tensor(self, tensor: Tensor, axis: Axis, sharing: Sequence["Quantizer"]) -> None:
        # A frozen site that training had never reached, such as a rarely routed expert, still gets its first range.
        if (self.frozen and self.min_max is not None) or tensor.is_meta:
            return
        values = torch.atleast_1d(tensor.detach())
        if self.min_max is None:
            values = values.nan_to_num(0, 0, 0)
        observed = observe_range(values, self._formats[0], normalize_axes(axis, values.ndim))
        # The optimizer skips a step that overflows, and the range must ignore it too.
        observed = observed.nan_to_num(UNOBSERVED, UNOBSERVED, UNOBSERVED)
        for quantizer in (self, *sharing):
            quantizer._merge_range(observed)

    def _merge_range(self, observed: Tensor) -> None:
        pending = self.pending_min_max
        if pending is None:
            self.pending_min_max = observed.clone()
        elif pending.shape != observed.shape:
            raise ValueError(
                f"{self.name or 'this site'} has static scales of shape {tuple(pending.shape[1:])}, but its "
                f"tensor now needs {tuple(observed.shape[1:])}; use one scale per tensor"
            )
        elif pending.device != observed.device:
            self.pending_min_max = torch.maximum(pending.to(observed.device), observed)
        else:
            pending.copy_(torch.maximum(pending, observed))

    def get_scales(self, like: Tensor) -> Scales | None:
        """Returns the stored or static qparams, with the rank and device of `like`; None for a dynamic format.

        Raises:
            UncalibratedError: If `uses_dynamic_fallback` is True.
        """
        if self.stored_scales is not None:
            scales = map_scales(lambda qparam: qparam.to(like.device), self.stored_scales)
            if scales.scale is not None and self._is_new_device_copy(scales.scale, self.stored_scales.scale):
                self.stored_scales = scales
            return scales
        if self.compute_shared_absmax is not None and self.fmt.element is not None:
            absmax = self._to_source_dtype(self.compute_shared_absmax())
            ops, absmax = EagerOps(self.fmt, absmax.dtype), absmax.to(like.device).float().reshape([1] * like.ndim)
            return self.fmt.scaling_rule.choose_static_qparams(ops, -absmax, absmax, self.fmt.element)
        if not self.fmt.is_static:
            return None
        if self.min_max is not None:
            min_max = self.min_max.to(like.device)
            if self._is_new_device_copy(min_max, self.min_max):
                self.min_max = min_max
        elif self.pending_min_max is not None:  # forward passes have run, but no optimizer step
            min_max = self.pending_min_max.clamp(min=0).to(like.device)
        else:
            raise UncalibratedError(
                f"{self.name or 'this site'} uses {self.fmt}, whose static scale has not been calibrated: run at least "
                "one step in training mode, or load a checkpoint that holds the scales"
            )
        assert self.fmt.element is not None
        negated_low, high = min_max.reshape(2, *[1] * max(like.ndim, 1)) if min_max.ndim == 1 else min_max
        return self.fmt.scaling_rule.choose_static_qparams(EagerOps(self.fmt), -negated_low, high, self.fmt.element)

    @staticmethod
    def _is_new_device_copy(copy: Tensor, original: Tensor | None) -> bool:
        """Whether `copy` holds real data on another device, so that it should replace `original`."""
        return not (torch.compiler.is_compiling() or copy is original or copy.is_meta) and type(copy) is Tensor

    def encode(self, tensor: Tensor, axis: Axis = -1) -> Encoded:
        """Returns the codes and qparams of the evaluation-mode result for `tensor`."""
        scales = None if self.uses_dynamic_fallback else self.get_scales(tensor)
        return replace(encode(self._to_source_dtype(tensor), self.eval_format, axis, scales=scales), dtype=tensor.dtype)

    def commit(self) -> None:
        """Updates the static range with the range that this rank has observed since the last commit."""
        pending = self.pending_min_max
        if pending is None:
            return
        # Evaluation loops commit too, and a tensor created in inference mode cannot be updated outside it.
        with torch.inference_mode(False):
            if self.min_max is None:
                self.min_max = pending.clamp(min=0)
            elif not self.frozen:
                previous, momentum = self.min_max.to(pending.device), self.fmt.momentum
                updated = torch.maximum(previous, pending) if momentum is None else pending.lerp(previous, momentum)
                self.min_max = torch.where(pending < 0, previous, updated)
            self.pending_min_max = torch.full_like(pending, UNOBSERVED)

    def state_dict(self) -> dict[str, Any]:
        """Returns the format, the ranges and any stored qparams, as CPU tensors and plain values."""
        state = {"format": self.fmt.to_spec(), "frozen": self.frozen}
        state |= {"reach": _copy_to_cpu(self.min_max), "pending": _copy_to_cpu(self.pending_min_max)}
        if self.stored_scales is not None:
            state["scales"] = map_scales(_copy_to_cpu, self.stored_scales)._asdict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the result of `state_dict`."""
        self.frozen = state["frozen"]
        self.min_max, self.pending_min_max = _copy_to_cpu(state["reach"]), _copy_to_cpu(state["pending"])
        self.stored_scales = map_scales(_copy_to_cpu, Scales(**state["scales"])) if "scales" in state else None

    def __repr__(self) -> str:
        return f"Quantizer({self.fmt})"
