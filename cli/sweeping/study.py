"""The Optuna study that workers share, and its trial queue.

Each Optuna trial is enqueued with a trial index. An interrupted trial is enqueued again with the same index and
parameters, so a finished sweep has exactly one result per index.
"""

import contextlib
import itertools
import random
import socket
import time
import uuid
from pathlib import Path
from typing import Any

import filelock
import optuna
import sqlalchemy.exc
from optuna.storages import RDBStorage, RetryHeartbeatStaleTrialCallback
from optuna.trial import FrozenTrial, TrialState

from ...configs import Recipe, RecipeError
from ...configs.reading import describe_differences
from .space import SearchSpace

FORMAT_VERSION = 1
INDEX_KEY, FAILURE_REASON_KEY = "slot", "cause"  # user attributes of stored trials
HEARTBEAT_SECONDS = 30
GRACE_SECONDS = 180
CONNECT_ATTEMPTS = 4
_DRIVER_PACKAGES = {"psycopg": '"psycopg[binary]"', "psycopg2": "psycopg2-binary", "MySQLdb": "mysqlclient"}


class TrialQueue:
    """One worker's connection to the study. As a context manager, it requeues the worker's unfinished trial on exit.

    Args:
        space: The search space, whose recipe names the study and its storage.
        directory: The sweep directory, for the default database and the lock files.

    Raises:
        RecipeError: If the storage is unusable, or the study was created with a different recipe.
    """

    def __init__(self, space: SearchSpace, directory: Path) -> None:
        self.space = space
        self.storage = _connect_storage(space.options.storage, directory)
        self.study = _open_study(space, self.storage)
        self.worker_name = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
        self._lock_directory = directory / ".workers"
        self._lock_directory.mkdir(exist_ok=True)
        # The operating system releases this lock if the worker dies.
        self._liveness_lock = filelock.FileLock(self._lock_directory / self.worker_name)
        self._queue_lock = filelock.FileLock(directory / ".queue.lock")
        self._next_heartbeat_time = 0.0

    def __enter__(self) -> "TrialQueue":
        self._liveness_lock.acquire()
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            self._requeue_worker_trials(self.worker_name)
        finally:
            self._liveness_lock.release()

    def pop_trial(self) -> optuna.Trial | None:
        """Starts and returns the next trial, or returns None if every trial index is running or finished."""
        with self._queue_lock:  # SQLite has no row locks, so two workers could pop the same trial
            self._requeue_abandoned_trials()
            while self._ensure_waiting_trial():
                trial = self.study.ask()
                self._next_heartbeat_time = 0.0
                self.record_heartbeat(trial)
                trial_index = trial.user_attrs.get(INDEX_KEY)
                primary_trial = get_trials_by_index(self.study).get(trial_index)  # pyright: ignore[reportArgumentType]
                if primary_trial and primary_trial.number == trial.number:
                    self.study.sampler = self.space.create_sampler(trial.user_attrs[INDEX_KEY])
                    return trial
                # A worker on another machine enqueued the same index first, or emptied the queue.
                self.study.tell(trial, state=TrialState.FAIL)
        return None

    def record_heartbeat(self, trial: optuna.Trial) -> None:
        """Marks `trial` as running in this worker, at most once per `HEARTBEAT_SECONDS`.

        Raises:
            optuna.exceptions.UpdateFinishedTrialError: If the heartbeat expired and another worker requeued `trial`.
        """
        if time.time() >= self._next_heartbeat_time:
            self._next_heartbeat_time = time.time() + HEARTBEAT_SECONDS
            self.storage.record_heartbeat(trial._trial_id)
            trial.set_user_attr("worker", self.worker_name)

    def _ensure_waiting_trial(self) -> bool:
        """Enqueues the lowest unused trial index if the queue is empty. Returns whether a trial is waiting."""
        if self.study.get_trials(deepcopy=False, states=[TrialState.WAITING]):
            return True
        trials = get_trials_by_index(self.study)
        trial_index = next((index for index in range(self.space.trial_count + 1) if index not in trials), None)
        if trial_index is not None:
            self.study.enqueue_trial(self.space.get_fixed_params(trial_index), {INDEX_KEY: trial_index})
        return trial_index is not None

    def _requeue_abandoned_trials(self) -> None:
        """Detects a dead worker on this machine by its lock, and one on another machine by its expired heartbeat."""
        optuna.storages.fail_stale_trials(self.study)
        for path in self._lock_directory.iterdir():
            if path.name != self.worker_name and path.name.rpartition("-")[0] == socket.gethostname():
                with contextlib.suppress(filelock.Timeout), filelock.FileLock(path).acquire(blocking=False):
                    self._requeue_worker_trials(path.name)

    def _requeue_worker_trials(self, worker_name: str) -> None:
        for trial in self.study.get_trials(states=[TrialState.RUNNING]):
            if trial.user_attrs.get("worker") == worker_name:
                self.study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
                RetryHeartbeatStaleTrialCallback()(self.study, trial)
        (self._lock_directory / worker_name).unlink(missing_ok=True)


