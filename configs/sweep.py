"""The `sweep:` section."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

import json
import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from .options import Count, Integer, Number, Section, parse_quoted_number

MAX_TRIALS = 10_000
_Bound = Annotated[Integer | Number, BeforeValidator(parse_quoted_number)]


class Range(Section):
    """Numbers from `low` to `high`, both included. They are integers if `low`, `high` and `step` are."""

    low: _Bound
    high: _Bound
    step: _Bound | None = None
    log: bool = False

    @model_validator(mode="after")
    def _validate_fields(self) -> "Range":
        if self.low >= self.high:
            raise ValueError("low should be below high")
        if self.step is not None and self.step <= 0:
            raise ValueError("step should be above zero")
        if self.log and (self.low <= 0 or self.step is not None):
            raise ValueError("log needs low above zero, and no step")
        return self

    @property
    def is_integer(self) -> bool:
        """Whether the range holds only integers."""
        return all(isinstance(number, int) for number in (self.low, self.high, self.step or 1))

    def __len__(self) -> int:
        """The number of grid points."""
        return min(math.floor((self.high - self.low) / (self.step or 1) + 1e-9) + 1, MAX_TRIALS + 1)

    def get_grid_points(self) -> list[float]:
        """Returns the grid points."""
        return [round_float(self.low + index * (self.step or 1)) for index in range(len(self))]


def round_float(number: float) -> float:
    """Rounds a float to 12 significant digits, so that 0.30000000000000004 becomes 0.3."""
    return number if isinstance(number, int) else float(f"{number:.12g}")


def format_choice(choice: Any) -> str:
    """Returns a choice as a string, which identifies it in the study."""
    return choice if isinstance(choice, str) else json.dumps(choice, ensure_ascii=False)


Choices = Annotated[list[Annotated[Any, BeforeValidator(parse_quoted_number)]], Field(min_length=1)]
Parameter = Annotated[
    Annotated[Choices, Tag("<list>")] | Annotated[Range, Tag("<range>")],
    Discriminator(lambda value: "<range>" if isinstance(value, dict | Range) else "<list>"),
]
Objectives = Annotated[
    list[Literal["loss", "perplexity", "accuracy", "time"]],
    Field(min_length=1, max_length=2),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Sweep(Section):
    """A hyperparameter search."""

    parameters: Annotated[dict[str, Parameter], Field(min_length=1)]
    """Dotted recipe keys, each with a list of choices or a range."""
    search: Literal["grid", "random", "tpe"] = "grid"
    trials: Annotated[Count, Field(le=MAX_TRIALS)] | None = None
    """Trials besides the baseline, over all workers. By default the whole grid, or else 20."""
    objectives: Objectives = ["loss"]
    """A validation metric, the training time, or one of each."""
    pruner: Literal["median", "successive_halving"] | None = None
    """Stops low-ranked trials at an evaluation."""
    seed: Annotated[Integer, Field(ge=0, lt=2**31)] = 0
    """Seeds the search. Every trial trains with the recipe's own seed."""
    storage: str | None = None
    """A database URL that workers share. By default a file in the sweep's directory."""

    @model_validator(mode="after")
    def _validate_fields(self) -> "Sweep":
        if len(self.objectives) == 2 and self.objectives.count("time") != 1:
            raise ValueError("two objectives are one metric and time")
        if self.pruner and "time" in self.objectives:
            raise ValueError(
                "a pruner ranks trials by one validation metric, so it can't be combined with the objective time"
            )
        for key, values in self.parameters.items():
            if key.split(".")[0] in ("sweep", "extends", "task", "name", "output_dir"):
                raise ValueError(f"{key} can't be swept")
            if isinstance(values, list) and len(set(map(format_choice, values))) < len(values):
                raise ValueError(f"{key} lists a choice twice")
            if self.search == "grid" and isinstance(values, Range) and not (values.step or values.is_integer):
                raise ValueError(f"a grid needs a step or a list for {key}; or set search to random or tpe")
        if self.search == "grid" and math.prod(map(len, self.parameters.values())) > MAX_TRIALS:
            raise ValueError(f"the grid is over the limit of {MAX_TRIALS:,} trials")
        return self

    @property
    def quality_metric(self) -> str:
        """The validation metric that trials are compared by."""
        return next((name for name in self.objectives if name != "time"), "loss")
