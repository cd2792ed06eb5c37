"""Forward methods that set plain attributes."""

import copy

import pytest
import torch
from torch import nn

from composer_fx import fx


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.width, self.shift = nn.Linear(8, 16), nn.Linear(16, 8), 8, 2

    def forward(self, x, length):
        self.set_attributes(x, length)
        return x + self.down(self.up(x.roll(self.shift, 1))) * self.width


class UnchangedBlock(Block):
    def set_attributes(self, x, length):
        self.width = x.size(-1)


class ClampingBlock(Block):
    def set_attributes(self, x, length):
        if length <= self.width:
            self.shift, self.width = 0, length


class CountingBlock(Block):
    def set_attributes(self, x, length):
        self.width -= 1


class StatefulLinear(nn.Linear):
    def forward(self, x):
        self.call_count += 1
        return super().forward(x) * self.call_count


class ResettingBlock(Block):
    def __init__(self):
        super().__init__()
        self.up = StatefulLinear(8, 16)
        self.up.call_count = 0

    def forward(self, x, length):
        result = x + self.down(self.up(x))
        self.up.call_count = 0
        return result


@pytest.mark.parametrize(
    ("block_type", "is_traced"),
    [(UnchangedBlock, True), (ClampingBlock, True), (CountingBlock, False), (ResettingBlock, False)],
)
def test_outputs_and_attributes_match_the_original(block_type, is_traced):
    original = block_type()
    model = fx.apply_stochastic_residual(copy.deepcopy(original), drop_rate=0.0, allow_no_match=True)
    for length in (6, 6, 9, 4, 4):
        x = torch.randn(3, length, 8)
        torch.testing.assert_close(model(x, length), original(x, length))
        assert (model.width, model.shift) == (original.width, original.shift)
        assert ("" not in fx.report(model).untraced) == is_traced


def test_write_is_not_dropped_after_the_attribute_has_changed():
    model, x = fx.apply_aware_substitution(UnchangedBlock(), weights="int8"), torch.randn(3, 5, 8)
    expected = model(x, 5)
    model.width = 3
    torch.testing.assert_close(model(x, 5), expected)
    assert model.width == 8
