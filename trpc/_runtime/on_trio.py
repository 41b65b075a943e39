"""The runtime on trio. Each task runs in a shielded cancel scope, which its handle cancels."""

import logging
import math
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from threading import get_ident
from typing import Any, Self

import trio
from trio import lowlevel

from .base import Host, Nursery, Runtime, Task, TaskBody
from .interrupts import unapplied_marks
from .lone_error import lone_error

logger = logging.getLogger("trpc")


class _Waiter:
    __slots__ = ("_is_woken", "_runtime", "_task")

    def __init__(self, runtime: "TrioRuntime") -> None:
        self._runtime = runtime
        self._task: lowlevel.Task | None = None
        self._is_woken = False

    def wake(self) -> None:
        if get_ident() != self._runtime.thread:
            self._runtime.wake_from_thread(self.wake)
            return
        self._is_woken = True
        if (task := self._task) is not None:
            self._task = None
            lowlevel.reschedule(task)

    def wait(self, timeout: float | None = None) -> Awaitable[Any]:
        if timeout is not None:
            return self._wait_at_most(timeout)
        if self._is_woken:
            return lowlevel.cancel_shielded_checkpoint()
        self._task = lowlevel.current_task()
        return lowlevel.wait_task_rescheduled(self._abort)

    async def _wait_at_most(self, timeout: float) -> None:
        with trio.CancelScope(deadline=self._runtime.now() + timeout):
            await self.wait()

    def _abort(self, _raise_cancel: object) -> lowlevel.Abort:
        self._task = None
        return lowlevel.Abort.SUCCEEDED


class _Watch:
    def __init__(self, fd: int, write: bool) -> None:
        self._fd = fd
        self._wait = lowlevel.wait_writable if write else lowlevel.wait_readable
        self._is_waiting = False

    async def wait(self) -> None:
        self._is_waiting = True
        try:
            await self._wait(self._fd)
        except trio.ClosedResourceError:  # from `wake`
            return
        finally:
            self._is_waiting = False

    def wake(self) -> None:
        # The descriptor may stay open. A cancel scope for each wait would cost more than the wait.
        if self._is_waiting:
            lowlevel.notify_closing(self._fd)

    close = wake


class _Task:
    __slots__ = ("native", "scope")

    def __init__(self, shield: bool) -> None:
        self.native: lowlevel.Task | None = None
        self.scope = trio.CancelScope(shield=shield)

    @property
    def cancel_called(self) -> bool:
        return self.scope.cancel_called

    def cancel(self, again_after: float | None = None) -> None:
        self.scope.cancel()

    def cancel_after(self, seconds: float, again_after: float | None = None) -> None:
        self.scope.deadline = trio.current_time() + seconds

    @lowlevel.enable_ki_protection
    async def run(self, body: TaskBody, runtime: Runtime, siblings: dict[Task, None]) -> None:
        self.native = lowlevel.current_task()
        try:
            with self.scope:
                try:
                    await body(self)
                except RuntimeError as error:
                    runtime.on_crash(error)
        except RuntimeError:  # from the scope's exit, and users' fault: the task's work is done
            logger.exception("the code that %r ran left a cancel scope open", self.native.name)
        except trio.Cancelled:  # a guest's, as its loop ends
            raise
        except BaseException as error:
            runtime.on_crash(error)
        finally:
            self.native = None
            siblings.pop(self, None)


class _Nursery(Host):
    async def __aenter__(self) -> Self:
        self._manager = trio.open_nursery(strict_exception_groups=True)
        self._native = await self._manager.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.cancel()
        with lone_error():  # Ctrl-C, which trio would wrap in a group
            await self._manager.__aexit__(None, None, None)

    def cancel_body(self) -> bool:
        self._native.cancel_scope.cancel()
        return True

    def _spawn(self, body: TaskBody, name: str, context: Context | None) -> Task:
        if context is not None:
            return context.run(self._spawn, body, name, None)
        task = _Task(shield=True)
        self._native.start_soon(task.run, body, self.runtime, self._tasks, name=name)
        self._tasks[task] = None
        return task


@lowlevel.enable_ki_protection
def _pass_on_interrupt(error: BaseException) -> None:
    """A guest may not raise, and has no block. From here, trio takes Ctrl-C to the main task."""
    if not isinstance(error, KeyboardInterrupt):
        raise error
    signal.raise_signal(signal.SIGINT)


class TrioRuntime(Runtime):
    cancel_scope = trio.CancelScope
    scopes_carry_deadlines = True
    shuffles_tasks = True

    def __init__(self) -> None:
        super().__init__()
        self.now = lowlevel.current_clock().current_time
        self.notice_cancellation = lowlevel.checkpoint_if_cancelled
        self._token = lowlevel.current_trio_token()
        with suppress(IndexError):  # another thread may be at it too
            while unapplied_marks:
                function, is_protected = unapplied_marks.pop()
                if is_protected:
                    lowlevel.enable_ki_protection(function)
                else:
                    lowlevel.disable_ki_protection(function)

    def open_nursery(self) -> Nursery:
        return _Nursery(self)

    def open_host(self) -> Host:
        return _Nursery(self)

    def start_guest(self, body: TaskBody, name: str, context: Context) -> Task:
        self.on_crash = _pass_on_interrupt
        task = _Task(shield=False)
        lowlevel.spawn_system_task(task.run, body, self, {}, name=f"trpc {name}", context=context)
        return task

    def current_task(self) -> object:
        return lowlevel.current_task() if lowlevel.in_trio_task() else None

    def waiter(self) -> _Waiter:
        return _Waiter(self)

    def watch(self, fd: int, *, write: bool = False) -> _Watch:
        return _Watch(fd, write)

    def checkpoint(self) -> Awaitable[None]:
        return lowlevel.checkpoint()

    def time_left(self) -> float:
        deadline = trio.current_effective_deadline()
        return deadline if deadline == math.inf else deadline - self.now()

    def call_from_thread(self, callback: Callable[[], None]) -> bool:
        try:
            self._token.run_sync_soon(callback)
        except trio.RunFinishedError:
            return False
        return True
