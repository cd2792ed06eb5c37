"""Optional hooks of a pass. A pass implements a protocol by defining its methods, and inherits `TrainingHooks`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

from ..tracing import Trace
from .report import Site
from .schedule import TrainingProgress

Metrics = Mapping[str, Any]


@runtime_checkable
class TraceAnalyzer(Protocol):
    """A pass that needs the values of a traced call."""

    def analyze_trace(self, trace: Trace, root: nn.Module) -> None:
        """Runs in a sandbox, once per new trace, while `trace.values` is set. May add to `trace.analysis_results`."""


@runtime_checkable
class TraceWrapper(Protocol):
    """A pass that changes how the values of a traced call are computed, for example to save memory."""

    def wrap_trace(self) -> AbstractContextManager[Any]:
        """Returns the context manager in which one module is traced. It must not change the graph."""
        ...


@runtime_checkable
class ModelAnalyzer(Protocol):
    """A pass that needs to see the whole model."""

    def analyze_model(self, dry_run: Any) -> None:
        """Runs after the `DryRun` has traced the whole model, before any graph is rewritten."""


@runtime_checkable
class ModelAttachment(Protocol):
    """A pass that keeps something on the model outside its graphs."""

    def attach(self, model: nn.Module) -> None:
        """Runs each time the pass is applied to `model`."""

    def detach(self, model: nn.Module) -> None:
        """Reverts `attach` when `model` is restored."""


@runtime_checkable
class AdapterHandler(Protocol):
    """A pass that changes how PEFT layers run."""

    def prepare_adapter(self, layer: nn.Module, path: str) -> None:
        """Runs for each PEFT layer before its first call, also if it was added after the pass. It may run again."""


@runtime_checkable
class EagerInterceptor(Protocol):
    """A pass that also transforms modules that can't be traced."""

    def should_intercept(self, module: nn.Module, path: str) -> bool:
        """Returns whether `module`, if it is untraced, runs inside `intercept_call`."""
        ...

    def intercept_call(self, module: nn.Module, path: str) -> AbstractContextManager[Any]:
        """Returns the context manager for one call of `module`."""
        ...

    def get_intercepted_sites(self) -> Iterable[Site]:
        """Returns the report's sites outside the graphs."""
        ...


@runtime_checkable
class CallWrapper(Protocol):
    """A pass whose graphs depend on the arguments of an enclosing call, such as a mask."""

    def wraps_call(self, path: str, training: bool) -> bool:
        """Returns whether the current call of the module at `path` runs through `wrap_call`. Dynamo traces it."""
        ...

    def wrap_call(self, path: str, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns `forward(*args, **kwargs)`, during which `wraps_call` must return False for `path`."""
        ...


@runtime_checkable
class HostController(Protocol):
    """A pass whose graphs do less work if they may take decisions on the host, which torch.compile can't trace."""

    def get_host_control_limit(self, path: str) -> int:
        """Returns the largest batch size at which the module at `path` gains from graph breaks in training, or 0."""
        ...


@runtime_checkable
class SiteDescriber(Protocol):
    """A pass whose entries in the report change after the rewrite."""

    def describe_site(self, site: Site) -> Site:
        """Returns `site` with its current detail."""
        ...


class TrainingLoop(Protocol):
    """The training run as `TrainingHooks` see it. `TrainingDriver` implements it, and documents the members."""

    model: nn.Module
    seed: int
    progress: TrainingProgress
    batches: Iterable[Any] | None
    microbatch_index: int
    eval_cache: dict[Any, Any]
    eval_method_name: str

    def call_model(self, model: nn.Module, batch: Any) -> Any:
        """Returns the outputs of `model` for a training batch."""

    def calibrate_model(self, batch_count: int) -> None:
        """Calibrates the quantized model on `batch_count` training batches."""

    def select_formats(self, batch_count: int, formats: Sequence[Any], average_bits: float) -> list[dict[str, Any]]:
        """Returns the rules that `fx.select_formats` chooses on `batch_count` training batches."""
        ...

    def clear_graphs(self) -> None:
        """Makes the next forward pass rewrite the model's graphs again."""

    def copy_original_model(self) -> nn.Module:
        """Returns a deep copy of the model, without transforms."""
        ...

    def read_weights(self, path: Path) -> dict[str, Tensor]:
        """Returns the model's state dict from a checkpoint file."""
        ...


class TrainingHooks:
    """Mixin for a pass with a schedule or checkpoint state. A `TrainingDriver` calls the hooks, in this order."""

    def on_setup(self, loop: TrainingLoop) -> None:
        """Runs when the pass has been applied, before the model is wrapped and before a checkpoint is loaded."""

    def on_train_start(self, loop: TrainingLoop) -> None:
        """Runs when training starts or resumes. `loop.progress` and `loop.batches` are set from here on."""

    def on_step_start(self, loop: TrainingLoop) -> Metrics | None:
        """Runs before the first microbatch of an optimizer step, and returns metrics to log."""

    def on_microbatch_start(self, loop: TrainingLoop) -> None:
        """Runs before each forward pass in training."""

    def adjust_loss(self, loop: TrainingLoop, loss: Tensor, batch: Any, outputs: Any) -> Tensor:
        """Returns the loss to train on."""
        return loss

    def adjusts_loss(self) -> bool:
        """Returns whether `adjust_loss` may change the loss in this run. Valid after `on_setup`."""
        return type(self).adjust_loss is not TrainingHooks.adjust_loss

    def on_step_end(self, loop: TrainingLoop) -> Metrics | None:
        """Runs after an optimizer step, also one that a loss scaler skipped, and returns metrics to log."""

    def on_eval_batch_start(self, loop: TrainingLoop) -> None:
        """Runs before each forward pass of an evaluation loop."""

    def state_dict(self) -> dict[str, Any]:
        """Returns the tensors and plain values that a resumed run needs, beside the settings."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the result of `state_dict`. With `allow_settings_change`, it may come from other settings."""

    def load_weights_state(self, state: Mapping[str, Any]) -> None:
        """Restores the part of `state_dict` that belongs to the weights, for a run that starts from them."""

    def get_model_state(self) -> dict[str, Any]:
        """Returns the state that a pickle of the model holds. The pickle has no options that need a training loop."""
        return self.state_dict()

    def load_model_state(self, state: Mapping[str, Any]) -> None:
        """Restores the result of `get_model_state`."""
        self.load_state_dict(state)
