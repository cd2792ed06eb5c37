"""SmolLM2-135M calibrated for Q4_0, against `llama-quantize Q4_0` with an importance matrix, in `llama-perplexity`.

Run `python -m benchmarks.four_bit.llama_cpp` with llama.cpp's programs on PATH. Both methods start from the same float
model and see the same calibration text. The exit status is 1 if a target is missed.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_fx import fx

from .protocol import BATCH_SIZE, CACHE_DIRECTORY, LENGTH, load_float_model, load_tokenizer, load_tokens

MODEL_NAME = "smollm2"
MAX_PERPLEXITY_DIFFERENCE, MAX_LOSS_RATIO = 0.005, 0.5
MAX_ATTEMPT_COUNT = 5


def run_program(*arguments: Any) -> str:
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise RuntimeError(f"{arguments[0]} exited with status {result.returncode}:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def write_text(path: Path, rows: Tensor, tokenizer: Any) -> Path:
    """Writes `rows` as text without special tokens, which llama.cpp's programs don't parse."""
    text = tokenizer.decode(rows.flatten(), skip_special_tokens=True, clean_up_tokenization_spaces=False)
    path.write_text(text.strip(), encoding="utf-8")
    return path


def get_text_options(text_path: Path) -> list[Any]:
    return ["-f", text_path, "--no-escape", "-c", LENGTH, "-t", torch.get_num_threads()]


def measure_llama_cpp_perplexity(model_path: Path, text_path: Path) -> float:
    for _ in range(MAX_ATTEMPT_COUNT):  # on a busy machine, the program may exit before its log thread has finished
        output = run_program("llama-perplexity", "-m", model_path, *get_text_options(text_path))
        if match := re.search(r"Final estimate: PPL = ([\d.]+) ", output):
            return float(match[1])
    raise RuntimeError(f"llama-perplexity printed no estimate for {model_path}:\n{output[-2000:]}")


@torch.no_grad()
def measure_torch_perplexity(model: nn.Module, tokenizer: Any, model_path: Path, text_path: Path) -> float:
    """Scores the tokens that `llama-perplexity` scores: the second half of each chunk."""
    tokens = tokenizer(text_path.read_text(encoding="utf-8"), verbose=False)["input_ids"]
    output = run_program("llama-tokenize", "-m", model_path, "-f", text_path, "--no-escape", "--ids", "--log-disable")
    if json.loads(re.findall(r"^\[.*\]$", output, re.MULTILINE)[0]) != tokens:
        raise RuntimeError(f"llama.cpp and transformers tokenize {text_path} differently")
    rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
    start = LENGTH // 2
    losses = [
        F.cross_entropy(model(input_ids=batch).logits[:, start:-1].mT, batch[:, start + 1 :], reduction="none")
        for batch in rows.split(BATCH_SIZE)
    ]
    return torch.cat(losses).mean().exp().item()


def compare_methods(
    model: nn.Module, tokenizer: Any, calibration_rows: Tensor, test_rows: Tensor, directory: Path
) -> dict[str, Any]:
    """Quantizes the float `model` in place. Returns each file's perplexity and size, and which targets are met."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = {name: directory / f"{name}.gguf" for name in ("float", "llama-quantize", "composer-fx")}
    calibration_path = write_text(directory / "calibration.txt", calibration_rows, tokenizer)
    test_path, matrix_path = write_text(directory / "test.txt", test_rows, tokenizer), directory / "imatrix.gguf"
    example_inputs = {"input_ids": test_rows[:1]}

    fx.export_gguf(model, example_inputs, paths["float"], tokenizer=tokenizer)
    run_program("llama-imatrix", "-m", paths["float"], *get_text_options(calibration_path), "-o", matrix_path)
    run_program("llama-quantize", "--imatrix", matrix_path, paths["float"], paths["llama-quantize"], "Q4_0")

    fx.apply_aware_substitution(model, weights="q4_0", target="llama.cpp")
    fx.calibrate_model(model, [{"input_ids": batch} for batch in calibration_rows.split(BATCH_SIZE)])
    fx.export_gguf(model, example_inputs, paths["composer-fx"], tokenizer=tokenizer)

    perplexities = {name: measure_llama_cpp_perplexity(path, test_path) for name, path in paths.items()}
    torch_perplexity = measure_torch_perplexity(model.eval(), tokenizer, paths["composer-fx"], test_path)
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    increases = {name: perplexity - perplexities["float"] for name, perplexity in perplexities.items()}
    targets = {
        "matches_torch": abs(perplexities["composer-fx"] / torch_perplexity - 1) <= MAX_PERPLEXITY_DIFFERENCE,
        "halves_the_loss": increases["composer-fx"] <= MAX_LOSS_RATIO * increases["llama-quantize"],
        "is_no_larger": sizes["composer-fx"] <= sizes["llama-quantize"],
    }
    return {"perplexity": perplexities | {"composer-fx in torch": torch_perplexity}, "bytes": sizes, "targets": targets}


def main() -> None:
    directory = CACHE_DIRECTORY / MODEL_NAME / "llama_cpp"
    rows = [load_tokens(MODEL_NAME, split) for split in ("calibration", "test")]
    result = compare_methods(load_float_model(MODEL_NAME), load_tokenizer(MODEL_NAME), *rows, directory)
    (directory / "result.json").write_text(json.dumps(result))
    print(json.dumps(result, indent=2))
    sys.exit(not all(result["targets"].values()))


if __name__ == "__main__":
    main()
