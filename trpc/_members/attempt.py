"""A pool's or a group's call, as it is sent to one member."""

import copy
from collections.abc import Callable

from .._client import Channel
from .._client.call import ClientCall
from .._codec import Parcel, Received


class Attempt(ClientCall):
    """It tells its owner what becomes of it, where a plain call would wake its caller."""

    def __init__(
        self,
        call: ClientCall,
        payload: bytes | Parcel | None,
        channel: Channel,
        on_end: "Callable[[Attempt], None]",
    ) -> None:
        assert payload is not None
        self.call = call
        self.channel = channel
        self._on_end: Callable[[Attempt], None] | None = on_end
        self.method, self.mode, self.window = call.method, call.mode, call.window
        self.deadline, self.timeout = call.deadline, call.timeout
        self.payload, self.size, self.depth = payload, len(payload), call.depth
        if isinstance(payload, Parcel):
            # To be sent, a parcel may move into memory that belongs to that one connection.
            self.payload = copy.copy(payload)
            self.sources_runtime, self.sources_context = call.sources_runtime, call.sources_context
            self.spent_sources = call.spent_sources

    def end(
        self, error: BaseException | None = None, reply: bytes | Received | None = None
    ) -> None:
        if self.take("end"):
            self.payload, self._error, self._reply = None, error, reply
            self.on_sent = None
            on_end, self._on_end = self._on_end, None  # it may refer back here
            assert on_end is not None
            on_end(self)

    @property
    def error(self) -> BaseException | None:
        return self._error

    @property
    def reply(self) -> bytes | Received | None:
        return self._reply

    def note_queued(self, is_queued: bool) -> None:
        self.call.note_queued(is_queued)

    def is_live(self) -> bool:
        """Whether its handler may still run. A cancellation is confirmed once it does not."""
        connection = self.connection
        return self.state != "done" or (
            connection is not None and self.id in connection.session.calls
        )


def mark_sent(call: ClientCall) -> None:
    call.take("begin to send")
    call.mark_sent()
