"""The threads of plain handlers. The loop decides who gets one, so no lock is needed."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .._errors import RPCCancelled, RPCOverloaded
from .._options import ServerSettings
from .._runtime import Condition, Runtime, ThreadJob, ThreadPool, start_thread
from .._served import Served
from .service_threads import IDLE_THREADS_END_WITHIN, OneThread, TorchModes

logger = logging.getLogger("trpc")

# How long a call queues before we look whether the threads might be waiting for it.
_DEADLOCK_SUSPECTED_AFTER = 2.0


class Hold:
    """Keeps a thread from its next job until the result of its last one has been read."""

    #: Set by the job, if its result is one that the next job could change.
    is_needed = False
    is_released = False
    #: Whether anybody still waits for the result.
    is_awaited = True

    def __init__(self) -> None:
        self._changed = Condition()

    def release(self) -> None:
        self.is_released = True
        self._changed.notify()

    def block(self) -> None:
        self._changed.block_until(lambda: self.is_released)


class Workers:
    """Functions share `num_workers` threads, at which connections take turns.

    Each generator has a fresh thread, since it may never end.
    """

    def __init__(self, runtime: Runtime, settings: ServerSettings) -> None:
        self._runtime = runtime
        self._settings = settings
        self._pool = ThreadPool("worker", settings.num_workers)
        self._free = settings.num_workers
        # Each connection's waiting calls, which max_calls bounds. The first connection is next.
        self._queues: OrderedDict[object, OrderedDict[Condition, None]] = OrderedDict()
        self._functions: dict[ThreadJob[Any], Served | None] = {}
        self._batches: dict[ThreadJob[Any], str] = {}  # the functions that are batches, with names
        self._held: set[ThreadJob[Any]] = set()  # the functions that nobody waits for
        #: Called when `held_count` has changed.
        self.on_held: Callable[[], None] = lambda: None
        self._generators: dict[ThreadJob[Any], threading.Thread] = {}
        self._ending: list[threading.Thread] = []  # of generators that have returned
        self._has_warned = self._is_closed = False
        self._keepers = 0
        self._torch_modes: TorchModes | None = None
        self.one_thread: OneThread | None = None

    @property
    def are_all_busy(self) -> bool:
        return not self._free

    @property
    def held_count(self) -> int:
        return len(self._held)

    def held_batches(self) -> set[str]:
        return {name for job, name in self._batches.items() if job in self._held}

    def note_held(self, job: ThreadJob[Any]) -> None:
        """Nobody waits for this job any more. A thread cannot be interrupted, so it runs on."""
        if job in self._functions and job not in self._held:
            self._held.add(job)
            self.on_held()

    def note_batch_held(self, thread: threading.Thread | None) -> None:
        for job in self._batches:
            if thread is not None and job.thread is thread:
                self.note_held(job)

    def adopt(self, one_thread: OneThread | None, torch_modes: TorchModes) -> None:
        """Before the first call: what the service's factory has left for its handlers."""
        self.one_thread, self._pool = one_thread, one_thread or self._pool
        self._torch_modes = torch_modes or None

    async def reserve(self, connection: object, method: str) -> None:
        """Wait for a thread. Then call `start_function`, or `release`."""
        if self._free:
            self._free -= 1
            return
        turn, queue = Condition(), self._queues.setdefault(connection, OrderedDict())
        queue[turn] = None
        try:
            suspicion = None if self._has_warned else _DEADLOCK_SUSPECTED_AFTER
            if not await turn.wait_for(lambda: turn not in queue, self._runtime, suspicion):
                self._warn_if_deadlocked(method)
                await turn.wait_for(lambda: turn not in queue, self._runtime)
        except BaseException:
            if queue.pop(turn, True):  # its turn had just come
                self.release()
            elif not queue:
                del self._queues[connection]
            raise

    def release(self) -> None:
        if not self._queues:
            self._free += 1
            return
        connection, queue = self._queues.popitem(last=False)
        queue.popitem(last=False)[0].notify()
        if queue:
            self._queues[connection] = queue

    def start_function(
        self, function: Callable[[], Any], call: Served | None, hold: Hold | None = None
    ) -> ThreadJob[Any]:
        job = self.make_job(function)
        work = job.run if hold is None else partial(self._run_and_hold, job, hold)
        try:
            self._pool.submit(work, partial(self._runtime.post, self._end_function, job))
        except RuntimeError as error:
            self.release()
            raise RPCOverloaded(f"the call was refused: {error}") from error
        self._functions[job] = call
        return job

    async def run_batch(self, method: str, function: Callable[[], Any]) -> Any:
        """A batched method takes its turns at the threads as a connection does."""
        await self.reserve(method, method)
        if self._is_closed:
            raise RPCCancelled(f"the server shut down before the batch of {method!r} began")
        job = self.start_function(function, None)
        self._batches[job] = method
        try:
            # Although its callers may all leave, the next batch must not start beside this one.
            await job.see_through(self._runtime)
        finally:
            del self._batches[job]
        return job.result()

    def start_generator(self, function: Callable[[], Any], method: str) -> ThreadJob[Any]:
        # A generator is refused rather than queued, since those before it may never end.
        if len(self._generators) >= (most := self._settings.max_stream_threads):
            raise RPCOverloaded(f"{method!r} was refused at max_stream_threads={most}")
        job = self.make_job(function)

        def run() -> None:
            job.run()
            self._runtime.post(self._end_generator, job)

        try:
            self._generators[job] = start_thread("generator", run)
        except RuntimeError as error:
            raise RPCOverloaded(f"{method!r} was refused: {error}") from error
        return job

    def close(self) -> None:
        """A thread that is still busy is left behind, and ends when its handler returns."""
        self._is_closed = True
        for job, method in self._batches.items():
            if not job.is_done:
                logger.warning("a batch of %r still runs in its thread; it is left behind", method)
                job.finish(RPCCancelled(f"the server shut down during the batch of {method!r}"))
        self._end_threads_if_due()

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """A plain session needs a thread for its rollback, even after its server has crashed."""
        self._keepers += 1
        try:
            yield
        finally:
            self._keepers -= 1
            self._end_threads_if_due()

    def _end_threads_if_due(self) -> None:
        if self._keepers or not self._is_closed:
            return
        if self.one_thread is not None:
            self.one_thread.is_left_busy = bool(self._functions or self._generators)
        else:
            self._pool.close()
            self._pool.join(IDLE_THREADS_END_WITHIN, but={job.thread for job in self._functions})
        for thread in self._ending:
            thread.join()

    def make_job(self, function: Callable[[], Any]) -> ThreadJob[Any]:
        modes = self._torch_modes
        return ThreadJob(function if modes is None else partial(modes.run, function))

    def _run_and_hold(self, job: ThreadJob[Any], hold: Hold) -> None:
        job.run()
        if hold.is_needed:
            self._runtime.post(job.finish)
            hold.block()

    def _end_function(self, job: ThreadJob[Any]) -> None:
        del self._functions[job]
        if job in self._held:
            self._held.remove(job)
            self.on_held()
        job.finish()
        self.release()

    def _end_generator(self, job: ThreadJob[Any]) -> None:
        self._ending = [*filter(threading.Thread.is_alive, self._ending), self._generators.pop(job)]
        job.finish()

    def _warn_if_deadlocked(self, method: str) -> None:
        calls = self._functions.values()
        if not self._has_warned and calls and all(call and call.nested_calls for call in calls):
            self._has_warned = True
            logger.warning(
                "%r has queued for %g s while all num_workers=%d threads wait for remote calls. If "
                "those lead back to this server, it is deadlocked: raise num_workers, or make the "
                "calling handlers `async def`",
                method,
                _DEADLOCK_SUSPECTED_AFTER,
                self._settings.num_workers,
            )
