"""Timing steps against one another, and printing the result."""

import argparse
import gc
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import cpuinfo
import torch
from tabulate import tabulate

Step = Callable[[], Any]
Choices = Mapping[str, Any]


def parse_arguments(
    description: str | None, rounds: int, on_gpu: Mapping[str, Choices] | None = None, **choices: Choices
) -> argparse.Namespace:
    """Parses the shared options, and one for each of `choices`, which comes back holding the entries that were chosen.

    `on_gpu` has the choices that differ on a GPU.
    """
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--device", type=torch.device, default="cpu")
    shared.add_argument("--threads", type=int, default=1)
    shared.add_argument("--rounds", type=int, default=rounds)
    if shared.parse_known_args()[0].device.type == "cuda":
        torch.cuda.init()
        choices |= on_gpu or {}
    parser = argparse.ArgumentParser(
        description=description, parents=[shared], formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, entries in choices.items():
        parser.add_argument(f"--{name}", nargs="+", choices=list(entries), default=list(entries))
    parsed = parser.parse_args()
    for name, entries in choices.items():
        setattr(parsed, name, {key: entries[key] for key in getattr(parsed, name)})
    torch.set_num_threads(parsed.threads)
    torch.manual_seed(0)
    return parsed


def measure_seconds(step: Step) -> float:
    """On one CPU thread this is process time, which other programs disturb less than wall time."""
    on_gpu = torch.cuda.is_initialized()
    clock = time.process_time if torch.get_num_threads() == 1 and not on_gpu else time.perf_counter
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    wait()
    start = clock()
    step()
    wait()
    return clock() - start


def measure_time_ratios(steps: Mapping[str, Step], rounds: int) -> tuple[float, dict[str, float]]:
    """The first step's median time, and the median of each step's time over it. The steps take turns."""
    for step in (*steps.values(), *steps.values()):
        step()
    names = list(steps)
    times = [
        {name: measure_seconds(steps[name]) for name in names[:: 1 if round_index % 2 else -1]}
        for round_index in range(rounds)
    ]
    base = statistics.median(timing[names[0]] for timing in times)
    return base, {name: statistics.median(timing[name] / timing[names[0]] for timing in times) for name in names}


def measure_peak_bytes(step: Step) -> int:
    """The peak of a model's second step, counting whatever its first step has left allocated."""
    gc.collect()
    if torch.cuda.is_initialized():
        before = torch.cuda.memory_allocated()
        step()
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
        gc.collect()
        with torch.autograd.profiler.record_function("second step"):
            step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(index for index, event in enumerate(events) if event.name() == "second step")
    return max(list(accumulate(event.nbytes() if event.name() == "[memory]" else 0 for event in events))[start:])


def print_table(rows: Sequence[Sequence[Any]], headers: Sequence[str], float_format: str = ".2f") -> None:
    on_gpu = torch.cuda.is_initialized()
    processor = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    hardware = torch.cuda.get_device_name() if on_gpu else f"{processor}, {torch.get_num_threads()} thread(s)"
    print(f"torch {torch.__version__}, {hardware}\n")
    print(tabulate(rows, headers, tablefmt="github", floatfmt=float_format), end="\n\n", flush=True)
