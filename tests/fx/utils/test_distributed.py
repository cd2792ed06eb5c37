import fractions
import io
import pickle

import pytest
import torch
import torch.distributed as dist

from composer_fx.fx.utils import distributed_isend_obj, distributed_recv_obj, distributed_send_obj

from .ranks import run_ranks

PLAN = {"sites": ["layers.0", ("é", 1.5, None)], "seen": {1, 2}, "empty": []}


def exchange_messages(rank):
    if rank == 0:
        received = [distributed_recv_obj(1), distributed_recv_obj(), distributed_recv_obj()]
        with pytest.raises(pickle.UnpicklingError, match="Fraction"):
            distributed_recv_obj(1)
        distributed_send_obj("done", dst=1)
        return received

    distributed_send_obj(PLAN)
    for work in [*distributed_isend_obj(torch.arange(5)), *distributed_isend_obj(None)]:
        work.wait()
    for unsendable in (fractions.Fraction(1, 2), lambda: 0):
        with pytest.raises(TypeError, match="cannot send"):
            distributed_send_obj({"value": unsendable})

    # A peer that skips the sender's check gets no class of its choice built either.
    buffer = io.BytesIO()
    torch.save(fractions.Fraction(1, 2), buffer)
    payload = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
    dist.send(torch.tensor([len(payload)]), 0)
    dist.send(payload, 0)
    return distributed_recv_obj(0)


def test_plain_data_crosses_between_two_processes_and_nothing_else_does(tmp_path):
    (plan, tensor, nothing), reply = run_ranks(exchange_messages, tmp_path)
    assert plan == PLAN
    assert torch.equal(tensor, torch.arange(5))
    assert nothing is None
    assert reply == "done"
