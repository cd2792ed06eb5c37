"""Each transform and all three, over the plain model, as one thing at a time changes.

    python -m benchmarks.wide [--cases "batch 1" compiled]

The base case is forward plus backward of a 2-layer Qwen2 of width 384 on 8 x 64 tokens, in float32. The drop rate is
0.2, and the formats are int4 weights and int8 activations. Memory is the peak with all three over the plain model's.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from composer_fx import fx

from .plots import save_columns
from .quantization import apply_composer_fx, apply_torchao
from .timing import Step, measure_peak_bytes, measure_time_ratios, parse_arguments, print_table
from .workloads import Workload, build_causal_lm, build_on_device, build_timm_model

build_qwen2 = partial(build_causal_lm, "qwen2", width=384, layers=2, batch=8, length=64)


def make_training_step(workload: Workload, model: nn.Module) -> Step:
    repeats = 5 if len(workload.inputs) < 5 else 1  # few rows: the number kept varies from step to step
    return lambda: [workload.step(model) for _ in range(repeats)]


def make_other_precision_step(workload: Workload, model: nn.Module) -> Step:
    return make_training_step(replace(workload, in_bf16=not workload.in_bf16), model)


def make_compiled_step(workload: Workload, model: nn.Module) -> Step:
    torch._dynamo.config.recompile_limit = 64  # the models share their code, and so one cache
    return make_training_step(workload, torch.compile(model))  # pyright: ignore[reportArgumentType]


def make_trainer_step(workload: Workload, model: nn.Module) -> Step:
    from composer import Trainer
    from composer.models import HuggingFaceModel

    batch = {"input_ids": workload.inputs, "labels": workload.labels}
    trainer = Trainer(
        model=HuggingFaceModel(model),  # pyright: ignore[reportArgumentType]
        optimizers=torch.optim.AdamW(model.parameters(), 1e-5, fused=True),
        train_dataloader=torch.utils.data.DataLoader([batch] * 1000, batch_size=None),  # pyright: ignore
        device="gpu" if workload.inputs.is_cuda else "cpu",
        precision="amp_bf16" if workload.in_bf16 else "fp32",
        device_train_microbatch_size=len(workload.inputs),
        progress_bar=False,
    )
    return partial(trainer.fit, duration="2ba")


def make_evaluation_step(workload: Workload, model: nn.Module) -> Step:
    in_evaluation_loop = fx.cache_quantized_weights({})  # the batches of one loop share the quantized weights
    return partial(in_evaluation_loop(torch.no_grad()(workload.loss)), model.eval())


def make_generation_step(workload: Workload, model: nn.Module, token_count: int = 16) -> Step:
    settings = {"min_new_tokens": token_count, "max_new_tokens": token_count, "use_cache": True, "pad_token_id": 0}
    return partial(model.eval().generate, workload.inputs[:1, :16], **settings)  # pyright: ignore


@dataclass(frozen=True)
class Case:
    workload: Callable[[], Workload] = build_qwen2
    step: Callable[[Workload, nn.Module], Step] = make_training_step


CASES = {
    "base": Case(),
    "batch 1": Case(partial(build_qwen2, batch=1)),
    "batch 64, length 16": Case(partial(build_qwen2, batch=64, length=16)),
    "batch 2, length 512": Case(partial(build_qwen2, batch=2, length=512, layers=1)),
    "width 128, 4 layers": Case(partial(build_qwen2, width=128, layers=4, batch=5, length=32)),
    "width 128, 80 layers": Case(partial(build_qwen2, width=128, layers=80, batch=5, length=32)),
    "bf16": Case(step=make_other_precision_step),
    "compiled": Case(partial(build_qwen2, layers=1), make_compiled_step),
    "Trainer": Case(step=make_trainer_step),
    "evaluation": Case(step=make_evaluation_step),
    "generate": Case(step=make_generation_step),
    "generate 128 tokens": Case(step=partial(make_generation_step, token_count=128)),
    "Gemma 2": Case(partial(build_qwen2.func, "gemma2", **build_qwen2.keywords, head_dim=64)),
    "GPT-NeoX": Case(partial(build_qwen2.func, "gpt_neox", **build_qwen2.keywords)),
    "Swin": Case(
        partial(build_timm_model, "swin_tiny_patch4_window7_224", 8, 56, img_size=56, depths=(2, 2), num_heads=(3, 6))
    ),
    "ConvNeXt": Case(partial(build_timm_model, "convnext_atto", 16, 64)),
}
large = partial(build_qwen2, width=2048, layers=4, batch=32, length=512)
ON_GPU = {
    "base": Case(large),
    "batch 1": Case(partial(large, batch=1)),
    "batch 5, length 4096": Case(partial(large, batch=5, length=4096)),
    "float32": Case(partial(large, batch=10), make_other_precision_step),
    "compiled": Case(partial(large, layers=1), make_compiled_step),
    "Trainer": Case(large, make_trainer_step),
    "evaluation": Case(large, make_evaluation_step),
    "generate": Case(large, make_generation_step),
    "Swin": Case(partial(build_timm_model, "swin_tiny_patch4_window7_224", 128, 224)),
    "ConvNeXt": Case(partial(build_timm_model, "convnext_tiny", 128, 224)),
}
TRANSFORMS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "stochastic": fx.apply_stochastic_residual,
    "fused": partial(fx.fuse_parallel_linears, allow_no_match=True),
    "quantized": lambda model: apply_composer_fx(model, "int4/int8", torch.empty(0)),
}


def compare_variants(case: Case, device: torch.device, rounds: int) -> list[float | None]:
    workload = build_on_device(device, case.workload)
    copy_model = partial(copy.deepcopy, workload.model)
    combined = copy_model()
    for transform in TRANSFORMS.values():
        transform(combined)
    models = {
        "plain": copy_model(),
        **{name: transform(copy_model()) for name, transform in TRANSFORMS.items()},
        "all three": combined,
        "torchao": apply_torchao(copy_model(), "int4/int8", workload.inputs),
    }
    steps = {name: case.step(workload, model) for name, model in models.items() if model}
    base, times = measure_time_ratios(steps, rounds)
    memory = (
        measure_peak_bytes(steps["all three"]) / measure_peak_bytes(steps["plain"])
        if case.step is make_training_step
        else None
    )
    return [round(base * 1000), *(times.get(name) for name in list(models)[1:]), memory]


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=7, on_gpu={"cases": ON_GPU}, cases=CASES)
    rows = [
        [name, *compare_variants(case, arguments.device, arguments.rounds)] for name, case in arguments.cases.items()
    ]
    columns = [*TRANSFORMS, "all three", "torchao"]
    print_table(rows, ["case", "plain, ms", *columns, "memory"])
    save_columns("wide", arguments.cases, rows, {name: index for index, name in enumerate(columns, 2)})


if __name__ == "__main__":
    main()
