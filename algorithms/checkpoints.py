"""Wrappers of `State` methods for the checkpoint operations in which Composer calls no Algorithm.

Composer ignores the state of an Algorithm that a resumed run omits, and its `required_on_load` covers only its own
algorithms. Weights-only saves and loads skip all Algorithms. Other runs are unaffected by the wrappers.
"""

import functools
from collections.abc import Callable
from typing import Any

from composer.core import State

from ..fx import TransformError
from ..fx.passes import load_weights_state
from .base import PASS_CLASSES, get_transform_algorithms

_INTEGRATION_KEY = "composer_fx"


def _select_pass_states(algorithm_states: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the states of `TransformAlgorithm`s by class name, except those in `load_exclude_algorithms`."""
    names = PASS_CLASSES.keys() - set(options.get("exclude_algorithms") or ())
    return {name: saved_state for name, saved_state in dict(algorithm_states or ()).items() if name in names}


def _require_algorithms(method: Callable[..., None], self: State, state: Any, *args: Any, **options: Any) -> None:
    pass_names = {algorithm.pass_class.name for algorithm in get_transform_algorithms(self)}
    for name in _select_pass_states(state.get("algorithms"), options):
        if PASS_CLASSES[name].changes_predictions and PASS_CLASSES[name].name not in pass_names:
            raise TransformError(
                f"the checkpoint was trained with {name}, which is not in this Trainer's algorithms. Add it, "
                f"or pass load_exclude_algorithms=[{name!r}] to resume without it, or load_weights_only=True."
            )
    method(self, state, *args, **options)


def _load_weights_states(method: Callable[..., None], self: State, state_dict: Any, *args: Any, **options: Any) -> None:
    method(self, state_dict, *args, **options)
    is_full_checkpoint = "timestamp" in state_dict
    states = (
        state_dict.get("algorithms") if is_full_checkpoint else state_dict.get("integrations", {}).get(_INTEGRATION_KEY)
    )
    algorithms = {algorithm.pass_class.name: algorithm for algorithm in get_transform_algorithms(self)}
    for name, saved_state in _select_pass_states(states, options).items():
        if algorithm := algorithms.get(PASS_CLASSES[name].name):
            load_weights_state(algorithm.get_passes(), saved_state)


def _save_weights_states(method: Callable[..., dict[str, Any]], self: State) -> dict[str, Any]:
    """Adds the states to "integrations", which weights-only checkpoints keep. A sharded load requires every key."""
    algorithms = [item for item in get_transform_algorithms(self) if item.pass_class.changes_predictions]
    if not algorithms or self.fsdp_sharded_state_dict_enabled:
        return method(self)
    return method(self) | {_INTEGRATION_KEY: {type(item).__qualname__: item.state_dict() for item in algorithms}}


def _wrap_state_method(name: str, wrapper: Callable[..., Any]) -> None:
    method = getattr(State, name)
    setattr(State, name, functools.wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs)))


def install_checkpoint_hooks() -> None:
    """Wraps the methods of `State`, for all Trainers of the process."""
    _wrap_state_method("load_state_dict", _require_algorithms)
    _wrap_state_method("load_model_state", _load_weights_states)
    _wrap_state_method("_get_integrations_state_dict", _save_weights_states)
