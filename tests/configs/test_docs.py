import re
from pathlib import Path

import pytest

from composer_fx.configs import Recipe, load_algorithms, load_recipe
from composer_fx.configs.schema import Data, Fsdp, Model
from composer_fx.configs.sweep import Range, Sweep

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {name: (DOCS / f"{name}.md").read_text(encoding="utf-8") for name in ("recipes", "sweeps", "integrations")}


def get_code_blocks(language):
    return [
        pytest.param(block, id=f"{name}-{number}")
        for name, page in PAGES.items()
        for number, block in enumerate(re.findall(f"```{language}\n(.*?)```", page, re.DOTALL))
    ]


@pytest.mark.parametrize("text", get_code_blocks("yaml"))
def test_recipes_in_the_docs_load(write_recipe, text):
    path = write_recipe(text, base="")
    assert load_algorithms(path)
    assert text.startswith("algorithms:") or load_recipe(path).algorithms


# The examples for other trainers build on each other, and tests/integrations/test_manual.py runs them.
@pytest.mark.parametrize(
    "code", [block for block in get_code_blocks("python") if re.search("load_algorithms|hydra", block.values[0])]
)
def test_python_in_the_docs_creates_algorithms(code):
    if "hydra" in code:
        pytest.importorskip("hydra")
    names = {}
    exec(code, names)
    algorithms = names.get("algorithms") or [names["algorithm"]]
    assert all(algorithm.state_dict()["settings"] for algorithm in algorithms)


@pytest.mark.parametrize("section", [Recipe, Model, Data, Fsdp, Sweep, Range])
def test_every_key_is_documented(section):
    assert [key for key in section.model_fields if f"`{key}`" not in PAGES["recipes"] + PAGES["sweeps"]] == []
