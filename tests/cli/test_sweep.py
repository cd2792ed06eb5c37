import contextlib
import csv
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import optuna
import pytest
import yaml
from PIL import Image

from composer_fx.cli.sweeping import study as study_module
from composer_fx.cli.sweeping import worker
from composer_fx.cli.sweeping.results import _escape_formula
from composer_fx.cli.sweeping.study import get_trials_by_index

from .conftest import FAULT_INJECTION, TINY_LM, get_free_port, start_command

SWEEP_DIRECTORY = Path("runs/quickstart-trials")


def make_sweep_arguments(parameters, **options):
    section = yaml.safe_dump({"parameters": parameters, **options}, default_flow_style=True)
    return ["sweep", *TINY_LM, f"sweep={section}"]


def read_results(directory=SWEEP_DIRECTORY):
    with (directory / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def load_study(directory=SWEEP_DIRECTORY):
    return optuna.load_study(study_name=None, storage=f"sqlite:///{(directory / 'study.db').resolve()}")


@pytest.fixture
def mock_training(monkeypatch):
    """Replaces training with a function that is minimal at lr=0.3. Returns the recipes that were run."""
    recipes = []

    def run_trial(recipe, log_path, on_evaluation, on_poll):
        recipes.append(recipe)
        loss = abs(recipe.optimizer["lr"] - 0.3)
        for step in (1, 2):
            on_evaluation(step, {"loss": loss + 1 / step, "time": 0.1})
        return {"loss": loss, "time": 1.0}

    monkeypatch.setattr(worker, "run_trial", run_trial)
    return recipes


def test_shipped_sweep_writes_table_csv_plot_and_reproducible_best_recipe(cli, train):
    output = cli("sweep", "sweep", *TINY_LM[1:], "sweep.parameters.algorithms.StochasticResidual.drop_rate=[0.2]")
    directory = Path("runs/sweep-trials")
    rows = read_results(directory)
    assert [(row["trial"], row["state"]) for row in rows] == [(name, "done") for name in ["baseline", *"1234"]]
    assert [row["algorithms.stochastic_residual.drop_rate"] for row in rows] == ["", "", "0.2", "", "0.2"]
    assert all(f"{float(row['loss']):.4f}" in output for row in rows) and "Pareto" in output
    assert Image.open(directory / "results.png").width > 500

    def train_and_get_loss(*arguments):
        return json.loads((train(*arguments) / "metrics.json").read_text())["after"]["loss"]

    # A standalone run gives the same loss, so the trial inherited no state from previous trials.
    assert train_and_get_loss(directory / "best.yaml") == pytest.approx(
        min(float(row["loss"]) for row in rows[1:]), rel=1e-6
    )
    assert train_and_get_loss(directory / "trial-4/recipe.yaml") == pytest.approx(float(rows[4]["loss"]), rel=1e-6)
    assert train_and_get_loss("sweep", *TINY_LM[1:], "algorithms={}") == pytest.approx(float(rows[0]["loss"]), rel=1e-6)


@pytest.mark.parametrize("worker_count", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_failed_trials_record_their_reason_and_the_sweep_continues(cli, worker_count):
    arguments = make_sweep_arguments({"callbacks.fault.kind": ["raise", "diverge", "kill", "none"]})
    arguments += ["algorithms={}", f"data.num_workers={worker_count}", FAULT_INJECTION, "callbacks.fault.kind=none"]
    cli(*arguments)
    rows = read_results()
    assert [row["state"] for row in rows] == ["done", "failed", "failed", "failed", "done"]
    for row, cause in zip(rows[1:], ["KeyError: '=1+1'", "diverged", "SIGKILL"], strict=False):
        assert cause in row["cause"]
    assert "Traceback" in (SWEEP_DIRECTORY / "trial-1/log.txt").read_text()
    assert "Trial " not in cli(*arguments)


def test_killed_sweep_resumes_without_repeating_or_losing_trials(cli):
    arguments = make_sweep_arguments({"callbacks.fault.kind": ["none", "kill_worker"], "callbacks.fault.step": [1, 2]})
    arguments += ["algorithms={}", FAULT_INJECTION, "callbacks.fault={kind: none, marker_path: killed}"]
    process = start_command(*arguments)
    process.join(120)
    assert process.exitcode == -signal.SIGKILL
    finished = [trial for trial in load_study().trials if trial.state.is_finished()]
    assert len(finished) == 3

    output = cli(*arguments)
    assert [line[:7] for line in output.splitlines() if line.startswith(("Trial", "Baseline"))] == [
        "Trial 3",
        "Trial 4",
    ]
    assert load_study().trials[:3] == finished
    assert [row["state"] for row in read_results()] == ["done"] * 5


@pytest.mark.parametrize("search", ["random", "tpe"])
def test_extended_search_samples_new_values(cli, mock_training, search):
    arguments = make_sweep_arguments({"optimizer.lr": {"low": 0.01, "high": 1}}, search=search)
    cli(*arguments, "sweep.trials=3", "algorithms={}")
    cli(*arguments, "sweep.trials=24", "algorithms={}")
    rates = [recipe.optimizer["lr"] for recipe in mock_training[1:]]
    assert len(set(rates)) == len(rates) == 24
    best = yaml.safe_load((SWEEP_DIRECTORY / "best.yaml").read_text())["optimizer"]["lr"]
    assert best == min(rates, key=lambda rate: abs(rate - 0.3))
    if search == "tpe":
        assert sum(abs(rate - 0.3) for rate in rates[-10:]) < sum(abs(rate - 0.3) for rate in rates[:10])


def test_grid_covers_ranges_lists_and_interpolations(cli, mock_training):
    parameters = {"variables.lr": {"low": 0.1, "high": 0.3, "step": 0.1}, "optimizer.betas": [[0.9, 0.99], [0.8, 0.9]]}
    cli(*make_sweep_arguments(parameters), "variables.lr=0.5", "optimizer.lr=${variables.lr}", "algorithms.ema={}")
    baseline, *trials = mock_training
    assert (baseline.optimizer["lr"], list(baseline.algorithms)) == (0.5, ["ema"])
    expected = [(betas, lr) for betas in ([0.9, 0.99], [0.8, 0.9]) for lr in (0.1, 0.2, 0.3)]
    assert [(recipe.optimizer["betas"], recipe.optimizer["lr"]) for recipe in trials] == expected


def test_pruner_stops_trial_at_intermediate_evaluation(cli):
    arguments = make_sweep_arguments({"optimizer.lr": [0.01, 0.011, 0]}, pruner="median")
    cli(*arguments, "algorithms={}", "trainer.eval_interval=2ba")
    assert [row["state"] for row in read_results()] == ["done", "done", "done", "pruned"]
    assert "step 4" not in (SWEEP_DIRECTORY / "trial-3/log.txt").read_text()


def test_resume_with_changed_recipe_raises(cli, mock_training):
    arguments = make_sweep_arguments({"optimizer.lr": [0.1]})
    cli(*arguments)
    assert "data.batch_size was 4, and is now 2" in cli(*arguments, "data.batch_size=2", fails=True)
    assert "Trial 1 of 1" in cli(*arguments, "data.batch_size=2", "name=other")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "quickstart"], "sweep: the recipe has no such section"),
        (make_sweep_arguments({"optimizer.lrr": [0.1]}), "optimizer.lrr: unknown key. Did you mean 'lr'?"),
        (make_sweep_arguments({"algorithms.stochastic_residual.drop_rate": [0.1, 2]}), "stochastic_residual.drop_rate"),
        (
            make_sweep_arguments({"seed": [1]}, objectives=["loss", "time"], pruner="median"),
            "can't be combined with the objective time",
        ),
        (make_sweep_arguments({"seed": {"low": 0, "high": 10**9}}), "over the limit of 10,000 trials"),
        (make_sweep_arguments({"seed": [1]}, storage="study.db"), "sweep.storage: should be a URL"),
        ([*make_sweep_arguments({"seed": [1]}), "data.path=missing.txt"], "missing.txt doesn't exist"),
    ],
)
def test_invalid_sweep_raises_before_first_trial(cli, mock_training, arguments, message):
    assert message in cli(*arguments, fails=True)
    assert not mock_training


