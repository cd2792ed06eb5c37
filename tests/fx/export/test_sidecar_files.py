"""The files beside an ONNX file replace only those that an export to the same path created."""

import json

import pytest
from torch import nn

from composer_fx.fx.export.onnx.sidecar_files import list_sidecar_files, write_sidecar_files


def write_classes(path, class_names):
    write_sidecar_files(path, nn.Identity(), None, class_names)
    return [file.relative_to(path.parent).as_posix() for file in list_sidecar_files(path)]


def read_classes(path):
    return json.loads(path.read_text(encoding="utf-8"))


def test_repeated_export_replaces_its_own_files(tmp_path):
    for class_names in (["cat"], ["caf\u00e9", "dog"]):
        assert write_classes(tmp_path / "a.onnx", class_names) == ["classes.json"]
        assert read_classes(tmp_path / "classes.json") == class_names
    assert write_classes(tmp_path / "a.onnx", None) == [] and not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_exported_first", [False, True])
def test_file_that_the_user_wrote_is_kept(tmp_path, is_exported_first):
    if is_exported_first:
        write_classes(tmp_path / "a.onnx", ["cat"])
    (tmp_path / "classes.json").write_text('["edited"]')
    for class_names in (["cat"], ["dog"]):
        assert write_classes(tmp_path / "a.onnx", class_names) == ["a.onnx.files/classes.json"]
        assert read_classes(tmp_path / "a.onnx.files/classes.json") == class_names
    assert read_classes(tmp_path / "classes.json") == ["edited"]


@pytest.mark.parametrize("name", ["a.onnx", "b.onnx"])
def test_file_that_two_exports_share_is_kept(tmp_path, name):
    assert write_classes(tmp_path / "a.onnx", ["cat"]) == write_classes(tmp_path / "b.onnx", ["cat"])
    assert write_classes(tmp_path / name, ["dog"]) == [f"{name}.files/classes.json"]
    assert read_classes(tmp_path / "classes.json") == ["cat"]
