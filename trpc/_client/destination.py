"""Where a client's calls go: one server's channel, or a pool or a group of them."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, Literal

from .._codec import Decoder, Encoder, Parcel, Received
from .._connection.failures import summarize
from .._errors import RPCCancelled, RPCConnectionLost
from .._options import ClientSettings
from .._runtime import Condition, Nursery
from .call import ClientCall
from .end import ClientEnd, MakeError

State = Literal["connecting", "ready", "lost", "closed"]
Arguments = tuple[Any, dict[str, Any], dict[str, Any] | None]  # args, kwargs and metadata


class Destination(ABC):
    """Its attributes may be read from anywhere. `submit` and `cancel` run on the loop."""

    def __init__(self, nursery: Nursery, address: str, settings: ClientSettings, name: str) -> None:
        self._name = name
        self.nursery = nursery
        self.runtime = nursery.runtime
        self.address = address
        self.settings = settings
        self.encoder = Encoder(settings.limits, settings.admitted)
        self.state: State = "connecting"
        self.changed = Condition()
        #: Its one connection, if it has that: from the handshake until it has closed.
        self.end: ClientEnd | None = None
        #: Why new calls fail at once, if they do.
        self.make_error: MakeError | None = None
        #: Whether the first attempt has found a listener, or has found that there is none.
        self.has_dialled = False
        #: The thread that is blocked in `RPCClient.close`, if any.
        self.closing_thread: int | None = None

    @abstractmethod
    def submit(self, call: ClientCall) -> None:
        """Send an encoded call, now or later. It ends exactly once."""

    @abstractmethod
    def cancel(self, call: ClientCall, error: BaseException | None = None) -> None: ...

    def close(self) -> None:
        """Fail every call now, and begin to stop in good order."""
        self._close_with(partial(RPCCancelled, f"{self._name} was closed"))

    def on_crash(self, error: BaseException) -> None:
        message = f"{self._name} failed: {summarize(error)}"
        self._close_with(partial(RPCConnectionLost, message, error))

    def encode(self, call: ClientCall, stream_types: tuple[type, ...]) -> bytes | Parcel:
        payload, call.depth = self.encoder.encode_arguments(
            call.method, call.args, call.kwargs, call.metadata, stream_types
        )
        return payload

    def copy_arguments(self, call: ClientCall, payload: bytes | Parcel) -> Arguments:
        """What `encode` made, as values again, which share nothing with the caller's."""
        decoder = Decoder(self.settings.limits, None, self.settings.admitted)
        if isinstance(payload, bytes):
            return decoder.decode_arguments(payload, [])
        received = Received(payload.body, payload.data_view().toreadonly())
        return decoder.decode_arguments(received, payload.streams)

    @abstractmethod
    def _close_with(self, make_error: MakeError) -> None: ...

    def _accept(self, call: ClientCall) -> bool:
        """The first step of `submit`. If it returns False, the call has failed."""
        if self.make_error is not None:
            call.end(self.make_error(may_have_run=False))
        elif call.parent is not None:
            call.parent.nested_calls.add(call)
        return self.make_error is None
