import csv
import json
import re
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from composer_fx.cli.training import load_trained
from composer_fx.cli.training.chat_template import ChatEncoder
from composer_fx.cli.training.conversations import Conversation
from composer_fx.cli.training.data import LengthGroupedSampler
from composer_fx.cli.training.tasks import create_task
from composer_fx.configs import RecipeError, load_recipe

from .conftest import TINY_CHAT, load_saved_state, read_metrics, write_json_lines

TURNS = [("user", "Hé?"), ("assistant", "Hello, you."), ("user", "Hello, you."), ("assistant", "Bye")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[role], "value": content} for role, content in TURNS]
TRANSCRIPT = "<s>user\nHé?</s><s>assistant\nHello, you.</s><s>user\nHello, you.</s><s>assistant\nBye</s>"


def build_task(path, *overrides):
    return create_task(load_recipe("quickstart", [f"data={{path: {path}, eval_path: {path}}}", *overrides]))


def decode_samples(path, *overrides):
    """Returns the text and the target text of each sample."""
    task = build_task(path, "data.max_length=128", *overrides)
    return [
        tuple(task.tokenizer.decode([index for index in row[key] if index >= 0]) for key in ("input_ids", "labels"))
        for row in task.load_datasets().train
    ]


@pytest.mark.parametrize(
    ("record", "expected_targets"),
    [
        ({"messages": MESSAGES, "prompt": "ignored"}, "Hello, you.</s>Bye</s>"),
        ({"Conversations": SHAREGPT}, "Hello, you.</s>Bye</s>"),
        ({"messages": [{"Role": r.upper(), "content": [{"type": "text", "text": c}]} for r, c in TURNS]}, None),
        ({"prompt": MESSAGES[:3], "completion": MESSAGES[3:]}, "Bye</s>"),
        ({"messages": [MESSAGES[0], MESSAGES[1] | {"weight": 0}, *MESSAGES[2:]]}, "Bye</s>"),
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_layouts_give_same_tokens_and_assistant_targets(record, expected_targets, suffix):
    Path("rows.jsonl").write_bytes(f"\ufeff\r\n{json.dumps(record)}\r\n".encode())
    datasets.Dataset.from_list([record]).to_parquet("rows.parquet")
    assert decode_samples(f"rows.{suffix}") == [(TRANSCRIPT, expected_targets or "Hello, you.</s>Bye</s>")]


def test_string_pairs_are_concatenated_unless_format_is_chat():
    Path("rows.csv").write_text("Title\nPrompt;Completion\n1+1=;2\n")
    assert decode_samples("rows.csv") == [("<s>1+1=2</s>", "2</s>")]
    assert decode_samples("rows.csv", "data.format=chat") == [("<s>user\n1+1=</s><s>assistant\n2</s>", "2</s>")]


def test_csv_cell_holds_messages_as_json_and_system_column_is_read():
    with Path("rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["system", "messages"], ["Be brief", json.dumps(MESSAGES)]])
    assert decode_samples("rows.csv")[0][0] == f"<s>system\nBe brief</s>{TRANSCRIPT}"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [MESSAGES[0], {"role": "asistant", "content": "a"}]}, ", turn 2: unknown role .*'assistant'"),
        ({"messages": [{"speaker": "user"}]}, ", turn 1: no key 'role'"),
        ({"messages": [{"role": "user", "text": "a"}]}, ", turn 1: the user turn has no 'content'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, ", turn 1: the content should be text"),
        ({"messages": ["hello"]}, ", turn 1: should be an object"),
        ({"messages": "hello"}, ": messages should be a JSON list"),
        ({"text": "hello"}, ": no column 'messages'"),
    ],
)
def test_malformed_row_error_names_file_and_line(record, message):
    write_json_lines("rows.jsonl", [{"messages": MESSAGES}, record])
    with pytest.raises(RecipeError, match=f"rows.jsonl, line 2{message}"):
        decode_samples("rows.jsonl")


