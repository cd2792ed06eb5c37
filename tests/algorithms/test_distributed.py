"""DDP and FSDP on two real processes. The checks themselves are in ranks.py, and share one launch."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.algorithms.ranks import get_check_name, list_checks


def launch_ranks(directory, *options, ranks=2):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "composer",
        "-n",
        str(ranks),
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        str(port),
    ]
    result = subprocess.run(
        [*launcher, "-m", "tests.algorithms.ranks", str(directory), *options],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch_ranks(tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", [get_check_name(check) for check in list_checks(gpu=False)])
def test_on_two_ranks(name, outcomes):
    for rank in outcomes:
        assert rank[name] == "passed", rank[name]


@pytest.mark.cuda
def test_on_up_to_two_gpus_with_fsdp1_too(tmp_path):
    ranks = launch_ranks(tmp_path, "--gpu", ranks=min(2, torch.cuda.device_count()))
    assert not {name: outcome for rank in ranks for name, outcome in rank.items() if outcome != "passed"}
