"""The public pass interface, through examples/custom_pass.py."""

import copy
import inspect
import logging
import pickle
from pathlib import Path

import pytest
import torch
from composer import Trainer
from composer.models import ComposerClassifier
from torch import nn
from torch.utils.data import DataLoader

from composer_fx import algorithms, fx
from composer_fx.configs import load_algorithms
from composer_fx.configs.components import import_target
from composer_fx.fx.passes.fusion import FusionPass
from composer_fx.fx.passes.ordering import sort_passes
from composer_fx.fx.passes.quantization import FakeQuantizePass
from composer_fx.fx.passes.replace import ReplaceOpPass
from composer_fx.fx.passes.stochastic_depth import StochasticDepthPass

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "custom_pass.py"
ClipPass, ClipActivations, clip_activations = (
    import_target(f"{EXAMPLE_PATH}:{name}", name) for name in ("ClipPass", "ClipActivations", "clip_activations")
)
LIMIT = 0.25


def build_model(activation=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), activation or nn.ReLU(), nn.Linear(16, 3))


def create_batches():
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(4, 8, generator=generator), torch.arange(4) % 3) for _ in range(4)]


def train_with_composer(algorithm_list, **options):
    model = build_model()
    trainer = Trainer(
        model=ComposerClassifier(model, 3),
        train_dataloader=DataLoader(create_batches(), collate_fn=lambda batches: batches[0]),
        optimizers=torch.optim.SGD(model.parameters(), 0.1),
        device_train_microbatch_size=4,
        max_duration="4ba",
        algorithms=algorithm_list,
        device="cpu",
        progress_bar=False,
        **options,
    )
    trainer.fit()
    trainer.close()
    return model.state_dict()


def train_reference(start_step):
    model = build_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, (x, labels) in enumerate(create_batches()):
        model[1] = nn.Hardtanh(0, LIMIT) if step >= start_step else nn.ReLU()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("prepare", [copy.copy, torch.fx.symbolic_trace])
def test_function_matches_edited_model(prepare):
    model, x = clip_activations(prepare(build_model()), limit=LIMIT), torch.randn(5, 8)
    expected = build_model(nn.Hardtanh(0, LIMIT))(x)
    torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), expected)
    assert fx.report(model).counts == {"clip_activations": 1}
    torch.testing.assert_close(fx.restore(model)(x), build_model()(x))
    assert len(EXAMPLE_PATH.read_text().splitlines()) < 60


def test_trainer_recipe_and_resume_match_reference(tmp_path):
    recipe_path = tmp_path / "recipe.yaml"
    recipe_path.write_text(
        f"algorithms: {{clip: {{_target_: '{EXAMPLE_PATH}:ClipActivations', limit: {LIMIT}, start: 2ba}}}}"
    )
    expected, load_path = train_reference(2), str(tmp_path / "1.pt")
    save_options = {"save_folder": str(tmp_path), "save_interval": "1ba", "save_filename": "{batch}.pt"}
    torch.testing.assert_close(train_with_composer([ClipActivations(LIMIT, "2ba")], **save_options), expected)
    torch.testing.assert_close(train_with_composer(load_algorithms(recipe_path), load_path=load_path), expected)
    with pytest.raises(fx.TransformError, match=r"limit was 0\.25, now 1"):
        train_with_composer([ClipActivations(1, "2ba")], load_path=load_path)
    with pytest.raises(fx.TransformError, match="trained with ClipActivations"):
        train_with_composer([], load_path=load_path)


@pytest.mark.parametrize("start", ["2ba", 0.5])
def test_plain_loop_matches_composer(start):
    options = {"weights": "int4", "activations": {"format": "int8", "observer": "minmax"}, "start": start}
    options["distill"] = build_model(nn.Tanh())
    model, saved_state = build_model(), None
    for step, (x, labels) in enumerate(create_batches()):  # resumes into a new model at every step
        weights, model = model.state_dict(), build_model()
        model.load_state_dict(weights)
        driver = fx.TrainingDriver(model, [FakeQuantizePass(**options), ClipPass(limit=LIMIT, start="1ba")])
        if saved_state:
            driver.load_state_dict(saved_state)
        progress = fx.TrainingProgress(step, fraction=step / 4)
        driver.start_training(progress)
        driver.start_step(progress)
        driver.start_microbatch((x, labels))
        logits = model(x)
        driver.adjust_loss(nn.functional.cross_entropy(logits, labels), (x, labels), logits).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        assert ("aware_substitution/distillation" in driver.end_step()) == (step >= 2)
        saved_state = driver.state_dict()
    expected = train_with_composer([ClipActivations(LIMIT, "1ba"), algorithms.AwareSubstitution(**options)])
    torch.testing.assert_close(model.state_dict(), expected)
    with pytest.raises(fx.TransformError, match="trained with aware_substitution"):
        fx.TrainingDriver(build_model(), [ClipPass(limit=LIMIT, start="1ba")]).load_state_dict(saved_state)


def test_schedule_without_driver_is_rejected():
    with pytest.raises(ValueError, match="start needs a training loop"):
        clip_activations(build_model(), start="2ba")
    with pytest.raises(TypeError, match=r"apply_aware_substitution.*'start'"):
        fx.apply_aware_substitution(build_model(), "int8", start=0.5)
    with pytest.raises(ValueError, match="token_count"):
        fx.TrainingProgress(step=1).has_reached("5tok")


@pytest.mark.parametrize("time", ["3e4tok", "2EP", " 100ba ", "0.5dur", "1dur", "7sp", "2iter", "1_000ba"])
def test_times_are_stored_as_composer_formats_them(time):
    from composer import Time

    assert ClipActivations(start=time).start == str(Time.from_timestring(time.strip().lower()))


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (fx.apply_stochastic_residual, "gm drop_rate stochastic_method drop_distribution"),
        (fx.apply_aware_substitution, "gm weights activations rules"),
        (fx.replace_op, "gm src_ops tgt_op"),
        (algorithms.StochasticResidual, "drop_rate stochastic_method drop_distribution drop_warmup"),
        (algorithms.AwareSubstitution, "weights activations rules"),
        (algorithms.FuseParallelLinears, ""),
    ],
)
def test_positional_parameters(function, names):
    parameters = inspect.signature(function).parameters.values()
    assert [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD] == names.split()


def test_order_follows_constraints_for_any_listing():
    class LastPass(fx.GraphPass):
        name, run_after = "a_last", ("fuse_parallel_linears",)

    passes = [StochasticDepthPass(), ClipPass(), ReplaceOpPass(src_ops="relu", tgt_op="tanh")]
    passes += [FakeQuantizePass(), FusionPass(), LastPass()]
    assert sort_passes(passes) == sort_passes(passes[::-1]) == passes
    LastPass.run_before = ("clip_activations",)
    with pytest.raises(fx.TransformError, match=r"cycle.*a_last"):
        sort_passes(passes)


def test_graphs_are_logged_and_linted(caplog):
    class InvalidPass(fx.GraphPass):
        name = "invalid"

        def run(self, context):
            context.graph.output_node().prepend(next(iter(context.graph.nodes)))

    with caplog.at_level(logging.DEBUG, "composer_fx.fx.passes"):
        clip_activations(build_model())(torch.randn(2, 8))
        assert "torch.clamp" in caplog.text.partition("after clip_activations.run")[2]
        with pytest.raises(fx.TransformError, match=r"after invalid\.run"):
            fx.apply_pass(build_model(), InvalidPass())(torch.randn(2, 8))
