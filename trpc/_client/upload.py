"""The task of one stream argument, which sends the source's items until the call ends.

An async source is read in that task. A plain generator is read in a thread, and an async source
that came from another event loop in a guest task there, since it may be bound to that loop. The
task then waits for the thread or the guest, and after a cancellation for `close_timeout` more.
"""

import logging
from collections.abc import AsyncIterable, Callable
from contextvars import Context
from functools import partial
from typing import Any

from .._connection.outlet import Outlet
from .._runtime import Job, Runtime, Task, is_cancellation, portable_context, start_thread

logger = logging.getLogger("trpc")

_LOOP_HAS_ENDED = "the event loop that passed a stream among the arguments has ended"


class Upload(Job[None]):
    def __init__(
        self,
        runtime: Runtime,
        outlet: Outlet,
        source: Any,
        on_end: Callable[[BaseException | None], None],
    ) -> None:
        """`on_end` is called on the loop if the source ends or fails before it is stopped."""
        super().__init__()
        self._runtime = runtime
        self._outlet = outlet
        self._source = source
        self._on_end = on_end
        self._guest: Task | None = None

    async def run(
        self, loop: Runtime | None, linger: Callable[[int | None], float], task: Task
    ) -> None:
        """`loop` is the caller's, if that is another than ours.

        `linger` says how long to wait for a stopped source, given the thread of its loop.
        """
        if not isinstance(self._source, AsyncIterable):
            loop = None
            try:
                start_thread("upload", partial(portable_context().run, self._pump_in_thread))
            except RuntimeError as error:  # the system has no thread to give
                self._end(error)
        elif loop is None:
            return await self._pump(self._runtime, task)
        elif not loop.call_from_thread(partial(self._start_guest, loop, portable_context())):
            self._end(RuntimeError(_LOOP_HAS_ENDED))
        try:
            await self.wait(self._runtime)
        finally:
            self._outlet.close()
            if loop is not None:
                loop.call_from_thread(self._cancel_guest)
            if not await self.see_through(self._runtime, linger(loop.thread if loop else None)):
                logger.debug("%r has not ended with its call; it is left behind", self._source)

    def _start_guest(self, loop: Runtime, context: Context) -> None:
        try:
            self._guest = loop.start_guest(partial(self._pump, loop), "upload", context)
        except RuntimeError:
            self._end(RuntimeError(_LOOP_HAS_ENDED))

    def _cancel_guest(self) -> None:
        if self._guest is not None:
            self._guest.cancel()

    async def _pump(self, loop: Runtime, task: Task) -> None:
        try:
            has_ended = await self._outlet.pump(self._source, loop, task=task)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and loop is self._runtime:
                raise  # which ends the client's block, and so the call
            self._end(None if task.cancel_called and is_cancellation(error) else error)
            if isinstance(error, KeyboardInterrupt):
                raise
        else:
            self._end(None, has_ended)

    def _pump_in_thread(self) -> None:
        try:
            has_ended = self._outlet.pump_in_thread(self._source)
        except BaseException as error:
            self._end(error)
        else:
            self._end(None, has_ended)

    def _end(self, error: BaseException | None, has_ended: bool = False) -> None:
        if error is not None or has_ended:
            self._runtime.run(self._on_end, error)
        self.finish()
