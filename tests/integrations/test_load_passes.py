import pytest

from composer_fx.configs import RecipeError, load_algorithms
from composer_fx.configs.merge import get_shipped_recipes
from composer_fx.integrations import load_passes


@pytest.mark.filterwarnings("ignore:algorithms.gradient_clipping")
@pytest.mark.parametrize("name", get_shipped_recipes())
def test_passes_equal_those_of_composer_algorithms(name):
    recipe = {"extends": name, "algorithms": {"label_smoothing": False}}
    expected = [algorithm.transform for algorithm in load_algorithms(recipe) if hasattr(algorithm, "transform")]
    assert [(item.name, item.get_training_settings()) for item in load_passes(recipe)] == [
        (item.name, item.get_training_settings()) for item in expected
    ]


def test_spellings_and_targets_name_the_same_pass():
    target = {"_target_": "composer_fx.algorithms.StochasticResidual", "drop_rate": "0.3"}
    passes = load_passes({"Stochastic-Residual": {"drop_rate": 0.3}, "second": target, "replace_op": False})
    assert [(item.name, item.config.drop_rate) for item in passes] == [("stochastic_residual", 0.3)] * 2


def test_gradient_clipping_warns():
    with pytest.warns(UserWarning, match="max_grad_norm"):
        assert load_passes({"gradient_clipping": {"clipping_type": "norm"}}) == []


@pytest.mark.parametrize(
    ("algorithms", "message"),
    [
        ({"stochastic_residuals": {}}, "Did you mean 'stochastic_residual'"),
        ({"label_smoothing": {}}, "algorithms.label_smoothing: not a transform"),
        ({"stochastic_residual": {"droprate": 0.1}}, "droprate: unknown key"),
        ({"stochastic_residual": {"drop_rate": 2}}, "algorithms.stochastic_residual.drop_rate must be"),
        (["stochastic_residual"], "should be a mapping"),
    ],
)
def test_invalid_algorithms_name_the_key(algorithms, message):
    with pytest.raises(RecipeError, match=message):
        load_passes(algorithms)
