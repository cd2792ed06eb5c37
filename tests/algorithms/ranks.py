"""Runs under Composer's launcher, on two ranks. Writes each check's outcome to a JSON file for each rank."""

import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from composer import Callback
from composer.utils import dist as composer_dist
from composer.utils.parallelism import FSDP2Config
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from composer_fx import fx
from composer_fx.algorithms import AwareSubstitution, StochasticResidual
from tests.algorithms.cases import (
    ALL,
    CASES,
    NEUTRAL,
    build_algorithms,
    build_composer_model,
    build_dataloader,
    get_weights,
    run_trainer,
)
from tests.toys import WIDTH, build_stack, count_flops

DEVICE = "gpu" if "--gpu" in sys.argv else "cpu"
PARALLELISM = {"ddp": None, "fsdp2": {"fsdp": FSDP2Config()}, "fsdp1": {"fsdp": {"sharding_strategy": "FULL_SHARD"}}}


def train_model(name, algorithms, parallelism="ddp", size=6, **options):
    model = options.pop("model", None) or build_composer_model(name)
    for path, module in model.named_modules():
        if path.split(".")[-2:-1] == ["layers"] and path[-1].isdigit():
            module._fsdp_wrap = True
    data = list(build_dataloader(name, size, seed=dist.get_rank()))
    options |= {
        "train_dataloader": data,
        "parallelism_config": PARALLELISM[parallelism],
        "device": DEVICE,
        "precision": "fp32",
    }
    return run_trainer(name, algorithms, model=model, **options)


def get_full_weights(result):
    return {
        name: tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        for name, tensor in get_weights(result).items()
    }


def all_gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def check_neutral_settings(name, parallelism):
    torch.testing.assert_close(
        get_full_weights(train_model(name, build_algorithms(ALL, NEUTRAL), parallelism)),
        get_full_weights(train_model(name, [], parallelism)),
    )


def check_active_settings(name, names, parallelism):
    result = train_model(name, build_algorithms(names), parallelism)
    trained_weights, initial = get_full_weights(result), build_composer_model(name)
    parameters = {path: trained_weights[path].cpu() for path, _ in initial.named_parameters()}
    torch.testing.assert_close(all_gather(parameters)[-1], parameters, rtol=0, atol=0)
    assert not any(torch.equal(parameters[path], tensor) for path, tensor in initial.named_parameters())


def check_calibration(parallelism):
    """Ranks have different batches, and must end with the same representable weights and the same scales."""
    result = train_model("llama", [AwareSubstitution("int4", start=1.0, calibration_batches=4)], parallelism)
    parameters = {name: tensor.cpu() for name, tensor in get_full_weights(result).items()}
    quantizer = fx.calibrations(result.state.model)[0]["model.model.layers.0.mlp.up_proj:linear.weight"]
    state = parameters, quantizer.stored_scales.scale.cpu()
    torch.testing.assert_close(all_gather(state)[-1], state, rtol=0, atol=0)
    weight = parameters["model.model.layers.0.mlp.up_proj.weight"]
    assert torch.equal(quantizer(weight, False), weight)


def check_dropped_branches_get_gradients(parallelism):
    class RecordingCallback(Callback):
        def after_train_batch(self, state, logger):
            assert all(tensor.grad is not None for tensor in state.model.parameters())

    train_model("llama", [StochasticResidual(0.7)], parallelism, size=1, callbacks=[RecordingCallback()])


def check_equal_flops():
    class FlopCallback(Callback):
        def before_forward(self, state, logger):
            with torch.no_grad():
                flop_counts.append(count_flops(state.model.module, state.batch).total)

    flop_counts = []
    train_model("llama", [StochasticResidual(0.5)], size=3, callbacks=[FlopCallback()])
    assert all_gather(flop_counts) == [flop_counts, flop_counts] and len(set(flop_counts)) > 1


def check_without_trainer():
    torch.manual_seed(0)
    model, flop_counts = (
        DistributedDataParallel(fx.fuse_parallel_linears(fx.apply_stochastic_residual(build_stack(3), 0.5))),
        [],
    )
    torch.manual_seed(dist.get_rank())
    for _ in range(8):
        flop_counts.append(count_flops(lambda: model(torch.randn(1, WIDTH)).sum().backward()).total)
    assert all_gather(flop_counts) == [flop_counts, flop_counts] and len(set(flop_counts)) > 1
    torch.testing.assert_close(*all_gather([tensor.grad for tensor in model.parameters()]))


def check_rank_mismatch():
    rank = dist.get_rank()
    with pytest.raises(
        fx.TransformError, match=r"drop_rate of stochastic_residual is 0\.1 on rank 0 and 0\.2 on rank 1"
    ):
        train_model("llama", [StochasticResidual([0.1, 0.2][rank])])
    with pytest.raises(fx.TransformError, match="names no module"):
        train_model("llama", [StochasticResidual(exclude=["layers.0", "nothing"][rank])])


def check_tensor_parallel():
    device = "cuda" if DEVICE == "gpu" else "cpu"
    model = fx.apply_stochastic_residual(build_stack().to(device))
    styles = {"0.gate": ColwiseParallel(), "0.up": ColwiseParallel(), "0.down": RowwiseParallel()}
    parallelize_module(model, init_device_mesh(device, (dist.get_world_size(),)), styles)
    with pytest.raises(fx.TransformError, match=r"0\.gate is split by tensor parallelism"):
        model(torch.randn(2, WIDTH, device=device))


def check_meta_init():
    model = build_composer_model("llama")
    state, buffers = model.state_dict(), dict(model.named_buffers())

    class MaterializeCallback(Callback):
        def init(self, state_, logger):  # callbacks follow algorithms, as FSDP's own materialisation does
            model.load_state_dict(state, assign=True)
            for path, tensor in buffers.items():
                setattr(model.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2], tensor)
            state_.optimizers[0].param_groups[0]["params"] = list(model.parameters())

    state = {path: tensor.clone() for path, tensor in state.items()}
    actual = get_full_weights(
        train_model("llama", build_algorithms(ALL), "fsdp2", model=model.to("meta"), callbacks=[MaterializeCallback()])
    )
    torch.testing.assert_close(actual, get_full_weights(train_model("llama", build_algorithms(ALL), "fsdp2")))


def list_checks(gpu):
    kinds = ("ddp", "fsdp1", "fsdp2") if gpu else ("ddp", "fsdp2")
    return [
        *((check_neutral_settings, name, kind) for name in ("llama", "hf-resnet") for kind in kinds),
        *((check_active_settings, name, names, kind) for name, names in CASES for kind in kinds),
        *((check_dropped_branches_get_gradients, kind) for kind in kinds),
        *((check_calibration, kind) for kind in ("ddp", "fsdp2")),
        (check_tensor_parallel,),
        *([] if gpu else [(check_equal_flops,), (check_without_trainer,), (check_rank_mismatch,), (check_meta_init,)]),
    ]


def get_check_name(check):
    return " ".join((check[0].__name__, *check[1:]))


if __name__ == "__main__":
    torch.set_num_threads(1)
    composer_dist.initialize_dist(DEVICE, timeout=60)
    outcomes = {}
    for check in list_checks(DEVICE == "gpu"):
        try:
            check[0](*check[1:])
            outcomes[get_check_name(check)] = "passed"
        except BaseException:
            outcomes[get_check_name(check)] = traceback.format_exc()
        Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
