"""The base class that makes a pass a Composer Algorithm."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from composer.core import Algorithm, Event, State
from composer.loggers import Logger

from ..fx import GraphPass
from ..fx.passes import get_pass_state, load_pass_state
from .driver import ComposerDriver

_EVENTS = {Event.INIT, Event.FIT_START, Event.BATCH_START, Event.BEFORE_TRAIN_BATCH, Event.BEFORE_FORWARD}
_EVENTS |= {Event.AFTER_LOSS, Event.BATCH_END, Event.EVAL_START, Event.EVAL_BEFORE_FORWARD, Event.EVAL_END}
PASS_CLASSES: dict[str, type[GraphPass[Any]]] = {}  # by the name of the Algorithm in a checkpoint


class TransformAlgorithm(Algorithm):
    """Applies a pass in a Trainer. A subclass takes its arguments from the pass's config, which it inherits first.

    Example:
        class Clip(ClipConfig, TransformAlgorithm):
            pass_class = ClipPass

    Attributes:
        transform: The pass in effect. Each Trainer gets a new one, so that no state carries over.
    """

    pass_class: ClassVar[type[GraphPass[Any]]]
    to_options: Callable[[], dict[str, Any]]
    _driver: ComposerDriver | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # These replace the config's methods: Composer identifies an Algorithm by identity, and logs its repr.
        for name in ("__eq__", "__hash__", "__repr__"):
            setattr(cls, name, vars(cls).get(name) or getattr(TransformAlgorithm, name))
        if hasattr(cls, "pass_class"):
            PASS_CLASSES[cls.__qualname__] = cls.pass_class

    def __repr__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in self.transform.get_training_settings().items())
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _create_pass(self) -> GraphPass[Any]:
        return self.pass_class(**self.to_options())

    transform = functools.cached_property(_create_pass)

    def match(self, event: Event, state: State) -> bool:
        """Returns whether to run. The first `TransformAlgorithm` of a Trainer handles the events for all."""
        return event in _EVENTS and get_transform_algorithms(state)[0] is self

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        """Applies the passes at `Event.INIT`, and forwards later events to them."""
        if event == Event.INIT:
            algorithms = get_transform_algorithms(state)
            driver = ComposerDriver(state, [algorithm._create_pass() for algorithm in algorithms])
            for algorithm, graph_pass in zip(algorithms, driver.passes, strict=True):
                algorithm._driver, algorithm.transform = driver, graph_pass
        elif self._driver and (metrics := self._driver.handle_event(event, state)):
            logger.log_metrics(metrics)

    def get_passes(self) -> list[GraphPass[Any]]:
        """Returns all instances of `pass_class` in this Algorithm's Trainer."""
        return self._driver.get_passes(self.pass_class.name) if self._driver else [self.transform]

    def state_dict(self) -> dict[str, Any]:
        """Returns the state of all instances of this class, since Composer loads only that of the last one."""
        return get_pass_state(self.get_passes())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the result of `state_dict`.

        Raises:
            TransformError: If the settings differ from the saved ones, without `allow_settings_change`.
        """
        load_pass_state(self.get_passes(), state)


def get_transform_algorithms(state: State) -> list[TransformAlgorithm]:
    """Returns the `TransformAlgorithm`s of `state`, in their order."""
    return [algorithm for algorithm in state.algorithms if isinstance(algorithm, TransformAlgorithm)]
