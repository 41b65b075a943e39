"""Lists whose items are all alike, in forms that take no step of Python for each item.

    numbers   ints or floats, as one byte string
    texts     strings, joined by NUL
    rows      lists or tuples, as their lengths and one flat list
    table     dicts with the same keys, as those keys and a list for each
    groups    dicts with a few sets of keys, as a list for each set, and the turns that those take

The lists within a form are packed in turn, so 300,000 small dicts become a few long strings. Each
`pack_` function takes a list whose items have one exact type, and gives None if its form does not
fit them.
"""

import array
import struct
import sys
from itertools import accumulate, chain, repeat
from typing import Any

from .tags import expect

# A shorter list is written sooner item by item.
SHORTEST = 16
# Longer rows gain nothing from being joined: each is packed by itself.
_LONGEST_ROW = 64
_MOST_COLUMNS = 256
_MOST_GROUPS = 64
_NUMBER_CODES = ("B", "I", "q", "d")


def kind_of_all(items: list[Any]) -> type | None:
    """The exact type that all the items have. `True` among ints must not arrive as 1."""
    kind = type(items[0])
    if type(items[-1]) is kind and [*map(type, items)].count(kind) == len(items):
        return kind
    return None


def _swapped_if_big_endian(numbers: "array.array[Any]") -> "array.array[Any]":
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


def pack_ints(items: list[int]) -> tuple[str, bytes] | None:
    """In the first width that fits. One that does not fit tends to fail at an early item."""
    for pack in (_as_uint8, _as_uint32, _as_int64):
        try:
            return pack(items)
        except (ValueError, OverflowError, struct.error):
            continue
    return None


def _as_uint8(items: list[int]) -> tuple[str, bytes]:
    return "B", bytes(items)


def _as_uint32(items: list[int]) -> tuple[str, bytes]:
    numbers = array.array("I")
    numbers.fromlist(items)
    return "I", _swapped_if_big_endian(numbers).tobytes()


def _as_int64(items: list[int]) -> tuple[str, bytes]:
    return "q", struct.pack(f"<{len(items)}q", *items)


def pack_floats(items: list[float]) -> tuple[str, bytes]:
    return "d", struct.pack(f"<{len(items)}d", *items)


def unpack_numbers(code: Any, raw: Any) -> list[Any]:
    if expect(str, code) not in _NUMBER_CODES:
        raise ValueError("packed numbers have an unknown format")
    return _swapped_if_big_endian(array.array(code, expect(bytes, raw))).tolist()


def pack_texts(items: list[str], room: int) -> str | None:
    if sum(map(len, items)) > room:
        return None
    joined = "\0".join(items)
    return joined if joined.count("\0") == len(items) - 1 else None


def unpack_texts(joined: Any) -> list[str]:
    return expect(str, joined).split("\0")


def pack_rows(rows: list[Any]) -> tuple[list[int], list[Any]] | None:
    lengths = [*map(len, rows)]
    if (total := sum(lengths)) > _LONGEST_ROW * len(rows):
        return None
    flat = [*chain.from_iterable(rows)]
    return (lengths, flat) if len(flat) == total else None  # another thread may change a row


def unpack_rows(as_tuples: Any, lengths: Any, flat: Any) -> list[Any]:
    if expect(list, lengths) and (kind_of_all(lengths) is not int or min(lengths) < 0):
        raise ValueError("the lengths of packed rows are not counts")
    if sum(lengths) != len(expect(list, flat)):
        raise ValueError("packed rows and their lengths disagree")
    source = tuple(flat) if expect(bool, as_tuples) else flat
    ends = [*accumulate(lengths)]
    return [source[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def pack_table(rows: list[dict[Any, Any]]) -> tuple[list[str], list[list[Any]]] | None:
    keys = [*rows[0]]
    cells = len(keys) * len(rows)
    if not 0 < len(keys) <= _MOST_COLUMNS:
        return None
    # Rows that differ tend to do so early, which saves a look at all of them.
    if [*map(list, rows[:SHORTEST])] != [keys] * SHORTEST or sum(map(len, rows)) != cells:
        return None
    # No dict has a key twice, so if these match, each has exactly the first one's keys, in order.
    all_keys = [*chain.from_iterable(rows)]
    if kind_of_all(all_keys) is not str or all_keys != keys * len(rows):
        return None
    flat = [*chain.from_iterable(map(dict.values, rows))]
    if len(flat) != cells:
        return None
    return keys, [flat[index :: len(keys)] for index in range(len(keys))]


def unpack_table(keys: Any, *columns: Any) -> list[dict[str, Any]]:
    if not expect(list, keys) or kind_of_all(keys) is not str or len(set(keys)) != len(keys):
        raise ValueError("a table's keys are not distinct texts")
    if len(columns) != len(keys):
        raise ValueError("a table's keys and columns disagree")
    rows = zip(*[expect(list, column) for column in columns], strict=True)
    return [*map(dict, map(zip, repeat(keys), rows))]


def pack_groups(rows: list[dict[Any, Any]]) -> tuple[bytes, list[list[Any]]] | None:
    # Groups gain nothing unless each is long enough to become a table.
    most = min(_MOST_GROUPS, len(rows) // (2 * SHORTEST))
    numbers: dict[tuple[Any, ...], int] = {}
    groups: list[list[Any]] = []
    turns = bytearray()
    for row in rows:
        number = numbers.setdefault(tuple(row), len(groups))
        if number == len(groups):
            if number == most:
                return None
            groups.append([])
        groups[number].append(row)
        turns.append(number)
    return (bytes(turns), groups) if len(groups) > 1 else None


def unpack_groups(turns: Any, *groups: Any) -> list[Any]:
    sources = [iter(expect(list, group)) for group in groups]
    # A group that runs out ends the map early.
    rows = [*map(next, map(sources.__getitem__, expect(bytes, turns)))]
    if not len(rows) == len(turns) == sum(map(len, groups)):
        raise ValueError("packed groups and their turns disagree")
    return rows
