"""An `async with` block that owns a tree of tasks.

Entering starts one task, the owner, which opens the block's nursery and runs `main` in it. `main`
starts the other tasks, hands the block its value with `started`, and returns once it has been
asked to stop and has done so in order. Leaving the block asks for that, and joins the owner.

The owner is a task of its own so that the body's cancellation cannot cut an orderly stop short,
and so that on asyncio one cell of a notebook can enter the block and another leave it.

If any task crashes, `main`'s `on_crash` tells the waiting callers, the owner is cancelled with its
nursery, the body is cancelled, and the block raises that error.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar, cast

import anyio

from .backends import current_runtime
from .base import Nursery, Task
from .condition import Job
from .interrupts import protected

logger = logging.getLogger("trpc")

T = TypeVar("T")


def is_clean_exit(error: BaseException | None) -> bool:
    """Whether a block that `error` leaves has ended well, as it has with `sys.exit(0)`."""
    if isinstance(error, BaseExceptionGroup):  # a nursery in the body wraps it
        return all(map(is_clean_exit, error.exceptions))
    return error is None or (isinstance(error, SystemExit) and error.code in (None, 0))


# No generator: if a notebook never leaves its block, asyncio closes nested ones side by side.
class Block(Job[T]):
    """As a job, it is done when its owner has ended, and its error is the crash."""

    #: Whether the body failed or was cancelled, or its exit was: nobody wants to wait long.
    is_hurried = False
    #: What went wrong in an orderly stop. It is raised only if the body was left cleanly.
    exit_error: Exception | None = None
    _is_entered = _is_started = _is_in_body = False
    _long_wait: anyio.CancelScope | None = None

    def __init__(self, name: str, main: "Callable[[Nursery, Block[T]], Awaitable[None]]") -> None:
        super().__init__()
        self._name = name
        self._main = main

    def started(
        self, value: T, stop: Callable[[], None], on_crash: Callable[[BaseException], None]
    ) -> None:
        self.value, self._stop, self._on_crash = value, stop, on_crash
        self._is_started = True
        self.changed.notify()

    async def wait_unless_hurried(
        self, wait: Callable[[], Awaitable[object]], timeout: float | None, if_hurried: float
    ) -> None:
        """For an orderly stop: wait for `timeout` s, or for less once the block is hurried."""
        if not self.is_hurried:
            with anyio.move_on_after(timeout) as self._long_wait:
                await wait()
        if self.is_hurried:
            with anyio.move_on_after(if_hurried):
                await wait()

    @protected
    async def __aenter__(self) -> T:
        if self._is_entered:
            raise RuntimeError("this block can be entered only once; make a new one")
        self._is_entered = True
        runtime = self._runtime = current_runtime()
        runtime.on_crash = self._crash
        self._host = await runtime.open_host().__aenter__()
        self._owner = self._host.start(self._own, self._name)
        try:
            await self.changed.wait_for(lambda: self._is_started or self.is_done, runtime)
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        if not self._is_started or self.error is not None:
            await self._join(None)
        self._is_in_body = True
        return cast(T, self.value)

    @protected
    async def __aexit__(self, exc_type: object, error: BaseException | None, _: object) -> None:
        if exc_type is GeneratorExit and self._runtime.current_task() is None:
            return  # the block was abandoned with its loop, so nothing can be awaited
        if self._is_in_body and is_clean_exit(error):
            error = None
        self._is_in_body = False
        if self._is_started:
            self._stop()
        else:
            self._owner.cancel()
        try:
            if error is None:
                await self.wait(self._runtime)
        except BaseException as interruption:
            await self._join(interruption)
            raise
        await self._join(error)
        if error is None and self.exit_error is not None:
            try:
                raise self.exit_error
            finally:
                self.exit_error = None  # its traceback refers back here

    async def _join(self, error: BaseException | None) -> None:
        """If the owner has not ended by now, `error` has cut the wait for it short."""
        self.is_hurried = True
        if self._long_wait is not None:
            self._long_wait.cancel()
        try:
            await self.see_through(self._runtime)
        finally:
            try:
                await self._host.__aexit__()
            finally:
                self._runtime.close()
        crash, self.error = self.error, None
        if crash is not None and isinstance(error, KeyboardInterrupt):
            error.__context__ = crash
        elif crash is not None:
            raise crash

    async def _own(self, task: Task) -> None:
        self._owner = task  # an eager task is here before `start` has returned
        try:
            async with self._runtime.open_nursery() as nursery:
                try:
                    await self._main(nursery, self)
                except Exception as error:
                    self._crash(error)  # now, and not once the nursery's tasks have ended
        finally:
            self.finish()
            if self.error is not None and self._is_in_body and not self._host.cancel_body():
                logger.error("the %s has crashed", self._name, exc_info=self.error)

    def _crash(self, error: BaseException) -> None:
        if self.error is None:
            self.error = error
            self._owner.cancel()
            if self._is_started:
                self._on_crash(error)
        elif isinstance(error, KeyboardInterrupt):
            error.__context__, self.error = self.error, error
        else:
            logger.debug("an error followed the crash of the %s", self._name, exc_info=error)
