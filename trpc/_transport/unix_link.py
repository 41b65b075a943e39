"""A connection over a Unix socket.

The stream is made of records, each with an 8-byte header. Most announce a frame, which follows.
The others offer, attach, return and forget segments of shared memory (see shared_memory.py), whose
descriptors travel beside the bytes. docs/reference/wire.md lists them.
"""

import array
import os
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from .._codec import SharedBuffer
from .._errors import ProtocolError
from .._limits import KIB, MAX_FRAME_SIZE
from .._runtime import Nursery, Runtime, Task
from . import forks
from .base import Arrival, Link
from .linux import open_pidfd
from .shared_memory import Budget, Lease, Mappings, Pool

_HEADER = struct.Struct(">II")  # kind; a frame's size, or a segment's number
_FRAME, _OFFER, _ATTACH, _RETURN, _RETIRE, _FORGET, _ATTACH_BRIEFLY = range(7)

# Small enough for malloc's heap, and for the others' turn to come soon.
_READ_SIZE = 32 * KIB
_SEND_BUFFER = 1024 * KIB
_MOST_FDS = 4
# A segment that was attached briefly goes back with the next frame, which saves waking the peer.
# It goes by itself once it has waited this long, or this many are waiting.
_RETURN_SECONDS = 1.0
_MOST_HELD_RETURNS = 4
_FD_SPACE = socket.CMSG_SPACE(_MOST_FDS * 4)
_READ_FLAGS = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_SEND_FLAGS = int(getattr(socket, "MSG_NOSIGNAL", 0))


def peer_credentials(sock: socket.socket) -> tuple[int, int] | None:
    """The peer's process and user ids, where the system tells them."""
    if not hasattr(socket, "SO_PEERCRED"):
        return None
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


