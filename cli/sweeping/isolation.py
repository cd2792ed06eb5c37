"""Runs each trial in a subprocess, so that it inherits no state and a crash fails only that trial."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from composer import Logger, State
from tqdm import tqdm

from ...configs import Recipe
from .. import is_user_error
from ..training import ProgressCallback, TrainerBuilder, fit_and_evaluate, suppress_library_output

Metrics = dict[str, float]
EXIT_TIMEOUT_SECONDS = 30  # for loggers to flush after the result is sent


class TrialFailedError(Exception):
    """A trial raised, diverged or was killed. The message is the failure reason."""


def get_process_context() -> Any:
    """Returns a forkserver context with the libraries preloaded, or a spawn context where CUDA or Metal forbids it."""
    if sys.platform != "linux" or torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.preload"])
    return context


def run_trial(
    recipe: Recipe, log_path: Path, on_evaluation: Callable[[int, Metrics], None], on_poll: Callable[[], None]
) -> Metrics:
    """Trains `recipe` in a subprocess. An exception from either callback kills the subprocess and propagates.

    Args:
        recipe: The recipe to train.
        log_path: The file that receives the subprocess's stdout and stderr.
        on_evaluation: Called with the step and the metrics of each intermediate evaluation.
        on_poll: Called at least once per second.

    Returns:
        The final validation metrics, and the training time in seconds as `time`.

    Raises:
        TrialFailedError: If the subprocess raised or exited without a result.
    """
    context = get_process_context()
    connection, child_connection = context.Pipe()
    process = context.Process(target=_train_in_subprocess, args=(recipe, log_path, child_connection))
    process.start()
    child_connection.close()
    try:
        while True:
            on_poll()
            # Data loader workers keep the pipe open after a crash, so the process is checked too.
            if not connection.poll(1) and process.is_alive():
                continue
            try:
                if not connection.poll():
                    raise EOFError
                message_type, payload = connection.recv()
            except (EOFError, ConnectionError):
                process.join()
                raise TrialFailedError(_format_exit_code(process.exitcode or 0)) from None
            if message_type == "evaluation":
                on_evaluation(*payload)
                connection.send("continue")
                continue
            process.join(EXIT_TIMEOUT_SECONDS)
            if message_type == "failed":
                raise TrialFailedError(payload)
            return payload
    finally:
        process.kill()
        process.join()
        connection.close()


def _format_exit_code(exit_code: int) -> str:
    if exit_code >= 0:
        return f"the process exited with code {exit_code}"
    name = signal.Signals(-exit_code).name
    return f"the process was killed by {name}" + (", possibly out of memory" if name == "SIGKILL" else "")


class _EvaluationReporter(ProgressCallback):
    """Sends each intermediate evaluation to the worker, and waits for its pruning decision."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(show_bar=False)
        self.connection = connection

    def eval_end(self, state: State, logger: Logger) -> None:
        super().eval_end(state, logger)
        step, elapsed = state.timestamp.batch.value, state.get_elapsed_duration()
        if elapsed is not None and elapsed.value < 1:
            self.connection.send(("evaluation", (step, self.evaluations[step] | _get_time_metric(state))))
            self.connection.recv()


def _get_time_metric(state: State) -> Metrics:
    return {"time": state.timestamp.total_wct.total_seconds()}


def _train_in_subprocess(recipe: Recipe, log_path: Path, connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the worker handles Ctrl-C, which is not a trial failure
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    multiprocessing.set_start_method(None, force=True)  # data loaders use the same start method as in `train`
    tqdm.set_lock(threading.RLock())  # the default lock is a system semaphore, which a killed trial would leak
    with log_path.open("wb") as log_file:
        os.dup2(log_file.fileno(), 1)
        os.dup2(log_file.fileno(), 2)
    message: tuple[str, Any]
    try:
        with suppress_library_output():
            reporter = _EvaluationReporter(connection)
            trainer = TrainerBuilder(recipe).build_trainer(f"{recipe.name}-{log_path.parent.name}", [reporter])
            message = "finished", fit_and_evaluate(trainer, reporter) | _get_time_metric(trainer.state)
            trainer.close()
    except Exception as error:
        traceback.print_exc()
        message = "failed", str(error) if is_user_error(error) else f"{type(error).__name__}: {error}"
    connection.send(message)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
