"""The calls of a map, each in a task of its own."""

import inspect
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

from .._client import Caller
from .._client.verbs import CallBuilder
from .._connection.tracebacks import drop_our_frames
from .._errors import RPCRemoteError
from .._protocol import Mode
from .._runtime import Condition, Nursery, Task, interruptible, is_cancellation
from .window import Outcome, Window

logger = logging.getLogger("trpc")

#: One item's call, which has not begun.
Prepared = Callable[[], Awaitable[Any]]

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


def caller_of(function: object) -> Caller | None:
    """The caller of the client that `function` is a method of, if it is one."""
    if isinstance(function, partial) and isinstance(kind := function.func, type):
        return function.args[0] if issubclass(kind, CallBuilder) else None
    return None


def may_change(item: object) -> bool:
    """Whether an iterator could fill this same object with its next item."""
    return type(item) not in _IMMUTABLE


def error_for_user(error: BaseException, culprit: str, task: Task) -> BaseException:
    """What to raise for `error` in the user's loop. Ctrl-C and our own cancellation pass on."""
    if isinstance(error, KeyboardInterrupt) or (task.cancel_called and is_cancellation(error)):
        raise error
    if task.cancel_called:
        logger.warning("%s raised after the map's block was left", culprit, exc_info=error)
    if is_cancellation(error) or isinstance(error, StopIteration | StopAsyncIteration):
        disguise = RuntimeError(f"{culprit} raised {error!r}")  # it would end that loop in silence
        disguise.__cause__ = error
        return disguise
    return error


class Calls:
    def __init__(
        self, nursery: Nursery, window: Window, function: Any, *, return_exceptions: bool
    ) -> None:
        self.are_remote = caller_of(function) is not None
        self._nursery = nursery
        self._window = window
        self._function = function
        self._return_exceptions = return_exceptions
        self._one_began = Condition()
        self._starting: deque[tuple[Prepared, Outcome]] = deque()  # the window bounds it

    async def start_before_item_changes(self, item: Any) -> None:
        """A remote call has copied the item by then, and any other has run to its first wait."""
        prepared, is_copied = self.prepare(item, copy=True)
        outcome = self.start(prepared)
        if not is_copied and may_change(item):
            await self._one_began.wait_for(lambda: outcome.has_begun, self._nursery.runtime)

    def prepare(self, item: Any, *, copy: bool) -> tuple[Prepared, bool]:
        """Also says whether the item is no longer needed. Any thread may prepare a remote call."""
        try:
            awaitable = self._function(item)
            if copy and isinstance(awaitable, CallBuilder):
                caller = awaitable._caller
                request, _ = caller.snapshot(awaitable._make(Mode.UNARY))
                return partial(caller.call, request), True
        except Exception as error:
            return partial(_raise, error), True
        if not (self.are_remote or inspect.isawaitable(awaitable)):
            raise TypeError(
                f"trpc.map awaits what its function returns, but {self._function!r} returned a "
                f"value of type {type(awaitable).__name__}; give it an async function, or a "
                "client's method that is no stream"
            )
        return lambda: awaitable, False

    def start(self, prepared: Prepared) -> Outcome:
        outcome = self._window.open()
        self._starting.append((prepared, outcome))
        self._nursery.start(self._run_next, "call of a map")
        return outcome

    async def _run_next(self, task: Task) -> None:
        """Calls begin in the order of their items, although trio shuffles new tasks."""
        prepared, outcome = self._starting.popleft()
        outcome.has_begun = True
        self._one_began.notify()
        try:
            outcome.value = await _call(prepared)
        except BaseException as raised:
            error = error_for_user(raised, "the function of a map", task)
            if isinstance(error, RPCRemoteError):
                drop_our_frames(error)
            if self._return_exceptions and isinstance(error, Exception):
                outcome.value = error
            else:
                outcome.error = error
            del error
        self._window.end(outcome)
        del outcome, prepared  # an error's traceback holds this frame


@interruptible
async def _call(prepared: Prepared) -> Any:
    return await prepared()


def _raise(error: Exception) -> NoReturn:
    raise error
