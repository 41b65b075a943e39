"""Threads that work for tasks.

Not concurrent.futures: its threads hold up the process's exit, and it takes locks that a signal
handler could find held by the very thread that it has interrupted.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextvars import Context, copy_context
from queue import SimpleQueue
from threading import get_ident
from typing import TypeVar

from .base import Runtime
from .condition import Job

logger = logging.getLogger("trpc")

T = TypeVar("T")


def start_thread(name: str, body: Callable[[], object]) -> threading.Thread:
    """A daemon, since a thread cannot be killed and must not hold up the process's exit."""
    thread = threading.Thread(target=body, name=f"trpc {name}", daemon=True)
    thread.start()
    return thread


def portable_context() -> Context:
    """A copy of this context that does not name the back end, so that anyio will look again."""
    context = copy_context()
    if sniffio := sys.modules.get("sniffio"):
        context.run(sniffio.current_async_library_cvar.set, None)
    return context


class ThreadJob(Job[T]):
    """A function that one thread runs, while a task or another thread waits for it."""

    thread: threading.Thread | None = None

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__()
        self._function = function

    def run(self) -> None:
        self.thread = threading.current_thread()
        try:
            self.value = self._function()
        except BaseException as error:
            self.error = error
        del self._function, self  # the error's traceback holds this frame

    def run_and_finish(self) -> None:
        self.run()
        self.finish()


async def run_in_thread(runtime: Runtime, name: str, function: Callable[[], T]) -> T:
    """Run a short blocking function. Unlike a pool's, this thread is gone afterwards."""
    job = ThreadJob(function)
    thread = start_thread(name, job.run_and_finish)
    await job.wait(runtime)
    thread.join()
    return job.result()


def run_on_loop(runtime: Runtime, function: Callable[[], T]) -> T:
    """Run a short function on the loop, and block this thread until it has returned."""
    if get_ident() == runtime.thread:
        return function()
    job = ThreadJob(function)
    runtime.post(job.run_and_finish)
    job.block()
    return job.result()


_Work = tuple[Callable[[], object], Callable[[], object] | None]


class ThreadPool:
    """Up to `size` threads, started as they are needed. Only one thread may submit work."""

    def __init__(self, name: str, size: int) -> None:
        self._name = name
        self._size = size
        # Its submitter bounds it: by a count of free threads, or by the futures that users hold.
        self._queue: SimpleQueue[_Work | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle: list[None] = []  # a count that any thread can change in one step

    def submit(self, work: Callable[[], object], then: Callable[[], object] | None = None) -> None:
        """`then` runs once the thread counts as idle, so the work that it causes starts no other.

        Raises RuntimeError if the system has no thread to give.
        """
        if self._idle:
            self._idle.pop()
        elif len(self._threads) < self._size:
            self._threads.append(start_thread(self._name, self._serve))
        self._queue.put((work, then))

    def close(self) -> None:
        """Each thread ends when no work is left."""
        self._queue.put(None)

    def join(self, timeout: float, but: Collection[object] = ()) -> None:
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            if thread is not threading.current_thread() and thread not in but:
                thread.join(max(deadline - time.monotonic(), 0))

    def _serve(self) -> None:
        while (entry := self._queue.get()) is not None:
            work, then = entry
            try:
                work()
            except BaseException:  # say, sys.exit() in a future's callback: the pool must go on
                logger.exception("a job of the thread 'trpc %s' failed", self._name)
            if len(self._idle) < self._size:
                self._idle.append(None)
            if then is not None:
                then()
            del entry, work, then
        self._queue.put(None)  # for the next thread
