"""A connection inside TLS.

OpenSSL works on buffers in memory, and we move its bytes to and from the socket. That takes one
system call for a whole frame, where `ssl.SSLSocket` makes one or two for each 16 KiB.
"""

import errno
import os
import socket
import ssl
import struct
import threading
from collections.abc import Awaitable
from typing import Any

from .._codec import SharedBuffer
from .._errors import ProtocolError
from .._limits import KIB
from .._runtime import Nursery, Runtime, Task
from .base import Arrival
from .silence import keep_alive, wait_for_silence
from .stream_link import FRAME, HEADER, StreamLink

_RECORD_SIZE = 16 * KIB  # the most that TLS encrypts in one piece
# What is encrypted or decrypted in one go stays in the processor's cache. It also bounds OpenSSL's
# buffers, which never shrink.
_BATCH_SIZE = 256 * KIB
_DISCARD_ON_CLOSE = struct.pack("ii", 1, 0)


class _Scratch(threading.local):
    """Where a thread's links read to. Each has emptied it before another runs."""

    def __init__(self) -> None:
        self.view = memoryview(bytearray(_BATCH_SIZE))


_scratch = _Scratch()


class TlsLink(StreamLink):
    _tls: ssl.SSLObject

    def __init__(self, runtime: Runtime, sock: socket.socket, heartbeat_timeout: float) -> None:
        super().__init__(runtime, sock)
        self._heartbeat_timeout = heartbeat_timeout
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._has_leftovers = False  # whether more than the greeting was read from the socket
        #: How many more bytes the peer may send before its greeting ends.
        self.greeting_allowance = 1024 * KIB

    async def connect(self, host: str, port: int) -> None:
        """Takes a host by number."""
        code = self._socket.connect_ex((host, port))
        while code in (errno.EINPROGRESS, errno.EALREADY):
            await self._writable.wait()
            code = self._socket.connect_ex((host, port))
        if code not in (0, errno.EISCONN):
            raise OSError(code, os.strerror(code))
        # A client that keeps dialling a free port of its own host is given that port in the end.
        if self._socket.getsockname() == self._socket.getpeername():
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _DISCARD_ON_CLOSE)
            raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))

    async def read_ahead(self, most: int = _RECORD_SIZE) -> None:
        """Wait for more of the peer's handshake or greeting."""
        data = await self._receive_from_socket(most)
        self.greeting_allowance -= len(data)
        if self.greeting_allowance < 0:
            raise ProtocolError("the peer's TLS handshake is too long")
        self._incoming.write(data)

    async def shake_hands(self, context: ssl.SSLContext, server_name: str | None) -> None:
        """Only a client gives a `server_name`."""
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        keep_alive(self._socket, self._heartbeat_timeout)
        self._tls = context.wrap_bio(
            self._incoming, self._outgoing, server_name is None, server_name
        )
        while not self._advance_handshake():
            await self.drain()
            await self.read_ahead()
        await self.drain()

    def certificate(self) -> dict[str, Any] | None:
        """The peer's, if it was verified."""
        return self._tls.getpeercert() or None

    def channel_binding(self) -> bytes:
        """Bytes that both ends of this connection know, and that no other connection has."""
        binding = self._tls.get_channel_binding("tls-unique")
        assert binding
        return binding

    async def send_greeting(self, data: bytes) -> None:
        self._tls.write(data)
        await super().send_greeting(self._outgoing.read())

    async def receive_greeting(self, most: int) -> bytes:
        while True:
            try:
                data = self._tls.read(most)
            except ssl.SSLWantReadError:
                await self.read_ahead()
                continue
            if not data:
                raise ConnectionResetError("the peer hung up during the greeting")
            self._has_leftovers = bool(self._incoming.pending or self._tls.pending())
            return data

    def send(self, frame: bytes | memoryview, attachment: SharedBuffer | None = None) -> None:
        if not self._can_write or self._end is not None:
            return
        header = HEADER.pack(FRAME, len(frame))
        if len(frame) <= _RECORD_SIZE:
            self._tls.write(header + frame)
        else:
            self._tls.write(header)
            self._encrypt(memoryview(frame))
        self._write_encrypted()

    def send_borrowed(self, frame: memoryview) -> None:
        self.send(frame)  # encrypting it is the one copy

    async def end_if_silent(self, task: Task) -> None:
        await wait_for_silence(self._runtime, self._socket, self._heartbeat_timeout)
        if not self.is_closed:
            # Or the kernel would deliver what is left, should the network come back.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _DISCARD_ON_CLOSE)
            self.end_stream(TimeoutError(errno.ETIMEDOUT, "the peer's host has fallen silent"))

    def _start(self, nursery: Nursery) -> None:
        nursery.start(self.end_if_silent, "watcher of the network")

    def _release(self) -> None:
        super()._release()
        # Now, and not when the garbage collector comes, which knows nothing of OpenSSL's memory.
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        vars(self).pop("_tls", None)

    def _advance_handshake(self) -> bool:
        """Returns whether it is over."""
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            self._write_encrypted()  # after a failure, the alert that tells the peer why
        return True

    def _encrypt(self, data: memoryview) -> None:
        for start in range(0, len(data), _BATCH_SIZE):
            # What is short goes along with the batch before it.
            if self._outgoing.pending + min(len(data) - start, _BATCH_SIZE) > 1.25 * _BATCH_SIZE:
                self._write_encrypted()
            self._tls.write(data[start : start + _BATCH_SIZE])

    def _write_encrypted(self) -> None:
        if data := self._outgoing.read():
            self._write(data)

    def _before_read(self) -> Awaitable[None]:
        return self._runtime.checkpoint() if self._has_leftovers else self._readable.wait()

    def _read(self, arrivals: list[Arrival]) -> None:
        if self._has_leftovers and not self.is_closed:
            self._has_leftovers = False
        elif size := self._socket.recv_into(view := _scratch.view):
            self._incoming.write(view[:size])
        else:
            raise self._end_of_stream()
        try:
            self._decrypt(arrivals)
        except ssl.SSLWantReadError:  # the rest of a record is still to come
            return
        except OSError as error:
            if not arrivals:
                raise
            self.end_stream(error.with_traceback(None))

    def _decrypt(self, arrivals: list[Arrival]) -> None:
        """All that has been read, since nothing would wake the reader for a remainder."""
        tls, incoming = self._tls, self._incoming
        while incoming.pending or tls.pending():
            if (frame := self._partial_frame) is None:
                size = len(data := tls.read(_RECORD_SIZE))
                self._parse(data, arrivals)
            else:
                # Given a buffer, it returns a count, which its type stub does not know.
                size = tls.read(_RECORD_SIZE, frame[self._filled :])  # type: ignore[assignment]
                self._fill_frame(frame, size, arrivals)
            if not size:
                raise self._end_of_stream()
