"""A server as a whole program: a spawned child, or `trpc serve`. Only these handle a signal."""

import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from functools import partial
from inspect import isawaitable
from typing import Any

import anyio

from ._runtime import ThreadJob, current_runtime
from ._runtime.lone_error import lone_error
from ._server import Server, serve
from ._server.service_threads import OneThread, TorchModes


class _SignalsOfForks:
    """Gives each fork of this process the signal handling that it would have in a plain script.

    With ours, a fork would outlive `terminate()`, and would report that signal to this process's
    event loop, through the wakeup descriptor that they share.
    """

    def __init__(self) -> None:
        self._handlers: dict[signal.Signals, tuple[Any, Any]] = {}
        self._forking_thread = threading.local()
        if callable(signal.getsignal(signal.SIGINT)):  # the event loop's own
            self.undo(signal.SIGINT, signal.default_int_handler)
        os.register_at_fork(
            before=self._block, after_in_parent=self._unblock, after_in_child=self._reset
        )

    def undo(self, number: signal.Signals, before: Any) -> None:
        """In forks, replace the present handler with the one that there was `before`."""
        self._handlers[number] = signal.getsignal(number), before or signal.SIG_DFL

    def _block(self) -> None:
        # A fork may be sent a signal before it has run a line of Python.
        self._forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._handlers)

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking_thread.mask)

    def _reset(self) -> None:
        if self._handlers:  # a fork of a fork keeps what that one has set up
            signal.set_wakeup_fd(-1)
        for number, (ours, before) in self._handlers.items():
            if signal.getsignal(number) is ours:
                signal.signal(number, before)
        self._handlers = {}
        self._unblock()


async def serve_until_stopped(
    make_service: Callable[[], Any],
    address: str,
    options: dict[str, Any],
    grace: float | None,
    on_ready: Callable[[Server], Coroutine[Any, Any, None]],
    *,
    one_thread: bool = False,
    on_closed: Callable[[Server], None] = lambda server: None,
) -> BaseException | None:
    """Serve until SIGTERM or a shutdown. Returns the error that the server failed with, if any.

    `on_ready` runs beside the server, and is cancelled when that has closed. `on_closed` is
    called after that, and before the service's teardown. With no `grace`, signals are left alone,
    for a process that is not ours.
    """
    forks = None if grace is None else _SignalsOfForks()
    async with AsyncExitStack() as stack:
        thread = stack.enter_context(OneThread()) if one_thread else None
        service = await _open_service(make_service, thread, stack)
        torch_modes = TorchModes()
        signals = None if forks is None else _receive_sigterm(forks, stack)
        with lone_error():
            async with serve(service, address, **options) as server:
                # In time for the first call, which needs a handshake and so more turns of the loop.
                server._dispatcher.workers.adopt(thread, torch_modes)
                async with anyio.create_task_group() as tasks:
                    if signals is not None and grace is not None:
                        tasks.start_soon(_drain_on_sigterm, signals, server, grace)
                    tasks.start_soon(on_ready, server)
                    await server.wait_closed()
                    tasks.cancel_scope.cancel()
        on_closed(server)
    return server._error


async def _open_service(
    make_service: Callable[[], Any], thread: OneThread | None, stack: AsyncExitStack
) -> Any:
    if thread is None:
        if _is_plain_manager(service := make_service()):
            service = stack.enter_context(service)
    else:

        def make() -> tuple[Any, int]:
            if _is_plain_manager(made := make_service()):
                manager, made = made, made.__enter__()
                stack.push_async_exit(partial(_exit_on, thread, manager))
            return made, _current_gpu()

        job = ThreadJob(make)
        thread.submit(job.run_and_finish)
        await job.wait(current_runtime())
        service, gpu = job.result()
        # Each thread has a current GPU of its own. The factory's choice must hold on this one too,
        # for tensor_device="cuda" and for `async def` handlers.
        if gpu:
            sys.modules["torch"].cuda.set_device(gpu)
    if isinstance(service, AbstractAsyncContextManager):
        return await stack.enter_async_context(service)
    return await service if isawaitable(service) else service


def _is_plain_manager(made: Any) -> bool:
    """Only contextlib's own: any other object with `__enter__` may itself be the service."""
    return isinstance(made, AbstractContextManager) and type(made).__module__ == "contextlib"


async def _exit_on(thread: OneThread, manager: Any, *exc_info: Any) -> Any:
    job = ThreadJob(partial(manager.__exit__, *exc_info))
    thread.submit(job.run_and_finish)
    # A handler that was left behind may never free the thread, so that wait can be cancelled.
    await (job.wait if thread.is_left_busy else job.see_through)(current_runtime())
    return job.result()


def _current_gpu() -> int:
    """This thread's. Choosing a GPU initializes CUDA; asking would do so too, and take seconds."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return int(cuda.current_device()) if cuda and cuda.is_initialized() else 0


def _receive_sigterm(forks: _SignalsOfForks, stack: AsyncExitStack) -> AsyncIterator[int]:
    before = signal.getsignal(signal.SIGTERM)
    signals = stack.enter_context(anyio.open_signal_receiver(signal.SIGTERM))
    forks.undo(signal.SIGTERM, before)
    # Whoever started this program may have blocked it, and masks are inherited.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    return signals


async def _drain_on_sigterm(signals: AsyncIterator[int], server: Server, grace: float) -> None:
    await anext(signals)
    server.shutdown_nowait(grace)
    await anext(signals)  # a second one leaves no grace
    server.shutdown_nowait()
