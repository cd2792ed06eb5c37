import csv
import gzip
import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from composer_fx.cli.training import files
from composer_fx.cli.training.tasks import create_task
from composer_fx.configs import RecipeError, load_recipe

ROWS = [{"text": "café, au lait", "label": "1"}, {"text": "NA", "label": "0"}, {"text": "two\nlines", "label": "10"}]
CSV = 'text,label\n"café, au lait",1\nNA,0\n"two\nlines",10\n'
JSON_LINES = "".join(json.dumps({"text": row["text"], "label": int(row["label"])}) + "\n" for row in ROWS)


def build_task(path, name="text_classification", *overrides):
    defaults = [f"data.path={path}", "model={tokenizer: bytes, pretrained: false}", "algorithms={}"]
    return create_task(load_recipe(name, [*defaults, *overrides]))


def load_rows(path, *overrides):
    table, _ = build_task(path, "text_classification", *overrides).load_tables()
    return table.select_columns(["text", "label"]).to_list()


def load_splits(path, name="text_classification", *overrides):
    return build_task(path, name, *overrides).load_datasets()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV.encode()),
        ("excel [1].CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("gaps.csv", ("\n" + CSV.replace("NA,0\n", "NA,0\n\n,\n") + ",,\n").encode()),
        ("header.csv", CSV.replace("text,label", " Text , LABEL").encode()),
        ("spaced.csv", CSV.replace(",label", ", label").replace("NA,", " NA, ").encode()),
        ("semicolons.csv", CSV.replace(",1", ";1").replace(",0", ";0").replace(",label", ";label").encode()),
        ("floats.csv", CSV.replace(",1\n", ", 1.0\n").encode()),
        ("tabs.tsv", CSV.replace(",1", "\t1").replace(",0", "\t0").replace(",label", "\tlabel").encode()),
        ("separator.csv", ("sep=|\n" + CSV.replace(",1", "|1").replace(",0", "|0").replace(",l", "|l")).encode()),
        ("title.csv", ("Reviews, March\n\nExported today,\n" + CSV).encode()),
        ("quoted.tsv", '"text"\t"label"\n"café, au lait"\t"1"\n"NA"\t"0"\n"two\nlines"\t"10"\n'.encode()),
        ("clean.jsonl", JSON_LINES.encode()),
        ("windows.jsonl", JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("packed.jsonl.gz", gzip.compress(JSON_LINES.encode(), mtime=0)),
        ("array.json", json.dumps(ROWS, indent=1).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_table_variants_give_identical_rows(name, content):
    Path(name).write_bytes(content)
    assert load_rows(name) == ROWS


@pytest.mark.parametrize(("template", "line"), [("{}Total,4\n", 10), (",-\n{}", 2)])
def test_a_row_of_totals_or_units_is_an_error(template, line):
    body = "good,1\nTotal,0\n" * 4
    Path("clean.csv").write_text("text,label\n" + body)
    Path("summary.csv").write_text("text,label\n" + template.format(body))
    assert len(load_rows("clean.csv")) == 8
    with pytest.raises(RecipeError, match=f"line {line}: looks like a row of units or totals"):
        load_rows("summary.csv")


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r")), max_size=5), st.sampled_from(",\t"))
def test_csv_writer_output_round_trips(tmp_path_factory, texts, delimiter):
    if delimiter == "\t":  # a field with both tabs and line breaks can't be told from several unquoted rows
        texts = [text.replace("\t", "") if "\n" in text else text for text in texts]
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([["text", "label"], *([text, "x"] for text in texts)])
    assert [row["text"] for row in files.read_rows(path, {"text": "text", "label": "label"}, None)] == texts


def test_parquet_with_named_classes():
    table = datasets.Dataset.from_dict({"Body": ["a", "b"], "label": [1, 0]})
    table.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).to_parquet("rows [1].parquet")
    assert load_rows("rows [1].parquet", "data.text_column=body") == [
        {"text": "a", "label": "yes"},
        {"text": "b", "label": "no"},
    ]


def test_a_hub_data_set_uses_its_validation_split(monkeypatch):
    splits = {
        name: datasets.Dataset.from_dict({"text": [name], "label": [0]}) for name in ("test", "train", "validation")
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset: {("owner/set", "part"): splits}[name, subset])
    train, eval_table = build_task("owner/set", "text_classification", "data.subset=part").load_tables()
    assert (train[0]["text"], eval_table[0]["text"]) == ("train", "validation")


def test_edited_file_invalidates_cache():
    Path("rows.csv").write_text("text,label\na,1\n")
    load_rows("rows.csv")
    Path("rows.csv").write_text("text,label\nb,1\n")
    assert load_rows("rows.csv") == [{"text": "b", "label": "1"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "a.csv: the data set is empty"),
        ("a.csv", b"text,label\n\n", "a.csv: the data set is empty"),
        ("a.csv", b"texts,label\na,1\n", "a.csv, line 1: no column 'text' .* Did you mean 'texts'"),
        ("a.csv", b"Reviews\ntexts,label\na,1\n", "a.csv, line 2: no column 'text' .* Did you mean 'texts'"),
        ("a.tsv", b'text\tlabel\n"a" b\t1\nc\n', "a.tsv, line 3: 1 fields, but the header has 2"),
        ("a.csv", b"text|label\na|1\n", "a.csv, line 1: .* set data.delimiter"),
        ("a.csv", b"text,text,label\na,b,1\n", "2 columns are called 'text'"),
        ("a.csv", b"text,label\na,1\nb, c,0\n", "a.csv, line 3: 3 fields, but the header has 2"),
        ("a.csv", b"text,label\na,1\nb,\n", "a.csv, line 3: the label is empty"),
        ("a.csv", b'text,label\na,1\n"b,0\nc,1\n', "a.csv, line 3: unexpected end of data"),
        ("a.csv", "text,label\na,1\né,0\n".encode("cp1252"), "a.csv, line 3: not UTF-8"),
        ("a.csv", b"text,label\na,yes\nb,Yes\n", "differ only in case"),
        ("a.csv", b"text,label\na,yes\nb,yes.\n", "final period"),
        ("a.csv", "text,label\na,caf\u00e9\nb,cafe\u0301\n".encode(), "Unicode form"),
        ("a.csv", b"text,label\n,1\n,0\n", "the column 'text' is empty in every row"),
        ("a.csv", b"text,label\na,1\nb,1\n", "every row has the label '1'"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n{"text": "b"}\n', "a.jsonl, line 2: no column 'label'"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n{"text": \n', "a.jsonl, line 2, column 9: not JSON"),
        ("a.jsonl", b'{"text": "a", "label": [1, 2]}\n', "a.jsonl, line 1: the label should be one value"),
        ("a.parquet", b"not parquet", "a.parquet: "),
        ("a.xlsx", b"PK", "a.xlsx: found nothing to read"),
    ],
)
def test_malformed_table_error_names_file_and_line(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(RecipeError, match=message):
        load_splits(name)


def test_holdout_is_disjoint_and_independent_of_seed():
    Path("rows.csv").write_text("text,label\n" + "".join(f"row {i},{i % 11}\n" for i in range(50)))
    first, second = (load_splits("rows.csv", "text_classification", f"seed={seed}") for seed in (1, 2))
    assert first.class_names == [str(number) for number in range(11)]
    assert first.validation.to_list() == second.validation.to_list()
    assert sorted(int(row["text"][4:]) for row in [*first.train, *first.validation]) == list(range(50))


def test_a_pretrained_head_keeps_the_order_of_its_classes():
    pretrained = "model={name: published, pretrained: true}"
    for head_names, expected in [(["C", "A", "B"], ["c", "a", "b"]), (["C", "A", "other"], ["a", "b", "c"])]:
        transformers.BertConfig(id2label=dict(enumerate(head_names))).save_pretrained("published")
        assert load_splits("table.csv", "text_classification", pretrained).class_names == expected


def test_text_is_packed_without_losing_a_token(monkeypatch):
    monkeypatch.setattr(files, "CHUNK_LENGTH", 4)
    Path("corpus").mkdir()
    Path("corpus/a.txt").write_bytes("één\r\n\r\n  twee\r\ndrie\r\nvier\r\n".encode("utf-8-sig"))
    Path("corpus/b.jsonl").write_text('{"text": "five"}\n{"text": ""}\n{"text": "seven"}\n')
    Path("corpus/README.md").write_text("not this")
    splits = load_splits("corpus", "quickstart", "data.max_length=2")
    ids = [token for sequence in [*splits.train, *splits.validation] for token in sequence.tolist()]
    text = build_task("corpus", "quickstart").tokenizer.decode(ids)
    assert text == "één\n\n  twee\ndrie\nvier</s><s>five</s><s>seven</s><s>"


@pytest.mark.parametrize(("content", "message"), [("\n", "the data set is empty"), ("short", "7 tokens are too few")])
def test_insufficient_text_is_rejected(content, message):
    Path("text.txt").write_text(content)
    with pytest.raises(RecipeError, match=f"text.txt: {message}"):
        load_splits("text.txt", "quickstart")


def test_image_directories():
    Path("images/red/.DS_Store").touch()
    Path("images/green").rename("images/train")  # a class, not a split
    assert load_splits("images", "image_classification").class_names == ["red", "train"]

    shutil.copytree("images", "split/train")
    Path("split/val/red").mkdir(parents=True)
    Image.fromarray(np.full((8, 8), 32896, np.uint16)).save("split/val/red/grey.PNG")
    Path("split/val/red/torn.png").write_bytes(Path("images/red/0.png").read_bytes()[:200])
    splits = load_splits("split", "image_classification", "data.image_size=4")
    assert (len(splits.train), len(splits.validation)) == (16, 2)
    assert splits.validation[0][0].flatten().tolist() == pytest.approx([128 / 255] * 48)
    with pytest.raises(RecipeError, match=r"torn\.png"):
        splits.validation[1]
    with pytest.raises(RecipeError, match="one subdirectory per class"):
        load_splits("images/red", "image_classification")


@pytest.mark.parametrize(
    "texts",
    [['"it began', "well", 'and ended"'], ['"Great" she said', '"quoted"', 'a 5" disk'], ['"unclosed', "a", "b"]],
)
@pytest.mark.parametrize("line_format", ["{text}\t{label}\n", "{label}\t{text}\n"])
def test_unquoted_tsv_keeps_quotes_and_rows(texts, line_format):
    rows = [{"text": text, "label": str(index)} for index, text in enumerate(texts)]
    Path("rows.tsv").write_text(
        "".join(line_format.format(**row) for row in [{"text": "text", "label": "label"}, *rows])
    )
    assert load_rows("rows.tsv") == rows


@pytest.mark.parametrize("separator", [" ", ""])
@pytest.mark.parametrize("name", ["line.txt", "line.jsonl"])
def test_long_line_is_tokenized_in_bounded_chunks(monkeypatch, name, separator):
    monkeypatch.setattr(files, "CHUNK_LENGTH", 10)
    text = separator.join(f"word{index}" for index in range(100))
    Path(name).write_text(text if name == "line.txt" else json.dumps({"text": text}))
    task = build_task(name, "quickstart", "data.max_length=2")
    call_tokenizer, character_counts = type(task.tokenizer).__call__, []

    def record_call(tokenizer, texts, **options):
        character_counts.append(sum(map(len, texts)))
        return call_tokenizer(tokenizer, texts, **options)

    monkeypatch.setattr(type(task.tokenizer), "__call__", record_call)
    tokens = task.load_datasets().train.dataset.tokens
    assert task.tokenizer.decode(tokens.to_pylist()) == f"{text}</s><s>"
    assert 0 < max(character_counts) <= 100
