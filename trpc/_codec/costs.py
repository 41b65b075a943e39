"""Guards against values that are small on the wire, and vast or slow once they are used."""

from array import array
from collections import Counter
from typing import Any

from .attributes import parts_of
from .tags import Unbuildable

# How many others a member may share its hash with, on average. Real data stays far below that.
MOST_COLLISIONS = 64
# Ranges and empty arrays of more items than this, in all, are kept from being made into lists.
MOST_IMPLIED_ITEMS = 1 << 16


def count_rows(value: Any) -> int:
    """Of a value of pandas' or pyarrow's, where a row may take no memory. Zero for any other."""
    kind = type(value)
    if str(kind.__module__).partition(".")[0] not in ("pandas", "pyarrow"):
        return 0
    return len(value) if hasattr(kind, "shape") else 0


def implies_items(value: Any) -> bool:
    """Whether some part of it is a range, an empty array or a long table: items at no cost."""
    return any(
        type(part) is range
        or count_rows(part) > MOST_IMPLIED_ITEMS
        or (hasattr(type(part), "nbytes") and part.nbytes == 0)
        for part in parts_of(value)
    )


def check_hashes(members: list[Any], *, may_imply_items: bool = True) -> None:
    """For the members of a set or the keys of a dict, before they are put into one.

    Only the hashes of text and bytes are secret. A peer can send numbers or tuples that all have
    one hash, and each of those would be compared with all that came before it.
    """
    if _are_64_bit_ints(members) or {*map(type, members)} <= {str, bytes}:
        return
    # To compare one of its scalars with a range, numpy makes an array of the range.
    if may_imply_items and implies_items(members):
        raise Unbuildable("a key or member holds a long range; send its bounds")
    hashes = [*map(hash, members)]
    if len(hashes) - len({*hashes}) < MOST_COLLISIONS:
        return
    if sum(count * count for count in Counter(hashes).values()) > MOST_COLLISIONS * len(members):
        raise Unbuildable("too many keys or members have the same hash; send a list")


def _are_64_bit_ints(members: list[Any]) -> bool:
    """No more than ten of those share a hash."""
    try:
        array("q").fromlist(members)
    except (TypeError, OverflowError):
        return False
    return True
