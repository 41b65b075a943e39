"""A session on the client: which connection its calls take, and how its block is left.

To the rest of the client, a session is a stream with no items. It counts as sent once the server
has opened it, and it ends when the server's generator has.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from .._connection.base import Connection
from .._connection.stream import Stream
from .._errors import RPCCancelled, RPCConnectionLost, RPCError
from .._protocol import ClientWire, Kind, Offer

#: In the task or the thread of an upload: the session, if one of its plain methods reads it.
feeding: "ContextVar[OpenSession | None]" = ContextVar("trpc.feeding", default=None)


class OpenSession:
    """Its attributes may be read from anywhere. Its methods run on the loop."""

    #: Set once the block is being left, or the session has ended without that.
    is_leaving = has_ended = False
    #: Whether the server was told to resume the generator, before the session ended.
    has_said_leave = False
    #: Whether the server has said that the generator ended as it was asked to, with no error.
    is_confirmed = False
    #: Whether one of its calls was given up. That one may be stuck, and the end waits for it.
    has_cancelled_call = False
    _is_clean = False
    _error_class: type[RPCCancelled | RPCConnectionLost] = RPCCancelled

    def __init__(
        self,
        channel: Any,
        connection: Connection[ClientWire],
        id: int,
        method: str,
        offer: Offer,
    ) -> None:
        """`channel` is the destination of its calls, even if a pool has opened it."""
        self.channel = channel
        self.connection = connection
        self.id = id
        self.offer = offer
        self.method = method
        self.one_way_callers = 0
        self._reason = "its block has been left"

    def make_error(self, *, may_have_run: bool) -> RPCError:
        message = f"the session {self.method!r} has ended: {self._reason}"
        return self._error_class(message, may_have_run=may_have_run)

    def is_plain(self, method: str) -> bool:
        return self.offer.method(method).kind in (Kind.FUNCTION, Kind.GENERATOR)

    def check_no_deadlock(self, method: str, streams: Sequence[Any]) -> None:
        """A plain method that waits for an item keeps the session's other plain methods waiting."""
        is_fed_by_us = feeding.get() is self or any(
            getattr(stream._client, "within", None) is self and self.is_plain(stream._inlet.method)
            for stream in streams
            if isinstance(stream, Stream)
        )
        if is_fed_by_us and self.is_plain(method):
            raise RuntimeError(
                f"the call of {method!r} would deadlock: a session's plain methods run one at a "
                "time, so one cannot feed another's stream argument; make either an `async def`"
            )

    def on_end(self, error: BaseException | None) -> None:
        self.has_ended = True
        if error is not None:
            self._reason = str(error)
        if isinstance(error, RPCConnectionLost):
            self._error_class = RPCConnectionLost

    def leave(self, is_clean: bool) -> None:
        self.is_leaving, self._is_clean = True, is_clean
        self.say_leave_if_due()

    def say_leave_if_due(self) -> None:
        """One-way calls that have not been sent yet go first, since the server will run them."""
        is_due = self.is_leaving and not (self._is_clean and self.one_way_callers)
        if is_due and not (self.has_said_leave or self.has_ended):
            self.has_said_leave = True
            self.connection.wire.leave(self.id, self._is_clean)
            self.connection.flush()
