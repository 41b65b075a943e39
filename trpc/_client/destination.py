"""Where a client's calls go: one server's channel, or a pool or a group of them."""

from abc import ABC, abstractmethod
from typing import Any, Literal

from .._codec import Decoder, Encoder, Parcel, Received
from .._options import ClientSettings
from .._runtime import Condition, Nursery
from .call import ClientCall
from .end import ClientEnd, MakeError

State = Literal["connecting", "ready", "lost", "closed"]
Arguments = tuple[Any, dict[str, Any], dict[str, Any] | None]  # args, kwargs and metadata


class Destination(ABC):
    """Its attributes may be read from anywhere. `submit` and `cancel` run on the loop."""

    def __init__(self, nursery: Nursery, address: str, settings: ClientSettings) -> None:
        self.nursery = nursery
        self.runtime = nursery.runtime
        self.address = address
        self.settings = settings
        self.encoder = Encoder(settings.limits, (), settings.admitted, provisional=True)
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

    def encode(self, call: ClientCall, stream_types: tuple[type, ...]) -> bytes | Parcel:
        return self.encoder.encode_arguments(
            call.method, call.args, call.kwargs, call.metadata, stream_types
        )

    def copy_arguments(self, call: ClientCall, payload: bytes | Parcel) -> Arguments:
        """What `encode` made, as values again, which share nothing with the caller's."""
        decoder = Decoder(self.settings.limits, None, self.settings.admitted)
        if isinstance(payload, bytes):
            return decoder.decode_arguments(payload, [])
        received = Received(payload.body, payload.data_view().toreadonly())
        return decoder.decode_arguments(received, payload.streams)
