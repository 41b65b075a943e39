"""One place in a pool or a group."""

from collections.abc import Callable
from typing import Any, Literal

from .._client import Channel
from .._connection.failures import summarize
from .._runtime import Task
from .launcher import Child

MemberState = Literal["starting", "ready", "unresponsive", "lost", "draining", "stopped"]

_PROBLEMS: dict[MemberState, str] = {
    "starting": "it is starting",
    "unresponsive": "it has calls, and has stopped answering",
    "lost": "its connection was lost",
    "draining": "it is finishing its calls, and then stops",
    "stopped": "it has stopped",
}


class Member:
    """One place in a pool or a group. It stays the same object when its process is restarted."""

    def __init__(
        self, name: str, index: int, make_client: Callable[[Channel], Any], *, is_ours: bool
    ) -> None:
        self._name = name
        self._index = index
        self._make_client = make_client
        self._is_ours = is_ours
        self._state: MemberState = "starting"
        self._restarts = 0
        self._child: Child | None = None  # the present one, or the last
        self._is_running = False
        self._has_started = False  # whether any process of it has, with its `on_start`
        self._is_leaving = False
        self._error: Exception | None = None  # why it last ended, or failed to start
        self._on_start_error: Exception | None = None
        self._task: Task | None = None

    def __repr__(self) -> str:
        return f"<trpc.Member {self._name}, {self.state}>"

    @property
    def client(self) -> Any:
        """A client of its present process alone: blocking if the block was entered by `with`."""
        if self._child is None:
            raise RuntimeError(f"{self._name} has not started yet")
        return self._make_client(self._child.channel)

    @property
    def pid(self) -> int | None:
        """On its own host. None until it has started, and for a server that is not ours."""
        return None if self._child is None else self._child.pid

    @property
    def address(self) -> str | None:
        if self._child is None:
            return None if self._is_ours else self._name
        return self._child.channel.address

    @property
    def state(self) -> MemberState:
        """Only a member that is "ready" gets new calls."""
        child = self._child
        is_lost = self._state == "ready" and child is not None and child.channel.state != "ready"
        return "lost" if is_lost else self._state

    @property
    def problem(self) -> str | None:
        """Why it is not ready, or None if it is."""
        state, child = self.state, self._child
        if state == "ready":
            return None
        is_absent = state in ("starting", "lost") and self._is_running and not self._is_leaving
        if is_absent and child is not None and (reason := child.channel.why_not_ready()):
            return reason
        if state == "starting" and self._is_running:
            before = f"; before that, {self._why_failed()}" if self._error else ""
            return f"its on_start has not finished{before}"
        has_failed = self._error is not None and state not in ("unresponsive", "draining")
        return self._why_failed() if has_failed else _PROBLEMS[state]

    @property
    def restarts(self) -> int:
        return self._restarts

    def _why_failed(self) -> str:
        if (error := self._error) is not None and error is self._on_start_error:
            return f"on_start raised {summarize(error)}"
        return str(error)

    def _named(self, text: object) -> str:
        return str(text) if self._name in str(text) else f"{self._name}: {text}"
