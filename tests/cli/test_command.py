import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from composer_fx.cli import COMMANDS
from composer_fx.configs import load_recipe
from composer_fx.configs.merge import get_shipped_recipes


def test_help_does_not_import_torch():
    code = f"""
import contextlib, sys
from composer_fx.cli import main
for command in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
print(sorted({{"torch", "composer", "pydantic", "omegaconf"}} & sys.modules.keys()))
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.count("usage: composer-fx") == len(COMMANDS) + 1 and output.endswith("[]\n")


def test_recipes_command_lists_and_prints_recipes(cli):
    assert [line.split()[0] for line in cli("recipes").splitlines()] == list(get_shipped_recipes())
    Path("quickstart.yaml").write_text(cli("recipes", "quickstart"))
    assert load_recipe("quickstart.yaml") == load_recipe("quickstart")
    assert "Did you mean 'quickstart'?" in cli("recipes", "quikstart", fails=True)
    assert "Did you mean 'quickstart.yaml'?" in cli("train", "quickstart.yml", fails=True)


def test_missing_composer_error_has_install_command():
    code = "import sys; sys.modules['composer'] = None; from composer_fx.cli import main; sys.exit(main(sys.argv[1:]))"
    result = subprocess.run([sys.executable, "-c", code, "train", "quickstart"], text=True, capture_output=True)
    assert result.returncode == 1 and result.stderr.endswith("pip install --no-deps mosaicml==0.32.1\n")


def test_schema_prints_json(cli):
    assert "algorithms" in json.loads(cli("schema"))["properties"]


@pytest.mark.parametrize(
    ("package", "arguments"),
    [
        ("optuna", ["sweep", "sweep"]),
        ("peft", ["train", "quickstart", "model.lora=true"]),
        ("timm", ["train", "image_classification", "data.path=images", "model.source=timm"]),
    ],
)
def test_missing_extra_error_has_install_command(cli, monkeypatch, package, arguments):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == package else find_spec(name, *rest)
    )
    assert f"pip install {package}" in cli(*arguments, fails=True)
