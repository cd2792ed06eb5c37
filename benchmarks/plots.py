"""Plots of the results. They go to runs/plots; those in docs/plots are copies."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PLOT_DIRECTORY = Path("runs/plots")


def create_figure(height: float = 3.6) -> Axes:
    axes = Figure(figsize=(6.4, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def save_figure(axes: Axes, name: str) -> None:
    PLOT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(PLOT_DIRECTORY / f"{name}.png", dpi=110)


def save_ratios(name: str, cases: Sequence[str], series: Mapping[str, Sequence[float | None]], unit: str) -> None:
    """A row for each case, with a dot for each series that has a value there."""
    axes = create_figure(1.3 + 0.24 * len(cases))
    series = {label: values for label, values in series.items() if any(values)}
    for (label, values), marker in zip(series.items(), "osD^v", strict=False):
        axes.plot(np.array(values, dtype=float), range(len(cases)), marker, alpha=0.8, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel=unit, yticks=range(len(cases)), yticklabels=cases, ylim=(len(cases) - 0.5, -0.5))
    axes.grid(alpha=0.25)
    axes.figure.legend(loc="outside upper center", ncols=len(series), frameon=False)
    save_figure(axes, f"{name}-gpu" if torch.cuda.is_initialized() else name)


def save_columns(name: str, cases: Iterable[str], rows: Sequence[Sequence[Any]], columns: Mapping[str, int]) -> None:
    """Plots the columns of a table that hold times over the plain model's."""
    series = {label: [row[index] for row in rows] for label, index in columns.items()}
    save_ratios(name, list(cases), series, "time over the plain model's")
