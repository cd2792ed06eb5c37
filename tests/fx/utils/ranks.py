"""Runs a function in real processes that talk over gloo on loopback."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def _main(rank, size, directory, function):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(directory / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60))
    torch.save(function(rank), directory / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def run_ranks(function, directory, size=2):
    """What `function(rank)` returned on each rank."""
    mp.start_processes(_main, (size, directory, function), nprocs=size, start_method="spawn")
    return [torch.load(directory / f"{rank}.pt") for rank in range(size)]
