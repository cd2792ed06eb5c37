"""The rows that `composer-fx eval` prints."""

from dataclasses import dataclass

from tabulate import tabulate


@dataclass(frozen=True)
class EvaluationResult:
    """The metrics of one variant of the model.

    Attributes:
        variant: `majority class`, `float`, `rounded to nearest`, `calibrated`, `as trained`, or an export's path.
        detail: The number formats, the runtime of an export, or the majority class.
        metrics: The task's metrics, and `kl_divergence` from the float model in nats per target.
        size_bytes: The size of an export's files, or of the parameters in their formats.
    """

    variant: str
    detail: str
    metrics: dict[str, float]
    size_bytes: int | None = None


def format_results(results: list[EvaluationResult]) -> str:
    """Returns `results` as a table with a column per metric."""
    names = list(max((result.metrics for result in results), key=len))
    rows = [
        [result.variant, result.detail, *map(result.metrics.get, names), result.size_bytes and result.size_bytes / 1e6]
        for result in results
    ]
    headers = ["model", "", *({"kl_divergence": "KL", "macro_f1": "macro F1"}.get(name, name) for name in names)]
    return tabulate(rows, [*headers, "size (MB)"], floatfmt=["", "", *[".4f"] * len(names), ",.2f"])
