"""The threads of plain handlers. The loop decides who gets one, so no lock is needed."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from .._errors import RPCOverloaded
from .._options import ServerSettings
from .._runtime import Condition, Runtime, ThreadJob, ThreadPool, start_thread
from .._served import Served
from .service_threads import OneThread, TorchModes

logger = logging.getLogger("trpc")

# How long a call queues before we look whether the threads might be waiting for it.
_DEADLOCK_SUSPECTED_AFTER = 2.0
_IDLE_THREADS_END_WITHIN = 5.0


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
        self._functions: dict[ThreadJob[Any], Served] = {}
        self._generators: dict[ThreadJob[Any], threading.Thread] = {}
        self._ending: list[threading.Thread] = []  # of generators that have returned
        self._has_warned = False
        self._torch_modes: TorchModes | None = None
        self.one_thread: OneThread | None = None

    @property
    def are_all_busy(self) -> bool:
        return not self._free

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

    def start_function(self, function: Callable[[], Any], call: Served) -> ThreadJob[Any]:
        job = self._make_job(function)
        try:
            self._pool.submit(job.run, partial(self._runtime.post, self._end_function, job))
        except RuntimeError as error:
            self.release()
            raise RPCOverloaded(f"the call was refused: {error}") from error
        self._functions[job] = call
        return job

    def start_generator(self, function: Callable[[], Any], method: str) -> ThreadJob[Any]:
        # It does not queue: to wait for an endless stream would be to hang.
        if len(self._generators) >= (most := self._settings.max_stream_threads):
            raise RPCOverloaded(f"{method!r} was refused at max_stream_threads={most}")
        job = self._make_job(function)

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
        self._pool.close()
        busy = {job.thread for job in self._functions}
        if self.one_thread is not None and self._generators:
            busy.add(self.one_thread.thread)
        self._pool.join(_IDLE_THREADS_END_WITHIN, but=busy)
        for thread in self._ending:
            thread.join()

    def _make_job(self, function: Callable[[], Any]) -> ThreadJob[Any]:
        modes = self._torch_modes
        return ThreadJob(function if modes is None else partial(modes.run, function))

    def _end_function(self, job: ThreadJob[Any]) -> None:
        del self._functions[job]
        job.finish()
        self.release()

    def _end_generator(self, job: ThreadJob[Any]) -> None:
        self._ending = [*filter(threading.Thread.is_alive, self._ending), self._generators.pop(job)]
        job.finish()

    def _warn_if_deadlocked(self, method: str) -> None:
        calls = self._functions.values()
        if not self._has_warned and calls and all(call.nested_calls for call in calls):
            self._has_warned = True
            logger.warning(
                "%r has queued for %g s while all num_workers=%d threads wait for remote calls. If "
                "those lead back to this server, it is deadlocked: raise num_workers, or make the "
                "calling handlers `async def`",
                method,
                _DEADLOCK_SUSPECTED_AFTER,
                self._settings.num_workers,
            )
