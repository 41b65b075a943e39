"""Nurseries, waits and threads, each in a native trio and a native asyncio version.

These are on every call's path, where anyio would cost a third of a round trip, and where its
cancel scopes would break `finally: await clean_up()` on asyncio. All else is written once.
"""

from .backends import (
    Backend,
    check_backend,
    current_runtime,
    is_cancellation,
    run_loop,
    runtime_for_task,
)
from .base import Nursery, Runtime, Task, TaskBody, Waiter, Watch
from .block import Block, is_clean_exit
from .condition import Condition, Job
from .interrupts import interruptible, protected
from .line import Line
from .threads import (
    ThreadJob,
    ThreadPool,
    portable_context,
    run_in_thread,
    run_on_loop,
    start_thread,
)

__all__ = [
    "Backend",
    "Block",
    "Condition",
    "Job",
    "Line",
    "Nursery",
    "Runtime",
    "Task",
    "TaskBody",
    "ThreadJob",
    "ThreadPool",
    "Waiter",
    "Watch",
    "check_backend",
    "current_runtime",
    "interruptible",
    "is_cancellation",
    "is_clean_exit",
    "portable_context",
    "protected",
    "run_in_thread",
    "run_loop",
    "run_on_loop",
    "runtime_for_task",
    "start_thread",
]
