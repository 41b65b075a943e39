"""The messages, and the frames that carry them. docs/reference/wire.md is their specification."""

import struct
from itertools import product
from typing import Any, Final, NamedTuple, get_args

from cbor2 import dumps

from .._codec import load_cbor
from .._errors import ProtocolError
from .._limits import MAX_FRAME_SIZE

PROTOCOL = "trpc"
VERSION = 2

HELLO = 0
WELCOME = 1
GOODBYE = 2
CALL = 3
RESULT = 4
ITEM = 5
END = 6
ERROR = 7
CANCEL = 8
CREDIT = 9
ACK = 10
BULK = 11
CHUNK = 12
ABANDON = 13
ITEMS = 14
DRAIN = 15
QUEUED = 16
PING = 17
PONG = 18
WATCH = 19
HELD = 20
OPENED = 21
LEAVE = 22
JOIN = 23
JOINED = 24

_PAYLOAD = (bytes | None, int)  # the body, or None after a BULK; the size of the data
_FAILURE = (str, str, str | None, bytes | None)

FIELDS: dict[int, tuple[Any, ...]] = {
    HELLO: (str, int, dict),  # protocol, version, limits
    WELCOME: (str, int, dict, dict, int, int),  # the same; methods, threads, stream threads
    GOODBYE: _FAILURE,
    # id, payload, method, mode, time left, streams, window, calls in its turn, session or -1
    CALL: (int, *_PAYLOAD, str, int, float | int | None, int, int, int, int),
    RESULT: (int, *_PAYLOAD),
    ITEM: (int, *_PAYLOAD),
    END: (int,),
    ERROR: (int, *_FAILURE),
    CANCEL: (int,),
    CREDIT: (int, int, int),  # id, items, bytes
    ACK: (int, int, int),  # bytes of chunks, of small payloads, of large payloads
    BULK: (int, int, bool),  # size of the data, size of the body, whether it is attached
    CHUNK: (int,),
    ABANDON: (),
    ITEMS: (int, list),  # id, the bodies of a run of items that have no data
    DRAIN: _FAILURE,
    QUEUED: (int, bool),  # id, whether it now waits: for a thread, or if one-way for a place
    PING: (),
    PONG: (),
    OPENED: (int, dict | None),  # a session's id, its methods or None if it is a stream
    LEAVE: (int, bool),  # a session's id, whether its block was left cleanly
    WATCH: (),
    HELD: (int, list),  # threads that run work that nobody waits for, the batched methods among it
    JOIN: (str,),  # a name that only this group has
    JOINED: (str,),  # one of `Joined`
}
_SHAPES = {
    kind: set(product([int], *[get_args(field) or [field] for field in fields]))
    for kind, fields in FIELDS.items()
}


# Plain constants: an enum's members are slow to reach, and these are on every call's path.
class Mode:
    UNARY: Final = 0
    STREAM: Final = 1
    ONE_WAY: Final = 2
    SESSION: Final = 3


class Code:
    """Why a call or a connection ended."""

    RAISED: Final = "raised"
    STREAM: Final = "stream"
    NOT_FOUND: Final = "not-found"
    EXPIRED: Final = "expired"
    CANCELLED: Final = "cancelled"
    REFUSED: Final = "refused"
    OVERLOADED: Final = "overloaded"
    ENCODE: Final = "encode"
    FAILED: Final = "failed"
    PROTOCOL: Final = "protocol"


class Joined:
    """A server's answer to a group that wants it as a rank."""

    YES: Final = "yes"
    TWICE: Final = "twice"  # another connection of the same group has it
    TAKEN: Final = "taken"  # another group has it
    FINISHING: Final = "finishing"  # it still runs something for a group that has hung up


class Failure(NamedTuple):
    code: str
    message: str
    traceback: str | None = None
    cause: bytes | None = None  # an encoded exception


