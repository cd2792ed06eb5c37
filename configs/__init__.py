"""Recipes: YAML files that describe a training run. Importing this package loads neither torch nor Composer."""

from .errors import RecipeError
from .loader import load_algorithms, load_recipe
from .schema import Recipe

__all__ = ["Recipe", "RecipeError", "load_algorithms", "load_recipe"]
