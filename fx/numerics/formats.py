"""The definition of a number format: an element type, a scaling rule and a granularity."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .dtypes import Element
from .scaling import NoScaling, ScalingRule

Role = Literal["weight", "activation", "bias"]
Granularity = Literal["tensor", "row", "column", "group"]
Observer = Literal["minmax", "percentile", "histogram"]

_NO_SCALING = NoScaling()


@dataclass(frozen=True, repr=False)
class Format:
    """A number format with all its options resolved, as `parse_format` returns it.

    Attributes:
        element: The type of one element. None leaves values unchanged.
        scaling_rule: Chooses and applies the qparams.
        granularity: Which values share a scale. A "row" spans the axes that the op reduces over: a token, a sample or
            an output channel. A "group" is `block_size` consecutive values along the first of those axes, and a
            "column" is all values at one index of that axis.
        block_size: The length of a group, or None for any other granularity.
        rounding: The rounding mode of the elements.
        observer: Makes the scale static (for NVFP4, the tensor scale).
        percentile: The percentile observer's threshold.
        momentum: The weight of the previous range in an observer's moving average. None keeps the running extremes.
        sparsity: (n, m) keeps the n largest of every m consecutive values. A number is the fraction set to zero.
        hadamard: Whether each block is rounded in the basis of a Hadamard matrix, and then transformed back.
        exact_zeros: If False, a zero may have either sign, which is faster. No gradient depends on that sign.
        name: The name from which the format was parsed. Equality ignores it.
        options: The options from which the format was parsed. Equality ignores them.
    """

    element: Element | None = None
    scaling_rule: ScalingRule = _NO_SCALING
    granularity: Granularity = "tensor"
    block_size: int | None = None
    rounding: Literal["nearest", "stochastic"] = "nearest"
    observer: Observer | None = None
    percentile: float | None = None
    momentum: float | None = None
    sparsity: tuple[int, int] | float | None = None
    hadamard: bool = False
    exact_zeros: bool = field(default=True, compare=False)
    name: str = field(default="none", compare=False)
    options: tuple[tuple[str, Any], ...] = field(default=(), compare=False)

    @property
    def is_identity(self) -> bool:
        """Whether the format leaves every value unchanged."""
        return self.element is None and self.sparsity is None

    @property
    def is_scaled(self) -> bool:
        """Whether the format has qparams."""
        return type(self.scaling_rule) is not NoScaling

    @property
    def is_static(self) -> bool:
        """Whether an observer calibrates a scale."""
        return self.observer is not None

    @property
    def symmetric(self) -> bool:
        """Whether the format has no zero point."""
        return self.scaling_rule.symmetric

    @property
    def tensor_scale(self) -> bool:
        """Whether the block scales are relative to a second scale."""
        return self.scaling_rule.tensor_scale is not None

    def to_spec(self) -> str | dict[str, Any]:
        """Returns plain values from which `parse_format` rebuilds this format, in the same role or as a weight."""
        return {"format": self.name, **dict(self.options)} if self.options else self.name

    def __str__(self) -> str:
        options = dict(self.options)
        labels = []
        if options.pop("granularity", None):
            options.pop("block_size", None)
            labels.append(f"group {self.block_size}" if self.granularity == "group" else self.granularity)
        if options.pop("symmetric", True) is False:
            labels.append("asymmetric")
        if options.pop("observer", "none") != "none":
            labels.append(f"static {self.observer}")
        labels += [f"{key}={value}" for key, value in options.items()]
        return f"{self.name}({', '.join(labels)})" if labels else self.name

    def __repr__(self) -> str:
        return f"Format({self})"
