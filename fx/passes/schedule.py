"""Times in a training run, in Composer's notation: "100ba", "2ep", "0.5dur", "1e6tok", "500sp" or "3iter"."""

import re
from dataclasses import dataclass
from functools import cache

_COUNTERS = {
    "dur": "fraction",
    "ba": "step",
    "ep": "epoch",
    "sp": "sample_count",
    "tok": "token_count",
    "iter": "iteration",
}
_TIME_PATTERN = re.compile(rf"\+?((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*({'|'.join(_COUNTERS)})?")


@cache
def _parse_time(text: str) -> tuple[float, str] | None:
    """Returns the value and the unit, or None if `text` is not a time."""
    if match := _TIME_PATTERN.fullmatch(text.strip().lower().replace("_", "")):
        value, unit = float(match[1]), match[2] or "dur"
        if unit == "dur":
            return (value, unit) if value <= 1 else None
        return (int(value), unit) if value.is_integer() else None
    return None


def normalize_time(option: str, time: object) -> str:
    """Returns the canonical string for `time`. A number without a unit is a fraction of the run.

    Raises:
        ValueError: If `time` is invalid. The message starts with `option`.
    """
    if (parsed := _parse_time(str(time))) is None:
        raise ValueError(
            f"{option} must be a fraction of training from 0 to 1, or a time such as '0.1dur' or '100ba'; got {time!r}"
        )
    return f"{parsed[0]}{parsed[1]}"


def is_zero_time(time: float | str) -> bool:
    """Returns whether `time` is the start of training, in any unit."""
    return TrainingProgress(0, 0, 0, 0, 0, 0).has_reached(time)


@dataclass(frozen=True)
class TrainingProgress:
    """The work that a training run has completed. A counter that the loop doesn't have is None.

    Attributes:
        step: The number of optimizer steps.
        fraction: The completed fraction of the run, from 0 to 1.
        epoch: The number of epochs, including the completed fraction of the current one.
        sample_count: The number of samples, over all ranks.
        token_count: The number of tokens, over all ranks.
        iteration: The number of Composer's iterations.
    """

    step: int = 0
    fraction: float | None = None
    epoch: float | None = None
    sample_count: int | None = None
    token_count: int | None = None
    iteration: int | None = None

    def get_fraction_of(self, time: float | str) -> float:
        """Returns the completed fraction of the interval from the start of training to `time`, at most 1.

        Raises:
            ValueError: If `time` is invalid, or the counter for its unit is None.
        """
        value, unit = _parse_time(normalize_time("time", time)) or (0, "")
        if not value:
            return 1.0
        if (elapsed := getattr(self, _COUNTERS[unit])) is None:
            raise ValueError(f"the time {time!r} needs TrainingProgress.{_COUNTERS[unit]}, which this loop doesn't set")
        return min(1.0, elapsed / value)

    def has_reached(self, time: float | str) -> bool:
        """Returns whether training has reached `time`."""
        return self.get_fraction_of(time) >= 1
