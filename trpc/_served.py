"""Which call the running code serves."""

from contextvars import ContextVar
from typing import Protocol


class Served(Protocol):
    #: The calls that its handler has in flight.
    nested_calls: set[object]

    def is_current(self) -> bool:
        """Whether this is its handler's task, thread or child, and no task that may outlive it."""

    def time_left_to_inherit(self) -> float:
        """How long the calls that its handler makes may take."""


served: ContextVar[Served | None] = ContextVar("trpc.served", default=None)
