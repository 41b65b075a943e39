"""What a service's factory leaves in its thread, for the threads of its plain handlers.

Some state belongs to a thread: an SQLite connection, or torch's grad mode. With `one_thread`, the
factory and the handlers share the one thread that has it. Otherwise each handler's thread is given
torch's part of that state, which is the part whose loss would go unnoticed.
"""

import sys
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, Self, TypeVar

from .._runtime import ThreadJob, ThreadPool, start_thread

T = TypeVar("T")

IDLE_THREADS_END_WITHIN = 5.0


class OneThread(ThreadPool):
    """Unlike other pools it takes work from any thread, since its thread is always there.

    Its `with` block spans the service's life, so that a batch finds it before and after the server.
    """

    is_closed = False
    #: Whether the server left a handler running on it.
    is_left_busy = False

    def __init__(self) -> None:
        super().__init__("service", 1)
        self.thread = start_thread("service", self._serve)
        self._threads.append(self.thread)
        #: The step that each generator's thread waits for, so that its stack can be found.
        self.steps: dict[threading.Thread | None, ThreadJob[Any]] = {}

    def __enter__(self) -> Self:
        one_thread_of_program.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.is_closed = True
        self.close()
        if not self.is_left_busy:
            self.join(IDLE_THREADS_END_WITHIN)

    def submit(self, work: Callable[[], object], then: Callable[[], object] | None = None) -> None:
        self._queue.put((work, then))

    def run_step(self, context: Context, step: Callable[[], Any]) -> Any:
        """For a generator's own thread, which waits for credit and then has each step run here.

        So a stream whose reader is slow holds up no other call.
        """
        waiting = threading.current_thread()
        job = self.steps[waiting] = ThreadJob(partial(context.run, step))
        self.submit(job.run_and_finish)
        job.block()
        del self.steps[waiting]
        return job.result()


one_thread_of_program: ContextVar[OneThread | None] = ContextVar("trpc.one_thread", default=None)


class TorchModes:
    """The calling thread's modes of torch that a new thread would lack. It never imports torch."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []
        self._thread = threading.local()
        torch = sys.modules.get("torch")
        if torch is None:
            return
        if torch.is_inference_mode_enabled():
            self._steps.append(partial(self._enter, torch.inference_mode))
        if not torch.is_grad_enabled():
            self._steps.append(partial(torch.set_grad_enabled, False))
        if torch.cuda.is_initialized() and (index := torch.cuda.current_device()):
            self._steps.append(partial(torch.cuda.set_device, index))
        if (device := torch.empty(0).device).type != "cpu":
            self._steps.append(partial(torch.set_default_device, device))

    def __bool__(self) -> bool:
        return bool(self._steps)

    def run(self, function: Callable[[], T]) -> T:
        """A thread gets the modes only once, so a handler can change them as a script could."""
        if not hasattr(self._thread, "has_them"):
            self._thread.has_them = True
            for step in self._steps:
                step()
        return function()

    def _enter(self, make_mode: Callable[[], Any]) -> None:
        self._thread.mode = make_mode()  # it lasts as long as this object
        self._thread.mode.__enter__()
