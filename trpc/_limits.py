"""The limits that two peers agree on, and the sizes that the wire format fixes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

MAX_CBOR_SIZE = 64 * MIB
# A payload past this size travels apart from its message, and may be overtaken.
LARGE = MIB
# From this size on, even a small payload's data is quicker through shared memory than a socket.
WORTH_SHARING = 32 * KIB
# Up to this size, a value is copied in one go, and no other task can change it meanwhile. A
# larger one would stall the loop, so it is read in slices while its sender waits.
COPIED_AT_ONCE = 16 * MIB
MAX_FRAME_SIZE = 2 * MIB
MAX_STREAM_ARGUMENTS = 64
MAX_METHOD_NAME = 256
# cbor2 recurses on the C stack, and crashes the interpreter if that runs out.
_HIGHEST_NESTING = 400


def check_count(name: str, value: object, highest: int = 2**62) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not 1 <= value <= highest:
        bounds = "of at least 1" if highest == 2**62 else f"from 1 to {highest}"
        raise ValueError(f"{name} must be a whole number {bounds}, not {value!r}")


def check_seconds(name: str, value: object) -> None:
    if not isinstance(value, int | float) or isinstance(value, bool) or not value >= 0:
        raise ValueError(f"{name} must be a number of seconds, 0 or more, not {value!r}")


@dataclass(frozen=True, slots=True)
class Limits:
    max_message_size: int = 2 * GIB
    max_nesting: int = 200
    max_in_flight: int = 4096
    max_buffered_bytes: int = 256 * MIB
    max_calls: int = 65536
    max_stream_items: int = 4096
    max_stream_bytes: int = 4 * MIB

    def __post_init__(self) -> None:
        for name in self.__slots__:
            check_count(name, getattr(self, name))
        check_count("max_nesting", self.max_nesting, _HIGHEST_NESTING)

    def by_name(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self.__slots__}

    def agree(self, theirs: Mapping[Any, Any]) -> Self:
        """The lower of each pair. Names that only one side knows are no disagreement."""
        agreed = self.by_name()
        if agreed == theirs:
            return self
        for name, ours in agreed.items():
            check_count(name, offered := theirs.get(name, ours))
            agreed[name] = min(ours, offered)
        return type(self)(**agreed)
