import copy

import pytest
import torch
from torch import nn

from composer_fx import fx
from tests.toys import FunctionModule
from tests.zoo import ZOO


def test_budget_goes_to_the_layer_that_affects_the_output_most():
    def forward(self, x):
        return sum(
            gain * layer(x + index) for index, (gain, layer) in enumerate(zip((1, 1, 30, 1), self.layers, strict=True))
        )

    model = FunctionModule(forward, layers=nn.ModuleList(nn.Linear(32, 32) for _ in range(4)))
    before = copy.deepcopy(model.state_dict())
    rules = fx.select_formats(model, [torch.randn(64, 4, 32)], ["int8", "int4"], average_bits=5)
    assert [rule["modules"] for rule in rules] == [["layers.0", "layers.1", "layers.3"], ["layers.2"]]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llama", "mixtral", "hf-resnet"])
def test_rules_meet_the_budget_with_one_format_per_fused_group(name):
    model, batch = ZOO[name].build_model(), ZOO[name].make_batch(4, 12)
    fx.capture(fx.apply_aware_substitution(model, rules=fx.select_formats(model, [batch], average_bits=5.5)), batch)
    weights = fx.get_quantized_weights(model)
    bits = {weight.parameter_name: weight.format.element.bits for weight in weights}
    sizes = {weight.parameter_name: weight.parameter.numel() for weight in weights}
    assert 4 < sum(bits[key] * size for key, size in sizes.items()) / sum(sizes.values()) <= 5.5
    for first, second in (("q_proj", "k_proj"), ("q_proj", "v_proj"), ("gate_proj", "up_proj")):
        assert all(bits[key] == bits[key.replace(first, second)] for key in bits if first in key)


def test_budget_below_the_smallest_format_is_an_error():
    with pytest.raises(ValueError, match="less than the 4 bits"):
        fx.select_formats(nn.Linear(8, 8), [torch.ones(2, 8)], average_bits=3)


def test_transforms_of_a_lora_model_do_not_change_the_result():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(ZOO["llama"].build_model(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    batches = [ZOO["llama"].make_batch()]
    expected = fx.select_formats(model, batches, average_bits=5)
    fx.apply_aware_substitution(model, "int4")(**batches[0])
    assert fx.select_formats(model, batches, average_bits=5) == expected
    assert "lora" not in str(expected)
