"""Counts the calls of an engine's own endpoints, for the queue's bound, for stats and metrics."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .state import EngineState


class CallCounter:
    def __init__(self, state: EngineState) -> None:
        self.active = 0
        # Each is told an endpoint's name, and the seconds that its call took.
        self.observers: list[Callable[[str, float], None]] = []
        self._state = state
        self._completed = 0

    @contextmanager
    def counting(self, method: str) -> Iterator[None]:
        started = time.monotonic()
        self.active += 1
        self._report()
        try:
            yield
        finally:
            self.active -= 1
            self._completed += 1
            self._report()
            for observer in self.observers:
                observer(method, time.monotonic() - started)

    def _report(self) -> None:
        self._state.report(numActiveCalls=self.active, numCompletedCalls=self._completed)
