"""CBOR itself (RFC 8949): the heads that the writer puts out, and cbor2's decoder, fenced in.

cbor2's encoder gets nothing but scalars and flat dicts of them. For every list and tag, version 6.3
runs an `isinstance` check in Python and discards whatever that raises, which loses a Ctrl-C that
lands there. The encoder would also send a subclass as its base, and it crashes on a deep value.
"""

import os
import struct
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from cbor2 import CBORDecodeError, dumps, loads

from .._errors import ProtocolError
from .tags import Unbuildable

# The major types, as they stand in a head's first byte.
UNSIGNED, NEGATIVE, BYTES, TEXT, ARRAY, MAP, TAG = range(0, 7 << 5, 1 << 5)
FALSE, TRUE, NULL, FLOAT = 0xF4, 0xF5, 0xF6, 0xFB
# A count below this is part of the head's first byte.
TINY = 24
_SHORT = 4096
_NUMBERS = frozenset({int, float, bool, type(None)})

with_uint16 = struct.Struct(">BH").pack
with_float = struct.Struct(">Bd").pack
with_uint32 = struct.Struct(">BI").pack
_with_uint64 = struct.Struct(">BQ").pack


def head(major: int, count: int) -> bytes:
    if count < TINY:
        return (major | count).to_bytes()
    if count < 1 << 8:
        return ((major | 24) << 8 | count).to_bytes(2)
    if count < 1 << 16:
        return with_uint16(major | 25, count)
    if count < 1 << 32:
        return with_uint32(major | 26, count)
    return _with_uint64(major | 27, count)


def dump_if_flat(value: Any) -> bytes | None:
    """The CBOR of a short scalar, or of a small dict of them, as most arguments and items are."""
    pairs = value.items() if type(value) is dict and len(value) < TINY else (("", value),)
    for key, item in pairs:
        if type(key) is not str or len(key) > _SHORT:
            return None
        if type(item) not in _NUMBERS and (type(item) is not str or len(item) > _SHORT):
            return None
    try:
        return dumps(value)
    except UnicodeEncodeError:  # a lone surrogate, which needs a tag
        return None


# It takes a tag's content, and whether that is within a map's key.
TagDecoder = Callable[[Any, bool], Any]


class OnlyTheseTags(dict[int, TagDecoder]):
    # Left to itself, cbor2 compiles regular expressions, parses MIME and builds cycles.
    def __missing__(self, tag: int) -> NoReturn:
        raise ValueError(f"the CBOR tag {tag} has no place here")


_NO_TAGS = OnlyTheseTags()
_END_MARK = os.urandom(8)
_ENCODED_END_MARK = head(BYTES, 8) + _END_MARK


def load_cbor(
    data: bytes | memoryview, max_depth: int, decoders: Mapping[int, TagDecoder] = _NO_TAGS
) -> Any:
    """Decode exactly one item. A tag's decoder may raise Unbuildable; all else is malformed."""
    try:
        # loads ignores trailing bytes. A mark that no peer can guess, read as the next item, shows
        # that there are none, at half the cost of a decoder object that can tell its position.
        value, mark = loads(
            b"".join((b"\x82", data, _ENCODED_END_MARK)),
            semantic_decoders=decoders,
            max_depth=max_depth + 1,
            allow_indefinite=False,
            allow_duplicate_keys=False,
            # Keys that are not text can be made to collide, so they come in a tag, which checks.
            strict_hashable_types=True,
        )
    except CBORDecodeError as error:
        cause: BaseException = error
        while isinstance(cause, CBORDecodeError) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, Unbuildable) or not isinstance(cause, Exception):
            raise cause from cause.__cause__  # cbor2 wraps even a KeyboardInterrupt
        raise ProtocolError(f"malformed CBOR: {str(cause)[:200]}") from None
    if type(mark) is not bytes or mark != _END_MARK:
        raise ProtocolError("malformed CBOR: bytes follow the item")
    return value
