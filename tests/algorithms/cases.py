"""The algorithms, models and Trainers that the suite is run over."""

import inspect

import pytest
import torch
from composer import Callback, Trainer
from composer.models import ComposerClassifier, HuggingFaceModel
from torch.utils.data import DataLoader

from composer_fx import algorithms
from tests.zoo import LABELS, ZOO

# An algorithm that is missing here fails `test_every_algorithm_is_in_the_suite`.
SETTINGS = {
    "StochasticResidual": {"drop_rate": 0.4, "drop_distribution": "linear", "drop_warmup": "2ba"},
    "FuseParallelLinears": {},
    "SkipPadding": {},
    "FuseLinearCrossEntropy": {"chunk_size": 16},
    "AwareSubstitution": {"weights": "int4", "activations": {"format": "int8", "observer": "minmax"}},
    "ReplaceOp": {
        "src_ops": ["torch.nn.SiLU", "torch.nn.functional.silu", "torch.nn.ReLU"],
        "tgt_op": "torch.nn.functional.softplus",
    },
}
# Each of these rewrites the graphs, but changes no result beyond rounding.
NEUTRAL = {
    "StochasticResidual": {"drop_rate": 1e-12},
    "FuseParallelLinears": {},
    "SkipPadding": {},
    "FuseLinearCrossEntropy": {"chunk_size": 16},
    "AwareSubstitution": {"weights": "fp32", "activations": "fp32"},
    "ReplaceOp": {"src_ops": "operator.add", "tgt_op": "torch.add"},
}
ALL = "+".join(SETTINGS)
TEXT_ONLY = ("FuseParallelLinears", "SkipPadding", "FuseLinearCrossEntropy")  # they match nothing in a ResNet
MODELS = ("llama", "hf-resnet")
CASES = [
    (model, names) for model in MODELS for names in (*SETTINGS, ALL) if model != "hf-resnet" or names not in TEXT_ONLY
]
every_case = pytest.mark.parametrize(("model", "names"), CASES)
every_model = pytest.mark.parametrize("model", MODELS)


def get_algorithm_names():
    classes = inspect.getmembers(algorithms, inspect.isclass)
    return {name for name, cls in classes if issubclass(cls, algorithms.TransformAlgorithm)} - {"TransformAlgorithm"}


def build_algorithms(names, settings=SETTINGS, **options):
    return [
        getattr(algorithms, name)(**settings[name], allow_no_match=name in TEXT_ONLY, **options)
        for name in filter(None, names.split("+"))
    ]


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images).logits


def build_composer_model(name, **overrides):
    architecture = ZOO[name]
    model = architecture.build_model(**overrides)
    if architecture.task == "image":
        return ComposerClassifier(Logits(model), LABELS)
    return HuggingFaceModel(model, use_logits=True)


def build_dataloader(name, size=6, steps=4, seed=0, length=10):
    architecture = ZOO[name]
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        batches = [architecture.make_batch(size, length) for _ in range(steps)]
    if architecture.task == "image":
        batches = [(batch["pixel_values"], batch["labels"]) for batch in batches]
    return DataLoader(batches, batch_size=1, collate_fn=lambda one: one[0])


class LossRecorder(Callback):
    def __init__(self):
        self.values = []

    def after_loss(self, state, logger):
        self.values.append(float(state.loss.detach()))


def build_trainer(name, algorithm_list, model=None, optimizer=None, **options):
    model = model or build_composer_model(name)
    defaults = {
        "train_dataloader": build_dataloader(name),
        "max_duration": "4ba",
        "device_train_microbatch_size": 6,
        "seed": 3,
    }
    return Trainer(
        model=model,
        algorithms=algorithm_list,
        optimizers=(optimizer or (lambda parameters: torch.optim.SGD(parameters, lr=0.02, momentum=0.9)))(
            list(model.parameters())
        ),
        **{"device": "cpu", "progress_bar": False, **defaults, **options},
    )


def run_trainer(*args, **kwargs):
    result = build_trainer(*args, **kwargs)
    result.fit()
    result.close()
    return result


def get_weights(result):
    model = result._original_model
    return {name.replace("._checkpoint_wrapped_module", ""): tensor for name, tensor in model.state_dict().items()}
