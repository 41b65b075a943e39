"""A connection over a Unix socket.

Its own records offer, attach, return and forget segments of shared memory (see shared_memory.py),
whose descriptors travel beside the bytes.
"""

import array
import os
import socket
import struct
from collections import deque
from collections.abc import Awaitable
from contextlib import ExitStack, closing

from .._codec import SharedBuffer
from .._errors import ProtocolError
from .._limits import KIB
from .._runtime import Nursery, Runtime, Task
from .base import Arrival
from .linux import open_pidfd
from .shared_memory import Budget, Lease, Mappings, Pool
from .stream_link import FRAME, HEADER, READ_SIZE, StreamLink

_OFFER, _ATTACH, _RETURN, _RETIRE, _FORGET, _ATTACH_BRIEFLY, _OFFER_COMMON = range(1, 8)

_SEND_BUFFER = 1024 * KIB
_MOST_FDS = 4
# A segment that was attached briefly goes back with the next frame, which saves waking the peer.
# It goes by itself once it has waited this long, or this many are waiting.
_RETURN_SECONDS = 1.0
_MOST_HELD_RETURNS = 4
_FD_SPACE = socket.CMSG_SPACE(_MOST_FDS * 4)
_READ_FLAGS = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))


class UnixLink(StreamLink):
    def __init__(self, runtime: Runtime, sock: socket.socket, budget: Budget) -> None:
        super().__init__(runtime, sock)
        self._budget = budget
        self._peer_watch = ExitStack()
        self._pool: Pool | None = None
        self._mappings = Mappings(runtime, self._send_return)
        self._fds: deque[int] = deque()
        self._briefly_attached: list[int] = []
        self._held_returns = b""
        self._is_timing_returns = False

    def peer_credentials(self) -> tuple[int, int] | None:
        """The peer's process and user ids, where the system tells them."""
        if not hasattr(socket, "SO_PEERCRED"):
            return None
        credentials = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("iII", credentials)
        return pid, uid

    def share(self, size: int) -> SharedBuffer | None:
        return None if self._pool is None else self._pool.lease(size)

    def share_in_common(self, size: int) -> SharedBuffer | None:
        return None if self._pool is None else self._pool.lease(size, is_common=True)

    def carries(self, shared: SharedBuffer) -> bool:
        return isinstance(shared, Lease) and self._pool is not None and self._pool.can_lend(shared)

    def send(self, frame: bytes, attachment: SharedBuffer | None = None) -> None:
        header, self._held_returns = self._held_returns, b""
        if attachment is not None and not self.is_closed:
            header += self._attach(attachment)
        header += HEADER.pack(FRAME, len(frame))
        if len(frame) <= 2 * READ_SIZE:
            self._write(header + frame)
        else:  # a second system call costs less than a copy onto fresh pages
            self._write(header)
            self._write(frame)

    def _attach(self, lease: SharedBuffer) -> bytes:
        """Returns the record that must come just before the frame."""
        assert isinstance(lease, Lease)
        assert self._pool is not None
        if lease.is_common:
            number, common_fd = self._pool.lend_common(lease)
            self._write(HEADER.pack(_OFFER_COMMON, number), common_fd)
            return HEADER.pack(_ATTACH, number)
        number, fd = self._pool.lend(lease)
        if fd is not None:
            self._write(HEADER.pack(_OFFER, number), fd)
        return HEADER.pack(_ATTACH_BRIEFLY if lease.is_brief else _ATTACH, number)

    def _start(self, nursery: Nursery) -> None:
        self._nursery = nursery
        self._pool = Pool(nursery, self._budget, self._send_forget)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self._peer_pid = (self.peer_credentials() or (0, 0))[0]
        if self._peer_pid not in (0, os.getpid()):
            nursery.start(self._watch_peer, "watcher of the peer's process")

    def _release(self) -> None:
        super()._release()
        self._peer_watch.close()
        if self._pool is not None:
            self._pool.close()
        self._mappings.close()
        while self._fds:
            os.close(self._fds.pop())

    async def _watch_peer(self, task: Task) -> None:
        """A child that C code forked may hold the peer's socket open after the peer has died."""
        if self.is_closed or (pidfd := open_pidfd(self._peer_pid)) is None:
            return
        # This task ends a turn after the link, and a closed link must hold no descriptor.
        self._peer_watch.callback(os.close, pidfd)
        await self._peer_watch.enter_context(closing(self._runtime.watch(pidfd))).wait()
        if not self.is_closed:
            self.end_stream(ConnectionResetError("the peer's process has ended"))

    def _hold_returns(self) -> None:
        while self._briefly_attached:
            self._held_returns += HEADER.pack(_RETURN, self._briefly_attached.pop())
        if len(self._held_returns) >= _MOST_HELD_RETURNS * HEADER.size:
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
        self._write(HEADER.pack(_FORGET, number))

    def _send_return(self, number: int, reusable: bool) -> None:
        self._write(HEADER.pack(_RETURN if reusable else _RETIRE, number))

    def _before_read(self) -> Awaitable[None]:
        if self._briefly_attached and self._attachment is None:
            self._hold_returns()  # the reader is done with the last frames
        return self._readable.wait()

    def _read(self, arrivals: list[Arrival]) -> None:
        frame = self._partial_frame
        if frame is None:
            data, rights, _, _ = self._socket.recvmsg(READ_SIZE, _FD_SPACE, _READ_FLAGS)
            size = len(data)
        else:
            rest = [frame[self._filled :]]
            size, rights, _, _ = self._socket.recvmsg_into(rest, _FD_SPACE, _READ_FLAGS)
        if rights:
            self._keep_fds(rights)
        if not size:
            raise self._end_of_stream()
        if frame is None:
            self._parse(data, arrivals)
        else:
            self._fill_frame(frame, size, arrivals)

    def _keep_fds(self, rights: list[tuple[int, int, bytes]]) -> None:
        for level, kind, data in rights:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                self._fds.extend(array.array("i", data[: len(data) & ~3]))
        if len(self._fds) > _MOST_FDS:
            raise ProtocolError("descriptors arrived that nothing names")

    def _on_other_record(self, kind: int, number: int) -> None:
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
        elif kind not in (_OFFER, _OFFER_COMMON):
            super()._on_other_record(kind, number)
        elif self._fds:
            self._mappings.add(number, self._fds.popleft(), is_common=kind == _OFFER_COMMON)
        else:
            raise ProtocolError("a segment came without its descriptor; are too many files open?")
