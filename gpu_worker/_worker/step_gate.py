"""Lets the steps go on during long work in Python.

A step gives up the GIL at each of its thousand tensor operations, and while another thread runs
Python it waits up to 5 ms to get it back. So work that is beside the steps still stops them for as
long as it lasts. Such work is cut into pieces, and each piece waits for a step of its own.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from .._tasks import Wakeup

# A step that takes longer loses little to one more piece, and it may be stuck.
_LONGEST_WAIT = 0.2


class StepGate:
    def __init__(self, is_busy: Callable[[], object]) -> None:
        self._is_busy = is_busy
        self._lock = anyio.Lock()
        self._has_stepped = True
        self._changed = Wakeup()

    def note_report(self, stepped: bool) -> None:
        self._has_stepped |= stepped
        self._changed.notify()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self._lock:
            await self._changed.wait_for(
                lambda: self._has_stepped or not self._is_busy(), _LONGEST_WAIT
            )
            try:
                yield
            finally:
                self._has_stepped = False
