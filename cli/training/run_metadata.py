"""The metadata that a run stores in each checkpoint, and its comparison with the recipe on resume."""

import re
from typing import Any

from composer import Callback

from ...configs import Recipe, RecipeError
from ...configs.options import validate_options
from ...configs.reading import describe_differences
from .data import DatasetSplits

FORMAT_VERSION = 1

# Keys that don't change what the remaining steps compute, apart from their number.
_MUTABLE_KEYS = re.compile(
    r"name|output_dir|data\.(eval_\w+|num_workers)|model\.activation_checkpointing|algorithms\.\w+\.allow_\w+"
    r"|trainer\.(max_duration|(save|load|eval|log|console|python)_\w+|progress_bar|dist_timeout|auto_log_hparams)"
)
# Keys whose old values the checkpoint would restore, or whose new values it wouldn't match.
_IMMUTABLE_KEYS = re.compile(r"task|seed|classes|optimizer.*|model\.(source|options|lora).*")


class RunMetadataCallback(Callback):
    """Stores in each checkpoint what is needed to rebuild the model without the data."""

    __qualname__ = "RunRecord"  # Composer stores a callback's state under this key

    def __init__(self, recipe: Recipe, splits: DatasetSplits) -> None:
        settings = recipe.to_dict()
        del settings["loggers"], settings["callbacks"]  # they may hold credentials, and checkpoints get shared
        settings["algorithms"] = {
            name: entry | component.get_settings()
            for (name, entry), component in zip(
                recipe.algorithms.items(), recipe.get_components("algorithms"), strict=True
            )
        }
        self.explicit_options = recipe.algorithms
        self.metadata = {
            "format_version": FORMAT_VERSION,
            "recipe": settings,
            "classes": splits.class_names,
            "data_format": splits.data_format,
            "training_samples": len(splits.train),
            "example_batch": splits.get_example_batch(),
        }

    def state_dict(self) -> dict[str, Any]:
        """Returns the metadata."""
        return self.metadata

    def check_resume(self, checkpoint: dict[str, Any], algorithms: list[Any], accept_changes: bool) -> None:
        """Compares this run with the one that saved a checkpoint.

        Args:
            checkpoint: The loaded checkpoint.
            algorithms: This run's algorithms, for a checkpoint without metadata.
            accept_changes: Whether to allow changes that affect the remaining steps.

        Raises:
            RecipeError: If a change is not allowed.
        """
        if saved_metadata := get_run_metadata(checkpoint):
            old, new = map(_get_comparable_settings, (saved_metadata, self.metadata))
            for name in old["algorithms"].keys() & new["algorithms"].keys():  # options that a later release added
                defaults = new["algorithms"][name].items()
                defaults = {key: value for key, value in defaults if key not in self.explicit_options[name]}
                old["algorithms"][name] = defaults | old["algorithms"][name]
            changes = {
                ".".join(map(str, key_path)): message for key_path, message in describe_differences(old, new).items()
            }
        else:
            dropped_names = dict(checkpoint["state"].get("algorithms", ())).keys()
            dropped_names -= {type(algorithm).__qualname__ for algorithm in algorithms}
            changes = {f"algorithms.{name}": f"the algorithm {name} was dropped" for name in dropped_names}
        if messages := [message for key, message in changes.items() if _IMMUTABLE_KEYS.fullmatch(key)]:
            raise RecipeError(
                "a resumed run keeps its model, optimizer and seed, but:\n  " + "\n  ".join(messages) + "\n"
                "Start a new run from its weights with trainer.load_path=RUN_DIRECTORY trainer.load_weights_only=true."
            )
        messages = [message for key, message in changes.items() if not _MUTABLE_KEYS.fullmatch(key)]
        if messages and not accept_changes:
            raise RecipeError(
                "the recipe differs from the one that the checkpoint was trained with:\n  "
                + "\n  ".join(messages)
                + "\n"
                "Add --accept-changes to resume with the new recipe."
            )


def get_run_metadata(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the metadata in a loaded checkpoint, or None if `composer-fx train` did not save it.

    Raises:
        RecipeError: If the metadata has a later format version.
    """
    metadata = checkpoint.get("state", {}).get("callbacks", {}).get(RunMetadataCallback.__qualname__)
    if metadata and metadata["format_version"] > FORMAT_VERSION:
        raise RecipeError("the checkpoint comes from a newer release of composer-fx; upgrade to read it")
    return metadata


def _get_comparable_settings(metadata: dict[str, Any]) -> dict[str, Any]:
    """Validation fills in the defaults of recipe keys that were added after the checkpoint was saved."""
    settings = validate_options(Recipe, metadata["recipe"]).copy_with_absolute_paths().to_dict()
    return settings | {key: metadata[key] for key in ("classes", "training_samples")}
