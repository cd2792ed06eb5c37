"""Forward plus backward with stochastic residuals, over the plain model's.

    python -m benchmarks.stochastic [--models llama resnet50] [--rates 0.5]

`ideal` is 1 - p * s, where s is the share of FLOPs inside residual branches. timm's DropPath is measured where timm has
the model, and `masked` is the same work for the others. Memory is what autograd saves for backward, weights aside.
"""

import copy
from functools import partial

import torch
from timm.layers import DropPath
from torch import nn

from composer_fx import fx

from .plots import save_columns
from .timing import measure_time_ratios, parse_arguments, print_table
from .workloads import GPU_MODELS, Workload, build_bert, build_llama, build_on_device, build_resnet, build_timm_model

MODELS = {
    "llama": partial(build_llama, 384, 4, 16, 128),
    "bert": partial(build_bert, 384, 4, 16, 128),
    "vit": partial(build_timm_model, "vit_small_patch16_224", 16, 160, img_size=160, depth=4),
    "resnet18": partial(build_timm_model, "resnet18", 32, 96),
    "resnet50": partial(build_timm_model, "resnet50", 32, 64),
    **{f"resnet50-batch{batch}": partial(build_resnet, "resnet50", batch, 64) for batch in (2, 8, 16, 24)},
}
STEPS = 4  # in one timing, as the number of rows kept varies from step to step


def apply_timm_drop_path(model: nn.Module, rate: float) -> nn.Module | None:
    attributes = [
        (module, name)
        for module in model.modules()
        for name in ("drop_path", "drop_path1", "drop_path2")
        if hasattr(module, name)
    ]
    for module, name in attributes:
        setattr(module, name, DropPath(rate))
    return model if attributes else None


def measure_saved_bytes(workload: Workload, model: nn.Module) -> int:
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    storages: dict[int, torch.UntypedStorage] = {}

    def record_storage(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: torch.empty(0)):
        workload.loss(model)
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def compare_variants(workload: Workload, rate: float, rounds: int) -> list[object]:
    copy_model = partial(copy.deepcopy, workload.model)
    models = {
        "plain": workload.model,
        "ours": fx.apply_stochastic_residual(copy_model(), rate),
        "masked": fx.apply_stochastic_residual(copy_model(), rate, skip_compute=False),
        "timm": apply_timm_drop_path(copy_model(), rate),
    }
    ideal = 1 - fx.estimate_savings(models["ours"], workload.inputs).share
    repeats = STEPS if len(workload.inputs) < 16 else 1
    steps = {
        name: lambda model=model: [workload.step(model) for _ in range(repeats)]
        for name, model in models.items()
        if model
    }
    base, times = measure_time_ratios(steps, rounds)
    memory = (
        sum(measure_saved_bytes(workload, models["ours"]) for _ in range(STEPS))
        / STEPS
        / measure_saved_bytes(workload, workload.model)
    )
    return [round(base / repeats * 1000), ideal, times["ours"], times["masked"], times.get("timm"), memory]


def main() -> None:
    arguments = parse_arguments(
        __doc__, rounds=9, on_gpu={"models": GPU_MODELS}, models=MODELS, rates={"0.2": 0.2, "0.5": 0.5}
    )
    rows = [
        [name, rate, *compare_variants(build_on_device(arguments.device, build_workload), rate, arguments.rounds)]
        for name, build_workload in arguments.models.items()
        for rate in arguments.rates.values()
    ]
    print_table(rows, ["model", "p", "plain, ms", "ideal", "composer-fx", "masked", "timm DropPath", "memory"])
    cases = [f"{name}, p = {rate}" for name, rate, *_ in rows]
    save_columns("stochastic", cases, rows, {"composer-fx": 4, "ideal": 3, "timm DropPath": 6})


if __name__ == "__main__":
    main()
