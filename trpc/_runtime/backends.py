"""Which kind of loop is running, and running one of a named kind."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from typing import Any, Literal, TypeVar, get_args

from .base import Runtime
from .on_asyncio import AsyncioRuntime

T = TypeVar("T")
Backend = Literal["asyncio", "trio", "uvloop"]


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
    return likely if likely.runs_in_this_thread() else current_runtime()
