"""Listening and dialling on a stream socket: what `unix://` and `tls://` have in common."""

import errno
import logging
import socket
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import anyio

from .._errors import ProtocolError, RPCAuthError
from .._runtime import Nursery, Runtime, Task, Watch
from .address import Address
from .base import HANG_UPS_TO_BLAME_THE_PEER, Dialer, Link, Listener, TransportSettings
from .binding import Binding
from .stream_link import StreamLink

logger = logging.getLogger("trpc")

L = TypeVar("L", bound=StreamLink)

_ACCEPTS_PER_TURN = 32
_PAUSE_AFTER_ACCEPT_FAILS = 0.5
# A client that has had this long for its greeting may have to make room for another.
FAIR_GREETING_SECONDS = 0.5


async def _proof_key(runtime: Runtime, settings: TransportSettings) -> bytes | None:
    return None if settings.key is None else (await settings.key.derive(runtime)).proof_key


class StreamListener(Listener, Generic[L]):
    _key: bytes | None
    _runtime: Runtime

    def __init__(self, address: Address, settings: TransportSettings) -> None:
        self._binding = Binding(address)
        self.address = str(self._binding.address)
        self._settings = settings
        self._readable: Watch | None = None
        # The links whose greetings have not ended, oldest first, and when each began.
        self._strangers: dict[L, float] = {}

    async def start(self, nursery: Nursery, on_link: Callable[[Link], None]) -> None:
        self._runtime = nursery.runtime
        self._key = await _proof_key(self._runtime, self._settings)
        self._readable = self._runtime.watch(self._binding.socket.fileno())
        nursery.start(partial(self._accept, on_link), "acceptor")

    def close(self) -> None:
        if self._readable is not None:
            self._readable.close()
            self._readable = None
        self._binding.close()

    @abstractmethod
    def _make_link(self, sock: socket.socket, origin: Any) -> L:
        """Takes what `socket.accept` returns."""

    @abstractmethod
    async def _greet(self, link: L) -> None:
        """Raises RPCAuthError or ProtocolError to refuse the client."""

    async def _accept(self, on_link: Callable[[Link], None], task: Task) -> None:
        while self._readable is not None:
            await self._readable.wait()
            for _ in range(0 if self._readable is None else _ACCEPTS_PER_TURN):
                try:
                    link = self._make_link(*self._binding.socket.accept())
                except (BlockingIOError, ConnectionAbortedError):
                    break
                except OSError as error:
                    await self._make_room(error)
                    break
                link.admit = self._admit
                on_link(link)

    async def _make_room(self, error: OSError) -> None:
        """After a failed accept. Nothing says when to try again: the socket stays readable."""
        if error.errno in (errno.EMFILE, errno.ENFILE) and self._strangers:
            await self._runtime.waiter().wait(FAIR_GREETING_SECONDS)
            cutoff = self._runtime.now() - FAIR_GREETING_SECONDS
            for link in [link for link, since in self._strangers.items() if since <= cutoff]:
                del self._strangers[link]
                link.end_stream(error)
        else:
            logger.error("cannot accept a client at %s: %s", self.address, error)
            await self._runtime.waiter().wait(_PAUSE_AFTER_ACCEPT_FAILS)

    async def _admit(self, link: L) -> bool:
        origin = f" from {link.peer_address}" if link.peer_address else ""
        self._strangers[link] = self._runtime.now()
        try:
            with anyio.fail_after(self._settings.heartbeat_timeout):
                await self._greet(link)
        except (RPCAuthError, ProtocolError) as error:
            logger.warning("refused a client at %s%s: %s", self.address, origin, error)
            return False
        except OSError as error:
            logger.debug("a client%s left %s: %s", origin, self.address, error)
            return False
        finally:
            self._strangers.pop(link, None)
        return True


class StreamDialer(Dialer):
    #: What it says of a peer that it hangs up on every greeting.
    _why_it_hangs_up: str

    def __init__(self, address: Address, settings: TransportSettings) -> None:
        self._address = address
        self._settings = settings
        self._hang_ups = 0

    async def dial(self, runtime: Runtime, on_reached: Callable[[], None]) -> Link:
        key = await _proof_key(runtime, self._settings)
        hang_ups, self._hang_ups = self._hang_ups, 0
        try:
            return await self._connect(runtime, key, on_reached)
        except (ConnectionResetError, BrokenPipeError) as error:
            self._hang_ups = hang_ups + 1
            if self._hang_ups < HANG_UPS_TO_BLAME_THE_PEER:
                raise
            raise ProtocolError(
                f"the peer hangs up on every greeting, so {self._why_it_hangs_up}"
            ) from error

    @abstractmethod
    async def _connect(
        self, runtime: Runtime, key: bytes | None, on_reached: Callable[[], None]
    ) -> Link:
        """Connect and greet."""
