"""Which schedule of drop rates gives the lowest loss for its work, on a Llama trained to 20 tokens a parameter.

Every run but the plain one skips about a quarter of the blocks' FLOPs: by dropping, by stopping early, or by having
fewer layers. All use the same learning rate.
"""

from itertools import product

from . import data
from .trials import CLIPPING_ONLY, Table, Trial, format_mean_and_std

SEEDS = (1, 2)
LAYER_COUNT, STEP_COUNT = 8, 1000  # 99,000 parameters, and 2,048 tokens a step
_BY_DEPTH = {"drop_distribution": "linear", "shared_draw": True}
_KEY = "algorithms.stochastic_residual"
VARIANTS = {  # the overrides, and the share of the steps
    "plain": ({}, 1),
    "three quarters of the steps": ({}, 0.75),
    "three quarters of the layers": ({"model.options.num_hidden_layers": LAYER_COUNT * 3 // 4}, 1),
    "constant 0.45": ({_KEY: {"drop_rate": 0.45, **_BY_DEPTH}}, 1),
    "rising to 0.9": ({_KEY: {"drop_rate": 0.9, "drop_warmup": "1dur", **_BY_DEPTH}}, 1),
    "falling from 0.9": ({_KEY: {"drop_rate": 0.9, "drop_decay": "1dur", **_BY_DEPTH}}, 1),
}


def run_study() -> list[Table]:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    shared = {
        "model.options": sizes | {"num_hidden_layers": LAYER_COUNT},
        "data": {"path": data.prepare_bible(), "max_length": 32, "batch_size": 64},
        "optimizer.lr": 8e-3,
        **CLIPPING_ONLY,
    }
    runs = {name: [] for name in VARIANTS}
    for seed, (name, (overrides, share)) in product(SEEDS, VARIANTS.items()):
        runs[name].append(Trial("quickstart", shared | overrides | {"seed": seed}, round(STEP_COUNT * share)).run())
    plain_cost = sum(run.cost for run in runs["plain"])
    rows = [
        [
            name,
            f"{sum(run.cost for run in results) / plain_cost:.2f}",
            format_mean_and_std((run.metrics["loss"] for run in results), 3),
        ]
        for name, results in runs.items()
    ]
    return [Table(["run", "time", "test loss"], rows)]
