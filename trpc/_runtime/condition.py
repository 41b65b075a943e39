"""Conditions and jobs, which tasks of any loop, and threads, can wait for."""

import math
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from .backends import current_runtime
from .base import Runtime, Waiter
from .interrupts import protected

T = TypeVar("T")

_FIRST_WAIT = 0.1


class _ThreadWaiter:
    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def wake(self) -> None:
        with suppress(RuntimeError):  # another thread has just done so
            self._lock.release()

    def wait(self, timeout: float) -> None:
        # A signal that comes as a thread is about to block does not wake it, and that moment is a
        # long one when the thread has just woken the loop's. Python acts on it between the two.
        if not self._lock.acquire(True, min(timeout, _FIRST_WAIT)) and timeout > _FIRST_WAIT:
            self._lock.acquire(True, min(timeout - _FIRST_WAIT, threading.TIMEOUT_MAX))


class Condition:
    """Change the state, then `notify`. A waiter lists itself before it looks: hence no lock."""

    __slots__ = ("waiters",)

    def __init__(self) -> None:
        self.waiters: dict[Waiter | _ThreadWaiter, None] = {}

    def notify(self) -> None:
        if self.waiters:
            for waiter in list(self.waiters):
                waiter.wake()  # first: if Ctrl-C comes between the two, it is still listed
                self.waiters.pop(waiter, None)

    @protected
    async def wait_for(
        self, is_met: Callable[[], object], runtime: Runtime, timeout: float | None = None
    ) -> bool:
        """For a task of `runtime`'s loop. Returns False if the time ran out first."""
        deadline = None if timeout is None else runtime.now() + timeout
        while not is_met():
            left = None if deadline is None else deadline - runtime.now()
            if left is not None and left <= 0:
                return False
            waiter = runtime.waiter()
            self.waiters[waiter] = None
            try:
                if not is_met():
                    await waiter.wait(left)
            finally:
                self.waiters.pop(waiter, None)
        return True

    async def wait_in_any_loop(self, is_met: Callable[[], object]) -> None:
        """For our public waits, which any task may make, and which always let others run."""
        runtime = current_runtime()
        await runtime.checkpoint()
        await self.wait_for(is_met, runtime)

    def block_until(self, is_met: Callable[[], object], timeout: float | None = None) -> bool:
        """`wait_for`, for a thread."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not is_met():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            waiter = _ThreadWaiter()
            try:
                self.waiters[waiter] = None
                if not is_met():
                    waiter.wait(left)
            finally:
                self.waiters.pop(waiter, None)
        return True


class Job(Generic[T]):
    """Work that ends once, with a value or an error."""

    is_done = False
    value: Any = None
    error: BaseException | None = None

    def __init__(self) -> None:
        self.changed = Condition()

    def finish(self, error: BaseException | None = None) -> None:
        if error is not None:
            self.error = error
        self.is_done = True
        self.changed.notify()

    def wait(self, runtime: Runtime, timeout: float | None = None) -> Awaitable[bool]:
        return self.changed.wait_for(lambda: self.is_done, runtime, timeout)

    def block(self) -> None:
        self.changed.block_until(lambda: self.is_done)

    async def see_through(self, runtime: Runtime, timeout: float | None = None) -> bool:
        """Wait although the task is cancelled, since a thread or another loop cannot be."""
        return self.is_done or await runtime.shielded(lambda: self.wait(runtime, timeout))

    def result(self) -> T:
        """It lets go of the value, which may be large, and of the error, which refers back here."""
        try:
            if self.error is not None:
                raise self.error
            return self.value  # type: ignore[no-any-return]
        finally:
            self.error = self.value = None
