"""Whose task a batch is, and on which thread a plain function runs.

A batch is no caller's child, since each caller must be able to leave while the others stay. It is
a task in the nursery of the server that it works for, and uses that server's threads.

A batched function may also be called where no server runs on the event loop: in a unit test, before
a child serves, or under `asyncio.run` in a plain handler. Nobody has a nursery to offer there, so
the task is the loop's own. It is still cancelled when its last caller leaves.
"""

import threading
from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context, ContextVar
from functools import partial
from typing import Any

from .._runtime import Task, ThreadJob, current_runtime, portable_context, start_thread
from .._server.call import ServerCall
from .._server.dispatcher import Dispatcher, open_dispatchers
from .._server.service_threads import one_thread_of_program
from .function import BatchFunction

# Calls a plain function on some thread, and gives its result.
Runner = Callable[[Callable[[], Any]], Awaitable[Any]]
_Body = Callable[[Task], Awaitable[None]]

# A batch serves no one call, so this tells a batch that it calls which server they work for.
_server_of_batch: ContextVar[Dispatcher | None] = ContextVar("trpc.server_of_batch", default=None)


class ServerOwner:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.runtime = dispatcher.runtime
        self._dispatcher = dispatcher

    def start(self, body: _Body, name: str, context: Context) -> Task:
        dispatcher = self._dispatcher

        async def run(task: Task) -> None:
            _server_of_batch.set(dispatcher)
            try:
                await body(task)
            finally:
                dispatcher.batch_count -= 1
                if dispatcher.refusal is not None:
                    dispatcher.changed.notify()

        dispatcher.batch_count += 1
        return dispatcher.nursery.start(run, f"batch of {name!r}", context)

    def cancel(self, task: Task) -> None:
        task.cancel(self._dispatcher.settings.cancel_again_after)

    def note_held(self, thread: threading.Thread | None) -> None:
        self._dispatcher.workers.note_batch_held(thread)

    async def run_in_thread(self, name: str, function: Callable[[], Any]) -> Any:
        return await self._dispatcher.workers.run_batch(name, _in_this_context(function))


class LoopOwner:
    """`dispatcher` is that of a server on another loop, or of one that is stopping."""

    def __init__(self, dispatcher: Dispatcher | None) -> None:
        self.runtime = current_runtime()
        self._workers = None if dispatcher is None else dispatcher.workers

    def start(self, body: _Body, name: str, context: Context) -> Task:
        return self.runtime.start_guest(body, f"batch of {name!r}", context)

    def cancel(self, task: Task) -> None:
        task.cancel()

    async def run_in_thread(self, name: str, function: Callable[[], Any]) -> Any:
        # Not on a worker: each of them may be in `asyncio.run`, waiting for this batch.
        workers, function = self._workers, _in_this_context(function)
        job = ThreadJob(function) if workers is None else workers.make_job(function)
        shared = one_thread_of_program.get() if workers is None else workers.one_thread
        if shared is None or shared.is_closed:
            start_thread("batch", job.run_and_finish)
        elif shared.thread is threading.current_thread():
            job.run_and_finish()
        else:
            shared.submit(job.run_and_finish)
        await job.see_through(self.runtime)
        return job.result()


Owner = ServerOwner | LoopOwner


def choose_owner(function: BatchFunction, call: ServerCall | None, context: Context) -> Owner:
    """For a batch whose first caller has this context, and serves this call."""
    known = call.dispatcher if call is not None else context.get(_server_of_batch)
    candidates = [known] if known in open_dispatchers else list(_offering(function))
    for dispatcher in candidates:
        # A server that stops waits for its batches, so background work must not add more for ever.
        is_needed = dispatcher.refusal is None or (call is not None and call.task is not None)
        if is_needed and dispatcher.runtime.runs_in_this_thread():
            return ServerOwner(dispatcher)
    return LoopOwner(candidates[0] if candidates else known)


def _offering(function: BatchFunction) -> Iterable[Dispatcher]:
    """The servers that offer this function, or any method of its instance."""
    instance = getattr(function.function, "__self__", None)

    def is_ours(offered: Callable[..., Any]) -> bool:
        if instance is not None:
            return getattr(offered, "__self__", None) is instance
        return getattr(offered, "__wrapped__", None) is function.function

    for dispatcher in list(open_dispatchers):
        if any(is_ours(handler.function) for handler in dispatcher.handlers.values()):
            yield dispatcher


def _in_this_context(function: Callable[[], Any]) -> Callable[[], Any]:
    return partial(portable_context().run, function)
