"""An output head and its cross-entropy, forward and backward, over the plain ones: time and peak memory.

    python -m benchmarks.fused_loss [--cases 128k-vocabulary] [--variants fused torch compiled]

Memory is the peak beyond the weight and its gradient. `torch` is `F.linear_cross_entropy` with its default chunks, and
`compiled` is the plain model under torch.compile.
"""

import copy
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from composer_fx import fx

from .timing import measure_peak_bytes, measure_time_ratios, parse_arguments, print_table


@dataclass(frozen=True)
class Case:
    vocab_size: int
    width: int
    token_count: int
    labelled_fraction: float


CASES = {
    "all-labelled": Case(8192, 256, 512, 1.0),
    "chat": Case(8192, 256, 512, 0.28),
    "masked": Case(8192, 256, 512, 0.15),
    "128k-vocabulary": Case(128_000, 16, 4096, 1.0),
}
ON_GPU = {
    "all-labelled": Case(128_256, 2048, 4096, 1.0),
    "chat": Case(128_256, 2048, 4096, 0.28),
    "masked": Case(30_522, 768, 16_384, 0.15),
}


class HeadWithLoss(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.head = nn.Linear(case.width, case.vocab_size, bias=False)

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(hidden).float(), labels)


class TorchFusedLoss(nn.Module):
    def __init__(self, model: HeadWithLoss) -> None:
        super().__init__()
        self.head = model.head

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return F.linear_cross_entropy(hidden, self.head.weight, labels, options=nn.LinearCrossEntropyOptions())


VARIANTS = {"fused": fx.fuse_linear_cross_entropy, "compiled": torch.compile}
VARIANTS |= {"torch": TorchFusedLoss} if hasattr(F, "linear_cross_entropy") else {}


def run_step(model: nn.Module, hidden: Tensor, labels: Tensor) -> None:
    model(hidden.detach().requires_grad_(), labels).backward()
    model.zero_grad()


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=11, on_gpu={"cases": ON_GPU}, cases=CASES, variants=VARIANTS)
    device, rows = arguments.device, []
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    for case_name, case in arguments.cases.items():
        plain = HeadWithLoss(case).to(device, dtype)
        hidden = torch.randn(case.token_count, case.width, device=device, dtype=dtype)
        labels = torch.randint(case.vocab_size, (case.token_count,), device=device)
        labels[torch.randperm(case.token_count)[round(case.labelled_fraction * case.token_count) :]] = -100
        models = {"plain": plain} | {name: build(copy.deepcopy(plain)) for name, build in arguments.variants.items()}
        steps = {name: partial(run_step, model, hidden, labels) for name, model in models.items()}
        seconds, ratios = measure_time_ratios(steps, arguments.rounds)
        peaks = {name: measure_peak_bytes(step) - plain.head.weight.nbytes for name, step in steps.items()}
        rows += [
            [case_name, name, round(seconds * ratios[name] * 1000), ratios[name], peak // 2**20, peak / peaks["plain"]]
            for name, peak in peaks.items()
        ]
    print_table(rows, ["case", "variant", "ms", "time ratio", "peak, MiB", "memory ratio"])


if __name__ == "__main__":
    main()
