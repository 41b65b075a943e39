"""Segments of shared memory (memfd), lent to the peer with a frame and used again when returned.

Fresh pages cost several times as much as the copy onto them, which is why segments are kept. A
segment is free, leased while a payload is copied onto it, or lent to the peer. The peer returns it
when the last array over it has gone, or, if the payload was small, once it has copied that out.
A *common* segment holds a payload for several links at once, such as those to a group's ranks.
Their peers cannot write to it: each maps it privately. It stays leased from one link's pool until
every link has had it back.

All of this state belongs to the link's loop.
"""

import ctypes
import logging
import os
import weakref
from collections.abc import Callable
from enum import Enum
from functools import partial
from itertools import count
from threading import get_ident

from .._errors import ProtocolError
from .._limits import LARGE
from .._runtime import Nursery, Runtime, Task, run_on_loop
from . import linux
from .received_memory import ReceivedMemory

logger = logging.getLogger("trpc")

MOST_SEGMENTS = 32
_IDLE_SECONDS = 10.0


class Budget:
    """The shared memory that all the links of one server or client may hold."""

    def __init__(self, size: int) -> None:
        self.left = size


class _State(Enum):
    FREE = "free"
    LEASED = "leased"  # being filled
    LENT = "lent"  # with the peer


class _Segment:
    def __init__(self, number: int, size: int, is_common: bool) -> None:
        fd = linux.create_sealed_memory(size)
        try:
            self.view = memoryview(linux.map_file(fd))
            linux.add_last_seal(fd, is_read_only=is_common)
        except OSError:
            os.close(fd)
            raise
        self.number = number
        self.size = size
        self.is_common = is_common
        self.is_reusable = True  # false once a peer may read it for ever
        self.fd: int | None = fd  # until the peer is given it, unless it is common
        self.state = _State.LEASED
        self.free_since = 0.0


class Lease:
    """A segment to fill. Dropped unsent, it goes back to the pool."""

    def __init__(self, pool: "Pool", segment: _Segment, size: int) -> None:
        self.pool = pool
        # The peer copies a small payload out as it arrives.
        self.is_brief = size <= LARGE
        self.is_common = segment.is_common
        self.segment: _Segment | None = segment
        self.view = segment.view

    def __del__(self) -> None:
        if self.segment is not None:
            self.pool.runtime.post(self.pool.free, self.segment)


