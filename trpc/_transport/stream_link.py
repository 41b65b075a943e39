"""A connection over a stream socket: what `unix://` and `tls://` have in common.

The stream is made of records, each with an 8-byte header. Most announce a frame, which follows.
The others are about shared memory (see unix_link.py). docs/reference/wire.md lists them.
"""

import array
import os
import socket
import struct
from abc import abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from .._errors import ProtocolError
from .._limits import KIB, MAX_FRAME_SIZE
from .._runtime import Nursery, Runtime
from . import forks
from .base import Arrival, Link

HEADER = struct.Struct(">II")  # kind; a frame's size, or a segment's number
FRAME = 0

# Small enough for malloc's heap, and for the others' turn to come soon.
READ_SIZE = 32 * KIB
_SEND_FLAGS = int(getattr(socket, "MSG_NOSIGNAL", 0))


class StreamLink(Link):
    def __init__(self, runtime: Runtime, sock: socket.socket) -> None:
        """Takes over the socket."""
        sock.setblocking(False)
        forks.guard(sock.fileno())
        #: A listener's greeting. It runs in the connection's own task, and so holds up no other.
        self.admit: Callable[[Any], Awaitable[bool]] | None = None
        self._runtime = runtime
        self._socket = sock
        self._readable = runtime.watch(sock.fileno())
        self._writable = runtime.watch(sock.fileno(), write=True)
        self._wake_sender: Callable[[], None] = lambda: None
        self._unsent: deque[tuple[bytes | memoryview, int | None]] = deque()
        self._can_write = True
        self._partial_header = b""
        self._partial_frame: memoryview | None = None
        self._filled = 0
        self._attachment: memoryview | None = None
        self._end: OSError | None = None  # why we have ended the stream ourselves

    async def open(self, nursery: Nursery, wake_sender: Callable[[], None]) -> bool:
        if self.admit is not None and not await self.admit(self):
            return False
        self._wake_sender = wake_sender
        self._start(nursery)
        return True

    async def receive(self) -> list[Arrival]:
        arrivals: list[Arrival] = []
        if not self.is_closed:
            await self._before_read()
        try:
            self._read(arrivals)
            # The rest of a frame that has begun is likely to be there already.
            while not arrivals and self._partial_frame is not None:
                self._read(arrivals)
        except BlockingIOError:
            return arrivals
        return arrivals

    async def drain(self) -> None:
        while self._unsent:
            await self._writable.wait()
            self._write_unsent()

    async def send_greeting(self, data: bytes) -> None:
        """Bytes that come before the first record."""
        self._write(data)
        await self.drain()

    async def receive_greeting(self, most: int) -> bytes:
        """At least one of the bytes that come before the first record."""
        return await self._receive_from_socket(most)

    def end_stream(self, reason: OSError) -> None:
        """The reader gets what has already arrived, and then this error."""
        self._end = self._end or reason
        with suppress(OSError):  # it has ended already
            self._socket.shutdown(socket.SHUT_RDWR)

    @abstractmethod
    def _start(self, nursery: Nursery) -> None:
        """Start the link's own tasks, once the greeting is over."""

    @abstractmethod
    def _before_read(self) -> Awaitable[None]:
        """Let other tasks run, until there may be something to read."""

    @abstractmethod
    def _read(self, arrivals: list[Arrival]) -> None:
        """Read from the socket once, and give what came to `_parse` or `_fill_frame`."""

    def _release(self) -> None:
        self._readable.close()
        self._writable.close()
        self._stop_writing()
        self._attachment = self._partial_frame = None
        forks.forget(self._socket.fileno())
        self._socket.close()

    async def _receive_from_socket(self, most: int) -> bytes:
        while True:
            try:
                data = self._socket.recv(most)
            except BlockingIOError:
                await self._readable.wait()
                continue
            if not data:
                raise self._end or ConnectionResetError("the peer hung up during the greeting")
            return data

    def _write(self, data: bytes | memoryview, fd: int | None = None) -> None:
        """Takes `fd`, to pass it over a Unix socket and close it."""
        if fd is None and self._can_write and not self._unsent:
            try:
                sent = self._socket.send(data, _SEND_FLAGS)
            except BlockingIOError:
                sent = 0
            except OSError as error:
                self._on_write_error(error)
                return
            if sent == len(data):
                return
            data = memoryview(data)[sent:]
        self._unsent.append((data, fd))
        if not self._can_write:
            self._stop_writing()
        elif len(self._unsent) == 1:
            self._write_unsent()
            if self._unsent:
                self._wake_sender()

    def _write_unsent(self) -> None:
        unsent = self._unsent
        while unsent:
            data, fd = unsent[0]
            try:
                if fd is None:
                    sent = self._socket.send(data, _SEND_FLAGS)
                else:
                    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))
                    sent = self._socket.sendmsg([data], [rights], _SEND_FLAGS)
                    os.close(fd)
            except BlockingIOError:
                return
            except OSError as error:
                self._on_write_error(error)
                return
            if sent == len(data):
                unsent.popleft()
            else:
                unsent[0] = (memoryview(data)[sent:], None)

    def _on_write_error(self, error: OSError) -> None:
        self._stop_writing()
        # A peer that has left may have said why, so there the reader finds the end itself.
        if not isinstance(error, ConnectionError):
            self.end_stream(error)

    def _stop_writing(self) -> None:
        self._can_write = False
        while self._unsent:
            if (fd := self._unsent.popleft()[1]) is not None:
                os.close(fd)

    def _end_of_stream(self) -> OSError:
        return self._end or ConnectionResetError("the peer closed the connection")

    def _fill_frame(self, frame: memoryview, size: int, arrivals: list[Arrival]) -> None:
        """`size` more bytes have been read into the partial frame."""
        self._filled += size
        if self._filled == len(frame):
            arrivals.append((frame, self._attachment))
            self._partial_frame = self._attachment = None

    def _parse(self, data: bytes, arrivals: list[Arrival]) -> None:
        data = self._partial_header + data
        while len(data) >= 8:
            kind, value = HEADER.unpack_from(data)
            end = 8
            if kind != FRAME:
                self._on_other_record(kind, value)
            elif (end := 8 + value) <= len(data):
                arrivals.append((data[8:end], self._attachment))
                self._attachment = None
            elif value <= MAX_FRAME_SIZE:
                self._partial_frame = memoryview(bytearray(value))
                self._filled = len(data) - 8
                self._partial_frame[: self._filled] = data[8:]
            else:
                raise ProtocolError(f"a frame of {value} bytes is too large")
            data = data[end:]
        self._partial_header = data

    def _on_other_record(self, kind: int, number: int) -> None:
        raise ProtocolError(f"there is no record of kind {kind}")
