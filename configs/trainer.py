"""The `trainer:` section: the arguments of Composer's Trainer that a recipe may set."""

import functools
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from .errors import RecipeError
from .options import Count, Integer, TimeText, create_options_model, parse_quoted_number, validate_options

_CHECKPOINT_HINT = (
    "full checkpoints are always saved in the run directory; set output_dir, or add callbacks.checkpoint_saver"
)
RESERVED_ARGUMENTS = {
    **{name: f"use the top-level key '{name}'" for name in ("model", "algorithms", "callbacks", "loggers", "seed")},
    **dict.fromkeys(("train_dataloader", "eval_dataloader", "train_dataloader_label"), "use the section 'data'"),
    **dict.fromkeys(("save_folder", "save_filename", "save_latest_filename", "save_overwrite"), _CHECKPOINT_HINT),
    **dict.fromkeys(("save_weights_only", "save_ignore_keys"), _CHECKPOINT_HINT),
    **dict.fromkeys(("algorithm_passes", "load_object_store", "profiler"), "only Python can give this object"),
    "optimizers": "use the section 'optimizer'",
    "schedulers": "use the section 'scheduler'",
    "run_name": "use the top-level key 'name'",
    "autoresume": "resume with: composer-fx train --resume RUN_DIRECTORY",
    "parallelism_config": "use the top-level key 'fsdp'",
}


def _check_duration(value: int | str) -> int | str:
    from composer import Time, TimeUnit

    time = Time.from_input(value, TimeUnit.EPOCH)
    if time.value < 0 or time.unit in (TimeUnit.DURATION, TimeUnit.SECOND):
        raise ValueError("should be in epochs (ep), batches (ba), samples (sp) or tokens (tok)")
    return value


def is_calibration_only(arguments: dict[str, Any]) -> bool:
    """Returns whether the validated `trainer` section `arguments` has a `max_duration` of zero."""
    from composer import Time, TimeUnit

    return Time.from_input(arguments["max_duration"], TimeUnit.EPOCH).value == 0


def _check_nonzero(value: int) -> int:
    if value == 0:
        raise ValueError("should be at least 1, or -1 for all")
    return value


@functools.cache
def get_trainer_model() -> type[BaseModel]:
    """Returns the pydantic model of the Trainer arguments that a recipe may set."""
    from composer import Trainer

    duration = Annotated[TimeText | Count, BeforeValidator(parse_quoted_number), AfterValidator(_check_duration)]
    count_or_all = Annotated[int, Field(ge=-1), AfterValidator(_check_nonzero)]
    interval = Annotated[TimeText | Annotated[Integer, Field(ge=0)], BeforeValidator(parse_quoted_number)]
    return create_options_model(
        Trainer,
        tuple(RESERVED_ARGUMENTS),
        max_duration=(duration, ...),
        device=(Literal["cpu", "gpu", "mps", "tpu", "neuron", "hpu"] | None, None),
        device_train_microbatch_size=(Count | Literal["auto"] | None, None),
        train_subset_num_batches=(count_or_all, -1),
        eval_subset_num_batches=(count_or_all, -1),
        eval_interval=(interval, 1),
        save_interval=(Annotated[TimeText | Count, BeforeValidator(parse_quoted_number)], "600sec"),
        save_num_checkpoints_to_keep=(count_or_all, 1),
    )


def check_trainer(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the validated arguments, including the two defaults that differ from Composer's."""
    for key in values.keys() & RESERVED_ARGUMENTS.keys():
        raise RecipeError(f"trainer.{key}: {RESERVED_ARGUMENTS[key]}")
    options = validate_options(get_trainer_model(), values, ("trainer",))
    serialized_keys = options.model_fields_set | {"save_interval", "save_num_checkpoints_to_keep"}
    return options.model_dump(mode="json", include=serialized_keys, warnings=False)
