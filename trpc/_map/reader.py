"""The task that reads a map's items, and starts a call for each when the window has room.

An async source is read in that task, and so is a built-in collection. Any other iterable may
block, as a file or a queue does. It is read in a thread, so that it holds up no result.
"""

import logging
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable
from functools import partial
from typing import Any

from .._connection.stream import Stream
from .._runtime import Runtime, Task, ThreadJob, interruptible, portable_context, start_thread
from .calls import Calls, error_for_user, may_change
from .window import Window

logger = logging.getLogger("trpc")

_COLLECTIONS = (list, tuple, range, set, frozenset, dict, str, bytes)
# A thread cannot be cancelled. One that waits this long for its next item is left to end by itself.
_LONGEST_JOIN = 1.0


class Reader:
    def __init__(self, runtime: Runtime, window: Window, calls: Calls) -> None:
        self._runtime = runtime
        self._window = window
        self._calls = calls

    async def run(self, items: Any, is_async: bool, task: Task) -> None:
        window, error = self._window, None
        try:
            if is_async:
                await self._read_async(aiter(items))
            elif type(items) in _COLLECTIONS:
                await self._read_collection(iter(items))
            else:
                await _ThreadReader(window, self._calls, items).run(self._runtime)
        except BaseException as raised:
            error = error_for_user(raised, "the items of a map", task)
        await window.changed.wait_for(window.have_all_ended, self._runtime)
        window.finish(error)

    async def _read_collection(self, items: Iterable[Any]) -> None:
        window, calls = self._window, self._calls
        for item in items:
            if not window.has_room():
                await window.room_changed.wait_for(window.has_room, self._runtime)
            window.items_read += 1
            calls.start(calls.prepare(item, copy=False)[0])

    @interruptible
    async def _read_async(self, items: AsyncIterator[Any]) -> None:
        window = self._window
        try:
            async for item in items:
                window.items_read += 1
                await self._calls.start_before_item_changes(item)
                del item
                if not window.has_room():
                    await window.room_changed.wait_for(window.has_room, self._runtime)
        finally:
            # In this task, since a generator may be inside blocks of its own.
            if isinstance(items, AsyncGenerator | Stream):
                await items.aclose()


class _ThreadReader:
    """The thread hands items to the task, which takes all that have gathered in one step."""

    def __init__(self, window: Window, calls: Calls, items: Iterable[Any]) -> None:
        self._window = window
        self._calls = calls
        #: Items, or their prepared calls if those are remote. The window bounds it.
        self._handed: deque[Any] = deque()
        self._job = ThreadJob(partial(self._read, items))
        self._is_stopped = False

    async def run(self, runtime: Runtime) -> None:
        job, handed = self._job, self._handed
        thread = start_thread("map", partial(portable_context().run, job.run_and_finish))
        try:
            while not job.is_done or handed:
                await job.changed.wait_for(lambda: handed or job.is_done, runtime)
                while handed:
                    if self._calls.are_remote:
                        self._calls.start(handed[0])
                    else:
                        await self._calls.start_before_item_changes(handed[0])
                    handed.popleft()
                self._window.room_changed.notify()
        finally:
            self._is_stopped = True
            self._window.room_changed.notify()
            if await job.see_through(runtime, _LONGEST_JOIN):
                thread.join()
            else:
                logger.debug("the thread that reads a map's items is blocked, and is left behind")
        job.result()

    def _read(self, items: Iterable[Any]) -> None:
        iterator = iter(items)
        try:
            for item in iterator:
                if not self._is_stopped:
                    self._hand_over(item)
                del item
                self._window.room_changed.block_until(self._has_room_or_is_stopped)
                if self._is_stopped:
                    return
        finally:
            if isinstance(iterator, Generator):
                try:
                    iterator.close()
                except Exception:
                    logger.warning("the items of a map raised as they were closed", exc_info=True)

    def _hand_over(self, item: Any) -> None:
        """Returns once the iterator may change the item."""
        window, calls = self._window, self._calls
        window.items_read += 1
        self._handed.append(calls.prepare(item, copy=True)[0] if calls.are_remote else item)
        self._job.changed.notify()
        if not calls.are_remote and may_change(item):
            window.room_changed.block_until(lambda: not self._handed or self._is_stopped)

    def _has_room_or_is_stopped(self) -> bool:
        return self._window.has_room() or self._is_stopped
