"""The interface that every transport offers."""

import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._codec import SharedBuffer
from .._runtime import Nursery, Runtime
from .keys import Key

# A frame, and the shared memory that is attached to it.
Arrival = tuple[bytes | memoryview, memoryview | None]

# Consecutive failed handshakes before we blame the peer. A single one also happens to a server
# that is shutting down.
HANG_UPS_TO_BLAME_THE_PEER = 4


@dataclass(frozen=True, slots=True)
class TransportSettings:
    key: Key | None
    heartbeat_timeout: float
    max_shared_memory: int
    tls: ssl.SSLContext | None = None


class Link(ABC):
    """One life of one connection. One task receives from it, and any task of its loop may send."""

    is_closed = False
    # Who the client is, on a server's open link, where the transport can tell.
    peer_address: str | None = None
    peer_certificate: dict[str, Any] | None = None

    async def open(self, nursery: Nursery, wake_sender: Callable[[], None]) -> bool:
        """Finish the transport's handshake, and start its tasks. False if the peer was refused.

        `wake_sender` is called when the link has bytes left over, and needs `drain`.
        """
        return True

    @abstractmethod
    async def receive(self) -> list[Arrival]:
        """Let other tasks run, and return the frames that have arrived, which may be none.

        Raises OSError once the connection has ended, and ProtocolError for junk.
        """

    @abstractmethod
    def send(self, frame: bytes, attachment: SharedBuffer | None = None) -> None:
        """Write what fits, and queue the rest. The protocol's credit is what bounds the queue."""

    def send_borrowed(self, frame: memoryview) -> None:
        """The same, for memory that may change or be freed as soon as this returns."""
        self.send(bytes(frame))

    async def drain(self) -> None:  # noqa: B027 (most links take all at once)
        """Write what is queued."""

    @abstractmethod
    def _release(self) -> None:
        """It ends the waits in `receive` and `drain`."""

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._release()

    def share(self, size: int) -> SharedBuffer | None:
        """Memory that can be attached to a frame, if there is any. Any thread may ask."""
        return None

    def share_in_common(self, size: int) -> SharedBuffer | None:
        """The same, for other links of this loop to carry too. No peer can write to it."""
        return None

    def carries(self, shared: SharedBuffer) -> bool:
        return False


class Listener(ABC):
    address: str

    @abstractmethod
    async def start(self, nursery: Nursery, on_link: Callable[[Link], None]) -> None:
        """Start the acceptor. `on_link` must see to it that each link is closed."""

    @abstractmethod
    def close(self) -> None:
        """Release the address, whether started or not. Close the links first."""


class Dialer(ABC):
    @abstractmethod
    async def dial(self, runtime: Runtime, on_reached: Callable[[], None]) -> Link:
        """One attempt. `on_reached` is called as soon as something listens at the address.

        Raises OSError if nobody is there, RPCAuthError if the keys differ, and ProtocolError if
        what answers is no trpc server.
        """

    def close(self) -> None:  # noqa: B027 (most dialers hold nothing)
        """Close the last link first."""
