"""An encoded value on its way out, which may still point into the sender's memory."""

import functools
import mmap
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from .._errors import RPCEncodeError
from .._limits import COPIED_AT_ONCE, KIB, LARGE, MIB, WORTH_SHARING

# One slice takes well under a millisecond to copy, even onto fresh pages.
_COPY_SLICE = 256 * KIB
_HEAP_LIMIT = 8 * MIB
# Up to this size, copying an array's bytes at once costs less than borrowing them.
CHEAPER_TO_COPY = 8 * KIB
# From this size on, an array that has arrived is worth keeping where it lies.
WORTH_KEEPING = 128 * KIB


class SharedBuffer(Protocol):
    """Memory that the peer can read."""

    @property
    def view(self) -> memoryview: ...


class Borrowed(Protocol):
    """Bytes that their owner may change."""

    #: Blocks until a GPU has written the bytes, if one is still to. It may raise RuntimeError.
    wait: Callable[[], None] | None

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> memoryview: ...

    def is_private(self) -> bool:
        """Whether nothing else can reach these bytes any more."""

    def lock(self) -> bool:
        """Until `unlock`, make a write fail, or show in `has_changed`. False if neither can be."""

    def unlock(self) -> None: ...

    def has_changed(self) -> bool: ...


# All but the borrowed ones never change.
Piece = bytearray | memoryview | Borrowed


class BorrowedBytearray:
    wait: Callable[[], None] | None = None

    def __init__(self, array: bytearray) -> None:
        self._view = memoryview(array)

    def __len__(self) -> int:
        return len(self._view)

    def __getitem__(self, span: slice, /) -> memoryview:
        return self._view[span]

    def is_private(self) -> bool:
        return False

    def lock(self) -> bool:
        return False

    def unlock(self) -> None:
        pass

    def has_changed(self) -> bool:
        return False


def allocate(size: int) -> memoryview:
    """Writable memory. A large piece costs nothing until it is written."""
    if size <= _HEAP_LIMIT:
        return memoryview(bytearray(size))
    return memoryview(map_memory(size))


