import pytest
import torch
from torch import nn

from composer_fx.fx.utils import (
    MyFakeTensor,
    fake_tensor,
    fake_tensor_like,
    fake_tensors,
    has_fake_tensor,
    is_fake_tensor,
    real_tensors,
)


@pytest.mark.parametrize("use_meta", [False, True])
@pytest.mark.parametrize("args", [(2, 3), ((2, 3),), (torch.Size([2, 3]),), (torch.ones(2, 3),)])
def test_every_form_of_the_call(args, use_meta):
    fake = fake_tensor(*args, dtype=torch.float16, use_meta=use_meta)
    assert (fake.shape, fake.dtype, fake.device.type) == ((2, 3), torch.float16, "meta" if use_meta else "cpu")
    assert isinstance(fake, MyFakeTensor) != use_meta
    assert is_fake_tensor(fake)


def test_a_stand_in_keeps_all_but_the_data():
    real = torch.ones(2, 3).t().requires_grad_()
    for fake in (fake_tensor_like(real), MyFakeTensor.create(real), fake_tensor(t=real)):
        assert (fake.stride(), fake.requires_grad, fake.device) == (real.stride(), True, real.device)
        assert isinstance(nn.Parameter(fake), MyFakeTensor)
    assert MyFakeTensor(torch.empty(2, device="meta"), "cpu").device.type == "cpu"


def test_terabytes_flow_through_a_real_module():
    output = nn.Sequential(nn.Linear(4, 8), nn.ReLU())(fake_tensor(10**12, 4))
    assert output.shape == (10**12, 8)
    assert isinstance(output, MyFakeTensor)


def test_nested_values():
    real = torch.ones(2)
    value = {"a": [real, 1], "b": (real, None)}
    fake = fake_tensors(value)
    assert has_fake_tensor(fake)
    assert not has_fake_tensor(value)
    assert fake["a"][0] is fake["b"][0]
    assert real_tensors([fake, real]) == [{"a": [None, 1], "b": (None, None)}, real]
