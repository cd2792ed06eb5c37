"""Fitting, checkpoints and copies."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from composer import Callback
from composer.loggers import InMemoryLogger

from composer_fx import fx
from composer_fx.algorithms import FuseParallelLinears, StochasticResidual
from tests.algorithms import cases
from tests.algorithms.cases import (
    ALL,
    NEUTRAL,
    SETTINGS,
    build_algorithms,
    build_dataloader,
    build_trainer,
    every_case,
    every_model,
    get_weights,
    run_trainer,
)
from tests.toys import count_flops
from tests.zoo import ZOO


def test_every_algorithm_is_in_the_suite():
    assert cases.get_algorithm_names() == SETTINGS.keys() == NEUTRAL.keys()


@pytest.mark.parametrize("name", NEUTRAL)
def test_neutral_settings_rewrite_graphs(name):
    assert fx.block_graphs(run_trainer("llama", build_algorithms(name, NEUTRAL), max_duration="1ba").state.model)


@every_model
@pytest.mark.parametrize("microbatch", [6, 4])
def test_neutral_settings_train_as_the_plain_model_does(model, microbatch):
    options = {
        "device_train_microbatch_size": microbatch,
        "eval_dataloader": build_dataloader(model, 3, 1),
        "eval_interval": "2ba",
    }
    torch.testing.assert_close(
        get_weights(run_trainer(model, build_algorithms(ALL, NEUTRAL), **options)),
        get_weights(run_trainer(model, [], **options)),
    )


@every_case
def test_a_resumed_run_ends_bit_identical(model, names, tmp_path):
    options = {
        "device_train_microbatch_size": 4,
        "eval_dataloader": build_dataloader(model, 3, 1),
        "eval_interval": "2ba",
    }
    uninterrupted = run_trainer(
        model, build_algorithms(names), save_folder=str(tmp_path), save_interval="1ba", **options
    )
    checkpoint = tmp_path / "ep0-ba1-rank0.pt"
    resumed = run_trainer(model, build_algorithms(names), load_path=str(checkpoint), **options)
    torch.testing.assert_close(get_weights(resumed), get_weights(uninterrupted), rtol=0, atol=0)
    unmatched = {name for name, count in fx.report(uninterrupted.state.model).counts.items() if not count}
    text_only = {"fuse_parallel_linears", "fuse_linear_cross_entropy", "skip_padding"}
    assert unmatched == (text_only if (model, names) == ("hf-resnet", ALL) else set())
    torch.save([algorithm.state_dict() for algorithm in uninterrupted.state.algorithms], tmp_path / "state")
    assert all(saved["format_version"] == 1 for saved in torch.load(tmp_path / "state", weights_only=True))


def test_a_checkpoint_of_format_version_1_resumes():
    fixture = Path(__file__).parent / "fixtures" / "version-1.pt"
    model = cases.build_composer_model(
        "llama", hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1
    )
    resumed = build_trainer("llama", build_algorithms(ALL), model=model, load_path=str(fixture))
    saved = dict(torch.load(fixture, weights_only=False)["state"]["algorithms"])
    sites = saved["AwareSubstitution"]["instances"][0]["state"]["calibration"]["sites"]
    (calibration,) = fx.calibrations(resumed.state.model)
    assert sites
    torch.testing.assert_close(
        {name: calibration[name].min_max for name in sites}, {name: site["reach"] for name, site in sites.items()}
    )
    resumed.fit()
    assert int(resumed.state.timestamp.batch) == 4


def test_resuming_under_other_settings_is_refused_unless_accepted(tmp_path):
    def create_algorithm_pair(second_rate, **options):
        return [
            StochasticResidual(0.1, include="layers.0", **options),
            StochasticResidual(second_rate, include="layers.1", **options),
        ]

    run_trainer("llama", create_algorithm_pair(0.2), save_folder=str(tmp_path), max_duration="1ba")
    load = {"load_path": str(tmp_path / "latest-rank0.pt")}
    build_trainer("llama", create_algorithm_pair(0.2)[::-1], **load)
    with pytest.raises(fx.TransformError, match=r"drop_rate was 0.2, now 0.3.*allow_settings_change"):
        build_trainer("llama", create_algorithm_pair(0.3), **load)
    with pytest.raises(fx.TransformError, match="listed 2 times, now 1"):
        build_trainer("llama", create_algorithm_pair(0.2)[:1], **load)
    assert (
        int(
            build_trainer("llama", create_algorithm_pair(0.3, allow_settings_change=True), **load).state.timestamp.batch
        )
        == 1
    )
    assert (
        int(build_trainer("llama", create_algorithm_pair(0.3), load_weights_only=True, **load).state.timestamp.batch)
        == 0
    )
    with pytest.raises(fx.TransformError, match="format version 2"):
        FuseParallelLinears().load_state_dict({"format_version": 2})


@every_model
@pytest.mark.parametrize(("saving", "loading"), [("", ALL), (ALL, "")])
def test_checkpoints_pass_between_plain_and_transformed_models(model, saving, loading, tmp_path):
    first = run_trainer(model, build_algorithms(saving), save_folder=str(tmp_path), max_duration="1ba")
    load = {
        "load_path": str(tmp_path / "latest-rank0.pt"),
        "load_weights_only": True,
        "load_strict_model_weights": True,
    }
    second = build_trainer(model, build_algorithms(loading), **load)
    torch.testing.assert_close(get_weights(second), get_weights(first), rtol=0, atol=0)
    second.fit()


def test_save_pretrained_loads_in_plain_transformers(tmp_path):
    model = run_trainer("llama", build_algorithms("StochasticResidual+FuseParallelLinears")).state.model.model.eval()
    model.save_pretrained(tmp_path)
    batch = ZOO["llama"].make_batch()
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(**batch).logits, model(**batch).logits
    )


@every_model
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_of_a_trained_model_stay_transformed(model, duplicate):
    original, batch = (
        run_trainer(model, build_algorithms(ALL), max_duration="2ba").state.model.eval(),
        next(iter(build_dataloader(model))),
    )
    model_copy = duplicate(original)
    expected = original(batch)
    assert not torch.equal(fx.restore(original)(batch)[0], expected[0])
    assert torch.equal(model_copy(batch)[0], expected[0])


@every_model
def test_a_composer_model_is_captured_from_its_batch(model):
    module = fx.capture(
        fx.apply_stochastic_residual(cases.build_composer_model(model)), next(iter(build_dataloader(model)))
    )
    assert fx.report(module).counts["stochastic_residual"] == ZOO[model].residuals


def test_captures_and_fails_before_the_first_forward_pass():
    result = build_trainer("hf-resnet", [FuseParallelLinears()], callbacks=[losses := cases.LossRecorder()])
    with pytest.raises(fx.NoMatchError, match="fuse_parallel_linears found no linears"):
        result.fit()
    assert not losses.values


@pytest.mark.parametrize(("warmup", "duration"), [(0.5, "4ba"), ("0.5dur", "1ep"), ("2BA", "4ba"), ("12sp", "4ba")])
def test_the_rate_warms_up_and_reaches_the_loggers(warmup, duration):
    class FlopCallback(Callback):
        def before_forward(self, state, logger):
            flop_counts.append(count_flops(state.model, state.batch).attention)

    logger, flop_counts = InMemoryLogger(), []
    run_trainer(
        "llama",
        [StochasticResidual(2 / 3, drop_warmup=warmup)],
        loggers=logger,
        callbacks=[FlopCallback()],
        max_duration=duration,
    )
    assert [value for _, value in logger.data["stochastic_residual/drop_rate"]] == pytest.approx(
        [0, 1 / 3, 2 / 3, 2 / 3]
    )
    assert [flop_count / flop_counts[0] for flop_count in flop_counts] == pytest.approx([1, 2 / 3, 1 / 3, 1 / 3])
    assert logger.data["stochastic_residual/sites"][0][1] == ZOO["llama"].residuals


@pytest.mark.parametrize("warmup", [-1, 1.5, "soon", "2dur", None, True])
def test_an_invalid_warmup_is_refused(warmup):
    with pytest.raises(ValueError, match=r"^drop_warmup "):
        StochasticResidual(drop_warmup=warmup)


def test_algorithms_are_reusable_across_trainers():
    algorithms = build_algorithms(ALL)
    torch.testing.assert_close(
        get_weights(run_trainer("llama", algorithms)),
        get_weights(run_trainer("llama", algorithms[::-1])),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({"drop_decay": "1dur"}, [1, 0.75, 0.5, 0.25]),
        ({"drop_decay": "2ba"}, [1, 0.5, 0, 0]),
        ({"drop_decay": 1, "drop_warmup": "2ba"}, [0, 0.375, 0.5, 0.25]),
    ],
)
def test_the_rate_decays(options, factors):
    logger = InMemoryLogger()
    run_trainer("llama", [StochasticResidual(0.8, **options)], loggers=logger)
    rates = [value for _, value in logger.data["stochastic_residual/drop_rate"]]
    assert rates == pytest.approx([0.8 * factor for factor in factors])


def test_after_its_decay_a_model_trains_as_the_plain_one():
    model, batch = (
        run_trainer("llama", [StochasticResidual(0.8, drop_decay="2ba")]).state.model,
        next(iter(build_dataloader("llama"))),
    )
    torch.testing.assert_close(model.train()(batch).logits, fx.restore(model)(batch).logits)


@pytest.mark.parametrize("decay", [0, "0ba", -1, "soon", True])
def test_an_invalid_decay_is_refused(decay):
    with pytest.raises(ValueError, match=r"^drop_decay "):
        StochasticResidual(drop_decay=decay)