def test_tpe_samples_parameters_jointly_despite_the_baseline(cli, mock_training, monkeypatch):
    joint_keys = []
    sample_relative = optuna.samplers.TPESampler.sample_relative

    def record_joint_keys(*args):
        params = sample_relative(*args)
        joint_keys.append(set(params))
        return params

    monkeypatch.setattr(optuna.samplers.TPESampler, "sample_relative", record_joint_keys)
    parameters = {"optimizer.lr": {"low": 0.01, "high": 1}, "optimizer.eps": {"low": 0.01, "high": 1}}
    cli(*make_sweep_arguments(parameters, search="tpe", trials=11), "algorithms={}")
    assert joint_keys[-1] == set(parameters)


def test_accuracy_tie_goes_to_lower_loss_and_nan_fails_once(cli, monkeypatch):
    metrics = iter([(0.5, 0.1), (0.9, 0.7), (0.9, 0.6), (0.8, 0.2), (float("nan"), 0.1)])
    monkeypatch.setattr(
        worker, "run_trial", lambda *_: dict(zip(("accuracy", "loss"), next(metrics), strict=True), time=1.0)
    )
    arguments = make_sweep_arguments({"seed": [1, 2, 3, 4]}, objectives="accuracy")
    assert "Best: trial 2," in cli(*arguments, "task=text_classification", "data.path=table.csv")
    assert read_results()[4]["cause"] == "the validation accuracy is NaN"


