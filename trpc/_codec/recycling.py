"""Memory for large payloads that arrive, used again once nothing refers to it.

A fresh page costs more than the copy onto it. So a payload is received into a block, which is
lent out, and arrays are made over their parts of it. The block takes a later payload only when all
its loans have ended. If that does not happen soon, the recycler drops it, and from then on the
block keeps only the pages of the arrays that are still alive.

Loans end on any thread, and also within the garbage collector, so nothing here takes a lock.
"""

import ctypes
import mmap
import sys

from .parcel import map_memory

_MOST_BLOCKS = 8
_Memory = ctypes.c_char * (sys.maxsize // 2)


class _Loan(_Memory):  # type: ignore[misc, valid-type]
    """Every view, array and tensor that is made from this object keeps it alive."""

    block: "_Block"
    start: int | None  # of a part, or None for the whole payload

    def __del__(self) -> None:
        self.block.end_loan(self.start)


class _Block:
    def __init__(self, size: int) -> None:
        self.size = size
        self.was_used = True
        self._memory = map_memory(size)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._is_lent = False
        self._is_dropped = False
        self._parts: dict[int, int] = {}  # the start and the end of each that is lent
        self._end_of_parts = 0

    def is_free(self) -> bool:
        # In this order: parts are lent only while the whole is.
        return not self._is_lent and not self._parts

    def lend(self, size: int) -> memoryview:
        self._is_lent = self.was_used = True
        self._end_of_parts = 0
        return self._view(None, size)

    def lend_part(self, start: int, size: int) -> memoryview | None:
        if start < self._end_of_parts:  # the payload is being decoded a second time
            return None
        self._parts[start] = self._end_of_parts = start + size
        return self._view(start, size)

    def end_loan(self, start: int | None) -> None:
        if start is None:
            self._is_lent = False
            self._trim()
            return
        end = self._parts.pop(start)
        if self._is_dropped and not self._is_lent:
            self._release(start, end)

    def drop(self) -> None:
        self._is_dropped = True
        self._trim()

    def _view(self, start: int | None, size: int) -> memoryview:
        loan = _Loan.from_address(self._address + (start or 0))
        loan.block, loan.start = self, start
        return memoryview(loan).cast("B")[:size]

    def _trim(self) -> None:
        if self._is_dropped and not self._is_lent:
            unused_from = 0
            for start, end in [*self._parts.copy().items(), (self.size, self.size)]:
                self._release(unused_from, start)
                unused_from = end

    def _release(self, start: int, end: int) -> None:
        """Only whole pages: the first and the last may hold a neighbour's bytes."""
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            self._memory.madvise(mmap.MADV_DONTNEED, start, end - start)


def lend_part(data: memoryview, start: int, size: int) -> memoryview | None:
    """A part of a payload's data that keeps no other part alive, if its memory is a recycler's."""
    loan = data.obj
    return loan.block.lend_part(start, size) if isinstance(loan, _Loan) else None


class Recycler:
    """One connection's blocks. It keeps no more of them than were in use at one time."""

    def __init__(self) -> None:
        self.blocks: list[_Block] = []

    def allocate(self, size: int) -> memoryview:
        """Writable memory, which may hold an earlier payload's bytes."""
        free = [block for block in self.blocks if block.is_free()]
        for block in free:
            if size <= block.size <= 4 * size:
                return block.lend(size)
        for block in free or self.blocks[: 1 - _MOST_BLOCKS]:
            self._drop(block)
        # Rounded up by at most an eighth, so that similar sizes can share.
        step = 1 << size.bit_length() - 4
        self.blocks.append(block := _Block(size + -size % step))
        return block.lend(size)

    def drop_idle(self) -> None:
        """Drop the blocks that have taken no payload since the last call."""
        for block in self.blocks.copy():
            if not block.was_used:
                self._drop(block)
            block.was_used = False

    def close(self) -> None:
        while self.blocks:
            self.blocks.pop().drop()

    def _drop(self, block: _Block) -> None:
        self.blocks.remove(block)
        block.drop()
