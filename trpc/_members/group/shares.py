"""`each`, and a group's arguments as one payload for each rank."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from ..._client import Encoded, Values
from ..._codec import Encoder, Parcel
from ..._errors import RPCEncodeError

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


def encode_shares(
    encoder: Encoder, size: int, method: str, values: Values, stream_types: tuple[type, ...]
) -> Encoded:
    """Every rank's arguments are encoded before any are sent, so a bad call reaches no rank.

    Without `each`, there is one payload for them all.
    """
    args, kwargs, metadata = values

    def encode(rank: int) -> tuple[bytes | Parcel, int]:
        def own(value: Any) -> Any:
            return value.values[rank] if type(value) is Each else value

        named = {name: own(value) for name, value in kwargs.items()}
        return encoder.encode_arguments(method, map(own, args), named, metadata, stream_types)

    counts = {len(value.values) for value in (*args, *kwargs.values()) if type(value) is Each}
    if wrong := counts - {size}:
        raise ValueError(
            f"trpc.each was given {wrong.pop()} values in the call of {method!r}, and the group "
            f"has {size} ranks"
        )
    payloads, depths = zip(*map(encode, range(size if counts else 1)), strict=True)
    encoded = Encoded(payloads, max(depths))
    if len(set(map(id, encoded.streams))) < len(encoded.streams) * size // len(payloads):
        raise RPCEncodeError(
            f"cannot send the arguments of {method!r}: a stream can be read by only one rank; "
            "give each its own with trpc.each"
        )
    return encoded


def copy_shares(
    values: Values, encoded: Encoded, decode: Callable[[bytes | Parcel], Values]
) -> Values:
    """Each rank's copy of the arguments, as one set of arguments again."""
    copies = [decode(payload) for payload in encoded.payloads]

    def gather(original: Any, copied: Sequence[Any]) -> Any:
        return Each(copied) if type(original) is Each else copied[0]

    args = [gather(arg, [c.args[place] for c in copies]) for place, arg in enumerate(values.args)]
    kwargs = {
        name: gather(value, [c.kwargs[name] for c in copies])
        for name, value in values.kwargs.items()
    }
    return Values(args, kwargs, copies[0].metadata)
