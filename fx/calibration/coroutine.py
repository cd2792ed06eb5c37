"""A function that can be suspended anywhere in its call stack, which a generator can't be."""

import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Coroutine(Generic[T]):
    """Runs `function` in a thread that only advances during `resume`, so no two coroutines run at the same time.

    Args:
        function: Receives this coroutine, on which it calls `suspend`.

    Attributes:
        request: The argument of the pending `suspend` call, or None if `function` is not suspended.
    """

    def __init__(self, function: Callable[["Coroutine[T]"], object]) -> None:
        self.request: T | None = None
        self._function = function
        self._continue_signals: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run_function, daemon=True)
        self._thread.start()

    def _run_function(self) -> None:
        try:
            self._wait_for_resume()
            self._function(self)
            self._outcomes.put(None)
        except BaseException as error:
            self._outcomes.put(error)

    def _wait_for_resume(self) -> None:
        if not self._continue_signals.get():
            raise GeneratorExit

    def suspend(self, request: T) -> None:
        """Publishes `request`, and blocks until the next `resume`. Only `function` calls this."""
        self.request = request
        self._outcomes.put(None)
        self._wait_for_resume()

    def resume(self) -> None:
        """Runs `function` until it suspends or returns, and raises any exception that it raises."""
        self.request = None
        self._continue_signals.put(True)
        if (error := self._outcomes.get()) is not None:
            raise error

    def close(self) -> None:
        """Unwinds `function` from where it is suspended."""
        self._continue_signals.put(False)
        self._thread.join()