def map_memory(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if _HUGE_PAGES is not None:
        memory.madvise(_HUGE_PAGES)
    return memory


@functools.cache
def keep_freed_heap() -> None:
    """Have glibc's malloc use the memory of freed copies again, in place of fresh pages.

    It hands freed memory back to the system once that comes to twice the largest piece that it has
    ever freed. So free one large piece, as any program with large arrays soon does. This touches no
    page, and changes nothing if the program has tuned malloc itself.
    """
    bytes(COPIED_AT_ONCE)


def _huge_page_advice() -> int | None:
    advice: int | None = getattr(mmap, "MADV_HUGEPAGE", None)
    if advice is None:
        return None
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as trial:
        try:
            trial.madvise(advice)
        except OSError:  # a kernel built without them
            return None
    return advice


_HUGE_PAGES = _huge_page_advice()


def _copy(target: memoryview, source: memoryview) -> None:
    if len(source) > LARGE and hasattr(numpy := sys.modules.get("numpy"), "frombuffer"):
        # Unlike a memoryview, numpy lets other threads run while it copies.
        assert numpy is not None
        numpy.frombuffer(target, "u1")[:] = numpy.frombuffer(source, "u1")
    else:
        target[:] = source


def _copy_of(piece: Borrowed) -> memoryview:
    _copy(copy := allocate(len(piece)), piece[:])
    return copy


def _slices(pieces: Sequence[memoryview | Borrowed], most: int) -> Iterator[memoryview]:
    for index in range(len(pieces)):  # a piece may be replaced by its copy meanwhile
        for start in range(0, len(pieces[index]), most):
            yield pieces[index][start : start + most]


def _copy_in_steps(sources: Iterator[memoryview], target: memoryview) -> Iterator[None]:
    offset = paused_at = 0
    for source in sources:
        _copy(target[offset : offset + len(source)], source)
        offset += len(source)
        if offset - paused_at >= _COPY_SLICE:
            paused_at = offset
            yield


def _report_end(steps: Iterator[None]) -> Iterator[bool]:
    """False after each step, and then True for ever. If a step raises, it stops."""
    for _ in steps:
        yield False
    while True:
        yield True


class Parcel:
    """A value's buffers (its data), followed by its CBOR (its body)."""

    __slots__ = (
        "_borrowed",
        "_filling",
        "_locked",
        "_locks",
        "_pieces",
        "_size",
        "body",
        "common",
        "data_size",
        "needs_device",
        "shared",
        "streams",
    )

    def __init__(
        self,
        body: bytes,
        pieces: Sequence[Piece],
        streams: list[Any] | None = None,
    ) -> None:
        self.body = body
        self.data_size = 0
        self.streams = streams or []
        self.shared: SharedBuffer | None = None
        # Memory that several peers can read, if it goes to several. See `fill_common`.
        self.common: SharedBuffer | None = None
        # Whether reading it would wait for a GPU, which an event loop must leave to a thread.
        self.needs_device = False
        self._pieces: list[memoryview | Borrowed] = []
        self._borrowed: list[Borrowed] = []
        self._locked: Sequence[Borrowed] = ()
        self._locks = 0
        self._filling: Iterator[bool] | None = None
        for piece in pieces:
            self.data_size += len(piece)
            if isinstance(piece, bytearray):
                piece = memoryview(piece)
            elif not isinstance(piece, memoryview):
                self._borrowed.append(piece)
                self.needs_device |= piece.wait is not None
            self._pieces.append(piece)
        self._pieces.append(memoryview(body))
        self._size = self.data_size + len(body)

    def __len__(self) -> int:
        return self._size

    def is_private(self) -> bool:
        return all(piece.is_private() for piece in self._borrowed)

    def lock(self) -> None:
        """Guard the sender's memory until `unlock`. What cannot be guarded is copied."""
        self._locks += 1
        if self._locks > 1:
            return
        self._locked = self._borrowed = [piece for piece in self._borrowed if piece.lock()]
        is_locked = set(map(id, self._locked))
        self._pieces = [
            piece if isinstance(piece, memoryview) or id(piece) in is_locked else _copy_of(piece)
            for piece in self._pieces
        ]

    def unlock(self) -> None:
        self._locks -= 1
        if not self._locks:
            locked, self._locked = self._locked, ()
            for piece in locked:
                piece.unlock()

    def give_back(self) -> None:
        """Let the sender have its locked memory again, although the rest is still to be read."""
        if self._locked and not self.has_changed():
            self._pieces[:] = [
                p if isinstance(p, memoryview) else _copy_of(p) for p in self._pieces
            ]
            locked, self._locked, self._borrowed = self._locked, (), []
            for piece in locked:
                piece.unlock()

    def has_changed(self) -> bool:
        """Whether a write that `lock` could not prevent has been made since it was encoded."""
        return any(piece.has_changed() for piece in self._locked)

    def wait_for_device(self) -> None:
        try:
            for piece in self._borrowed:
                if piece.wait is not None:
                    piece.wait()
        except RuntimeError as error:
            message = f"cannot send a tensor whose copy from its device failed: {error}"
            raise RPCEncodeError(message, error) from error
        self.needs_device = False

    def checksum(self) -> int:
        total = 0
        for part in self.slices(_COPY_SLICE):
            total = zlib.crc32(part, total)
        return total

    def data(self) -> bytes:
        return bytes(self.data_view())

    def data_view(self) -> memoryview:
        """The data in one piece that will not change: after a snapshot, with no further copy."""
        if self.needs_device:
            self.wait_for_device()
        whole = self._pieces[0]
        if not isinstance(whole, memoryview) or len(whole) < self.data_size:
            whole = memoryview(b"".join([piece[:] for piece in self._pieces]))
        return whole[: self.data_size]

    def slices(self, most: int) -> Iterator[memoryview]:
        if self.needs_device:
            self.wait_for_device()
        return _slices(self._pieces, most)

    def copy_into(self, target: memoryview) -> Iterator[None]:
        """Copy the whole parcel, pausing every so often."""
        return _copy_in_steps(self.slices(_COPY_SLICE), target)

    def fill_common(self) -> bool:
        """Copy a little more into `common`, and return whether it is complete.

        Each connection that sends this parcel calls it, and goes on where another left off.
        """
        assert self.common is not None
        self._filling = self._filling or _report_end(self.copy_into(self.common.view))
        if (is_complete := next(self._filling, None)) is None:
            raise BufferError("a value could not be read to its end")
        return is_complete

    def copy_at_once(self, target: memoryview) -> None:
        if self.needs_device:
            self.wait_for_device()
        offset = 0
        for piece in self._pieces:
            source = piece[:]
            _copy(target[offset : (offset := offset + len(source))], source)

    def snapshot(self, share: Callable[[int], SharedBuffer | None] | None = None) -> None:
        """Stop depending on the sender's memory. With `share`, this copy may be the only one."""
        if not self._borrowed:
            return
        if self.needs_device:
            # What a GPU is still writing is ours alone, and need not be waited for.
            self._pieces = [
                piece
                if isinstance(piece, memoryview) or piece.wait
                else memoryview(bytes(piece[:]))
                for piece in self._pieces
            ]
            self._borrowed = [piece for piece in self._borrowed if piece.wait]
            return
        if share and (self._size > LARGE or self.data_size >= WORTH_SHARING):
            self.shared = share(self._size)
        if self.shared is not None or self._size > COPIED_AT_ONCE:
            copy = allocate(self._size) if self.shared is None else self.shared.view[: self._size]
            self.copy_at_once(copy)
        else:
            if self._size > LARGE:
                keep_freed_heap()
            copy = memoryview(b"".join([piece[:] for piece in self._pieces]))
        self._pieces = [copy]
        self._borrowed = []
