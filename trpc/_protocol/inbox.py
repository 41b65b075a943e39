"""Payloads as they arrive: within a frame, in chunks over many, or attached to one."""

from .._codec import Received, Recycler, keep_freed_heap
from .._errors import ProtocolError
from .._limits import KIB, LARGE, MAX_CBOR_SIZE

_EMPTY = memoryview(b"")
_LONG = 128 * KIB


class Inbox:
    def __init__(self) -> None:
        self.recycler = Recycler()
        # The size of the chunk that has been announced, and that the next frame consists of.
        self.bare_size = 0
        self._tail = _EMPTY
        self._attachment: memoryview | None = None
        self._bulk: memoryview | None = None
        self._data_size = 0
        self._filled = 0

    def close(self) -> None:
        self._tail, self._attachment, self._bulk = _EMPTY, None, None
        self.recycler.close()

    def open_frame(self, tail: memoryview | None, attachment: memoryview | None) -> None:
        self._tail = tail or _EMPTY
        self._attachment = attachment

    def close_frame(self) -> None:
        if self._tail or self._attachment is not None:
            raise ProtocolError("a frame has bytes that no message claims")
        self._tail = _EMPTY

    def begin_bulk(self, data_size: int, body_size: int, attached: bool, most: int) -> None:
        size = data_size + body_size
        if self._bulk is not None:
            raise ProtocolError("a large payload began before the last one ended")
        if data_size < 0 or not 0 < body_size <= MAX_CBOR_SIZE or not LARGE < size <= most:
            raise ProtocolError(f"a large payload of {size} bytes is outside the limits")
        keep_freed_heap()
        self._data_size = data_size
        if not attached:
            self._bulk, self._filled = self.recycler.allocate(size), 0
        elif self._attachment is not None and size <= len(self._attachment):
            self._bulk, self._filled = self._attachment[:size], size
            self._attachment = None
        else:
            raise ProtocolError("a payload is said to be attached, and is not")

    def add_chunk(self, size: int) -> None:
        self._fill(self._take_tail(size))

    def add_bare_chunk(self, frame: bytes | memoryview, attachment: memoryview | None) -> None:
        if len(frame) != self.bare_size or attachment is not None:
            raise ProtocolError("a frame is not the chunk that was announced")
        self.bare_size = 0
        self._fill(frame)

    def _fill(self, chunk: bytes | memoryview) -> None:
        end = self._filled + len(chunk)
        if self._bulk is None or end > len(self._bulk):
            raise ProtocolError("a chunk belongs to no payload")
        self._bulk[self._filled : end] = chunk
        self._filled = end

    def abandon_bulk(self) -> None:
        self._bulk = None

    def take_payload(self, body: bytes | None, data_size: int, most: int) -> bytes | Received:
        if body is None:
            bulk, self._bulk = self._bulk, None
            if bulk is None or self._filled != len(bulk):
                raise ProtocolError("a message came before its payload")
            return Received(bytes(bulk[self._data_size :]), bulk[: self._data_size])
        size = len(body) + abs(data_size)
        if size > LARGE or size > most:
            raise ProtocolError(f"a payload of {size} bytes is outside the limits")
        if not data_size:
            return body
        if data_size < 0:
            return Received(body, self._copy_attachment(-data_size))
        data = self._take_tail(data_size)
        # A short piece is copied, so that it does not keep a long frame alive while it waits.
        return Received(body, data.toreadonly() if data_size >= _LONG else memoryview(bytes(data)))

    def _copy_attachment(self, size: int) -> memoryview:
        """A small payload is copied out at once, so that it never holds a segment."""
        attachment, self._attachment = self._attachment, None
        if attachment is None or size > len(attachment):
            raise ProtocolError("a payload is said to be attached, and is not")
        return memoryview(bytearray(attachment[:size]))

    def _take_tail(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._tail):
            raise ProtocolError("a message claims more bytes than its frame has")
        taken, self._tail = self._tail[:size], self._tail[size:]
        return taken
