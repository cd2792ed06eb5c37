"""Runs recipes: builds the data, the model and the Trainer, and rebuilds a trained model afterwards."""

from .composer_models import compute_logits, get_labels, get_module_inputs, unwrap_module
from .data import IGNORE_INDEX, build_dataloaders
from .float_weights import get_quantization_options, load_float_weights
from .meta_model import build_meta_model
from .models import DTYPE_KEYWORD
from .progress import ProgressCallback, format_metrics, get_eval_metrics
from .runs import RunResult, fit_and_evaluate, train
from .sources import read_texts
from .splits import list_images
from .tasks import PredictionOptions, create_task
from .trained import TrainedModel, load_trained
from .trainer_builder import TrainerBuilder, check_model_and_data, suppress_library_output

__all__ = [
    "DTYPE_KEYWORD",
    "IGNORE_INDEX",
    "PredictionOptions",
    "ProgressCallback",
    "RunResult",
    "TrainedModel",
    "TrainerBuilder",
    "build_dataloaders",
    "build_meta_model",
    "check_model_and_data",
    "compute_logits",
    "create_task",
    "fit_and_evaluate",
    "format_metrics",
    "get_eval_metrics",
    "get_labels",
    "get_module_inputs",
    "get_quantization_options",
    "list_images",
    "load_float_weights",
    "load_trained",
    "read_texts",
    "suppress_library_output",
    "train",
    "unwrap_module",
]
