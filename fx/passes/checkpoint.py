"""The checkpoint entry of one kind of pass: the settings and the state of each of its instances."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import TransformError
from .base import GraphPass
from .hooks import TrainingHooks

FORMAT_VERSION = 1


def get_pass_state(instances: Sequence[GraphPass[Any]]) -> dict[str, Any]:
    """Returns the entry for `instances`, as tensors and plain values."""
    entries = [
        {
            "settings": graph_pass.get_training_settings(),
            "state": graph_pass.state_dict() if isinstance(graph_pass, TrainingHooks) else {},
        }
        for graph_pass in instances
    ]
    return {"format_version": FORMAT_VERSION, "settings": entries[-1]["settings"], "instances": entries}


def load_pass_state(instances: Sequence[GraphPass[Any]], pass_state: Mapping[str, Any]) -> None:
    """Restores the result of `get_pass_state` for a resumed run.

    Raises:
        TransformError: If the settings or the number of instances differ, without `allow_settings_change`.
    """
    for index, graph_pass in enumerate(instances):
        entries, settings = _get_entries(graph_pass.name, pass_state), graph_pass.get_training_settings()
        matches = [entry for entry in entries if not _diff_settings(entry["settings"], settings)]
        entry = matches[0] if matches else entries[min(index, len(entries) - 1)]
        differences = _diff_settings(entry["settings"], settings)
        if len(entries) != len(instances):
            differences.append(f"it was listed {len(entries)} times, now {len(instances)}")
        if differences and not graph_pass.config.allow_settings_change:
            raise TransformError(
                f"{graph_pass.name} differs from the checkpoint's: {'; '.join(differences)}. "
                "Pass allow_settings_change=True to resume anyway, or load the weights only."
            )
        if isinstance(graph_pass, TrainingHooks):
            graph_pass.load_state_dict(entry["state"])


def load_weights_state(instances: Sequence[GraphPass[Any]], pass_state: Mapping[str, Any]) -> None:
    """Restores the state that belongs to the weights, in each instance whose graph settings are the saved ones."""
    for graph_pass in instances:
        for entry in _get_entries(graph_pass.name, pass_state):
            is_same = not _diff_settings(graph_pass.get_settings(), graph_pass.get_settings() | entry["settings"])
            if is_same and isinstance(graph_pass, TrainingHooks):
                graph_pass.load_weights_state(entry["state"])


def _get_entries(name: str, pass_state: Mapping[str, Any]) -> list[dict[str, Any]]:
    if (version := pass_state.get("format_version")) != FORMAT_VERSION:
        raise TransformError(
            f"the checkpoint's {name} has format version {version}; this release reads version {FORMAT_VERSION}"
        )
    return pass_state["instances"]


def _diff_settings(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Describes the differences. An option that was added after the checkpoint was saved is not compared."""
    return [f"{key} was {saved[key]!r}, now {current.get(key)!r}" for key in saved if saved[key] != current.get(key)]
