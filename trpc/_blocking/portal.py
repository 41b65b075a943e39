"""Holds an `async with` block open, on a loop in a thread of its own.

The threads that use a portal only set flags, post callbacks and wait. They hold no lock that the
loop needs, so Ctrl-C and signal handlers can interrupt them anywhere.
"""

import _thread
import logging
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Generic, TypeVar

import anyio

from .._runtime import Backend, Condition, Runtime, current_runtime, run_loop

logger = logging.getLogger("trpc")

T = TypeVar("T")


class Portal(Generic[T]):
    """The block is left after `stop_nowait`, or when `until` returns if that is given."""

    def __init__(
        self,
        name: str,
        block: AbstractAsyncContextManager[T],
        *,
        until: Callable[[T], Awaitable[None]] | None = None,
        afterwards: Callable[[], object] | None = None,
        backend: Backend = "asyncio",
    ) -> None:
        self._block = block
        self._until = until
        self._afterwards = afterwards
        self._pid = os.getpid()
        # A daemon, so that a program that closes nothing still exits.
        self._thread = threading.Thread(
            target=self._run, args=(backend,), name=f"trpc {name}", daemon=True
        )
        self._runtime: Runtime | None = None
        self._entered: list[T] = []
        self._error: BaseException | None = None
        self._has_begun = self._is_stopping = self._is_hurried = self._is_done = False
        self._is_joined = False
        self._changed = Condition()

    def enter(self) -> T:
        """If this raises, the caller must `close`."""
        # Ctrl-C can break the lock that Thread.start waits with, so a bare thread calls that.
        _thread.start_new_thread(self._start_thread, ())
        self._changed.block_until(lambda: self._entered or self._is_done)
        if not self._entered:
            self.close()
            raise RuntimeError(f"{self._thread.name} was closed as it started")
        return self._entered[0]

    def stop_nowait(self, *, hurry: bool = False) -> None:
        """With `hurry`, the block is left by a cancellation."""
        self._is_hurried |= hurry
        self._is_stopping = True
        if self._runtime is not None and os.getpid() == self._pid:
            self._runtime.post(self._on_stop)

    def close(self, *, hurry: bool = False) -> None:
        """Stop and wait. It raises what the block raised, once."""
        try:
            self.stop_nowait(hurry=hurry)
            self.join()
        except BaseException:
            self.stop_nowait(hurry=True)
            self.join()
            raise
        error, self._error = self._error, None
        if error is not None:
            raise error

    def join(self) -> None:
        # A thread that has not begun will find that it is to stop, and do nothing.
        is_running = self._has_begun and os.getpid() == self._pid
        if is_running and self._thread is not threading.current_thread():
            self._changed.block_until(lambda: self._is_done)
            if not self._is_joined:  # a signal handler must not re-enter Thread.join
                self._is_joined = True
                self._thread.join()

    def _start_thread(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as error:
            self._error, self._is_done = error, True
            self._changed.notify()

    def _run(self, backend: Backend) -> None:
        self._has_begun = True
        try:
            if not self._is_stopping:
                run_loop(backend, self._hold)
        except BaseException as error:
            self._error = error
            if self._entered and not self._is_stopping:
                logger.exception("the thread %r failed", self._thread.name)
        finally:
            if self._afterwards is not None:
                self._afterwards()
            self._is_done = True
            self._changed.notify()

    async def _hold(self) -> None:
        with anyio.CancelScope() as self._scope:
            runtime = self._runtime = current_runtime()
            self._on_stop()
            async with self._block as value:
                self._entered.append(value)
                self._changed.notify()
                if self._until is None:
                    await self._changed.wait_for(lambda: self._is_stopping, runtime)
                else:
                    await self._until(value)

    def _on_stop(self) -> None:
        is_waiting_for_us = self._entered and self._until is None
        if self._is_hurried or (self._is_stopping and not is_waiting_for_us):
            self._scope.cancel()
        self._changed.notify()
