"""Where Ctrl-C may land on trio, which raises it in whatever code is running.

Inside a `protected` function, trio defers it to the main task's next checkpoint. Inside an
`interruptible` one, it is raised at once. The innermost mark counts. Our tasks and our entry
points are protected, and our calls of users' code are interruptible.

The marks are only noted until trio is in use, so that a program on asyncio need not import it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

unapplied_marks: list[tuple[Callable[..., Any], bool]] = []


def protected(function: Function) -> Function:
    unapplied_marks.append((function, True))
    return function


def interruptible(function: Function) -> Function:
    unapplied_marks.append((function, False))
    return function
