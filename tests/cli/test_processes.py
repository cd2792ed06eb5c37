import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from composer_fx.cli.training import load_trained

from .conftest import FAULT_INJECTION, TINY_LM, get_free_port, load_saved_state, start_command

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
ON_CPU = [*TINY_LM, "trainer.device=cpu"]
NEUTRAL = [*ON_CPU, "algorithms.stochastic_residual.drop_rate=0", "algorithms.aware_substitution=false"]


def run_two_ranks(*arguments):
    """Starts two ranks as Composer's launcher does, without importing Composer again. Returns the exit codes."""
    environment = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(get_free_port()), "NODE_RANK": "0"}
    environment |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [
        start_command("train", *arguments, environment=environment | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    for rank in ranks:
        rank.join(120)
        rank.kill()
    return [rank.exitcode for rank in ranks]


def assert_equals_one_process(train):
    (run_directory,) = Path("runs").iterdir()
    single_process_directory = train(*NEUTRAL)
    distributed, single = (
        json.loads((run / "metrics.json").read_text()) for run in (run_directory, single_process_directory)
    )
    for stage in ("before", "after"):
        assert distributed[stage] == pytest.approx(single[stage], rel=1e-4)
    weights = [load_trained(run).module.state_dict() for run in (run_directory, single_process_directory)]
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


def test_ddp_matches_single_process(train):
    launcher = [sys.executable, "-m", "composer.cli.launcher", "-n", "2", "--master_addr", "127.0.0.1"]
    command = [*launcher, "-m", "composer_fx.cli", "train", *NEUTRAL]
    subprocess.run(command, env=os.environ | LOOPBACK, check=True, timeout=300)
    assert_equals_one_process(train)


def test_fsdp2_matches_single_process(train):
    # Adam doesn't see the gradient's scale, which FSDP2 doubles on torch 2.7's CPU backend.
    assert run_two_ranks(*NEUTRAL, "fsdp=true") == [0, 0]
    assert_equals_one_process(train)


@pytest.mark.parametrize("fsdp", [False, True])
def test_two_killed_processes_resume_bit_identical(fsdp):
    arguments = [*ON_CPU, f"fsdp={fsdp}", "trainer.save_interval=2ba", "algorithms.stochastic_residual.drop_rate=0.4"]
    assert run_two_ranks(*arguments, FAULT_INJECTION, "callbacks.fault={kind: kill, step: 3}") == [-signal.SIGKILL] * 2
    (run_directory,) = Path("runs").iterdir()
    assert run_two_ranks("--resume", run_directory, "callbacks={}") == [0, 0]
    assert run_two_ranks(*arguments, "output_dir=uninterrupted") == [0, 0]
    (uninterrupted,) = Path("uninterrupted").iterdir()
    torch.testing.assert_close(
        load_saved_state(run_directory)["model"], load_saved_state(uninterrupted)["model"], rtol=0, atol=0
    )
