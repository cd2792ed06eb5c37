"""A per-thread stack of the values that are currently in effect."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar, overload

T = TypeVar("T")


class ActivityContextMaxDepthException(Exception):
    """A value was entered while `max_depth` others were active."""


class ActivityContextDuplicateException(Exception):
    """A value was entered while an equal one was active, under `no_duplicates`."""


class _Entered(threading.local):
    def __init__(self) -> None:
        self.values: list[Any] = []


class ActivityContext(Generic[T]):
    """Tracks nested `with context(value):` blocks. Each thread sees only its own.

    The context reads as a sequence from the outermost value to the innermost, and its last item is the active one.
    `reversed` turns the sequence round, so that the outermost value stays active.
    """

    def __init__(self, max_depth: int | None = None, no_duplicates: bool = False, reversed: bool = False) -> None:
        self.max_depth = max_depth
        self.no_duplicates = no_duplicates
        self.reversed = reversed
        self._entered = _Entered()

    @contextmanager
    def __call__(self, value: T) -> Iterator[T]:
        """Makes `value` active inside a `with` statement."""
        values = self._entered.values
        if self.no_duplicates and value in values:
            raise ActivityContextDuplicateException(f"{value!r} is already active")
        if self.max_depth is not None and len(values) >= self.max_depth:
            raise ActivityContextMaxDepthException(f"entering {value!r} would nest deeper than {self.max_depth}")
        values.append(value)
        try:
            yield value
        finally:
            values.pop()

    def is_active(self) -> bool:
        """Returns whether this thread has entered a value."""
        return bool(self._entered.values)

    def get_active(self) -> T | None:
        """Returns the innermost value (the outermost if `reversed`), or None if there is none."""
        values = self._entered.values
        return values[0 if self.reversed else -1] if values else None

    def __len__(self) -> int:
        return len(self._entered.values)

    def __iter__(self) -> Iterator[T]:
        return iter(self[:])

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        return self._entered.values[:: -1 if self.reversed else 1][index]

    def __reduce__(self) -> tuple[type, tuple[int | None, bool, bool]]:
        # A copy has the same settings, but no block has entered it.
        return type(self), (self.max_depth, self.no_duplicates, self.reversed)
