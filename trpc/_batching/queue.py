"""Collects the callers of one function into batches, and gives each caller its outcome.

One batch runs at a time. Its task starts when a caller arrives at an idle queue, or when the batch
before it ends. It takes its items only once it has waited for them, and is cancelled when it has no
caller left. The halves of a batch that is split are batches of their own, which go first.

A queue exists only while it has a batch, so nothing is started or stopped with the service.
"""

import logging
import threading
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from types import TracebackType
from typing import Any

from .._codec.copying import copy_buffers, copy_result
from .._errors import RPCCancelled
from .._methods import BatchOptions
from .._runtime import Condition, Job, Runtime, Task, is_cancellation, protected
from .._served import served
from .._server.call import ServerCall
from .errors import only_the_type, release_frames
from .function import Arguments, BatchFunction, Outcomes
from .owners import Owner, Runner, ServerOwner, choose_owner

logger = logging.getLogger("trpc")

# Stands for the batch that the running code is part of.
_enclosing_batch: ContextVar[object] = ContextVar("trpc.enclosing_batch", default=None)


class _Item(Job[Any]):
    """One caller's arguments, and then its result or its error."""

    batch: "Batch | None" = None
    traceback: TracebackType | None = None

    def __init__(self, arguments: Arguments, options: BatchOptions, now: float) -> None:
        super().__init__()
        self.arguments = arguments
        self.arrived = now
        self.context = copy_context()
        call = served.get()
        self.call = call if isinstance(call, ServerCall) else None
        #: Callers of one origin may see each other's input.
        self.origin = _enclosing_batch.get() if self.call is None else self.call.peer
        #: Whether its result is to be sent, rather than used by code in this process.
        self.is_for_a_peer = self.call is not None and self.call.handler.batching is options
        #: The session whose method this is.
        self.session = self.call.within if self.call and self.is_for_a_peer else None


class Batch:
    owner: Owner  # from its start on
    task: Task | None = None
    #: Where a plain function is at work on it.
    thread: threading.Thread | None = None
    #: Whether the function has been called.
    has_begun = False

    def __init__(self, items: Iterable[_Item] = ()) -> None:
        #: Those that still wait for it.
        self.items: dict[_Item, None] = {}
        for item in items:
            self.add(item)
        self.is_collecting = not self.items

    def add(self, item: _Item) -> None:
        self.items[item] = None
        item.batch = self
        if item.call is not None:
            item.call.batch = self

    def answer(self, item: _Item, outcome: Any) -> None:
        if self.items.pop(item, True):  # it has left
            return
        if isinstance(outcome, BaseException):
            item.error, item.traceback = outcome, outcome.__traceback__
        else:
            item.value = outcome
        item.finish()

    def cancel(self) -> None:
        if self.task is not None:
            self.owner.cancel(self.task)


