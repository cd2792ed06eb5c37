"""The training time of shipped recipes, optimizer included, with and without skipped padding and the fused loss."""

import statistics

from . import data
from .trials import Result, Table, Trial

_NO_QUANTIZATION = {"algorithms.aware_substitution": False}
_PADDED = {"algorithms.skip_padding": False, "algorithms.fuse_linear_cross_entropy": False}
VARIANTS = {"padded": _PADDED, "composer-fx": {}, "padded, grouped by length": _PADDED | {"data.group_by_length": True}}


def _get_token_seconds(run: Result, first_step: int) -> float:
    return sum(run.step_seconds[first_step:]) / sum(run.token_counts[first_step:])


def run_study() -> list[Table]:
    trials = {
        "MiniLM on WordNet": Trial(
            "text_classification", {"data.path": data.prepare_wordnet(), **_NO_QUANTIZATION}, 60, None
        ),
        "SmolLM2 on chats": Trial("finetune_chat", {"data.path": data.prepare_chats(), **_NO_QUANTIZATION}, 8, None),
    }
    rows = []
    for title, trial in trials.items():
        runs = {name: trial.copy_with_changes(overrides).run() for name, overrides in VARIANTS.items()}
        padded = runs["padded"]
        for name, run in runs.items():
            # The variants' batches differ when they are grouped, so the ratios are per real token.
            ratios = [f"{_get_token_seconds(run, start) / _get_token_seconds(padded, start):.2f}" for start in (0, 1)]
            rows.append([title, name, f"{statistics.mean(run.step_seconds):.2f}", *ratios, f"{run.losses[-1]:.4f}"])
    return [Table(["job", "variant", "step, s", "time", "time after the first step", "last loss"], rows)]