def test_template_error_names_file_and_line():
    write_json_lines("rows.jsonl", [{"messages": MESSAGES}])
    Path("template.jinja").write_text("{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(RecipeError, match=r"rows.jsonl, line 1: .*Roles must alternate"):
        decode_samples("rows.jsonl", "model.chat_template=template.jinja")


def test_truncated_and_skipped_rows_are_counted(capsys):
    long_prompt = [{"role": "user", "content": "a" * 50}, MESSAGES[1]]
    write_json_lines("rows.jsonl", [{"messages": rows} for rows in (MESSAGES[:2], MESSAGES, long_prompt, MESSAGES[:1])])
    assert [targets for _, targets in decode_samples("rows.jsonl", "data.max_length=40")] == ["Hello, you.</s>"] * 2
    output = capsys.readouterr().out
    for pattern in ("truncated to .*line 2", "skipped, as data.max_length=40 .*line 3", "skipped, as there .*line 4"):
        assert re.search(f"1 of 4 rows {pattern}", output)
    with pytest.raises(RecipeError, match="no row has a target"):
        decode_samples("rows.jsonl", "data.max_length=8")


def build_marker_tokenizer(template):
    """A byte tokenizer in which each control marker of `template` is one token."""
    tokenizer = build_task("unread").tokenizer
    markers = re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?INST\]", template)
    tokenizer.add_special_tokens({"additional_special_tokens": sorted(set(markers))})
    tokenizer.chat_template = template
    return tokenizer


def read_trl_template(name):
    path = Path(pytest.importorskip("trl").__file__).parent / "chat_templates" / f"{name}.jinja"
    return path.read_text(encoding="utf-8") if path.exists() else pytest.skip(f"TRL has no template {name}")


@pytest.mark.parametrize("name", ["smollm2", "llama3", "gemma", "qwen2_5"])
def test_targets_without_generation_markers_equal_trl_marked_template(name):
    tokenizer = build_marker_tokenizer(read_trl_template(name))
    token_ids, is_target = ChatEncoder(tokenizer, 1000).encode_conversation(Conversation(MESSAGES))
    tokenizer.chat_template = read_trl_template(f"{name}_training")
    expected = tokenizer.apply_chat_template(MESSAGES, return_dict=True, return_assistant_tokens_mask=True)
    assert (token_ids, is_target) == (expected["input_ids"], expected["assistant_masks"])
    assert ChatEncoder(tokenizer, 1000).encode_conversation(Conversation(MESSAGES)) == (token_ids, is_target)


@pytest.mark.parametrize(
    ("name", "first_target"),
    [("qwen3", "Hello, you.<|im_end|>"), ("phi3", "Hello, you.<|end|>"), ("mistral_nemo", "Hello, you.</s>")],
)
def test_targets_of_template_that_rewrites_previous_turns(name, first_target):
    tokenizer = build_marker_tokenizer(read_trl_template(name))
    conversation = Conversation([{"role": "system", "content": "Be brief"}, *MESSAGES])
    token_ids, is_target = ChatEncoder(tokenizer, 1000).encode_conversation(conversation)
    targets = tokenizer.decode(torch.tensor(token_ids)[is_target])
    assert targets.startswith(first_target) and targets.count("Hello") == targets.count("Bye") == 1
    assert not re.search("user|assistant|INST|brief", targets)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES},
        {"prompt": MESSAGES[:3], "completion": MESSAGES[3:]},
        {"prompt": "The sky is", "completion": " blue."},
    ],
)
def test_batch_equals_sft_trainer_batch(record):
    tokenizer = build_marker_tokenizer(read_trl_template("smollm2"))
    tokenizer.backend_tokenizer.post_processor = None  # like SmolLM2's, it adds no special tokens
    tokenizer.save_pretrained("tokenizer")
    write_json_lines("rows.jsonl", [record])
    task = build_task("rows.jsonl", "model.tokenizer=tokenizer", "data.max_length=512")
    splits = task.load_datasets()

    from trl import SFTConfig, SFTTrainer

    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    arguments = SFTConfig("output", use_cpu=True, bf16=False, report_to=[], assistant_only_loss="messages" in record)
    trainer = SFTTrainer(
        transformers.LlamaForCausalLM(config),
        arguments,
        train_dataset=datasets.Dataset.from_list([record]),
        processing_class=task.tokenizer,
    )
    expected, actual = trainer.data_collator([trainer.train_dataset[0]]), splits.collate_fn([splits.train[0]])
    for key in ("input_ids", "labels"):
        assert actual[key].tolist() == expected[key].tolist()


