"""What the rest of trpc may ask of an event loop.

A `Runtime` is one block's handle on its loop. A `Nursery` is a `trio.Nursery` or an
`asyncio.TaskGroup` that behaves alike on both:

- Leaving it cancels its tasks and waits for them, however often its holder is cancelled meanwhile.
- Only a task's `Task` handle cancels it, and only once. A cancellation from around the block thus
  reaches the tree as a request to stop, and a reader is still there to deliver the last replies.
- A task always takes its first step, even if it was cancelled before, so its `finally` runs.
- What a task raises goes to `Runtime.on_crash`, with which the block ends the whole tree.

Other threads never touch what lives on the loop. They `post` a callback, and may wait for a result.
"""

import logging
from abc import ABC, abstractmethod
from asyncio import CancelledError
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from threading import get_ident
from typing import Any, Protocol, Self, TypeVar

logger = logging.getLogger("trpc")

T = TypeVar("T")

_TIMER_SLACK = 0.01


class Waiter(Protocol):
    """One wait of one task."""

    def wake(self) -> None:
        """End the wait: from any thread, any number of times, even before it has begun."""

    def wait(self, timeout: float | None = None) -> Awaitable[Any]: ...


class Watch(Protocol):
    """One task's repeated waits for a descriptor. A wait may end although nothing is ready."""

    def wait(self) -> Awaitable[Any]: ...

    def wake(self) -> None:
        """End the present wait, if there is one."""

    def close(self) -> None:
        """Before the descriptor is closed. It ends the present wait, and none may follow."""


class Task(Protocol):
    """A handle on one task, which is cancelled as its back end's users expect."""

    #: The back end's own task, while it runs.
    native: Any

    @property
    def cancel_called(self) -> bool: ...

    def cancel(self, again_after: float | None = None) -> None:
        """asyncio lets a task swallow this, so there it can be repeated every `again_after` s."""

    def cancel_after(self, seconds: float, again_after: float | None = None) -> None: ...


TaskBody = Callable[[Task], Awaitable[None]]


class Nursery(ABC):
    def __init__(self, runtime: "Runtime") -> None:
        self.runtime = runtime
        self._tasks: dict[Task, None] = {}
        self._is_cancelled = False

    @abstractmethod
    async def __aenter__(self) -> Self: ...

    @abstractmethod
    async def __aexit__(self, *exc_info: object) -> None: ...

    def start(self, body: TaskBody, name: str, context: Context | None = None) -> Task:
        """Start `body(task)`, in a copy of this context unless another is given."""
        task = self._spawn(body, f"trpc {name}", context)
        if self._is_cancelled:
            task.cancel()
        return task

    def cancel(self) -> None:
        self._is_cancelled = True
        for task in list(self._tasks):
            task.cancel()

    @abstractmethod
    def _spawn(self, body: TaskBody, name: str, context: Context | None) -> Task:
        """The task is among `_tasks` until it ends."""


class Host(Nursery):
    """The nursery around the body of a user's `async with`. Its one task owns all the rest."""

    @abstractmethod
    def cancel_body(self) -> bool:
        """Returns False if no task is in the body, as between two cells of a notebook."""


def _log_crash(error: BaseException) -> None:
    logger.error("a task of trpc's crashed", exc_info=error)