# A frame that holds one call or one result, and no tail, is most of what a caller waits for.
# CBOR allows integers of a fixed width, so such a frame can be laid out, and known again, without
# cbor2: a fixed head, the body, and the CBOR of the other fields, which seldom change.
_LONE_HEAD = struct.Struct(">IHBBQBI")  # size, two array heads, kind, 0x1b, id, 0x5a, body's size
_LONE_ARRAYS = {CALL: 0x818B, RESULT: 0x8184}
_MOST_REMEMBERED = 1024
_packed_rests: dict[tuple[Any, ...], bytes] = {}
_checked_rests: dict[tuple[int, int, bytes], list[Any]] = {}


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= _MOST_REMEMBERED:
        cache.clear()
    cache[key] = value


def pack_frame(messages: list[list[Any]], tail: list[bytes | memoryview]) -> bytes:
    if len(messages) == 1 and not tail and messages[0][0] in _LONE_ARRAYS:
        kind, id, body, *rest = messages[0]
        # A deadline is never the same twice, so its CBOR is not worth keeping.
        if body is not None and (kind == RESULT or rest[3] is None):
            packed = _packed_rests.get(key := tuple(rest))
            if packed is None:
                _remember(_packed_rests, key, packed := dumps(rest)[1:])
            size = _LONE_HEAD.size - 4 + len(body) + len(packed)
            start = _LONE_HEAD.pack(size, _LONE_ARRAYS[kind], kind, 0x1B, id, 0x5A, len(body))
            return b"".join((start, body, packed))
    head = dumps(messages)
    return b"".join((len(head).to_bytes(4), head, *tail))


def unpack_frame(frame: bytes | memoryview) -> tuple[list[list[Any]], memoryview | None]:
    """A frame's messages, each checked against FIELDS, and its raw tail if any."""
    if len(frame) > _LONE_HEAD.size:
        size, arrays, kind, id_head, id, body_head, body_size = _LONE_HEAD.unpack_from(frame)
        end = _LONE_HEAD.size + body_size
        if id_head == 0x1B and body_head == 0x5A and end < size + 4 == len(frame) < end + 512:
            key = (arrays, kind, bytes(frame[end:]))
            if (rest := _checked_rests.get(key)) is not None:
                return [[kind, id, bytes(frame[_LONE_HEAD.size : end]), *rest]], None
            messages, tail = _unpack_any_frame(frame)
            if _LONE_ARRAYS.get(kind) == arrays:
                _remember(_checked_rests, key, messages[0][3:])
            return messages, tail
    return _unpack_any_frame(frame)


def _unpack_any_frame(frame: bytes | memoryview) -> tuple[list[list[Any]], memoryview | None]:
    view = memoryview(frame)
    end = 4 + int.from_bytes(view[:4])
    if not 4 < end <= len(view) <= MAX_FRAME_SIZE:
        raise ProtocolError("that is not a trpc frame")
    messages = load_cbor(view[4:end], 16)
    if type(messages) is not list:
        raise ProtocolError("a frame does not hold a list of messages")
    for message in messages:
        if type(message) is not list or not message or type(message[0]) is not int:
            raise ProtocolError("a message is not a list that starts with its kind")
        shapes = _SHAPES.get(message[0])
        if shapes is None:
            raise ProtocolError(f"there is no message of kind {message[0]}")
        if message[0] in (HELLO, WELCOME):
            _check_version(*message[1:3])
        if tuple(map(type, message)) not in shapes:
            raise ProtocolError(f"a message of kind {message[0]} has the wrong fields")
    return messages, view[end:] if end < len(view) else None


def _check_version(protocol: object = None, version: object = None) -> None:
    """Every version's greeting starts with these two, whatever follows them."""
    if protocol != PROTOCOL or type(version) is not int or not 0 <= version < 2**32:
        raise ProtocolError(f"the peer does not speak {PROTOCOL}")
    if version != VERSION:
        older, newer = sorted([version, VERSION])
        raise ProtocolError(
            f"one side speaks {PROTOCOL} version {older}, and the other version {newer}; "
            f"upgrade trpc on the side that speaks version {older}"
        )
