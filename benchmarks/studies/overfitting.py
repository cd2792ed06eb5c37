"""Stochastic depth as a regulariser: a ViT trained for 50 epochs on 1,024 images, beside timm's DropPath."""

from itertools import product

from . import data
from .trials import CLIPPING_ONLY, SEEDS, Table, Trial, format_mean_and_std

DROP_RATES, STEP_COUNT = (0.2, 0.4), 400


def run_study() -> list[Table]:
    sizes = {"img_size": 28, "patch_size": 7, "embed_dim": 48, "depth": 6, "global_pool": "avg", "class_token": False}
    shared = {
        "model": {"source": "timm", "name": "vit_tiny_patch16_224", "options": sizes},
        "data": {"path": data.prepare_small_fashion_mnist(), "image_size": 28, "augment": [], "batch_size": 128},
        "optimizer.lr": 4e-3,
        **CLIPPING_ONLY,
    }
    variants = {"plain": {}}
    for rate in DROP_RATES:
        peer = {"_target_": f"{__package__}.peers.TimmDropPath", "drop_rate": rate, "linear": False}
        variants[f"timm DropPath, {rate}"] = {"algorithms.peer": peer}
        variants[f"composer-fx, {rate}"] = {"algorithms.stochastic_residual": {"drop_rate": rate}}
    shared_draw = {"drop_rate": DROP_RATES[-1], "shared_draw": True}
    variants[f"composer-fx, {DROP_RATES[-1]}, shared draw"] = {"algorithms.stochastic_residual": shared_draw}
    runs = {name: [] for name in variants}
    for seed, (name, overrides) in product(SEEDS[:2], variants.items()):
        runs[name].append(Trial("image_classification", shared | overrides | {"seed": seed}, STEP_COUNT).run())
    plain_cost = sum(run.cost for run in runs["plain"])
    rows = [
        [
            name,
            f"{sum(run.cost for run in results) / plain_cost:.2f}",
            *(format_mean_and_std((run.metrics[key] for run in results), 3) for key in ("accuracy", "loss")),
        ]
        for name, results in runs.items()
    ]
    return [Table(["run", "time", "test accuracy", "test loss"], rows)]
