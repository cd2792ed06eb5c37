import shutil
from pathlib import Path

import datasets
import pytest

from composer_fx.configs import RecipeError

from .test_data import build_task, load_splits


def write_tables(*names, content="text\tlabel\n{name}\t0\n{name}\t1\n"):
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(content.format(name=name))


def get_source_names(*overrides):
    """Returns the files that the training table and the validation table came from."""
    tables = build_task("data", "text_classification", *overrides).load_tables()
    return [table.unique("text") if table else [] for table in tables]


@pytest.mark.parametrize(
    ("train_names", "eval_names", "unused_names"),
    [
        (["train.tsv"], ["dev.tsv"], ["test.tsv", "sample_submission.tsv"]),
        (["train.tsv"], ["dev_matched.tsv", "dev_mismatched.tsv"], ["test_matched.tsv"]),
        (["wiki.train.tsv"], ["wiki.valid.tsv"], ["wiki.test.tsv", "vocabulary.tsv"]),
        (["data/train-00000-of-00002.tsv", "data/train-00001-of-00002.tsv"], ["data/test-00000-of-00001.tsv"], []),
        (["train.tsv"], ["public_test.tsv"], ["notes.tsv"]),
        (["train-v1.1.tsv"], ["dev-v1.1.tsv"], []),
        (["TrainingData.tsv"], ["TestData.tsv"], []),
        (["trainset.tsv"], ["held_out.tsv"], []),
        (["Training/a.tsv"], ["Evaluation/a.tsv"], ["unsupervised/a.tsv"]),
        (["de/train.tsv", "en/train.tsv"], ["de/val.tsv", "en/val.tsv"], []),
        (["train_test_split/train.tsv"], ["train_test_split/test.tsv"], []),
        (["reviews.tsv"], ["reviews_test.tsv"], []),
        (["a.tsv", "b.tsv"], ["dev.tsv"], []),
        (["contest.tsv", "night-train.tsv", "the-test-of-time.tsv"], [], []),
        (["extra.tsv", "train.tsv"], [], []),
    ],
    ids=lambda names: ",".join(names)[:30],
)
def test_files_are_assigned_to_splits_by_name(train_names, eval_names, unused_names):
    write_tables(*train_names, *eval_names, *unused_names)
    assert get_source_names() == [train_names, eval_names]


def test_recipe_selects_splits():
    write_tables("train.tsv", "dev_matched.tsv", "dev_mismatched.tsv", "small.tsv", "test.tsv")
    assert get_source_names("data.eval_split=dev_matched") == [["train.tsv"], ["dev_matched.tsv"]]
    assert get_source_names("data={train_split: small, eval_split: test}") == [["small.tsv"], ["test.tsv"]]


def test_eval_path_inside_data_path_is_not_trained_on():
    write_tables("a.tsv", "b.tsv")
    assert get_source_names("data.eval_path=data/b.tsv") == [["a.tsv"], ["b.tsv"]]


@pytest.mark.parametrize("content", ["index\ttext\n0\ta\n", "text\tlabel\na\t\nb\t\n", "text\tlabel\na\t-1\nb\t-1\n"])
def test_unlabeled_split_is_not_evaluated(capsys, content):
    write_tables("train.tsv")
    write_tables("test.tsv", content=content)
    assert get_source_names() == [["train.tsv"], []]
    assert "'test' has no labels" in capsys.readouterr().out
    with pytest.raises(RecipeError, match="label"):
        load_splits("data", "text_classification", "data.eval_split=test")


def test_partly_labeled_split_is_an_error():
    write_tables("train.tsv")
    write_tables("dev.tsv", content="text\tlabel\na\t1\nb\t\n")
    with pytest.raises(RecipeError, match=r"dev\.tsv, line 3: the label is empty"):
        get_source_names()


@pytest.mark.parametrize(
    ("name", "label", "expected"), [("validation_matched", 1, ["validation_matched"]), ("test", -1, None)]
)
def test_hub_splits_are_selected_by_name_and_labels(monkeypatch, name, label, expected):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    splits = {
        "train": datasets.Dataset.from_dict({"text": ["a", "b"], "label": [0, 1]}, features),
        name: datasets.Dataset.from_dict({"text": [name], "label": [label]}, features),
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset: splits)
    _, eval_table = build_task("owner/set").load_tables()
    assert (eval_table and eval_table.unique("text")) == expected


@pytest.mark.parametrize(
    ("layout", "expected_counts"),
    [
        ({"seg_train/red": "red", "seg_train/green": "green", "seg_test/red": "red", "seg_pred": "red"}, (16, 8)),
        ({"red/train": "red", "green/train": "green", "red/val": "red", "green/val": "green"}, (16, 16)),
        ({"train/red/images": "red", "train/green/images": "green", "test": "red"}, (14, 2)),
    ],
)
def test_image_splits_are_not_classes(layout, expected_counts):
    for target, source in layout.items():
        shutil.copytree(f"images/{source}", f"data/{target}")
    splits = load_splits("data", "image_classification")
    assert splits.class_names == ["green", "red"]
    assert (len(splits.train), len(splits.validation)) == expected_counts


def test_image_classes_with_split_words_stay_classes():
    for name in ("train", "test_tube", "car"):
        shutil.copytree("images/red", f"data/{name}")
    assert load_splits("data", "image_classification").class_names == ["car", "test_tube", "train"]
