"""The fused loss on two processes, when the loss and a metric are computed outside the sharded model."""

import copy
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from composer_fx import fx
from tests.fx.passes.test_linear_cross_entropy import (
    CHUNK_SIZE,
    TRANSFORMS,
    LanguageModel,
    compute_flat_loss,
    make_batch,
)


def shard_modules(model, paths):
    mesh = init_device_mesh("cpu", (2,))
    for path in paths:
        fully_shard(model.get_submodule(path), mesh=mesh, reshard_after_forward=True)
    return model


WRAPPERS = {
    "root": lambda model: shard_modules(model, ["hidden", ""]),
    "head": lambda model: shard_modules(model, ["hidden", "head", ""]),
    "ddp": DistributedDataParallel,
    "ddp_unused": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
}


def train_steps(model, is_loss_inside):
    torch.manual_seed(dist.get_rank())
    optimizer, results = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(2):
        token_ids, labels = make_batch()
        loss, logits = model(token_ids, labels) if is_loss_inside else (None, model(token_ids))
        loss = loss if is_loss_inside else compute_flat_loss(logits, labels)
        loss.backward()
        results += [loss.detach(), logits.argmax(-1)]
        optimizer.step()
        optimizer.zero_grad()
    return results + [getattr(parameter, "full_tensor", parameter.detach)() for parameter in model.parameters()]


def run_rank(rank, store_path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store_path, 2), rank=rank, world_size=2)
    for name, wrap_model in WRAPPERS.items():
        for is_loss_inside in (True, False):
            torch.manual_seed(0)
            reference = LanguageModel(transform=TRANSFORMS["parameters"])
            reference.scale = torch.nn.Parameter(reference.scale[None])  # FSDP2 refuses scalar parameters
            model = fx.fuse_linear_cross_entropy(copy.deepcopy(reference), CHUNK_SIZE)
            torch.testing.assert_close(*(train_steps(wrap_model(m), is_loss_inside) for m in (model, reference)))
            (site,) = fx.report(model).sites
            # With find_unused_parameters, DDP passes the outputs through an autograd function.
            assert site.changed == (is_loss_inside or name != "ddp_unused"), (name, site)
    dist.destroy_process_group()


@pytest.mark.slow
def test_sharded_and_replicated_models_are_exact(tmp_path):
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=run_rank, args=(rank, str(tmp_path / "store"))) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=300)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
