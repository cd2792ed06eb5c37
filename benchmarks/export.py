"""Export time, file size and onnxruntime latency, beside torch's stock float32 export.

python -m benchmarks.export [--models MiniLM] [--variants stock int8]
"""

import copy
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import transformers
from torch import nn

from composer_fx import fx
from composer_fx.fx.export.workarounds import suppress_exporter_output

from .plots import save_ratios
from .timing import measure_seconds, parse_arguments, print_table

MODELS = {
    "SmolLM2-135M": (transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "MiniLM": (transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
}
# The formats of weights and activations, and the options of the export.
VARIANTS: dict[str, Any] = {
    "stock": None,
    "float32": ((), {}),
    "int8": (("int8", "int8"), {}),
    "int4 weights": (("int4",), {}),
    "int4 weights, standard operators": (("int4",), {"matmul_nbits": False}),
    "int4 weights, matmul_nbits": (("int4",), {"matmul_nbits": True}),
}
SHAPES = ((1, 16), (1, 128), (8, 128))


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def make_batch(size: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, 20000, (size, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def export_with_torch(model: nn.Module, path: Path) -> None:
    if transformers.__version__.startswith("4."):  # its masks need this, by transformers' own recipe
        from transformers.integrations.executorch import sdpa_mask_without_vmap

        masks = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
        masks["sdpa"] = sdpa_mask_without_vmap
    axes = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    with suppress_exporter_output():
        torch.onnx.export(
            model, tuple(make_batch(2, 16).values()), path, dynamo=True, dynamic_shapes=(axes, axes), verbose=False
        )
    if transformers.__version__.startswith("4."):
        del masks["sdpa"]


def export_variant(model: nn.Module, variant: str, path: Path) -> None:
    if VARIANTS[variant] is None:
        return export_with_torch(model, path)
    formats, keywords = VARIANTS[variant]
    model = fx.fuse_parallel_linears(copy.deepcopy(model))
    if formats:
        fx.apply_aware_substitution(model, *formats)
    fx.export_onnx(model, make_batch(2, 16), path, **keywords)


def measure_latencies(paths: dict[str, Path], threads: int, repeats: int) -> dict[str, list[float]]:
    """Median seconds for each shape, in default sessions that take turns."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    sessions = {name: onnxruntime.InferenceSession(path, settings) for name, path in paths.items()}
    medians: dict[str, list[float]] = {name: [] for name in paths}
    for shape in SHAPES:
        feed = {name: tensor.numpy() for name, tensor in make_batch(*shape).items()}
        times: dict[str, list[float]] = {name: [] for name in paths}
        for _ in range(1 + repeats):
            for name, session in sessions.items():
                times[name].append(measure_seconds(partial(session.run, None, feed)))
        for name in paths:
            medians[name].append(statistics.median(times[name][1:]))
    return medians


def compare_variants(name: str, variants: list[str], threads: int, rounds: int) -> dict[str, list[Any]]:
    """For each variant: seconds to export, megabytes, and seconds for each shape."""
    kind, source = MODELS[name]
    model = FirstOutput(kind.from_pretrained(source, use_cache=False).float()).eval()
    with tempfile.TemporaryDirectory() as root:
        paths = {variant: Path(root, str(index), "model.onnx") for index, variant in enumerate(variants)}
        costs = {}
        for variant, path in paths.items():
            path.parent.mkdir()
            export_seconds = measure_seconds(partial(export_variant, model, variant, path))
            costs[variant] = [
                round(export_seconds),
                round(sum(file.stat().st_size for file in path.parent.iterdir()) / 1e6),
            ]
        return {
            variant: [*costs[variant], times] for variant, times in measure_latencies(paths, threads, rounds).items()
        }


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=5, models=MODELS, variants=VARIANTS)
    shapes = [f"{size} x {length}" for size, length in SHAPES]
    rows, ratios = [], []
    for name in arguments.models:
        results = compare_variants(
            name, list(dict.fromkeys(["stock", *arguments.variants])), arguments.threads, arguments.rounds
        )
        for variant, (*costs, times) in results.items():
            ratios.append([ours / baseline for ours, baseline in zip(times, results["stock"][-1], strict=True)])
            cells = (
                [f"{timing * 1e3:.1f} ms" for timing in times]
                if variant == "stock"
                else map("{:.2f}".format, ratios[-1])
            )
            rows.append([name, variant, *costs, *cells])
    print(f"onnxruntime {onnxruntime.__version__}")
    print_table(rows, ["model", "export", "time, s", "size, MB", *shapes])
    series = dict(zip(shapes, zip(*ratios, strict=True), strict=True))
    save_ratios("export", [f"{name}, {variant}" for name, variant, *_ in rows], series, "latency over stock")


if __name__ == "__main__":
    main()