def get_trials_by_index(study: optuna.Study) -> dict[int, FrozenTrial]:
    """Returns the lowest-numbered trial of each index, ignoring interrupted ones (failed without a failure reason)."""
    trials: dict[int, FrozenTrial] = {}
    for trial in study.get_trials(deepcopy=False):
        is_interrupted = trial.state == TrialState.FAIL and FAILURE_REASON_KEY not in trial.user_attrs
        if trial.user_attrs.get(INDEX_KEY) is not None and not is_interrupted:
            trials.setdefault(trial.user_attrs[INDEX_KEY], trial)
    return dict(sorted(trials.items()))


def _open_study(space: SearchSpace, storage: RDBStorage) -> optuna.Study:
    pruners = {
        None: optuna.pruners.NopPruner(),
        "median": optuna.pruners.MedianPruner(n_startup_trials=3),
        "successive_halving": optuna.pruners.SuccessiveHalvingPruner(),
    }
    study = optuna.create_study(
        storage=storage,
        study_name=space.base_recipe.name,
        directions=["maximize" if name == "accuracy" else "minimize" for name in space.options.objectives],
        pruner=pruners[space.options.pruner],
        load_if_exists=True,
    )
    recipe_values = _dump_result_affecting_values(space.base_recipe)
    if "composer_fx" not in study.user_attrs:
        with contextlib.suppress(optuna.exceptions.StorageInternalError):  # another worker set it concurrently
            study.set_user_attr("composer_fx", {"format_version": FORMAT_VERSION, "recipe": recipe_values})
    metadata = study.user_attrs["composer_fx"]
    if metadata["format_version"] > FORMAT_VERSION:
        raise RecipeError("this sweep was started by a newer release of composer-fx; upgrade to resume it")
    # Validation fills in the defaults of keys that were added after the study was created.
    stored_values = _dump_result_affecting_values(Recipe.model_validate(metadata["recipe"]))
    if changes := describe_differences(stored_values, recipe_values).values():
        raise RecipeError(
            f"the sweep {study.study_name!r} was started with another recipe:\n  " + "\n  ".join(changes) + "\n"
            "Start a new sweep by adding name=NEW_NAME."
        )
    return study


def _dump_result_affecting_values(recipe: Recipe) -> dict[str, Any]:
    """Returns the recipe values that must be equal for trials to be comparable."""
    sections = dict.fromkeys(("output_dir", "loggers", "callbacks"), True)
    return recipe.model_dump(mode="json", exclude={**sections, "data": {"num_workers"}, "sweep": {"trials", "storage"}})


def _connect_storage(address: str | None, directory: Path) -> RDBStorage:
    try:
        url = sqlalchemy.make_url(address or sqlalchemy.URL.create("sqlite", database=str(directory / "study.db")))
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise RecipeError("sweep.storage: should be a URL such as postgresql://user@host/database") from None
    for attempt in itertools.count(1):
        try:
            return RDBStorage(
                url.render_as_string(hide_password=False),
                engine_kwargs={"pool_pre_ping": True},  # the server may close an idle connection
                heartbeat_interval=HEARTBEAT_SECONDS,
                grace_period=GRACE_SECONDS,
                heartbeat_stale_trial_callback=RetryHeartbeatStaleTrialCallback(),
            )
        except ImportError as error:
            module = getattr(error.__cause__, "name", None) or error.name or ""
            package = _DRIVER_PACKAGES.get(module, module)
            raise RecipeError(f"sweep.storage: the driver is missing. Install it with: pip install {package}") from None
        except (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
            if attempt == CONNECT_ATTEMPTS:
                raise RecipeError(f"sweep.storage: can't use {url}: {getattr(error, 'orig', error)}") from None
            time.sleep(random.SystemRandom().uniform(0.2, 0.8))  # workers that start together race to create tables
    raise AssertionError("unreachable")
