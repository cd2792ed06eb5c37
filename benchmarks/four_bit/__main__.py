"""Loss and KL divergence of 4-bit models over the float model. A finished row is cached, so a stopped run continues.

python -m benchmarks.four_bit [--models smollm2] [--settings int4-int8] [--methods nearest calibrated gptq]

Choose settings with `--splits validation`.
"""

import random
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_fx import fx

from ..quantization import is_body_linear
from ..timing import parse_arguments, print_table
from . import peers
from .protocol import (
    CACHE_DIRECTORY,
    EVALUATION_SPLITS,
    IMAGE_MODEL,
    MODELS,
    Batch,
    fine_tune,
    load_batches,
    load_float_model,
    run_cached,
)

MXFP4_INPUT = {"format": "mxfp4", "scale_rule": "even"}  # the rule of compressed-tensors
SETTINGS = {  # weights, activations
    "int4-int8": ("int4", "int8"),
    "int4": ("int4", None),
    "nvfp4": ("nvfp4", "nvfp4"),
    "mxfp4": ("mxfp4", MXFP4_INPUT),
    "mxfp4-hadamard": ({"format": "mxfp4", "hadamard": True}, MXFP4_INPUT | {"hadamard": True}),
}
AVERAGE_BITS, SELECTION_BATCH_COUNT = 4.5, 4


def load_calibration_inputs(model_name: str) -> list[Batch]:
    return [inputs for inputs, _ in load_batches(model_name, "calibration")]


def round_to_nearest(model_name: str, setting: str, rules: list | None = None) -> nn.Module:
    exclude = ["embeddings", "classifier"] if model_name == IMAGE_MODEL else None  # as the peers do
    return fx.apply_aware_substitution(load_float_model(model_name), *SETTINGS[setting], rules, exclude=exclude)


def calibrate_model(model_name: str, setting: str) -> nn.Module:
    model = fx.calibrate_model(round_to_nearest(model_name, setting), load_calibration_inputs(model_name))
    torch.save(model, CACHE_DIRECTORY / model_name / f"calibrated_{setting}.pt")
    return model


def distill_calibrated_model(model_name: str, setting: str) -> nn.Module:
    """Repeats the fine-tune on the calibrated model, with the KL divergence from the float model as the loss."""
    path = CACHE_DIRECTORY / model_name / f"calibrated_{setting}.pt"
    model = torch.load(path, weights_only=False) if path.exists() else calibrate_model(model_name, setting)
    teacher = load_float_model(model_name).requires_grad_(False)

    def compute_loss(inputs: Batch) -> Tensor:
        actual, expected = (module(**inputs).logits.flatten(0, -2).log_softmax(-1) for module in (model, teacher))
        return F.kl_div(actual, expected, reduction="batchmean", log_target=True)

    return fine_tune(model, model_name, compute_loss)


def mix_selected_formats(model_name: str, setting: str) -> nn.Module:
    batches = load_calibration_inputs(model_name)[:SELECTION_BATCH_COUNT]
    rules = fx.select_formats(load_float_model(model_name), batches, ["int4", "int8"], AVERAGE_BITS)
    return round_to_nearest(model_name, setting, rules)


def mix_random_formats(model_name: str, setting: str, seed: int) -> nn.Module:
    """Gives int8 to random linears of the blocks, up to the same average."""
    modules = load_float_model(model_name).named_modules()
    sizes = {path: module.weight.numel() for path, module in modules if is_body_linear(module, path)}
    spare_count, paths = (AVERAGE_BITS - 4) / 4 * sum(sizes.values()), []
    for path in random.Random(seed).sample(list(sizes), len(sizes)):
        if sizes[path] <= spare_count:
            spare_count -= sizes[path]
            paths.append(path)
    return round_to_nearest(model_name, setting, [{"modules": paths, "ops": "linear", "weight": "int8"}])


# Each method, with the settings that it has. torchao's NVFP4 training needs a Blackwell GPU.
METHODS = {
    "nearest": (round_to_nearest, SETTINGS),
    "calibrated": (calibrate_model, SETTINGS),
    "distilled": (distill_calibrated_model, SETTINGS),
    "gptq": (peers.run_gptq, ("int4-int8", "int4", "nvfp4", "mxfp4")),
    "torchao": (peers.run_torchao_qat, ("int4-int8", "int4", "mxfp4")),
    "torchao-floor": (partial(peers.run_torchao_qat, scale_rule="floor"), ("mxfp4",)),
    "autoround": (peers.run_auto_round, ("int4",)),
    "selected-mix": (mix_selected_formats, ("int4",)),
    **{f"random-mix-{seed}": (partial(mix_random_formats, seed=seed), ("int4",)) for seed in range(4)},
}
METHODS_FOR_ALL_MODELS = ("nearest", "calibrated", "distilled", "gptq")


def main() -> None:
    splits = dict.fromkeys(EVALUATION_SPLITS)
    arguments = parse_arguments(__doc__, rounds=1, models=MODELS, settings=SETTINGS, methods=METHODS, splits=splits)
    rows = []
    for model_name, setting, method in product(arguments.models, arguments.settings, arguments.methods):
        quantize_model, settings = METHODS[method]
        if setting in settings and (model_name == "smollm2" or method in METHODS_FOR_ALL_MODELS):
            call = partial(quantize_model, model_name, setting)
            result = run_cached(model_name, f"{method}_{setting}", call, arguments.splits)
            metrics = [
                result.get(split, {}).get(key)
                for split in arguments.splits
                for key in ("loss_increase", "kl_divergence")
            ]
            rows.append([model_name, setting, method, round(result["seconds"]), *metrics])
    headers = [f"{split} {metric}" for split in arguments.splits for metric in ("loss", "KL")]
    print_table(rows, ["model", "formats", "method", "time, s", *headers], ".3f")


if __name__ == "__main__":
    main()
