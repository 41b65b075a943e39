"""What a child tells its owner of its start and its stop, and what the owner makes of that.

In order, a child reports that it is "ready", that its server has "closed", and that its teardown
has "ended". It reports "failed" in place of the first or the last, and "log" at any time.
"""

import logging
from typing import Any

from .._connection.failures import describe, summarize, to_error
from .._errors import RPCConnectionLost, RPCError, RPCTimeout
from .._protocol import Code, Failure
from .._runtime import Condition, Runtime
from .._server import Server
from . import logs
from .plan import Plan

logger = logging.getLogger("trpc")

#: How long a child may take to stop when nobody wants to wait, as after Ctrl-C.
SHORTEST_GRACE = 0.5
# What an interpreter may need to exit, or a busy one to notice the order to stop.
_LEEWAY = 5.0

# How asyncio, trio and anyio refuse to start a loop inside another.
_NESTED_LOOP = (
    "from a running event loop",
    "event loop is already running",
    "while another loop is running",
    "run() from inside a run()",
    "Already running",
)


def ready(server: Server) -> list[Any]:
    return ["ready", server.address]


def closed(server: Server) -> list[Any]:
    """With whether the server has failed, which makes the child's exit code 1."""
    return ["closed", server._error is not None]


def ended() -> list[Any]:
    return ["ended"]


def failed(error: BaseException, server: Server | None) -> list[Any]:
    # A teardown may raise the very error that failed the server, which its callers have had.
    if server is not None and error is server._error:
        return ended()
    message = summarize(error)
    if isinstance(error, RuntimeError) and any(words in message for words in _NESTED_LOOP):
        message += "; a factory that runs an event loop of its own needs one_thread=True"
    return ["failed", *describe(Code.RAISED, message, error)]


def first_of(*errors: Exception | None) -> Exception | None:
    """The error that a block raises for several, with the others as its notes."""
    raised = [error for error in errors if error is not None]
    for other in raised[1:]:
        raised[0].add_note(f"Also: {other}")
    return raised[0] if raised else None


class Reports:
    """What one child has reported so far."""

    def __init__(self, name: str, plan: Plan, runtime: Runtime) -> None:
        self._name = name
        self._grace = plan.grace
        self._longest_close = plan.longest_close
        self._runtime = runtime
        self._changed = Condition()
        self._start: list[Any] | None = None
        self._has_closed = self._server_has_failed = False
        #: Whether the teardown has ended, well or badly.
        self.is_torn_down = False
        #: How the child has ended, as in "exited with code 1". No report comes after that.
        self.end: str | None = None
        self._stop_error: RPCError | None = None

    @property
    def stop_error(self) -> RPCError | None:
        """Why the child did not stop in good order. With `grace=0`, nobody asked that it should."""
        return self._stop_error if self._grace else None

    def add(self, report: list[Any]) -> None:
        if report[0] == "log":
            logs.deliver(report[1], self._name)
            return
        if self._start is None:
            self._start = report
        elif report[0] == "closed":
            self._has_closed, self._server_has_failed = True, report[1]
        else:
            self._has_closed = self.is_torn_down = True
            if report[0] == "failed":
                self._stop_error = self._error_of(report, "failed in its teardown")
        self._changed.notify()

    def note_end(self, how: str, *, is_clean: bool) -> None:
        self.end = how
        # A death before the server had closed is no matter of the teardown: its callers are told.
        has_failed = not is_clean and not (self._server_has_failed and self.is_torn_down)
        if self._has_closed and has_failed and self._stop_error is None:
            message = f"{self._name} {how} during its teardown"
            self._stop_error = RPCConnectionLost(message, ChildProcessError(message))
        self._changed.notify()

    async def wait_ready(self) -> str:
        """The child's address. Raises if the child failed to start."""
        await self._changed.wait_for(lambda: self._start or self.end, self._runtime)
        if self._start is None:
            message = f"{self._name} {self.end} while it started"
            raise RPCConnectionLost(message, ChildProcessError(message), may_have_run=False)
        if self._start[0] == "failed":
            raise self._error_of(self._start, "failed to start")
        return str(self._start[1])

    async def wait_end(self) -> None:
        await self._changed.wait_for(lambda: self.end, self._runtime)

    async def wait_stop(self, calls_grace: float = 0) -> None:
        """After the order to stop: wait for the end, or until it is time to kill the child.

        The server has `calls_grace` for its calls, and then its own timeouts. The teardown has the
        plan's `grace`, of which exit handlers and other threads get the rest.
        """
        runtime, wait_for = self._runtime, self._changed.wait_for
        seconds = calls_grace + max(self._longest_close + _LEEWAY, self._grace)
        if not await wait_for(lambda: self._has_closed or self.end, runtime, seconds):
            return self._note_kill(f"its server did not close within {seconds:g} s")
        seconds = max(self._grace, SHORTEST_GRACE)
        deadline = runtime.now() + seconds
        if not await wait_for(lambda: self.is_torn_down or self.end, runtime, seconds):
            return self._note_kill(f"its teardown outlasted grace={self._grace:g} s")
        seconds = max(deadline - runtime.now(), _LEEWAY)
        if not await wait_for(lambda: self.end, runtime, seconds):
            self._note_kill(f"a thread or an exit handler outlasted grace={self._grace:g} s")

    def note_hurry(self) -> None:
        """The child of a hurried block has had its time, and is about to be killed."""
        has_started = self._start is not None and self._start[0] != "failed"
        owes_teardown = has_started and not self.is_torn_down and self.end is None
        if owes_teardown and not isinstance(self._stop_error, RPCTimeout):
            logger.warning(
                "%s was killed before its teardown had ended, since it has only %g s after an "
                "exception or a cancellation has left its block, or its group is lost",
                self._name,
                SHORTEST_GRACE,
            )

    def _note_kill(self, reason: str) -> None:
        message = f"{self._name} was killed: {reason}. If it needs longer, give a larger grace"
        logger.warning("%s", message)
        self._stop_error = self._stop_error or RPCTimeout(message)

    def _error_of(self, report: list[Any], what: str) -> RPCError:
        _, _, message, trace, cause = report
        return to_error(Failure(Code.RAISED, f"{self._name} {what}: {message}", trace, cause))
