import json
from pathlib import Path

import jsonschema
import pytest
import torch
import yaml

import composer_fx.configs
from composer_fx.configs import load_recipe
from composer_fx.configs.json_schema import json_schema
from composer_fx.configs.merge import get_shipped_recipes


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(json.dumps(json_schema(), allow_nan=False))
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("name", get_shipped_recipes())
def test_shipped_recipes_are_valid_as_written_and_as_resolved(validator, name):
    validator.validate(yaml.safe_load(get_shipped_recipes()[name].read_text()))
    validator.validate(load_recipe(name, ["data.path=mine"]).to_dict())


@pytest.mark.parametrize(
    "text",
    [
        "modle: {}",
        "data: {batch_size: 0}",
        "trainer: {precision: bf16}",
        "optimizer: {name: adamw, momentum: 0.9}",
        "algorithms: {stochastic_residul: {}}",
        "algorithms: {stochastic_residual: {stochastic_method: rows}}",
        "sweep: {search: bayes}",
    ],
)
def test_editors_see_mistakes(validator, text):
    assert not validator.is_valid(yaml.safe_load(text))


@pytest.mark.skipif(not torch.__version__.startswith("2.7."), reason="it lists the pinned torch's optimizers")
def test_the_published_schema_has_todays_keys(validator):
    def keys(node):
        """Pydantic's releases spell the same types differently, so compare names alone."""
        if isinstance(node, list):
            return {key for item in node for key in keys(item)}
        if not isinstance(node, dict):
            return set()
        own = {(name, *below) for name, field in node.get("properties", {}).items() for below in {(), *keys(field)}}
        return own | keys([value for key, value in node.items() if key != "properties"])

    published = json.loads((Path(composer_fx.configs.__file__).parent / "recipe.schema.json").read_text())
    assert keys(published) == keys(validator.schema), "run: composer-fx schema > configs/recipe.schema.json"