class Queue:
    """For the tasks of one event loop. `lock` is shared with the function's queues on others."""

    _may_split = True

    def __init__(
        self,
        function: BatchFunction,
        options: BatchOptions,
        runner: Runner | None,
        lock: AbstractContextManager[object],
        on_idle: Callable[[], object],
    ) -> None:
        self._function = function
        self._options = options
        self._runner = runner
        self._lock = lock
        self._on_idle = on_idle
        # Each has a waiting task behind it, so a server's max_calls bounds them.
        self._waiting: OrderedDict[_Item, None] = OrderedDict()
        self._filled = Condition()
        self._halves: deque[Batch] = deque()  # fewer than max_size
        self._batch: Batch | None = None

    async def call(self, arguments: Arguments, runtime: Runtime) -> Any:
        item = _Item(arguments, self._options, runtime.now())
        # Middleware may wait here while it holds a thread, and the workers warn of deadlocks.
        call = item.call
        nested = call.nested_calls if call and call.dispatcher.runtime is runtime else set()
        nested.add(item)
        self._waiting[item] = None
        try:
            if self._batch is None:
                self._start_batch()
            elif self._is_filled():
                self._filled.notify()
            await item.wait(runtime)
            if item.error is not None:
                # A batch's callers share one exception, which must not collect all of their frames.
                item.error.__traceback__ = item.traceback
            return item.result()
        finally:
            nested.discard(item)
            self._leave(item)

    def _is_filled(self) -> bool:
        return len(self._waiting) >= self._options.max_size

    def _leave(self, item: _Item) -> None:
        batch, item.batch = item.batch, None
        item.value = item.error = item.traceback = None
        if batch is None:
            del self._waiting[item]
            if not self._waiting and (batch := self._batch) and batch.is_collecting:
                batch.cancel()
                self._end(batch)
            return
        if item.call is not None and item.call.batch is batch:
            item.call.batch = None
        was_the_last = batch.items.pop(item, True) is None and not batch.items
        # A thread cannot be interrupted, and what it may raise is still to be logged.
        if was_the_last and (self._function.is_async or not batch.has_begun):
            batch.cancel()
        elif was_the_last and isinstance(batch.owner, ServerOwner):
            batch.owner.note_held(batch.thread)

    def _start_batch(self) -> None:
        batch = self._batch = self._halves.popleft() if self._halves else Batch()
        first = next(iter(batch.items or self._waiting))
        batch.owner = choose_owner(self._function, first.call, first.context)
        context = first.context.copy()
        context.run(served.set, None)  # a batch must not take on the deadline of one of its callers
        batch.task = batch.owner.start(partial(self._serve, batch), self._function.name, context)

    def _end(self, batch: Batch) -> None:
        batch.task = None
        if self._batch is batch:
            self._batch = None
            while self._halves and not self._halves[0].items:
                self._halves.popleft()
            if self._halves or self._waiting:
                self._start_batch()
            else:
                self._on_idle()

    @protected
    async def _serve(self, batch: Batch, task: Task) -> None:
        _enclosing_batch.set(object())
        try:
            await self._collect(batch)
            with ExitStack() as stack:
                for session in {item.session for item in batch.items}:
                    if session is not None:
                        stack.enter_context(session.running_batch())
                await self._run(batch, list(batch.items))
        except BaseException as error:
            # An `async def` may raise asyncio's CancelledError although nothing cancelled it.
            if task.cancel_called or not is_cancellation(error):
                raise
        finally:
            for item in list(batch.items):
                message = f"the batch of {self._function.name!r} was interrupted"
                batch.answer(item, RPCCancelled(message))
            self._end(batch)

    async def _collect(self, batch: Batch) -> None:
        runtime, waiting, options = batch.owner.runtime, self._waiting, self._options
        if options.max_wait and waiting and batch.is_collecting:
            left = next(iter(waiting)).arrived + options.max_wait - runtime.now()
            await self._filled.wait_for(self._is_filled, runtime, left)
        await runtime.checkpoint()  # calls that arrived together with the first get to join
        if batch.is_collecting and self._batch is batch:
            batch.is_collecting = False
            for _ in range(min(len(waiting), options.max_size)):
                batch.add(waiting.popitem(last=False)[0])

    async def _run(self, batch: Batch, items: list[_Item]) -> None:
        if not items:
            return
        try:
            outcomes = await self._call_function(batch, items)
        except BaseException as error:
            if _is_for_the_task(error):
                raise
            release_frames(error)
            if not batch.has_begun:  # it found no thread, which is no item's fault
                self._fail(batch, error)
            elif self._can_split(items) and batch.items:
                self._split(batch, error)
            else:
                self._fail(batch, self._for_callers(error, items))
        else:
            for index, item in enumerate(items):
                batch.answer(item, outcomes[index])
            outcomes.clear()  # an exception among them refers to the frames that hold this list

    async def _call_function(self, batch: Batch, items: list[_Item]) -> list[Any]:
        if self._function.is_async:
            batch.has_begun = True
            arguments = self._arguments_of(items)
            return _copy_each(items, await self._function.run_async(arguments))
        runner = self._runner or partial(batch.owner.run_in_thread, self._function.name)
        return await runner(partial(self._call_in_thread, batch, items))  # type: ignore[no-any-return]

    def _call_in_thread(self, batch: Batch, items: list[_Item]) -> list[Any]:
        # A session's plain methods run one at a time, batched or not.
        sessions = {item.session for item in items}
        within = sessions.pop() if len(sessions) == 1 else None
        with nullcontext() if within is None else within.lock, self._lock:
            batch.has_begun = True
            # Callers may have left while the batch waited for this thread.
            items[:] = [item for item in items if item in batch.items]
            if not items:
                return []
            batch.thread = threading.current_thread()
            try:
                return _copy_each(items, self._function.run(self._arguments_of(items)))
            finally:
                batch.thread = None

    def _can_split(self, items: list[_Item]) -> bool:
        """Not if the first run may have read a stream: the second would take its rest for all."""
        if not (self._may_split and self._options.idempotent and len(items) > 1):
            return False
        return not any(
            (item.call is not None and item.call.inlets)
            or any(isinstance(value, AsyncIterator | Iterator) for value in item.arguments.values())
            for item in items
        )

    def _arguments_of(self, items: list[_Item]) -> list[Arguments]:
        """A function may work in place, so a run that may be repeated gets copies."""
        if not self._can_split(items):
            return [item.arguments for item in items]
        return [(copy_result if i.is_for_a_peer else copy_buffers)(i.arguments) for i in items]

    def _for_callers(self, error: BaseException, items: list[_Item]) -> BaseException:
        """An error's text and attributes may hold any caller's input."""
        if len({item.origin for item in items}) == 1:
            return error
        name = self._function.name
        logger.error("a batch of %r, which served several clients, raised", name, exc_info=error)
        message = f"the batch of {name!r} served other clients too, so see the server's log"
        return only_the_type(error, message)

    def _split(self, batch: Batch, error: BaseException) -> None:
        logger.info("a batch of %r raised, and is split", self._function.name, exc_info=error)
        items, batch.items = list(batch.items), {}
        middle = len(items) // 2
        self._halves.extendleft(Batch(half) for half in (items[middle:], items[:middle]) if half)

    def _fail(self, batch: Batch, error: BaseException) -> None:
        if not batch.items:
            name = self._function.name
            logger.warning("a batch of %r raised after its callers left", name, exc_info=error)
        for item in list(batch.items):
            batch.answer(item, error)


def _is_for_the_task(error: BaseException) -> bool:
    """Whether it is Ctrl-C or a cancellation, and so no outcome for a caller."""
    has_interrupt = BaseExceptionGroup("", [error]).subgroup(KeyboardInterrupt) is not None
    return has_interrupt or is_cancellation(error)


def _copy_each(items: list[_Item], rows: Outcomes) -> list[Any]:
    """Before anything else runs here, which might write to the memory that the rows point into."""
    for index, item in enumerate(items):
        # A local caller may keep its row for long, so that must not keep the whole array alive.
        if isinstance(rows[index], BaseException) or (rows.are_private and item.is_for_a_peer):
            continue
        try:
            # A local caller may also count on the identity of a list or a record.
            rows[index] = (copy_result if item.is_for_a_peer else copy_buffers)(rows[index])
        except Exception as error:  # say, no memory for the copy
            rows[index] = error
    return rows
