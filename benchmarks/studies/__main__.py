"""The quality studies. A run that has finished is kept under runs/studies, so a stopped study goes on where it was.

python -m benchmarks.studies [--studies recipes schedules overfitting images text smollm2] [--jobs 2]
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from matplotlib.axes import Axes
from tabulate import tabulate

from ..plots import create_figure, save_figure
from . import exact_transforms, overfitting, recovery, schedules, time_to_quality
from .trials import Table


def run_with_plot(name: str, run_study: Callable[[Axes], list[Table]]) -> list[Table]:
    tables = run_study(axes := create_figure())
    axes.figure.legend(loc="outside lower center", ncols=2, frameon=False)
    save_figure(axes, name)
    return tables


STUDIES = {
    "recipes": exact_transforms.run_study,
    "schedules": schedules.run_study,
    "overfitting": overfitting.run_study,
    "images": partial(run_with_plot, "images", partial(time_to_quality.run_study, time_to_quality.IMAGES)),
    "text": partial(run_with_plot, "text", partial(time_to_quality.run_study, time_to_quality.TEXT)),
    "smollm2": partial(run_with_plot, "smollm2", partial(recovery.run_study, recovery.SMOLLM2)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    parser.add_argument("--jobs", type=int, default=1, help="studies to run at once, each on one thread")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for name, tables in zip(
            arguments.studies, pool.map(lambda name: STUDIES[name](), arguments.studies), strict=True
        ):
            print(f"{name}\n")
            for table in tables:
                print(tabulate(table.rows, table.headers, "github", disable_numparse=True), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
