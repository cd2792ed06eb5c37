"""Fused parallel linears, over the plain model: a training step, and a forward pass without gradients.

    python -m benchmarks.fusion [--models llama-wide]

`under int4/int8` compares a quantized model with fusion to the same without it.
"""

import copy
from functools import partial

import torch

from composer_fx import fx

from .plots import save_columns
from .timing import measure_time_ratios, parse_arguments, print_table
from .workloads import GPU_MODELS, Workload, build_bert, build_llama, build_on_device, build_vit

MODELS = {
    "llama": partial(build_llama, 576, 3, 4, 128),
    "llama-wide-8-tokens": partial(build_llama, 1536, 2, 1, 8),
    "llama-narrow-deep": partial(build_llama, 64, 24, 2, 32),
    "llama-long": partial(build_llama, 192, 2, 2, 1024),
    "bert": partial(build_bert, 384, 4, 8, 64),
    "vit": partial(build_vit, 192, 4, 8, 224),
}
ON_GPU = {
    **{name: GPU_MODELS[name] for name in ("llama", "bert", "llama-small")},
    "bert-small": partial(build_bert, 256, 12, 8, 128),
    "llama-wide-8-tokens": partial(build_llama, 4096, 2, 1, 8),
}


def compare_variants(workload: Workload, rounds: int) -> list[object]:
    plain = workload.model
    quantized = fx.apply_aware_substitution(copy.deepcopy(plain), "int4", "int8")

    def measure_fusion_ratio(model: torch.nn.Module, step: object) -> tuple[float, float]:
        fused = fx.fuse_parallel_linears(copy.deepcopy(model))
        base, times = measure_time_ratios({"plain": partial(step, model), "fused": partial(step, fused)}, rounds)  # pyright: ignore
        return base, times["fused"]

    (base, training), (_, under_quantization) = (
        measure_fusion_ratio(model, workload.step) for model in (plain, quantized)
    )
    return [
        round(base * 1000),
        training,
        measure_fusion_ratio(plain.eval(), torch.no_grad()(workload.loss))[1],
        under_quantization,
    ]


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=21, on_gpu={"models": ON_GPU}, models=MODELS)
    rows = [
        [name, *compare_variants(build_on_device(arguments.device, build_workload), arguments.rounds)]
        for name, build_workload in arguments.models.items()
    ]
    print_table(rows, ["model", "plain, ms", "training", "inference", "under int4/int8"])
    save_columns("fusion", arguments.models, rows, {"training": 2, "inference": 3, "under int4/int8": 4})


if __name__ == "__main__":
    main()