class UnixLink(Link):
    def __init__(self, runtime: Runtime, sock: socket.socket, budget: Budget) -> None:
        self._runtime = runtime
        self._socket = sock
        self._budget = budget
        self._readable = runtime.watch(sock.fileno())
        self._writable = runtime.watch(sock.fileno(), write=True)
        self._peer_watch = ExitStack()
        self._pool: Pool | None = None
        self._mappings = Mappings(runtime, self._send_return)
        self._unsent: deque[tuple[bytes | memoryview, int | None]] = deque()
        self._can_write = True
        self._partial_header = b""
        self._partial_frame: memoryview | None = None
        self._filled = 0
        self._fds: deque[int] = deque()
        self._attachment: memoryview | None = None
        self._briefly_attached: list[int] = []
        self._held_returns = b""
        self._is_timing_returns = False
        self._end: OSError | None = None  # why we have ended the stream ourselves

    async def open(self, nursery: Nursery, wake_sender: Callable[[], None]) -> bool:
        self._wake_sender = wake_sender
        self._nursery = nursery
        self._pool = Pool(nursery, self._budget, self._send_forget)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self._peer_pid = (peer_credentials(self._socket) or (0, 0))[0]
        if self._peer_pid not in (0, os.getpid()):
            nursery.start(self._watch_peer, "watcher of the peer's process")
        return True

    async def receive(self) -> list[Arrival]:
        if self._briefly_attached and self._attachment is None:
            self._hold_returns()  # the reader is done with the last frames
        arrivals: list[Arrival] = []
        if not self.is_closed:
            await self._readable.wait()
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

    def share(self, size: int) -> SharedBuffer | None:
        return None if self._pool is None else self._pool.lease(size)

    def carries(self, shared: SharedBuffer) -> bool:
        return isinstance(shared, Lease) and shared.pool is self._pool

    def send(self, frame: bytes, attachment: SharedBuffer | None = None) -> None:
        header, self._held_returns = self._held_returns, b""
        if attachment is not None and not self.is_closed:
            assert isinstance(attachment, Lease)
            number, fd = attachment.pool.lend(attachment)
            if fd is not None:
                self._write(_HEADER.pack(_OFFER, number), fd)
            header += _HEADER.pack(_ATTACH_BRIEFLY if attachment.is_brief else _ATTACH, number)
        header += _HEADER.pack(_FRAME, len(frame))
        if len(frame) <= 2 * _READ_SIZE:
            self._write(header + frame)
        else:  # a second system call costs less than a copy onto fresh pages
            self._write(header)
            self._write(frame)

    def _release(self) -> None:
        self._readable.close()
        self._writable.close()
        self._peer_watch.close()
        self._stop_writing()
        if self._pool is not None:
            self._pool.close()
        self._mappings.close()
        self._attachment = self._partial_frame = None
        while self._fds:
            os.close(self._fds.pop())
        forks.forget(self._socket.fileno())
        self._socket.close()

    async def _watch_peer(self, task: Task) -> None:
        """A child that C code forked may hold the peer's socket open after the peer has died."""
        if self.is_closed or (pidfd := open_pidfd(self._peer_pid)) is None:
            return
        # This task ends a turn after the link, and a closed link must hold no descriptor.
        self._peer_watch.callback(os.close, pidfd)
        await self._peer_watch.enter_context(closing(self._runtime.watch(pidfd))).wait()
        if not self.is_closed:
            self._end_stream(ConnectionResetError("the peer's process has ended"))

    def _end_stream(self, reason: OSError) -> None:
        """The reader gets what has already arrived, and then this error."""
        self._end = reason
        with suppress(OSError):  # it has ended already
            self._socket.shutdown(socket.SHUT_RDWR)

    def _hold_returns(self) -> None:
        while self._briefly_attached:
            self._held_returns += _HEADER.pack(_RETURN, self._briefly_attached.pop())
        if len(self._held_returns) >= _MOST_HELD_RETURNS * _HEADER.size:
            self._send_held_returns()
        elif not self._is_timing_returns and not self.is_closed:
            self._is_timing_returns = True
            self._nursery.start(self._send_returns_later, "returner of shared memory")

    async def _send_returns_later(self, task: Task) -> None:
        await self._runtime.waiter().wait(_RETURN_SECONDS)
        self._is_timing_returns = False
        self._send_held_returns()

    def _send_held_returns(self) -> None:
        if self._held_returns:
            self._write(self._held_returns)
            self._held_returns = b""

    def _send_forget(self, number: int) -> None:
        self._write(_HEADER.pack(_FORGET, number))

    def _send_return(self, number: int, reusable: bool) -> None:
        self._write(_HEADER.pack(_RETURN if reusable else _RETIRE, number))

    def _write(self, data: bytes | memoryview, fd: int | None = None) -> None:
        """Takes `fd`, to pass it on and close it."""
        if fd is None and self._can_write and not self._unsent:
            try:
                sent = self._socket.send(data, _SEND_FLAGS)
            except OSError:  # it is tried again below, where errors are seen to
                sent = 0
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
                self._stop_writing()
                # A peer that has left may have said why, so there the reader finds the end itself.
                if not isinstance(error, ConnectionError):
                    self._end_stream(error)
                return
            if sent == len(data):
                unsent.popleft()
            else:
                unsent[0] = (memoryview(data)[sent:], None)

    def _stop_writing(self) -> None:
        self._can_write = False
        while self._unsent:
            if (fd := self._unsent.popleft()[1]) is not None:
                os.close(fd)

    def _read(self, arrivals: list[Arrival]) -> None:
        frame = self._partial_frame
        if frame is None:
            data, rights, _, _ = self._socket.recvmsg(_READ_SIZE, _FD_SPACE, _READ_FLAGS)
            size = len(data)
        else:
            rest = [frame[self._filled :]]
            size, rights, _, _ = self._socket.recvmsg_into(rest, _FD_SPACE, _READ_FLAGS)
        if rights:
            self._keep_fds(rights)
        if not size:
            raise self._end or ConnectionResetError("the peer closed the connection")
        if frame is None:
            self._parse(self._partial_header + data, arrivals)
        elif self._filled + size < len(frame):
            self._filled += size
        else:
            arrivals.append((frame, self._attachment))
            self._partial_frame = self._attachment = None

    def _keep_fds(self, rights: list[tuple[int, int, bytes]]) -> None:
        for level, kind, data in rights:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                self._fds.extend(array.array("i", data[: len(data) & ~3]))
        if len(self._fds) > _MOST_FDS:
            raise ProtocolError("descriptors arrived that nothing names")

    def _parse(self, data: bytes, arrivals: list[Arrival]) -> None:
        while len(data) >= 8:
            kind, value = _HEADER.unpack_from(data)
            end = 8
            if kind != _FRAME:
                self._on_segment_record(kind, value)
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

    def _on_segment_record(self, kind: int, number: int) -> None:
        if kind == _ATTACH:
            self._attachment = self._mappings.borrow(number)
        elif kind == _ATTACH_BRIEFLY:
            if self._attachment is not None:
                raise ProtocolError("two segments are attached to one frame")
            self._attachment = self._mappings.view(number)
            self._briefly_attached.append(number)
        elif kind in (_RETURN, _RETIRE):
            assert self._pool is not None
            self._pool.take_back(number, reusable=kind == _RETURN)
        elif kind == _FORGET:
            self._mappings.forget(number)
        elif kind != _OFFER:
            raise ProtocolError(f"there is no record of kind {kind}")
        elif self._fds:
            self._mappings.add(number, self._fds.popleft())
        else:
            raise ProtocolError("a segment came without its descriptor; are too many files open?")
