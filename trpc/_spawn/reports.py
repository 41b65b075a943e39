"""What a child tells its owner of its start, and what the owner makes of that."""

from typing import Any

from .._errors import RPCConnectionLost, RPCError
from .._failures import describe, summarize, to_error
from .._protocol import Code, Failure
from .._server import Server

# How asyncio, trio and anyio refuse to start a loop inside another.
_NESTED_LOOP = (
    "from a running event loop",
    "event loop is already running",
    "while another loop is running",
    "run() from inside a run()",
    "Already running",
)


def ready(server: Server, one_thread: bool) -> list[Any]:
    """With the methods that share the one thread, if there is one."""
    handlers = server._dispatcher.handlers.values()
    return ["ready", server.address, [h.name for h in handlers if h.is_threaded and one_thread]]


def failed(error: BaseException) -> list[Any]:
    message = summarize(error)
    if isinstance(error, RuntimeError) and any(words in message for words in _NESTED_LOOP):
        message += "; a factory that runs an event loop of its own needs one_thread=True"
    return ["failed", *describe(Code.RAISED, message, error)]


def read_start(report: list[Any], name: str) -> tuple[str, list[str]]:
    """The address and the methods that `ready` gave. Raises if the child failed."""
    if report[0] == "ready":
        return report[1], report[2]
    _, _, message, trace, cause = report
    raise to_error(Failure(Code.RAISED, f"{name} failed to start: {message}", trace, cause))


def died_while_starting(death: str) -> RPCError:
    message = f"{death} while it started"
    return RPCConnectionLost(message, ChildProcessError(message), may_have_run=False)
