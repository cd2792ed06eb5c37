"""The search space of a sweep: the mapping from Optuna parameters to recipes."""

import itertools
from collections.abc import Callable
from typing import Any

import optuna

from ...configs import Recipe, RecipeError
from ...configs.components import is_transform
from ...configs.loader import build_recipe
from ...configs.merge import Values, copy_with_setting
from ...configs.sweep import Range, format_choice, round_float

Settings = dict[str, Any]  # dotted recipe key: value
DEFAULT_TRIAL_COUNT = 20


class SearchSpace:
    """The recipes that a sweep can train. Trial index 0 is the baseline, and 1 to `trial_count` are sampled.

    Args:
        layers: The merged recipe values, with interpolations unresolved.

    Raises:
        RecipeError: If the `sweep` section is missing, or a choice or range bound gives an invalid recipe.
    """

    def __init__(self, layers: Values) -> None:
        self.layers = layers
        self.base_recipe = build_recipe(layers)
        if self.base_recipe.sweep is None:
            raise RecipeError("sweep: the recipe has no such section. `composer-fx recipes sweep` prints an example.")
        self.options = self.base_recipe.sweep
        self.parameters = dict(sorted(self.options.parameters.items()))  # a parent key sorts before its options
        self.grid = self._build_grid() if self.options.search == "grid" else None
        limit = self.options.trials
        self.trial_count = len(self.grid[:limit]) if self.grid else limit or DEFAULT_TRIAL_COUNT
        self._validate_parameters()

    def get_fixed_params(self, trial_index: int) -> dict[str, Any]:
        """Returns the Optuna parameters to enqueue a trial with: its grid point, or none if it is sampled."""
        point = self.grid[trial_index - 1] if self.grid and trial_index else {}
        return {
            key: value if isinstance(self.parameters[key], Range) else format_choice(value)
            for key, value in point.items()
        }

    def create_sampler(self, trial_index: int) -> optuna.samplers.BaseSampler:
        """Returns a sampler seeded by `trial_index`, so that resumed and parallel workers draw different values."""
        seed = (self.options.seed * 100_003 + trial_index) % 2**32
        if self.options.search != "tpe":
            return optuna.samplers.RandomSampler(seed)
        # Without `group`, multivariate TPE covers only the parameters common to all trials, and the baseline has none.
        # For two objectives, Optuna's default is independent sampling.
        is_multivariate = len(self.options.objectives) == 1
        return optuna.samplers.TPESampler(seed=seed, multivariate=is_multivariate, group=is_multivariate)

    def suggest_settings(self, trial: optuna.Trial) -> Settings:
        """Returns a value for each active key, and records it as a parameter of `trial`."""

        def suggest_value(key: str) -> Any:
            domain = self.parameters[key]
            if not isinstance(domain, Range):
                choices = {format_choice(choice): choice for choice in domain}
                return choices[trial.suggest_categorical(key, list(choices))]
            if domain.is_integer:
                step = int(domain.step or 1)
                return trial.suggest_int(key, int(domain.low), int(domain.high), step=step, log=domain.log)
            return round_float(trial.suggest_float(key, domain.low, domain.high, step=domain.step, log=domain.log))

        return self._collect_settings(suggest_value)

    def build_trial_recipe(self, settings: Settings) -> Recipe:
        """Returns the base recipe with `settings` applied."""
        layers = self.layers
        for key in sorted(settings):
            layers = copy_with_setting(layers, key, settings[key])
        return build_recipe(layers)

    def build_baseline_recipe(self) -> Recipe:
        """Returns the base recipe without composer-fx's algorithms. Composer's algorithms are kept."""
        recipe = self.base_recipe
        transforms = {component.path[1] for component in recipe.get_components("algorithms") if is_transform(component)}
        algorithms = {name: entry for name, entry in recipe.algorithms.items() if name not in transforms}
        return recipe.model_copy(update={"algorithms": algorithms})

    def _collect_settings(self, get_value: Callable[[str], Any]) -> Settings:
        """Calls `get_value` for each key whose parent key is not disabled."""
        settings: Settings = {}
        for key in self.parameters:
            if not any(key.startswith(f"{parent}.") and _is_disabled(value) for parent, value in settings.items()):
                settings[key] = get_value(key)
        return settings

    def _build_grid(self) -> list[Settings]:
        axes = [
            domain.get_grid_points() if isinstance(domain, Range) else domain for domain in self.parameters.values()
        ]
        points = (dict(zip(self.parameters, values, strict=True)) for values in itertools.product(*axes))
        all_settings = (self._collect_settings(point.__getitem__) for point in points)
        return list({format_choice(settings): settings for settings in all_settings}.values())

    def _validate_parameters(self) -> None:
        """Builds a recipe for each choice and each range bound, so that a typo fails before the first trial."""
        candidates = {
            key: [domain.low, domain.high] if isinstance(domain, Range) else domain
            for key, domain in self.parameters.items()
        }
        defaults = {key: min(values, key=_is_disabled) for key, values in candidates.items()}
        for key, values in candidates.items():
            for value in values:
                try:
                    self.build_trial_recipe(self._collect_settings((defaults | {key: value}).__getitem__))
                except RecipeError as error:
                    raise RecipeError(f"sweep.parameters: {error}") from None


def _is_disabled(value: Any) -> bool:
    return value is False or value is None
