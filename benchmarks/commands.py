"""Wall time and peak memory of whole commands, start-up included.

    python -m benchmarks.commands [--commands help inspect train train-on-2]

Training is 40 steps of the quickstart recipe at width 384, without evaluation. Each process has one thread.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .timing import parse_arguments, print_table

CLI = [sys.executable, "-m", "composer_fx.cli"]
TWO_RANK_LAUNCHER = [sys.executable, "-m", "composer.cli.launcher", "-n", "2", "-m", "composer_fx.cli"]
SMALL = "{hidden_size: 384, intermediate_size: 1024, num_attention_heads: 6, num_key_value_heads: 2}"
LLAMA_70B = "{hidden_size: 8192, intermediate_size: 28672, num_attention_heads: 64, num_key_value_heads: 8}"
TRAIN = ["train", "quickstart", f"model.options={SMALL}", "trainer.max_duration=40ba", "trainer.eval_interval=0"]
ALGORITHMS = ("stochastic_residual", "fuse_parallel_linears", "aware_substitution")


def build_training_commands(launcher: list[str]) -> dict[str, list[str]]:
    def build_command(*enabled_algorithms: str) -> list[str]:
        dropped = (f"algorithms.{name}=false" for name in ALGORITHMS if name not in enabled_algorithms)
        return [*launcher, *TRAIN, "algorithms.stochastic_residual.drop_rate=0.2", *dropped]

    return {
        "plain": build_command(),
        **{name: build_command(name) for name in ALGORITHMS},
        "all three": build_command(*ALGORITHMS),
    }


COMMANDS = {
    "help": {"": [*CLI, "--help"]},
    "inspect": {
        f"Llama 70B's width, {layers} layers": [
            *CLI,
            *("inspect", "quickstart", f"model.options={LLAMA_70B}", f"model.options.num_hidden_layers={layers}"),
        ]
        for layers in (4, 20, 80)
    },
    "train": build_training_commands(CLI),
    "train-on-2": build_training_commands(TWO_RANK_LAUNCHER),
}


def measure_case(command: list[str], threads: int) -> list[float | None]:
    """Seconds, and the MiB of the largest process."""
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read()}")
    inherited = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # a child's peak starts from its parent's
    return [seconds, round(usage.ru_maxrss / 1024) if usage.ru_maxrss > inherited else None]


def main() -> None:
    arguments = parse_arguments(__doc__, rounds=1, commands=COMMANDS)
    device = f"trainer.device={'cpu' if arguments.device.type == 'cpu' else 'gpu'}"
    rows = []
    for name in arguments.commands:
        for variant, command in COMMANDS[name].items():
            rows.append(
                [
                    name,
                    variant,
                    *min(measure_case([*command, device], arguments.threads) for _ in range(arguments.rounds)),
                ]
            )
    print_table(rows, ["command", "", "wall time, s", "peak memory, MiB"])


if __name__ == "__main__":
    main()
