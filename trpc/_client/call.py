"""One call on the client, from its verb to its end, and the queue in which it may have to wait."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context
from typing import Any, Literal, Self

from .._codec import Parcel, Received
from .._connection.base import Connection
from .._connection.devices import to_device
from .._connection.stream import Inlet
from .._limits import LARGE, Limits
from .._protocol import ClientSession, Mode
from .._runtime import Runtime, Waiter
from .._served import Served

State = Literal["unsent", "being read", "sent", "done"]
Step = Literal["begin to send", "finish sending", "end"]

# A step that has no entry does not happen. Only a call that was "sent" may have run.
_NEXT_STATE: dict[State, dict[Step, State]] = {
    "unsent": {"begin to send": "being read", "end": "done"},
    "being read": {"finish sending": "sent", "end": "done"},
    "sent": {"end": "done"},
    "done": {},
}


class ClientCall:
    """Its verb fills it in, in any thread. Once submitted, it belongs to the client's loop."""

    # Defaults, which most calls never change, and so need not set.
    timeout: float | None = None
    block = True
    metadata: dict[str, Any] | None = None
    window: int | None = None
    #: The call whose handler makes this one, and whose deadline it may inherit.
    parent: Served | None = None
    #: When its caller gives up, and when the server is to. They differ by the caller's scopes.
    expiry = deadline = math.inf
    #: Its arguments, once they are encoded.
    payload: bytes | Parcel | None = None
    size = 0
    depth = 0
    #: Whether its payload is still being copied from a GPU, so that it must wait in the backlog.
    needs_device = False
    #: Where its stream arguments are read: on which loop, if not the client's, and in what context.
    sources_runtime: Runtime | None = None
    sources_context = Context()
    #: The stream arguments that any attempt has begun to read, if middleware can try again.
    spent_sources: list[Any] | None = None
    upload_ids = range(0)
    inlet: Inlet | None = None
    on_sent: Callable[[], None] | None = None

    state: State = "unsent"
    waiting_since = 0.0
    connection: Connection[ClientSession] | None = None
    id = -1
    waiter: Waiter | None = None
    #: Whether it waits for one of the server's threads, as far as the server has said.
    is_queued = False
    #: For a call of a group: the ranks' calls, whose results together are its own.
    parts: "Sequence[ClientCall]" = ()
    _error: BaseException | None = None
    _reply: bytes | Received | None = None

    def __init__(self, method: str, args: Any, kwargs: dict[str, Any], mode: int) -> None:
        self.method = method
        self.args = args
        self.kwargs = kwargs
        self.mode = mode

    def with_arguments(self, args: Any, kwargs: dict[str, Any], metadata: dict[str, Any]) -> Self:
        """A fresh call with the same options, for one attempt of middleware's."""
        attempt = copy.copy(self)
        attempt.args, attempt.kwargs, attempt.metadata = args, kwargs, metadata
        attempt.payload = None
        return attempt

    def take(self, step: Step) -> bool:
        state = _NEXT_STATE[self.state].get(step)
        self.state = state or self.state
        return state is not None

    def mark_sent(self) -> None:
        """Its arguments have been read, and are on their way."""
        if not self.take("finish sending"):
            return
        if self.on_sent is not None:
            self.on_sent()
        if self.inlet is not None:
            self.inlet.mark_sent()
        elif self.mode == Mode.ONE_WAY:
            self.end()

    def end(
        self, error: BaseException | None = None, reply: bytes | Received | None = None
    ) -> None:
        if not self.take("end"):
            return
        self.payload = self.on_sent = None
        if self.parent is not None:
            self.parent.nested_calls.discard(self)
        if self.inlet is not None:
            self.inlet.end(error)
        else:
            self._error, self._reply = error, reply
        if self.waiter is not None:
            self.waiter.wake()

    def note_queued(self, is_queued: bool) -> None:
        self.is_queued = is_queued

    async def move_result_to_device(self, runtime: Runtime) -> None:
        for part in self.parts:
            await part.move_result_to_device(runtime)
        if self.connection is not None:
            await to_device(runtime, self.connection.decoder, self._reply)

    def result(self) -> Any:
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # its traceback refers back here
        reply, self._reply = self._reply, None
        if self.parts:
            parts, self.parts = self.parts, ()
            return [part.result() for part in parts]
        return None if reply is None or self.connection is None else self.connection.decode(reply)


class Backlog:
    """Calls that wait for a connection, or for room on it. Their waiting callers bound it."""

    def __init__(self) -> None:
        self.size = 0
        self.count = 0
        self._in_order: OrderedDict[ClientCall, None] = OrderedDict()
        # Large calls that have stepped aside, so that they hold up no small one.
        self._overtaken: OrderedDict[ClientCall, None] = OrderedDict()

    def __iter__(self) -> Iterator[ClientCall]:
        return iter([*self._overtaken, *self._in_order])

    def oldest(self) -> ClientCall | None:
        return next(iter(self._overtaken or self._in_order), None)

    def is_overfull(self, limits: Limits) -> bool:
        is_too_large = self.count > 1 and self.size > limits.max_buffered_bytes
        return is_too_large or self.count > limits.max_in_flight

    def add(self, call: ClientCall) -> None:
        self._in_order[call] = None
        self.size += call.size
        self.count += 1

    def discard(self, call: ClientCall) -> None:
        for queue in (self._in_order, self._overtaken):
            if queue.pop(call, True) is None:
                self.size -= call.size
                self.count -= 1

    def take_next(self, session: ClientSession) -> ClientCall | None:
        """The next call that may be sent now."""
        for queue in (self._overtaken, self._in_order):
            while queue and session.has_slot():
                head = next(iter(queue))
                if session.has_room(head.size) and not head.needs_device:
                    self.discard(head)
                    return head
                if queue is self._overtaken or head.size <= LARGE:
                    break
                self._overtaken[head] = queue.pop(head)
        return None
