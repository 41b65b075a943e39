"""`each`, and a group's arguments as one payload for each rank."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from .._codec import Encoder, Parcel, SharedBuffer
from .._errors import RPCEncodeError

T = TypeVar("T")


class Each:
    def __init__(self, values: Iterable[Any]) -> None:
        self.values = list(values)

    def __repr__(self) -> str:
        return f"trpc.each({self.values!r})"


def each(values: Iterable[T]) -> T:
    """An argument of a group's call that gives each rank its own value, in rank order.

    Type checkers take it for one such value.
    """
    return cast(T, Each(values))


class Shares(Parcel):
    """To the client it is one parcel, which is as large as its parts together."""

    __slots__ = ("_distinct", "parts")

    def __init__(self, parts: Sequence[bytes | Parcel]) -> None:
        self.parts = parts
        self._distinct = list({id(part): part for part in parts}.values())
        self.streams = [s for part in parts if isinstance(part, Parcel) for s in part.streams]

    def __len__(self) -> int:
        return sum(map(len, self._distinct))

    def snapshot(self, share: Callable[[int], SharedBuffer | None] | None = None) -> None:
        for part in self._distinct:
            if isinstance(part, Parcel):
                part.snapshot()


def encode_shares(
    encoder: Encoder,
    size: int,
    method: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    metadata: dict[str, Any] | None,
    stream_types: tuple[type, ...],
) -> Shares:
    """Every rank's arguments are encoded before any are sent, so a bad call reaches no rank."""

    def encode(rank: int) -> bytes | Parcel:
        def own(value: Any) -> Any:
            return value.values[rank] if type(value) is Each else value

        named = {name: own(value) for name, value in kwargs.items()}
        return encoder.encode_arguments(method, map(own, args), named, metadata, stream_types)[0]

    counts = {len(value.values) for value in (*args, *kwargs.values()) if type(value) is Each}
    if wrong := counts - {size}:
        raise ValueError(
            f"trpc.each was given {wrong.pop()} values in the call of {method!r}, and the group "
            f"has {size} ranks"
        )
    shares = Shares([encode(rank) for rank in range(size)] if counts else [encode(0)] * size)
    if len(set(map(id, shares.streams))) < len(shares.streams):
        raise RPCEncodeError(
            f"cannot send the arguments of {method!r}: a stream can be read by only one rank; "
            "give each its own with trpc.each"
        )
    return shares


def gather_shares(originals: dict[Any, Any], copies: Sequence[dict[Any, Any]]) -> dict[Any, Any]:
    """Each rank's copy of the arguments, by place or by name, as one set of arguments again."""
    return {
        key: Each(copy[key] for copy in copies) if type(value) is Each else copies[0][key]
        for key, value in originals.items()
    }
