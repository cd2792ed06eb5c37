"""A `TrainingDriver` for trainers whose own code calls the model, inside a step function that we wrap."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ..fx import GraphPass, TrainingDriver, TrainingProgress, TransformError, collective_device

T = TypeVar("T")
_COUNTED_TIME = re.compile(r"\d+(sp|tok)")


class _StepAbortedError(Exception):
    """Ends a step function at its call of the model."""


class StepFunctionDriver(TrainingDriver):
    """Drives passes from step functions, which compute a loss from a batch in a way that only the trainer knows.

    The model's inputs and outputs are recorded from the step function's call of the model.

    Args:
        model: The model, which is changed in place.
        passes: The passes.
        seed: The seed of the random draws that all ranks share.
        autocast: Returns the trainer's mixed-precision context.

    Attributes:
        metrics: The latest value of each metric.
        adjusts_loss: Whether a pass may change the loss.
    """

    eval_method_name = "_composer_fx_eval_step"

    def __init__(
        self,
        model: nn.Module,
        passes: list[GraphPass[Any]],
        seed: int,
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self.autocast = autocast
        self.metrics: dict[str, Any] = {}
        self._counts = torch.zeros(2, dtype=torch.int64)  # of samples and tokens, over all ranks
        self._step_counts = self._counts.clone()  # of this rank in this step
        self._current_batch = self._current_inputs = None
        super().__init__(model, passes, seed)
        self._is_captured = not self.passes  # an untransformed model has nothing to capture
        times = [value for item in self.passes for value in item.config.to_settings(training=True).values()]
        self._needs_counts = any(_COUNTED_TIME.fullmatch(time) for time in times if isinstance(time, str))
        self.adjusts_loss = any(item.adjusts_loss() for item in self._hooks)

    def start_training(
        self, progress: TrainingProgress, batches: Iterable[Any] | None = None, optimizers: Iterable[Optimizer] = ()
    ) -> None:
        """Starts or resumes training."""
        if not progress.step:
            self._counts.zero_()
        super().start_training(self._add_counts(progress), batches, optimizers)

    def start_step(self, progress: TrainingProgress) -> dict[str, Any]:
        """Updates the schedules, and returns `metrics`."""
        self._step_counts.zero_()
        self.metrics |= super().start_step(self._add_counts(progress))
        return self.metrics

    def end_step(self, progress: TrainingProgress | None = None) -> dict[str, Any]:
        """Completes an optimizer step, and returns `metrics`."""
        if self._needs_counts:
            counts = self._step_counts
            if dist.is_available() and dist.is_initialized():
                dist.all_reduce(counts := counts.to(collective_device()))
            self._counts += counts.cpu()
        self.metrics |= super().end_step(progress and self._add_counts(progress))
        return self.metrics

    def _add_counts(self, progress: TrainingProgress) -> TrainingProgress:
        sample_count, token_count = self._counts.tolist()
        return replace(progress, sample_count=sample_count, token_count=token_count) if self._needs_counts else progress

    def run_microbatch(self, step: Callable[[], T], batch: Any) -> tuple[T, Callable[[Tensor], Tensor]]:
        """Runs a training step function on `batch`.

        Returns:
            Its result, and the function that maps the task's mean loss to the loss to train on.

        Raises:
            TransformError: If `step` doesn't call the model.
        """
        if self._is_captured and not (self.adjusts_loss or self._needs_counts):
            self.start_microbatch(batch)
            return step(), lambda loss: loss
        calls: list[Any] = []
        outputs: list[Any] = []

        def start_call(inputs: Any) -> None:
            calls.append(inputs)
            with self._set_current_batch(batch, inputs):
                self.metrics |= self.start_microbatch(batch)
            if self._needs_counts:
                self._step_counts += torch.tensor(_count_samples_and_tokens(inputs))

        def adjust_loss(loss: Tensor) -> Tensor:
            with self._set_current_batch(batch, calls[0]):
                return self.adjust_loss(loss, batch, outputs[0])

        with self._intercept_next_call(start_call, outputs):
            result = step()
        if not calls:
            raise self._make_not_called_error()
        return result, adjust_loss

    @contextmanager
    def _set_current_batch(self, batch: Any, inputs: Any) -> Iterator[None]:
        self._current_batch, self._current_inputs = batch, inputs
        try:
            yield
        finally:
            self._current_batch = self._current_inputs = None

    def run_eval_batch(self, step: Callable[[], T]) -> T:
        """Runs an evaluation step function."""
        state, name = vars(self.model), self.eval_method_name

        def run_step() -> T:
            del state[name]  # tracing scans the model's attributes, and would reach the whole trainer
            return step()

        state[name] = run_step  # passes wrap this attribute
        self.start_eval_batch()
        return state[name]()

    def create_training_step(self, batch: Any) -> Callable[[], Any]:
        """Returns the step function for `batch`, as the data loader yields it. It must bypass DDP's wrapper."""
        raise NotImplementedError

    def to_example_inputs(self, batch: Any) -> Any:
        """Returns the inputs with which the step function calls the model for `batch`, without running the model."""
        if batch is self._current_batch:
            return self._current_inputs
        calls: list[Any] = []

        def abort_step(inputs: Any) -> None:
            calls.append(inputs)
            raise _StepAbortedError

        step = self.create_training_step(batch)
        with suppress(_StepAbortedError), self.autocast(), self._intercept_next_call(abort_step, []):
            step()
        if not calls:
            raise self._make_not_called_error()
        return calls[0]

    @contextmanager
    def _intercept_next_call(self, on_call: Callable[[Any], None], outputs: list[Any]) -> Iterator[None]:
        """Replaces `forward` for one call. A hook would miss the calls of `forward` itself."""
        state, forward = vars(self.model), self.model.forward
        previous = {"forward": state["forward"]} if "forward" in state else {}

        def restore_forward() -> None:
            if state.get("forward") is call_once:
                del state["forward"]
                state.update(previous)

        def start_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            restore_forward()
            on_call(self.to_model_inputs(args, kwargs))

        start_call_eagerly: Any = torch.compiler.disable(start_call)

        def call_once(*args: Any, **kwargs: Any) -> Any:
            start_call_eagerly(args, kwargs)
            outputs.append(forward(*args, **kwargs))
            return outputs[-1]

        vars(call_once)["__wrapped__"] = forward
        state["forward"] = call_once
        try:
            yield
        finally:
            restore_forward()

    def _make_not_called_error(self) -> TransformError:
        return TransformError(f"the training step didn't call the transformed {type(self.model).__name__}")

    def to_model_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the arguments of a call as a tuple, or as a dict if any has a keyword."""
        if not kwargs:
            return args
        return dict(zip(inspect.signature(self.model.forward).parameters, args, strict=False)) | kwargs

    def call_model(self, model: nn.Module, batch: Any) -> Any:
        """Returns the outputs of `model`, at the trainer's precision."""
        inputs = self.to_example_inputs(batch)
        with self.autocast():
            return model(*inputs) if isinstance(inputs, tuple) else model(**inputs)

    def state_dict(self) -> dict[str, Any]:
        """Returns the passes' state, the seed, and the counts of epochs, samples and tokens."""
        return {
            "passes": super().state_dict(),
            "seed": self.seed,
            "epoch": self.progress.epoch,
            "counts": self._counts.tolist(),
        }

    def load_state_dict(self, state: Mapping[str, Any], *, weights_only: bool = False) -> None:
        """Restores the result of `state_dict`."""
        super().load_state_dict(state["passes"], weights_only=weights_only)
        if not weights_only:
            self.seed, self._counts = state["seed"], torch.tensor(state["counts"])
            self.progress = replace(self.progress, epoch=state["epoch"])

    def get_float_metrics(self) -> dict[str, float]:
        """Returns the metrics that have a value, as floats."""
        return {name: float(value) for name, value in self.metrics.items() if value is not None}


def _count_samples_and_tokens(inputs: Any) -> tuple[int, int]:
    """Counts along the first tensor's axis 0, and the nonzero entries of `attention_mask` or else all token IDs."""
    if isinstance(inputs, tuple) and len(inputs) == 1 and isinstance(inputs[0], Mapping):
        inputs = inputs[0]
    named: Mapping[Any, Any] = inputs if isinstance(inputs, Mapping) else dict(enumerate(inputs))
    tensors = [value for value in (named.get("input_ids"), *named.values()) if isinstance(value, Tensor) and value.ndim]
    if not tensors:
        raise TransformError("a time in samples or tokens needs a tensor among the model's inputs; use ba, ep or dur")
    mask: Any = named.get("attention_mask")
    has_mask = isinstance(mask, Tensor) and mask.ndim == 2
    return len(tensors[0]), int(mask.count_nonzero()) if has_mask else tensors[0].shape[:2].numel()
