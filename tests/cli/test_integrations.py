import configparser
import json
import pkgutil
import runpy
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from composer_fx.algorithms import AwareSubstitution, ReplaceOp, StochasticResidual
from composer_fx.configs import load_algorithms, load_recipe
from composer_fx.configs.components import get_catalog

ROOT = Path(__file__).parents[2]


def test_foundry_entry_points_match_recipe_names():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = setup["options.entry_points"]["llmfoundry_algorithms"].strip().splitlines()
    registered = {name: pkgutil.resolve_name(target) for name, target in (line.split(" = ") for line in lines)}
    own_algorithms = {
        name: cls for name, cls in get_catalog("algorithms").items() if cls.__module__.startswith("composer_fx.")
    }
    assert registered == own_algorithms != {}
    assert len(load_algorithms(ROOT / "examples/foundry/mpt.yaml")) == 4


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (StochasticResidual, {"drop_rate": 0.3, "exclude": ["layers.0"]}),
        (AwareSubstitution, {"weights": "int4", "include": ["mlp"]}),
        (ReplaceOp, {"src_ops": ["torch.nn.functional.gelu"], "tgt_op": "torch.nn.functional.relu"}),
    ],
)
def test_hydra_instantiates_the_algorithms_with_plain_state(cls, options):
    hydra = pytest.importorskip("hydra")
    algorithm = hydra.utils.instantiate(
        OmegaConf.create({"_target_": f"composer_fx.algorithms.{cls.__name__}", **options})
    )
    assert json.dumps(algorithm.state_dict()) == json.dumps(cls(**options).state_dict())


def test_hydra_multirun_trains_once_per_value(monkeypatch):
    pytest.importorskip("hydra", minversion="1.4.0rc1" if sys.version_info >= (3, 14) else None)  # else @main fails
    script = str(ROOT / "examples/hydra/train.py")
    tiny_overrides = [
        "trainer.max_duration=2ba",
        "+data.path=text.txt",
        "+data.max_length=8",
        "+model.options.num_hidden_layers=2",
    ]
    rates = "algorithms.stochastic_residual.drop_rate=0.1,0.3"
    monkeypatch.setattr(
        sys,
        "argv",
        [script, "--multirun", rates, *tiny_overrides, "hydra/job_logging=none", "hydra/hydra_logging=none"],
    )
    runpy.run_path(script, run_name="__main__")
    runs = [file.parent for file in sorted(Path("multirun").rglob("metrics.json"))]
    recipes = [load_recipe(run / "recipe.yaml") for run in runs]
    assert [recipe.algorithms["stochastic_residual"]["drop_rate"] for recipe in recipes] == [0.1, 0.3]
    assert [json.loads((run / "report.json").read_text())["counts"]["stochastic_residual"] for run in runs] == [2, 2]
