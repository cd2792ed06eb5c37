"""What capture costs: once, and then at every step.

    python -m benchmarks.capture [--models llama-80-layers]

The first figure is `fx.capture` with all three transforms. For the second, an op is replaced with itself, so that
every block checks its guards and runs its graph, and does the same work as before.
"""

import copy
import operator
from functools import partial

from composer_fx import fx

from .timing import measure_seconds, measure_time_ratios, parse_arguments, print_table
from .workloads import Workload, build_bert, build_llama, build_on_device, build_resnet, build_vit

MODELS = {
    **{f"llama-{layers}-layers": partial(build_llama, 192, layers, 4, 64) for layers in (4, 20, 80)},
    "bert": partial(build_bert, 384, 6, 8, 64),
    "vit": partial(build_vit, 192, 6, 8, 224),
    "resnet50": partial(build_resnet, "resnet50", 16, 64),
}


def measure_case(workload: Workload, rounds: int) -> list[object]:
    model = fx.apply_aware_substitution(fx.apply_stochastic_residual(copy.deepcopy(workload.model)), "int4", "int8")
    capture_seconds = measure_seconds(
        partial(fx.capture, fx.fuse_parallel_linears(model, allow_no_match=True), workload.inputs)
    )
    graphs = fx.block_graphs(model)
    distinct = len(
        {(before.code, *(parameter.shape for parameter in before.parameters())) for before, _ in graphs.values()}
    )
    identity_model = fx.replace_op(copy.deepcopy(workload.model), operator.add, lambda left, right: left + right)
    base, times = measure_time_ratios(
        {"plain": partial(workload.step, workload.model), "graphs": partial(workload.step, identity_model)}, rounds
    )
    return [len(graphs), distinct, round(capture_seconds * 1000), round(base * 1000), f"{times['graphs'] - 1:+.1%}"]


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=21, models=MODELS)
    measure_case(build_llama(64, 1, 2, 8), 1)  # keeps imports out of the first row
    rows = [
        [name, *measure_case(build_on_device(arguments.device, build_workload), arguments.rounds)]
        for name, build_workload in arguments.models.items()
    ]
    print_table(rows, ["model", "graphs", "distinct", "capture, ms", "plain step, ms", "added to a step"])


if __name__ == "__main__":
    main()
