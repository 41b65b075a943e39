"""The runtime on asyncio and uvloop.

An anyio scope cancels again at every `await`, so `finally: await clean_up()` would never finish in
one. Tasks here are native, and cancelled once. A TaskGroup that is left by an error would cancel
them a second time, so a nursery cancels and awaits its tasks first, and leaves its group empty.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextvars import Context
from threading import get_ident
from typing import Any, Self

import anyio

from .base import Host, Nursery, Runtime, Task, TaskBody


class _Waiter:
    __slots__ = ("_future", "_runtime")

    def __init__(self, runtime: "AsyncioRuntime") -> None:
        self._runtime = runtime
        self._future: asyncio.Future[None] = runtime.loop.create_future()

    def wake(self) -> None:
        if get_ident() != self._runtime.thread:
            self._runtime.wake_from_thread(self.wake)
        elif not self._future.done():
            self._future.set_result(None)

    def wait(self, timeout: float | None = None) -> Awaitable[Any]:
        if self._future.done():
            return asyncio.sleep(0)
        if timeout is None or timeout == math.inf:
            return self._future
        return self._wait_at_most(timeout)

    async def _wait_at_most(self, timeout: float) -> None:
        timer = self._runtime.loop.call_later(timeout, self.wake)
        try:
            await self._future
        finally:
            timer.cancel()


class _Watch:
    """The descriptor stays registered between waits, which saves two system calls for each."""

    def __init__(self, loop: asyncio.AbstractEventLoop, fd: int, write: bool) -> None:
        self._loop = loop
        self._fd = fd
        self._add = loop.add_writer if write else loop.add_reader
        self._remove = loop.remove_writer if write else loop.remove_reader
        self._future: asyncio.Future[None] | None = None
        self._is_registered = False
        self._is_next_report_stale = False
        # uvloop reports a socket's error once, and then stops watching it without a word.
        self._may_stay_registered = isinstance(loop, asyncio.BaseEventLoop)

    def wait(self) -> Awaitable[None]:
        if not self._is_registered:
            self._is_registered = True
            self._add(self._fd, self._on_ready)
        self._future = self._loop.create_future()
        return self._future

    def wake(self) -> None:
        if self._future is not None and not self._future.done():
            self._future.set_result(None)

    def close(self) -> None:
        self.wake()
        if self._is_registered:
            self._is_registered = False
            self._remove(self._fd)

    def _on_ready(self) -> None:
        if self._is_next_report_stale:
            # The loop polled once more before the task that we woke had read. If there really is
            # more, the next poll says so again.
            self._is_next_report_stale = False
        elif self._future is None or self._future.done() or not self._may_stay_registered:
            self.close()  # if nobody waits, the loop would otherwise spin
        else:
            self._future.set_result(None)
            self._is_next_report_stale = True


class _Task:
    __slots__ = ("_timer", "cancel_called", "native")

    def __init__(self) -> None:
        self.native: asyncio.Task[None] | None = None
        self.cancel_called = False
        self._timer: asyncio.TimerHandle | None = None

    def cancel(self, again_after: float | None = None) -> None:
        if not self.cancel_called:
            self.cancel_called = True
            self._interrupt(again_after)

    def cancel_after(self, seconds: float, again_after: float | None = None) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self.cancel, again_after)

    def _interrupt(self, again_after: float | None) -> None:
        if self.native is not None:
            self.native.cancel()
            if again_after is not None:
                if self._timer is not None:
                    self._timer.cancel()
                loop = self.native.get_loop()
                self._timer = loop.call_later(again_after, self._interrupt, again_after)

    async def run(self, body: TaskBody, runtime: Runtime, siblings: dict[Task, None]) -> None:
        self.native = asyncio.current_task()
        if self.cancel_called:  # asyncio would not have let it begin
            self._interrupt(None)
        try:
            await body(self)
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            runtime.on_crash(error)
        finally:
            self.native = None
            siblings.pop(self, None)
            if self._timer is not None:
                self._timer.cancel()


class _Nursery(Nursery):
    async def __aenter__(self) -> Self:
        self._group = await asyncio.TaskGroup().__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.cancel()
        try:
            await self.runtime.shielded(self._wait_for_tasks)
        finally:
            await self._group.__aexit__(None, None, None)

    def _spawn(self, body: TaskBody, name: str, context: Context | None) -> Task:
        task = _Task()
        self._tasks[task] = None  # first: an eager task may end inside create_task
        run = task.run(body, self.runtime, self._tasks)
        self._group.create_task(run, name=name, context=context)
        return task

    async def _wait_for_tasks(self) -> None:
        await asyncio.sleep(0)  # after which every task has begun
        while running := [task.native for task in self._tasks if task.native is not None]:
            await asyncio.wait(running)


class _Host(Host):
    """It has no TaskGroup, since a group must be left by the task that entered it.

    The block itself waits for the one task.
    """

    async def __aenter__(self) -> Self:
        self._body = asyncio.current_task()
        self._has_cancelled_body = False
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._has_cancelled_body and self._body is not None:
            self._body.uncancel()

    def cancel_body(self) -> bool:
        self._has_cancelled_body = self._body is not None and self._body.cancel()
        return self._has_cancelled_body

    def _spawn(self, body: TaskBody, name: str, context: Context | None) -> Task:
        task = _Task()
        # Held here, since the loop refers to its tasks only weakly.
        self._owner = asyncio.create_task(task.run(body, self.runtime, {}), name=name)
        return task


def _reraise(error: BaseException) -> None:
    raise error


class AsyncioRuntime(Runtime):
    cancel_scope = anyio.CancelScope

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self.now = time.monotonic  # uvloop's own clock ticks in milliseconds
        self.loop = loop

    def open_nursery(self) -> Nursery:
        return _Nursery(self)

    def open_host(self) -> Host:
        return _Host(self)

    def start_guest(self, body: TaskBody, name: str, context: Context) -> Task:
        self.on_crash = _reraise  # it has no block, so asyncio must have its Ctrl-C
        task = _Task()
        self.loop.create_task(task.run(body, self, {}), name=f"trpc {name}", context=context)
        return task

    def current_task(self) -> object:
        return asyncio.current_task(self.loop)

    def waiter(self) -> _Waiter:
        return _Waiter(self)

    def watch(self, fd: int, *, write: bool = False) -> _Watch:
        return _Watch(self.loop, fd, write)

    def checkpoint(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    def time_left(self) -> float:
        deadline = anyio.current_effective_deadline()
        return deadline if deadline == math.inf else deadline - self.loop.time()

    def call_from_thread(self, callback: Callable[[], None]) -> bool:
        try:
            self.loop.call_soon_threadsafe(callback)
        except RuntimeError:
            if not self.loop.is_closed():
                raise
            return False
        return True
