"""Which stream arguments have been given to a call.

A call reads its stream argument and closes it. A second call would get the rest of the stream, or
nothing, and would mistake that for all of it.
"""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from .._errors import RPCEncodeError

_spent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# Instances of classes with `__slots__` may allow no weak reference. They are kept, in a list of one
# so that their references can be counted, until a later call finds that nobody else has them.
_kept: dict[int, list[Any]] = {}


def _count_references(holder: list[Any]) -> int:
    return sys.getrefcount(holder[0])


_ONLY_OURS = _count_references([object()])


def check_unspent(method: str, streams: Iterable[Any]) -> None:
    for stream in streams:
        if _spent.get(id(stream)) is stream or id(stream) in _kept:
            raise RPCEncodeError(
                f"cannot send the arguments of {method!r}: an earlier call has spent their "
                f"stream, a {type(stream).__name__}; pass a fresh one to each call"
            )


def spend(streams: Iterable[Any]) -> None:
    for key, holder in list(_kept.items()):
        if _count_references(holder) <= _ONLY_OURS:
            _kept.pop(key, None)
    for stream in streams:
        try:
            _spent[id(stream)] = stream
        except TypeError:
            _kept[id(stream)] = [stream]
