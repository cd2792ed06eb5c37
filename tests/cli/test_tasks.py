import math

import pytest
import torch
from torch.nn import functional

from composer_fx.cli.training import unwrap_module
from composer_fx.cli.training.tasks import create_task
from composer_fx.configs import RecipeError, load_recipe

from .conftest import read_metrics

ENCODER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = ENCODER | {"num_key_value_heads": 2}
BART = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
GEMMA_TEXT = DECODER | {"head_dim": 8}


def build_recipe(name, options, task="causal_lm", max_length=16):
    path = "text.txt" if task == "causal_lm" else "table.csv"
    model = {"name": name, "pretrained": False, "options": options}
    data = {"path": path, "max_length": max_length, "batch_size": 4}
    return load_recipe({"task": task, "model": model, "data": data, "trainer": {"max_duration": "2ba"}})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bart", BART),
        ("pegasus", BART),
        ("trocr", BART),
        ("llama", DECODER),
        ("roberta", ENCODER),
        ("gpt2", {"n_embd": 16, "n_layer": 1, "n_head": 2}),
    ],
)
def test_training_loss_predicts_next_token(name, options):
    model = create_task(build_recipe(name, options)).build_model(None)
    assert model.training and unwrap_module(model).training
    input_ids = torch.randint(3, 259, (2, 16))
    batch = {"input_ids": input_ids, "labels": input_ids.clone()}
    outputs = model(batch)
    expected = functional.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), input_ids[:, 1:])
    torch.testing.assert_close(model.loss(outputs, batch), expected)


def test_training_loss_keeps_router_loss():
    options = DECODER | {"num_local_experts": 2, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    model = create_task(build_recipe("mixtral", options)).build_model(None)
    input_ids = torch.randint(3, 259, (2, 16))
    batch = {"input_ids": input_ids, "labels": input_ids.clone()}
    outputs = model(batch)
    cross_entropy = functional.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), input_ids[:, 1:])
    torch.testing.assert_close(model.loss(outputs, batch), cross_entropy + outputs.aux_loss)


def test_bidirectional_model_is_rejected_for_causal_lm():
    with pytest.raises(RecipeError, match="attends to later tokens"):
        create_task(build_recipe("bert-generation", ENCODER)).build_model(None)
    create_task(build_recipe("bert-generation", ENCODER | {"is_decoder": True})).build_model(None)


def test_end_token_used_for_padding_has_trainable_embedding():
    task = create_task(build_recipe("llama", DECODER | {"num_hidden_layers": 30}))
    task.tokenizer.pad_token = task.tokenizer.eos_token
    model, eos_token_id = task.build_model(None), task.tokenizer.eos_token_id
    input_ids = torch.tensor([[eos_token_id, 5, 6, 7]])
    model({"input_ids": input_ids, "labels": input_ids}).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    embedding = unwrap_module(model).get_input_embeddings().weight
    assert embedding[eos_token_id].all() and embedding.grad[eos_token_id].any()


@pytest.mark.parametrize("text_options", [GEMMA_TEXT, {"text_config": GEMMA_TEXT}], ids=["flat", "nested"])
def test_model_with_text_config_trains(train, tmp_path, text_options):
    recipe = build_recipe("gemma3", text_options | {"vision_config": ENCODER | {"image_size": 32, "patch_size": 2}})
    text_config = create_task(recipe).build_config(None).text_config
    assert (text_config.hidden_size, text_config.vocab_size, text_config.eos_token_id) == (16, 259, 2)
    model, input_ids = create_task(recipe).build_model(None), torch.full((1, 4), 5)
    model({"input_ids": input_ids, "labels": input_ids}).loss.backward()
    assert all(parameter.requires_grad == (parameter.grad is not None) for parameter in model.parameters())
    assert all(parameter.requires_grad for name, parameter in model.named_parameters() if "language_model" in name)
    (tmp_path / "gemma.yaml").write_text(recipe.to_yaml())
    metrics = read_metrics(train("gemma.yaml", "algorithms.aware_substitution.weights=int8"))
    assert metrics["before"]["loss"] == pytest.approx(math.log(259), abs=0.2)
    assert metrics["after"]["loss"] < metrics["before"]["loss"]


def test_unknown_key_in_text_config_is_rejected():
    with pytest.raises(RecipeError, match=r"text_config\.hiden_size: unknown key"):
        create_task(build_recipe("gemma3", {"text_config": {"hiden_size": 8}})).build_config(None)


@pytest.mark.parametrize(("name", "position_count"), [("roberta", 15), ("bert", 16), ("mpnet", 14)])
def test_max_length_accounts_for_position_offset(name, position_count):
    def build_model(max_length):
        recipe = build_recipe(name, ENCODER | {"max_position_embeddings": 16}, "text_classification", max_length)
        return create_task(recipe).build_model(["a", "b"])

    assert build_model(position_count)({"input_ids": torch.full((1, position_count), 5)}).logits.shape == (1, 2)
    with pytest.raises(RecipeError, match=f"model's {position_count} positions"):
        build_model(position_count + 1)
