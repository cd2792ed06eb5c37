"""The summary that a run prints when it ends."""

import shlex
from pathlib import Path
from typing import Any

from composer import State

from ... import fx
from .checkpoints import list_checkpoints
from .progress import format_metrics, get_quantization_passes
from .savings import Savings

_EXPORT_FORMATS = {"llama.cpp": "gguf", "vllm": "compressed-tensors", "transformers": "compressed-tensors"}  # by target


def format_summary(
    directory: Path, results: dict[str, Any], state: State, report: fx.Report | None, savings: Savings
) -> str:
    """Returns what the run did, its metrics and the next commands.

    Args:
        directory: The run directory.
        results: The contents of metrics.json.
        state: The Trainer's final state.
        report: The transform report, or None if no transform ran.
        savings: What the transforms skipped since the run started or resumed.
    """
    step_count, seconds, token_count = results["steps"], results["seconds"], state.timestamp.token.value
    speed = f" ({token_count / seconds:,.0f} tokens/s)" if token_count and seconds else ""
    lines = (
        [f"Trained {step_count} steps in {seconds:.1f} s{speed}"] if step_count else ["Calibrated, without training"]
    )
    if report:
        for name, changed_count in report.counts.items():
            skipped_count = sum(site.transform == name for site in report.sites) - changed_count
            sites = f"{changed_count} site(s) changed" + (f", {skipped_count} unchanged" if skipped_count else "")
            lines.append(f"  {name}: {sites}" + (f"; {text}" if (text := savings.descriptions.get(name)) else ""))
        if round(savings.seconds, 1):
            lines.append(f"  Time saved: about {savings.seconds:.1f} s, estimated from the skipped work")
    for key, title in (("before", "Held-out before:"), ("after", "Held-out after: ")):
        if key in results:
            label = {True: " (quantized)", False: " (float)", None: ""}[results.get(f"quantized_{key}")]
            lines.append(f"{title} {format_metrics(results[key])}{label}")
    lines += [f"Checkpoint: {path}" for path in list_checkpoints(directory / "checkpoints")[-1:]]
    if report:
        lines.append(f"Every site, with reasons: {directory / 'report.txt'}")
    argument = shlex.quote(
        str(directory.relative_to(Path.cwd()) if directory.is_relative_to(Path.cwd()) else directory)
    )
    targets = (graph_pass.rules.target for graph_pass in get_quantization_passes(state))
    runtimes = (target.name.partition(":")[0] for target in targets if target)
    option = next((f" --format {_EXPORT_FORMATS[runtime]}" for runtime in runtimes if runtime in _EXPORT_FORMATS), "")
    return "\n".join([*lines, f"Next: composer-fx eval {argument}", f"      composer-fx export {argument}{option}"])