class Runtime(ABC):
    """Only `now`, `post`, `run` and `call_from_thread` may be called from other threads."""

    now: Callable[[], float]
    cancel_scope: type[Any]
    # Whether a handler's deadline reaches the calls that it makes through cancel scopes alone.
    scopes_carry_deadlines = False
    # Whether tasks that are started together may take their first steps in any order.
    shuffles_tasks = False
    # Raises if the task has been cancelled, on a back end that can tell without a turn of the loop.
    notice_cancellation: Callable[[], Awaitable[None]] | None = None

    def __init__(self) -> None:
        self.thread = get_ident()
        self.on_crash: Callable[[BaseException], None] = _log_crash
        # Each entry has a waiting thread, a live call or a lent segment behind it, which bounds it.
        self._posted: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        # How often the loop has begun to run them, and that count when it was last woken for them.
        self._rounds = 0
        self._woken_in_round = -1
        self._is_closed = False

    @abstractmethod
    def open_nursery(self) -> Nursery: ...

    @abstractmethod
    def open_host(self) -> Host: ...

    @abstractmethod
    def start_guest(self, body: TaskBody, name: str, context: Context) -> Task:
        """Start a task for a nursery on another thread's loop, which must cancel and await it.

        trio raises RuntimeError once its main task has ended.
        """

    @abstractmethod
    def current_task(self) -> object: ...

    @abstractmethod
    def waiter(self) -> Waiter: ...

    @abstractmethod
    def watch(self, fd: int, *, write: bool = False) -> Watch: ...

    @abstractmethod
    def checkpoint(self) -> Awaitable[None]:
        """Let others run, and notice cancellation."""

    @abstractmethod
    def time_left(self) -> float:
        """Until an enclosing cancel scope expires: inf for never, and negative if one has."""

    @abstractmethod
    def call_from_thread(self, callback: Callable[[], None]) -> bool:
        """The loop's own way to do that. Returns False, and calls nothing, if it has ended."""

    async def shielded(self, wait: Callable[[], Awaitable[T]]) -> T:
        """See a wait through. A cancellation or Ctrl-C restarts it, and takes effect afterwards."""
        interruption = None
        with self.cancel_scope(shield=True):
            while True:
                try:
                    result = await wait()
                    break
                except (CancelledError, KeyboardInterrupt) as error:  # no shield stops these
                    interruption = error
        if interruption is not None:
            try:
                raise interruption
            finally:
                del interruption  # its traceback holds this frame
        return result

    async def wait_ready(self, fd: int, *, write: bool = False) -> None:
        watch = self.watch(fd, write=write)
        try:
            await watch.wait()
        finally:
            watch.close()

    async def yield_to_deadline(self) -> None:
        """Call before raising RPCTimeout, so that an expiring cancel scope is raised in its place.

        The server's report of that same deadline can come first, since timers are only so exact.
        """
        # After a stall, uvloop can run our timer before the scope's, so one wait may not do.
        while (left := self.time_left()) < _TIMER_SLACK:
            await self.waiter().wait(max(left, 0) + _TIMER_SLACK)

    def runs_in_this_thread(self) -> bool:
        """Once the block has ended, its thread's number may be another's."""
        return get_ident() == self.thread and not self._is_closed

    def run(self, callback: Callable[..., object], *args: Any) -> None:
        """Call on the loop: now, if this is its thread."""
        if get_ident() == self.thread:
            callback(*args)
        else:
            self.post(callback, *args)

    def post(self, callback: Callable[..., object], *args: Any) -> None:
        """Call on the loop, later and in order.

        It takes no lock, and notes a wake-up only once that is done. So it is safe in a finalizer,
        in a signal handler and under Ctrl-C. Once the block has ended the poster makes the call, so
        nobody waits for ever.
        """
        self._posted.append((callback, args))
        if self._is_closed:
            self._run_posted()
        elif self._woken_in_round != (present := self._rounds):
            # One wake-up serves a burst. Each is a system call, and hands the GIL to the loop.
            self.call_from_thread(self._run_posted)
            self._woken_in_round = present

    def wake_from_thread(self, wake: Callable[[], None]) -> None:
        """`post`, for a callback that must never run off the loop."""
        if self._is_closed:
            self.call_from_thread(wake)
        else:
            self.post(wake)

    def close(self) -> None:
        self.on_crash = _log_crash
        self._is_closed = True
        self._run_posted()

    def _run_posted(self) -> None:
        self._rounds += 1
        # No more than are here now: a busy thread must not keep the loop to itself.
        for _ in range(len(self._posted)):
            try:
                callback, args = self._posted.popleft()
            except IndexError:  # posters share the work once the block has ended
                return
            try:
                callback(*args)
            except Exception as error:
                self.on_crash(error)
