"""The manual's examples run, and what it points at exists."""

import re
from pathlib import Path

import pytest
import torch

from composer_fx import fx
from composer_fx.algorithms import AwareSubstitution
from composer_fx.configs import load_algorithms
from composer_fx.fx.numerics import parsing
from tests.zoo import ZOO

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
}


def get_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


# tests/integrations/test_manual.py and tests/fx/export/test_gguf.py run the other two pages, which need more setup.
EXAMPLE_PAGES = [
    page for page in PAGES if get_code_blocks(page, "python") and page not in ("docs/integrations.md", "docs/gguf.md")
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", EXAMPLE_PAGES)
def test_python_examples_run(page, tmp_path, monkeypatch):
    """A page may use these names without defining them. It passes if no example raises or fails its own assertions."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(parsing, "_registered_formats", {})
    batch = ZOO["llama"].make_batch()
    names = {"torch": torch, "fx": fx, "AwareSubstitution": AwareSubstitution, "tensor": torch.randn(4, 64)}
    names |= {"model": ZOO["llama"].build_model(), "ids": batch["input_ids"], "mask": batch["attention_mask"]}
    names |= {"tokenizer": None, "__name__": __name__}
    predefined_names = set(names)
    for code in get_code_blocks(page, "python"):
        exec(code, names)
    assert names.keys() - predefined_names - {"__builtins__"}


@pytest.mark.parametrize("page", ["README.md", "docs/calibration.md", "docs/replace-op.md"])
def test_yaml_examples_load(page, tmp_path):
    for text in get_code_blocks(page, "yaml") or [""]:
        (tmp_path / "recipe.yaml").write_text(text)
        assert load_algorithms(tmp_path / "recipe.yaml")


def test_each_row_of_the_compatibility_table_names_a_test():
    defined = set(
        re.findall(r"def (test_\w+)", "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/*.py")))
    )
    rows = re.findall(r"^\|.*\| (\S+) \|$", PAGES["docs/compatibility.md"], re.MULTILINE)[1:]
    assert len(rows) > 20 and {row.strip("`") for row in rows} <= defined


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]+`", "code", PAGES[page])
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", prose):
        path = ((ROOT / page).parent / target).resolve()
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)$", path.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ], anchor
