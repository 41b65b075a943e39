"""Which kind of loop is running, and running one of a named kind."""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Literal, TypeVar, get_args

from .base import Runtime
from .on_asyncio import AsyncioRuntime

T = TypeVar("T")
Backend = Literal["asyncio", "trio", "uvloop"]

_of_this_thread = threading.local()


def check_backend(backend: str) -> None:
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be 'asyncio', 'trio' or 'uvloop', not {backend!r}")


def run_loop(backend: Backend, main: Callable[[], Coroutine[Any, Any, T]]) -> T:
    if backend == "trio":
        import trio

        return trio.run(main)
    if backend == "uvloop":
        import uvloop
    with asyncio.Runner(loop_factory=uvloop.new_event_loop if backend == "uvloop" else None) as run:
        return run.run(main())


def current_runtime() -> Runtime:
    """A new handle on the loop that runs this task."""
    trio = sys.modules.get("trio")
    if trio is not None and trio.lowlevel.in_trio_task():
        from .on_trio import TrioRuntime

        return TrioRuntime()
    try:
        return AsyncioRuntime(asyncio.get_running_loop())
    except RuntimeError:
        raise RuntimeError("this must be awaited under trio or asyncio") from None


def is_cancellation(error: BaseException) -> bool:
    """Whether it only says that a task was stopped, on either back end. A group may say more."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_cancellation, error.exceptions))
    cancelled_on_trio = getattr(sys.modules.get("trio"), "Cancelled", ())
    return isinstance(error, (asyncio.CancelledError, cancelled_on_trio, GeneratorExit))


def runtime_for_task(likely: Runtime) -> Runtime:
    """What this task waits with: `likely`, unless the task runs on another loop."""
    if likely.runs_in_this_thread():
        return likely
    # One handle for all of that loop's tasks, so that a burst of replies wakes it only once.
    loop = _running_loop()
    if getattr(_of_this_thread, "loop", None) is not loop:
        _of_this_thread.runtime = current_runtime()
        _of_this_thread.loop = loop
    runtime: Runtime = _of_this_thread.runtime
    return runtime


def _running_loop() -> object:
    trio = sys.modules.get("trio")
    if trio is not None and trio.lowlevel.in_trio_task():
        return trio.lowlevel.current_trio_token()
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return object()  # for `current_runtime` to refuse
