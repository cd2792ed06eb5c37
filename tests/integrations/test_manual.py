import pytest

from composer_fx import fx
from tests.test_docs import get_code_blocks


def test_examples_run(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in get_code_blocks("docs/integrations.md", "python"):
        exec(code, names)
    assert fx.report(names["model"]).counts["aware_substitution"] == 7
    assert names["state"]["aware_substitution"]["instances"][0]["state"]["enabled"]
