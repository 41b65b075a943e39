"""Holds an `async with` block open, on a loop in a thread of its own.

The threads that use a portal only set flags, post callbacks and wait. They hold no lock that the
loop needs, so Ctrl-C and signal handlers can interrupt them anywhere.
"""

import _thread
import logging
import os
import threading
from collections.abc import Callable
from typing import TypeVar

import anyio

from .._runtime import Backend, Block, Job, Runtime, current_runtime, run_loop

logger = logging.getLogger("trpc")

T = TypeVar("T")


class Portal(Job[T]):
    """The block is left once it has stopped: by itself, as a server can, or by `stop_nowait`."""

    _runtime: Runtime | None = None
    _has_begun = _is_entered = _is_stopping = _is_hurried = _may_leave = _is_joined = False

    def __init__(
        self,
        name: str,
        block: Block[T],
        backend: Backend = "asyncio",
        afterwards: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__()
        self._block = block
        self._pid = os.getpid()
        # A daemon, so that a program that closes nothing still exits.
        self._thread = threading.Thread(
            target=self._run, args=(backend, afterwards), name=f"trpc {name}", daemon=True
        )

    def enter(self) -> T:
        """If this raises, the caller must `close`."""
        # Ctrl-C can break the lock that Thread.start waits with, so a bare thread calls that.
        _thread.start_new_thread(self._start_thread, ())
        self.changed.block_until(lambda: self._is_entered or self.is_done)
        if not self._is_entered:
            self.close()
            raise RuntimeError(f"{self._thread.name} was closed as it started")
        return self._entered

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
            self._join()
        except BaseException:
            self.stop_nowait(hurry=True)
            self._join()
            raise
        self.result()

    def _join(self) -> None:
        # A thread that has not begun will find that it is to stop, and do nothing.
        is_running = self._has_begun and os.getpid() == self._pid
        if is_running and self._thread is not threading.current_thread():
            self.block()
            if not self._is_joined:  # a signal handler must not re-enter Thread.join
                self._is_joined = True
                self._thread.join()

    def _start_thread(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as error:
            self.finish(error)

    def _run(self, backend: Backend, afterwards: Callable[[], object]) -> None:
        self._has_begun = True
        try:
            if not self._is_stopping:
                run_loop(backend, self._hold)
        except BaseException as error:
            self.error = error
            if self._is_entered and not self._is_stopping:
                logger.exception("the thread %r failed", self._thread.name)
        finally:
            afterwards()
            self.finish()

    async def _hold(self) -> None:
        with anyio.CancelScope() as self._scope:
            runtime, block = current_runtime(), self._block
            self._runtime = runtime
            if not self._is_stopping:  # from here on, `_on_stop` will hear of it
                async with block as self._entered:
                    self._is_entered = True
                    self.changed.notify()
                    await block.changed.wait_for(lambda: block.is_done or self._may_leave, runtime)

    def _on_stop(self) -> None:
        if self._is_entered and not self._is_hurried:
            # Our task then runs after those of the calls that were posted before this.
            self._may_leave = True
            self._block.changed.notify()
        else:
            self._scope.cancel()