class Pool:
    """The sender's side. A segment belongs to one link, so no peer sees another's data."""

    def __init__(self, nursery: Nursery, budget: Budget, on_forget: Callable[[int], None]) -> None:
        self.runtime = nursery.runtime
        self._nursery = nursery
        self._budget = budget
        self._on_forget = on_forget
        self._segments: dict[int, _Segment] = {}
        self._common_loans: dict[int, Lease] = {}
        self._numbers = count()
        self._is_trimming = False
        self._is_closed = False

    def lease(self, size: int, *, is_common: bool = False) -> Lease | None:
        """For any thread. A lock would do too, until a signal handler met it held."""
        if size <= LARGE and get_ident() != self.runtime.thread:
            return None  # for the loop to copy it once more costs less than to wait for the loop
        return run_on_loop(self.runtime, partial(self._lease, size, is_common))

    def _lease(self, size: int, is_common: bool) -> Lease | None:
        if self._is_closed:
            return None
        free = sorted(self._free_segments(), key=lambda segment: segment.size)
        for segment in free:
            if size <= segment.size <= 4 * size and segment.is_common == is_common:
                segment.state = _State.LEASED
                return Lease(self, segment, size)
        if size <= LARGE and len(self._segments) >= MOST_SEGMENTS // 2:
            return None  # the rest are kept for large payloads, which gain more
        # Rounded up by at most an eighth, so that similar sizes can share.
        step = 1 << size.bit_length() - 4
        rounded = -(-size // step) * step
        while rounded > self._budget.left or len(self._segments) >= MOST_SEGMENTS:
            if not free:
                return None
            self._forget(free.pop())
        try:
            segment = _Segment(next(self._numbers), rounded, is_common)
        except OSError as error:
            logger.debug("no shared memory (%s); sending through the socket", error)
            return None
        self._segments[segment.number] = segment
        self._budget.left -= rounded
        return Lease(self, segment, size)

    def can_lend(self, lease: Lease) -> bool:
        if not lease.is_common:
            return lease.pool is self
        # Its pool's link may have closed, and its descriptor with it.
        is_open = not self._is_closed and not lease.pool._is_closed
        # Every link of a group lends to this peer, which maps only so many segments.
        return is_open and len(self._common_loans) < MOST_SEGMENTS

    def lend_common(self, lease: Lease) -> tuple[int, int]:
        """A number for this loan, and a descriptor to pass on and close."""
        assert lease.segment is not None
        assert lease.segment.fd is not None
        fd = os.dup(lease.segment.fd)
        self._common_loans[number := next(self._numbers)] = lease
        return number, fd

    def lend(self, lease: Lease) -> tuple[int, int | None]:
        """The segment's number and, the first time, a descriptor to pass on and close."""
        segment, lease.segment = lease.segment, None
        assert segment is not None
        segment.state = _State.LENT
        fd, segment.fd = segment.fd, None
        return segment.number, fd

    def take_back(self, number: int, *, reusable: bool) -> None:
        if (lease := self._common_loans.pop(number, None)) is not None:
            assert lease.segment is not None
            lease.segment.is_reusable &= reusable
            return
        segment = self._segments.get(number)
        if segment is None or segment.state is not _State.LENT:
            raise ProtocolError("a segment was returned that was not lent")
        segment.is_reusable = reusable
        self.free(segment)

    def free(self, segment: _Segment) -> None:
        if self._is_closed:
            return
        if not segment.is_reusable:
            self._forget(segment)
            return
        segment.free_since = self.runtime.now()
        segment.state = _State.FREE
        if not self._is_trimming:
            self._is_trimming = True
            self._nursery.start(self._trim, "trimmer of shared memory")

    def close(self) -> None:
        self._is_closed = True
        for number in list(self._common_loans):
            self.take_back(number, reusable=False)
        for segment in list(self._segments.values()):
            self._forget(segment)

    def _free_segments(self) -> list[_Segment]:
        return [segment for segment in self._segments.values() if segment.state is _State.FREE]

    async def _trim(self, task: Task) -> None:
        """Give segments back to the system once they have been idle for a while."""
        while self._segments:
            await self.runtime.waiter().wait(_IDLE_SECONDS)
            for segment in self._free_segments():
                if self.runtime.now() - segment.free_since >= _IDLE_SECONDS / 2:
                    self._forget(segment)
            if not self._free_segments():
                break
        self._is_trimming = False

    def _forget(self, segment: _Segment) -> None:
        del self._segments[segment.number]
        self._budget.left += segment.size
        if segment.fd is not None:
            os.close(segment.fd)
            segment.fd = None
        elif not self._is_closed:
            self._on_forget(segment.number)


class Mappings:
    """The receiver's side. `on_return(number, reusable)` comes when nothing refers to a loan."""

    def __init__(self, runtime: Runtime, on_return: Callable[[int, bool], None]) -> None:
        self._report: Callable[[int, bool], None] | None = partial(
            runtime.post, self._end_loan, on_return
        )
        self._segments: dict[int, ReceivedMemory] = {}

    def add(self, number: int, fd: int, *, is_common: bool = False) -> None:
        try:
            # The records that forget segments may lag behind their successors.
            if number in self._segments or len(self._segments) >= 4 * MOST_SEGMENTS:
                raise ProtocolError("too many segments of shared memory")
            # Reading a segment that its sender had shrunk would kill this process.
            if linux.can_shrink(fd):
                raise ProtocolError("a segment of shared memory is not sealed")
            self._segments[number] = ReceivedMemory(fd, is_common=is_common)
        except (OSError, ValueError) as error:
            raise ProtocolError(f"a segment of shared memory cannot be mapped: {error}") from None
        finally:
            os.close(fd)

    def view(self, number: int) -> memoryview:
        """For a reader that keeps nothing of it, and returns it itself."""
        return memoryview(self._segment(number).memory)

    def borrow(self, number: int) -> memoryview:
        segment = self._segment(number)
        segment.begin_loan()
        # Every view, array and tensor that is made from this object keeps it alive.
        loan = (ctypes.c_char * len(segment.memory)).from_buffer(segment.memory)
        weakref.finalize(loan, self._return, number, segment, os.getpid()).atexit = False
        return memoryview(loan).cast("B")

    def forget(self, number: int) -> None:
        self._segments.pop(number, None)

    def close(self) -> None:
        self._segments.clear()  # each is unmapped when its last array goes
        # The finalizer of an array that a service keeps would keep that service, and so the array.
        self._report = None

    def _end_loan(
        self, on_return: Callable[[int, bool], None], number: int, reusable: bool
    ) -> None:
        if (segment := self._segments.get(number)) is not None and segment.is_common:
            self.forget(number)  # and with it, whatever was written to this process's copy
        on_return(number, reusable)

    def _segment(self, number: int) -> ReceivedMemory:
        if (segment := self._segments.get(number)) is None:
            raise ProtocolError("a frame names a segment that was never offered")
        return segment

    def _return(self, number: int, segment: ReceivedMemory, pid: int) -> None:
        segment.end_loan()
        if os.getpid() == pid and (report := self._report) is not None:
            # After a fork the child may still hold the array, so the sender must not write to it.
            report(number, not segment.has_forked)
