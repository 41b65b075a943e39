"""`unix://`: listening, dialling, and the greeting in which both sides prove the key."""

import hmac
import logging
import os
import socket
from collections.abc import Callable
from functools import partial

import anyio

from .._errors import ProtocolError, RPCAuthError
from .._runtime import Nursery, Runtime, Task, Watch
from . import forks
from .address import Address
from .base import HANG_UPS_TO_BLAME_THE_PEER, Dialer, Link, Listener, TransportSettings
from .binding import Binding
from .shared_memory import Budget
from .unix_link import UnixLink, peer_credentials

logger = logging.getLogger("trpc")

_MAGIC = b"trpc-unix\x01"
_PROOF_SIZE = 32
_ACCEPTS_PER_TURN = 32
_PAUSE_AFTER_ACCEPT_FAILS = 0.5


class _Greeting:
    """Both sides say whether they have a key, with a nonce. With keys, each then proves its own."""

    def __init__(
        self, runtime: Runtime, sock: socket.socket, address: Address, key: bytes | None
    ) -> None:
        self._runtime = runtime
        self._socket = sock
        self._address = address
        self._key = key
        self._own = _MAGIC + bytes([key is not None]) + os.urandom(32)

    async def as_client(self) -> None:
        self._check_user()
        self._socket.sendall(self._own)
        theirs = await self._receive_opening()
        if self._compare_keys(theirs):
            self._socket.sendall(self._proof(b"client", self._own + theirs))
            await self._receive_proof(self._proof(b"server", self._own + theirs))

    async def as_server(self) -> None:
        self._check_user()
        theirs = await self._receive_opening()
        self._socket.sendall(self._own)
        if self._compare_keys(theirs):
            try:
                await self._receive_proof(self._proof(b"client", theirs + self._own))
            except RPCAuthError:
                self._socket.sendall(bytes(_PROOF_SIZE))  # a refusal, which gives nothing away
                raise
            self._socket.sendall(self._proof(b"server", theirs + self._own))

    def _check_user(self) -> None:
        """A name without a file has no permissions to keep other users out."""
        credentials = peer_credentials(self._socket) if self._address.is_abstract else None
        if credentials is not None and credentials[1] not in (0, os.geteuid()):
            raise RPCAuthError(f"the peer at {self._address} belongs to another user")

    def _compare_keys(self, theirs: bytes) -> bool:
        has_key = self._key is not None
        if bool(theirs[len(_MAGIC)]) != has_key:
            lacking = "the other side" if has_key else "this side"
            raise RPCAuthError(f"at {self._address}, {lacking} has no key; give both the same one")
        return has_key

    def _proof(self, role: bytes, openings: bytes) -> bytes:
        assert self._key is not None
        return hmac.digest(self._key, role + openings, "sha256")

    async def _receive_proof(self, expected: bytes) -> None:
        if not hmac.compare_digest(await self._receive(_PROOF_SIZE), expected):
            raise RPCAuthError(f"the keys differ at {self._address}; give both sides the same one")

    async def _receive_opening(self) -> bytes:
        return await self._receive(len(self._own), _MAGIC)

    async def _receive(self, size: int, prefix: bytes = b"") -> bytes:
        data = b""
        while len(data) < size:
            try:
                part = self._socket.recv(size - len(data))
            except BlockingIOError:
                await self._runtime.wait_ready(self._socket.fileno())
                continue
            if not part:
                raise ConnectionResetError("the peer hung up during the greeting")
            data += part
            if not prefix.startswith(data[: len(prefix)]):
                raise ProtocolError(
                    "the peer does not speak this version of trpc's unix:// protocol "
                    "(is it on ipc://?)"
                )
        return data


async def _proof_key(runtime: Runtime, settings: TransportSettings) -> bytes | None:
    return None if settings.key is None else (await settings.key.derive(runtime)).proof_key


class _AcceptedLink(UnixLink):
    """The server greets in the connection's own task, so that a slow client holds up no other."""

    def __init__(self, runtime: Runtime, sock: socket.socket, listener: "UnixListener") -> None:
        super().__init__(runtime, sock, listener.budget)
        self._listener = listener

    async def open(self, nursery: Nursery, wake_sender: Callable[[], None]) -> bool:
        listener = self._listener
        greeting = _Greeting(self._runtime, self._socket, listener.binding.address, listener.key)
        try:
            with anyio.fail_after(listener.settings.heartbeat_timeout):
                await greeting.as_server()
        except (RPCAuthError, ProtocolError) as error:
            logger.warning("refused a client at %s: %s", listener.address, error)
            return False
        except OSError as error:
            logger.debug("a client left %s: %s", listener.address, error)
            return False
        return await super().open(nursery, wake_sender)


class UnixListener(Listener):
    key: bytes | None

    def __init__(self, address: Address, settings: TransportSettings) -> None:
        self.binding = Binding(address)
        self.address = str(address)
        self.settings = settings
        self.budget = Budget(settings.max_shared_memory)
        self._readable: Watch | None = None

    async def start(self, nursery: Nursery, on_link: Callable[[Link], None]) -> None:
        self.key = await _proof_key(nursery.runtime, self.settings)
        self._readable = nursery.runtime.watch(self.binding.socket.fileno())
        nursery.start(partial(self._accept, nursery.runtime, on_link), "acceptor")

    def close(self) -> None:
        if self._readable is not None:
            self._readable.close()
            self._readable = None
        self.binding.close()

    async def _accept(self, runtime: Runtime, on_link: Callable[[Link], None], task: Task) -> None:
        while self._readable is not None:
            await self._readable.wait()
            for _ in range(0 if self._readable is None else _ACCEPTS_PER_TURN):
                try:
                    sock, _ = self.binding.socket.accept()
                except (BlockingIOError, ConnectionAbortedError):
                    break
                except OSError as error:
                    # Out of descriptors. Nothing says when that ends: the socket stays readable.
                    logger.error("cannot accept a client at %s: %s", self.address, error)
                    await runtime.waiter().wait(_PAUSE_AFTER_ACCEPT_FAILS)
                    break
                sock.setblocking(False)
                forks.guard(sock.fileno())
                on_link(_AcceptedLink(runtime, sock, self))


class UnixDialer(Dialer):
    def __init__(self, address: Address, settings: TransportSettings) -> None:
        self._address = address
        self._settings = settings
        self._budget = Budget(settings.max_shared_memory)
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
                "the peer hangs up on every greeting, so it is another user's, or no trpc server "
                "of this scheme (is it on ipc://?)"
            ) from error

    async def _connect(
        self, runtime: Runtime, key: bytes | None, on_reached: Callable[[], None]
    ) -> Link:
        sock = socket.socket(socket.AF_UNIX)
        try:
            forks.guard(sock.fileno())
            sock.setblocking(False)
            sock.connect(self._address.socket_name)
            on_reached()
            await _Greeting(runtime, sock, self._address, key).as_client()
        except BaseException:
            forks.forget(sock.fileno())
            sock.close()
            raise
        return UnixLink(runtime, sock, self._budget)
