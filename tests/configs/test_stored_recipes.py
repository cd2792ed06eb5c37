"""The recipes that commit 3eda4ae shipped, and the settings to which that commit resolved them."""

import json
from pathlib import Path

import pytest

from composer_fx.configs import load_recipe
from composer_fx.configs.reading import flatten_mapping

STORED_RECIPES = Path(__file__).parents[1] / "fixtures/3eda4ae/recipes"
EXPECTED_SETTINGS = json.loads((STORED_RECIPES / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED_SETTINGS)
def test_stored_recipe_resolves_to_the_same_settings(name):
    recipe = load_recipe(STORED_RECIPES / f"{name}.yaml", ["data.path=data.txt"])
    actual = flatten_mapping(recipe.to_dict() | {"sweep": recipe.sweep and recipe.sweep.model_dump(mode="json")})
    expected = flatten_mapping(EXPECTED_SETTINGS[name])
    assert {key: actual[key] for key in expected} == expected