@pytest.mark.parametrize("next_write", ["heartbeat", "report", "result"])
def test_worker_with_expired_heartbeat_retries_the_same_settings(cli, monkeypatch, next_write):
    learning_rates = []

    def run_trial(recipe, log_path, on_evaluation, on_poll):
        learning_rates.append(recipe.optimizer["lr"])
        if len(learning_rates) == 2:
            with contextlib.closing(sqlite3.connect(SWEEP_DIRECTORY / "study.db")) as database, database:
                database.execute("UPDATE trial_heartbeats SET heartbeat = datetime('now', '-1 hour')")
            storage = study_module._connect_storage(None, SWEEP_DIRECTORY.resolve())
            optuna.storages.fail_stale_trials(optuna.load_study(study_name=None, storage=storage))
            if next_write != "result":
                on_poll() if next_write == "heartbeat" else on_evaluation(1, {"loss": 1.0})
                pytest.fail("the requeued trial kept running")
        return {"loss": 1.0, "time": 1.0}

    monkeypatch.setattr(worker, "run_trial", run_trial)
    monkeypatch.setattr(study_module, "HEARTBEAT_SECONDS", 1e-9)
    parameters = {"optimizer.lr": {"low": 0.01, "high": 1}}
    assert "heartbeat expired" in cli(*make_sweep_arguments(parameters, search="tpe", trials=2, pruner="median"))
    assert len(learning_rates) == 4 and learning_rates[1] == learning_rates[2] != learning_rates[3]
    assert [row["state"] for row in read_results()] == ["done"] * 3


def test_study_of_the_first_release_resumes(cli, mock_training):
    # Trial 1 completed, trial 2 failed, trial 3 was interrupted and trial 4 never started.
    fixture, directory = Path(__file__).parents[1] / "fixtures/3eda4ae/sweep", Path("runs/stored-trials")
    directory.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(directory / "study.db")) as database:
        database.executescript((fixture / "study.sql").read_text())
    cli("sweep", fixture / "recipe.yaml")
    assert [recipe.optimizer["lr"] for recipe in mock_training] == [0.3, 0.4]
    rows = read_results(directory)
    assert [row["state"] for row in rows] == ["done", "done", "failed", "done", "done"]
    assert (float(rows[1]["loss"]), rows[2]["cause"]) == (pytest.approx(0.2), "training diverged")


def test_csv_cells_are_not_formulas():
    assert list(map(_escape_formula, ["=1+1", "@x", "-0.5", "int4"])) == ["'=1+1", "'@x", "-0.5", "int4"]


@pytest.fixture
def postgres_url():
    """The URL of a new PostgreSQL server on loopback."""
    debian = os.pathsep.join(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
    initdb = shutil.which("initdb") or shutil.which("initdb", path=debian)
    if not initdb:
        pytest.skip("needs PostgreSQL's server: apt-get install postgresql")
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    port = get_free_port()
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_program(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", f"{directory}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=directory, timeout=120)

        run_program("initdb", "--auth=trust", "--username=sweeps", "--no-sync")
        run_program("pg_ctl", "start", "--wait", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {directory} -F")
        try:
            yield f"postgresql+psycopg://sweeps@127.0.0.1:{port}/postgres"
        finally:
            run_program("pg_ctl", "stop", "--mode=immediate")


def test_two_workers_share_one_study_in_postgresql(postgres_url):
    arguments = make_sweep_arguments({"seed": {"low": 1, "high": 8}}, storage=postgres_url)
    workers = [start_command(*arguments, "algorithms={}", f"output_dir=machine{number}") for number in (1, 2)]
    for process in workers:
        process.join(200)
    assert [process.exitcode for process in workers] == [0, 0]

    study = optuna.load_study(study_name="quickstart", storage=postgres_url)
    completed = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    assert (
        sorted(trial.params.get("seed", 0) for trial in completed) == list(get_trials_by_index(study)) == list(range(9))
    )
    assert len({trial.user_attrs["worker"] for trial in completed}) == 2
    tables = [read_results(Path(f"machine{number}/quickstart-trials")) for number in (1, 2)]
    assert ["done"] * 9 in [[row["state"] for row in table] for table in tables]
