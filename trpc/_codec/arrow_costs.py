"""Guards against Arrow streams that are small, and yet vast or slow to read, or that run code.

pyarrow decompresses, copies names and calls extension types while it reads, before anything can be
validated. So the messages' headers are read here first. They are flatbuffers, and the numbers of
their fields are those of Message.fbs and Schema.fbs in Arrow's specification.
"""

import struct
from collections.abc import Iterator
from typing import Any

from .._limits import MAX_CBOR_SIZE, MIB

_VERSION_5 = 4
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_TIMESTAMP, _UNION = 10, 14
# Any number of a view's items can be the same bytes, and validation reads them once for each.
_VIEWS = range(23, 27)
# Those that Arrow's C++ implements. Any other is built by Python code, and some of that unpickles.
_EXTENSIONS = {
    b"arrow." + name for name in (b"bool8", b"fixed_shape_tensor", b"json", b"opaque", b"uuid")
}
_DEEPEST = 64
# Nulls, runs and empty structs take no bytes. A stream may have as many as a list may have items,
# and some more for each of its bytes.
_ITEMS_PER_BYTE = 64
# A dictionary is validated again for each batch that uses it.
_REREAD_BYTES = 16 * MIB
_REREAD_PER_BYTE = 256


class Refusal(Exception):
    """Its arguments are what the table is, and what to do."""


class _Header:
    """One table of a flatbuffer. A field that lies outside the buffer raises struct.error."""

    def __init__(self, buffer: bytes, pointer: int) -> None:
        self._buffer = buffer
        self._start = pointer + self._read("<I", pointer)
        self._slots = self._start - self._read("<i", self._start)

    def _read(self, code: str, place: int) -> int:
        if place < 0:
            raise struct.error("an offset points before the buffer")
        return int(struct.unpack_from(code, self._buffer, place)[0])

    def place(self, field: int) -> int:
        """Zero if the field is absent."""
        slot = 4 + 2 * field
        offset = slot < self._read("<H", self._slots) and self._read("<H", self._slots + slot)
        return offset and self._start + offset

    def number(self, field: int, code: str) -> int:
        return (place := self.place(field)) and self._read(code, place)

    def child(self, field: int) -> "_Header":
        if not (place := self.place(field)):
            raise ValueError("a header lacks a part")
        return _Header(self._buffer, place)

    def _vector(self, field: int, item_size: int) -> range:
        if not (place := self.place(field)):
            return range(0)
        start = place + self._read("<I", place) + 4
        return range(start, start + item_size * self._read("<I", start - 4), item_size)

    def raw(self, field: int, item_size: int = 1) -> bytes:
        span = self._vector(field, item_size)
        return self._buffer[span.start : span.stop]

    def children(self, field: int) -> Iterator["_Header"]:
        return (_Header(self._buffer, pointer) for pointer in self._vector(field, 4))

    def pairs(self, field: int) -> list[tuple[Any, ...]]:
        return [*struct.iter_unpack("<QQ", self.raw(field, 16))]


def _messages(stream: bytes) -> Iterator[tuple[_Header, int, int]]:
    """Each message's header, that header's size, and the size of its body."""
    start = 0
    while True:
        marker, size = struct.unpack_from("<iI", stream, start)
        if marker != -1 or size % 8:
            raise ValueError("a message is not framed as in a stream")
        if not size:
            return
        message = _Header(stream[start + 8 : start + 8 + size], 0)
        if (body_size := message.number(3, "<Q")) % 8:
            raise ValueError("a message's body is not padded")
        yield message, size, body_size
        start += 8 + size + body_size


def check_stream(stream: bytes) -> None:
    size = len(stream)
    items = reread = in_dictionaries = 0
    dictionaries: dict[int, int] = {}
    for message, header_size, body_size in _messages(stream):
        if message.number(0, "<h") != _VERSION_5 or message.place(4):
            raise ValueError("a message is of another version, or has metadata of its own")
        kind, header = message.number(1, "B"), message.child(2)
        if kind == _SCHEMA:
            _check_schema(header, header_size)
        elif kind == _DICTIONARY and not header.number(2, "B"):  # one that replaces, not a delta
            items += _count_items(header.child(1), body_size)
            key = header.number(0, "<q")
            in_dictionaries += body_size - dictionaries.get(key, 0)
            dictionaries[key] = body_size
        elif kind == _BATCH:
            items += _count_items(header, body_size)
            reread += in_dictionaries
        else:
            raise ValueError("a message is no schema, whole dictionary or record batch")
    if items > MAX_CBOR_SIZE + _ITEMS_PER_BYTE * size:
        problem = f"a table of {items} items in only {size} bytes"
        raise Refusal(problem, "drop its null columns, or send it in slices")
    if reread > _REREAD_BYTES + _REREAD_PER_BYTE * size:
        raise Refusal("a table whose many chunks share a large dictionary", "use .combine_chunks()")


def _count_items(batch: _Header, body_size: int) -> int:
    if batch.place(3):
        raise ValueError("a batch is compressed")
    if sum(length for _, length in batch.pairs(2)) > body_size:
        raise ValueError("a batch's buffers overlap")
    return max(batch.number(0, "<Q"), sum(length for length, _ in batch.pairs(1)))


def _check_schema(schema: _Header, size: int) -> None:
    if schema.number(0, "<h"):
        raise ValueError("a schema is big-endian")
    dictionaries: set[int] = set()

    def spend(cost: int) -> None:
        """Many pointers can lead to one part, and pyarrow makes a copy of the part for each."""
        nonlocal size
        if (size := size - cost) < 0:
            raise ValueError("a schema's parts overlap")

    def check(fields: Iterator[_Header], metadata: Iterator[_Header], depth: int) -> None:
        if depth > _DEEPEST:
            raise Refusal(f"a table whose types nest more than {_DEEPEST} deep", "flatten it")
        for entry in metadata:
            key, value = entry.raw(0), entry.raw(1)
            spend(8 + len(key) + len(value))
            if key == b"ARROW:extension:name" and value not in _EXTENSIONS:
                problem = f"a table with the extension type {value[:80].decode(errors='replace')!r}"
                raise Refusal(problem, "cast that column to its storage type")
        for field in fields:
            spend(16 + len(field.raw(0)))
            if (kind := field.number(2, "B")) in _VIEWS:
                raise Refusal("a table with a view type", "cast it to large_string, or the like")
            if kind in (_TIMESTAMP, _UNION):  # its zone, or its codes
                spend(len(field.child(3).raw(1)))
            if field.place(4):
                if (dictionary := field.child(4).number(0, "<q")) in dictionaries:
                    raise ValueError("two fields share a dictionary")
                dictionaries.add(dictionary)
            check(field.children(5), field.children(6), depth + 1)

    check(schema.children(1), schema.children(2), 0)