def test_chat_metrics_equal_unpadded_computation_and_microbatching_keeps_gradients(train):
    arguments = [*TINY_CHAT, "algorithms={}", "optimizer={name: sgd, lr: 0.5, betas: null}"]
    run_directory, microbatched = train(*arguments), train(*arguments, "trainer.device_train_microbatch_size=1")
    torch.testing.assert_close(load_saved_state(microbatched)["model"], load_saved_state(run_directory)["model"])
    trained = load_trained(run_directory)
    losses = []
    for row in create_task(trained.recipe).load_datasets().validation:
        logits, labels = (
            trained.module(torch.tensor([row["input_ids"]])).logits[0, :-1],
            torch.tensor(row["labels"][1:]),
        )
        losses += torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels >= 0].tolist()
    assert read_metrics(run_directory)["after"]["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 500), min_size=4, max_size=150), st.sampled_from([1, 2]))
def test_length_grouped_batches_are_disjoint_and_do_not_overlap_in_length(lengths, world_size):
    samplers = [LengthGroupedSampler(lengths, 4, world_size, rank, seed=1) for rank in range(world_size)]
    assert all(len(list(sampler)) == len(sampler) for sampler in samplers)
    batches = torch.cat([torch.tensor(list(sampler)).view(-1, 4 // world_size) for sampler in samplers], dim=1)
    assert len(batches.unique()) == len(lengths) // 4 * 4
    ordered = [length for batch in sorted(map(sorted, torch.tensor(lengths)[batches].tolist())) for length in batch]
    assert ordered == sorted(ordered)


def test_length_grouped_run_resumes_bit_identically(cli, train):
    arguments = [*TINY_CHAT, "algorithms={}", "data.group_by_length=true", "scheduler=null"]
    complete, resumed = train(*arguments, "trainer.max_duration=9ba"), train(*arguments, "trainer.max_duration=5ba")
    cli("train", "--resume", resumed, "trainer.max_duration=9ba")
    torch.testing.assert_close(load_saved_state(resumed)["model"], load_saved_state(complete)["model"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("t5", "{d_model: 16, d_ff: 32, d_kv: 8, num_layers: 1, num_heads: 2}"),
        ("m2m_100", "{d_model: 16, encoder_layers: 1, decoder_layers: 1, encoder_ffn_dim: 8, decoder_ffn_dim: 8}"),
    ],
)
def test_seq2seq_metrics_equal_unpadded_model_loss(cli, train, name, options):
    write_json_lines("pairs.jsonl", [{"text": "a" * (count + 1), "target": "b" * (count % 5)} for count in range(20)])
    run_directory = train(
        *("quickstart", "task=seq2seq", "model.options=null", f"model={{name: {name}, options: {options}}}"),
        *("data={path: pairs.jsonl, batch_size: 4, holdout: 0.3}", "trainer.max_duration=2ba"),
        *("algorithms={}", "algorithms.aware_substitution.weights=int8"),
    )
    trained = load_trained(run_directory)
    losses = []
    for row in create_task(trained.recipe).load_datasets().validation:
        inputs = {key: torch.tensor([row[key]]) for key in ("input_ids", "labels")}
        losses += [trained.module(**inputs).loss.item()] * len(row["labels"])
    assert read_metrics(run_directory)["after"]["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)
    assert len(trained.module(**trained.example_inputs).logits) == 2
