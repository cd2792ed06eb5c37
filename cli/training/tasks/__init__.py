"""One class per value of a recipe's `task`. Each holds the task's data handling, model head, loss and metrics."""

from ....configs import Recipe
from .base import PredictionOptions, Task
from .causal_lm import CausalLMTask
from .image_classification import ImageClassificationTask
from .seq2seq import Seq2SeqTask
from .text_classification import TextClassificationTask

__all__ = ["TASKS", "PredictionOptions", "Task", "create_task"]

TASKS: dict[str, type[Task]] = {
    "causal_lm": CausalLMTask,
    "seq2seq": Seq2SeqTask,
    "text_classification": TextClassificationTask,
    "image_classification": ImageClassificationTask,
}


def create_task(recipe: Recipe) -> Task:
    """Returns the task of `recipe`. Nothing is loaded yet."""
    return TASKS[recipe.task](recipe)
