"""The options of stochastic depth."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ..config import PassConfig, time_field
from ..schedule import is_zero_time


@dataclass(frozen=True)
class StochasticDepthConfig(PassConfig):
    """In training, drops each residual branch for a fraction of the samples, and scales up the others.

    `drop_warmup` and `drop_decay` need a training loop. `PassConfig` documents the common arguments.

    Args:
        drop_rate: The probability that a branch is dropped for a sample, from 0 up to but not including 1.
        stochastic_method: "sample" drops samples of the batch; "block" drops the branch for the whole batch.
        drop_distribution: "linear" increases the rate with depth, reaching `drop_rate` at the last residual.
        drop_warmup: The rate increases from 0 until this time: a fraction of training, or a time such as "100ba".
        drop_decay: The rate decreases linearly from the start, and is 0 from this time on.
        skip_compute: False computes the dropped samples too, and masks them.
        shared_draw: Whether the residuals of one repeated block, such as attention and MLP, drop the same samples.
    """

    drop_rate: float = 0.2
    stochastic_method: Literal["sample", "block"] = "sample"
    drop_distribution: Literal["uniform", "linear"] = "uniform"
    drop_warmup: float | str = time_field(0)
    _: KW_ONLY
    drop_decay: float | str | None = time_field()
    skip_compute: bool = True
    shared_draw: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        rate = self.drop_rate
        if isinstance(rate, bool | str) or not hasattr(rate, "__float__") or not 0 <= rate < 1:
            raise ValueError(f"drop_rate must be a number from 0 up to, but not including, 1; got {rate!r}")
        if self.drop_decay is not None and is_zero_time(self.drop_decay):
            raise ValueError("drop_decay is the time at which the rate reaches 0; omit it for a constant rate")
        vars(self).update(
            drop_rate=float(rate), skip_compute=bool(self.skip_compute), shared_draw=bool(self.shared_draw)
        )
