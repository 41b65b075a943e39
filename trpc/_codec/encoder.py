"""Values to payloads: CBOR, and the raw buffers beside it."""

from collections.abc import Collection, Iterable
from typing import Any

from .._errors import RPCEncodeError
from .._limits import LARGE, Limits
from . import tags
from .cbor import ARRAY, MAP, TINY, dump_if_flat
from .decoder import Decoder, Received
from .parcel import Parcel
from .refusals import check_size, too_deep
from .signatures import Admitted
from .tags import Unsendable
from .writer import Rules, Writer

# A call's arguments lie two containers deep, and those two do not count against max_nesting.
_ARGUMENTS = -2
_OWN_DECODER = Decoder(Limits(max_nesting=400))


def _explain(error: Unsendable, subject: str, *, in_arguments: bool) -> RPCEncodeError:
    place = tags.place(error.path[::-1], in_arguments=in_arguments) if error.located else ""
    return RPCEncodeError(f"cannot send {subject}: {error}{place}; {error.cure}", error.__cause__)


def _dump_if_all_flat(args: list[Any], kwargs: dict[str, Any]) -> bytes | None:
    if len(args) >= TINY:
        return None
    body = bytes((ARRAY | 2, ARRAY | len(args)))
    for argument in args:
        if (flat := dump_if_flat(argument)) is None:
            return None
        body += flat
    flat = dump_if_flat(kwargs) if kwargs else MAP.to_bytes()
    return flat and body + flat


class Encoder:
    """Encodes to bytes where that is all there is, and else to a parcel. It keeps no state.

    `features` are those that the peer offered, and `admitted` the classes of its block's service.

    A `provisional` encoder works before the handshake. It counts on a peer with every feature, and
    always makes parcels, which know what they need, for `adapt` to judge later.
    """

    def __init__(
        self,
        limits: Limits,
        features: Collection[str] = (),
        admitted: Admitted | None = None,
        *,
        provisional: bool = False,
    ) -> None:
        readable = frozenset(
            tag for tag, name in tags.FEATURE_OF.items() if provisional or name in features
        )
        admitted = admitted or Admitted()
        self.limits = limits
        self._rules = Rules(limits, readable, readable & tags.PACKED, admitted)
        self._unpacked_rules = Rules(limits, readable, frozenset(), admitted)
        self._most_bare = -1 if provisional else min(LARGE, limits.max_message_size)

    def encode(self, value: Any, subject: str, *, lenient: bool = False) -> bytes | Parcel:
        """Encode one value. With `lenient`, any exception in it goes, if only as a stand-in."""
        if (flat := dump_if_flat(value)) and len(flat) <= self._most_bare:
            return flat
        try:
            writer = self._write(value, 0, (), lenient)
            if writer.pieces is None and len(writer.out) <= self._most_bare:
                return bytes(writer.out)
            return self._parcel(writer)
        except Unsendable as error:
            raise _explain(error, subject, in_arguments=False) from error.__cause__

    def encode_arguments(
        self,
        method: str,
        args: Iterable[Any],
        kwargs: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        stream_types: tuple[type, ...] = (),
    ) -> bytes | Parcel:
        args = [*args]
        flat = None if metadata else _dump_if_all_flat(args, kwargs)
        if flat and len(flat) <= self._most_bare:
            return flat
        parts = [args, kwargs, metadata] if metadata else [args, kwargs]
        try:
            writer = self._write(parts, _ARGUMENTS, stream_types, False)
            # A call may wait for another connection, so `adapt` must know of any feature it uses.
            is_bare = not (writer.pieces or writer.streams or writer.features)
            if is_bare and len(writer.out) <= self._most_bare:
                return bytes(writer.out)
            return self._parcel(writer)
        except Unsendable as error:
            subject = f"the arguments of {method!r}"
            raise _explain(error, subject, in_arguments=True) from error.__cause__

    def adapt(self, payload: bytes | Parcel, method: str, max_nesting: int = 0) -> bytes | Parcel:
        """Fit arguments that another encoder made to this one's limits and peer.

        `max_nesting` is that encoder's. Bytes, unlike a parcel, do not know how deep they are.
        """
        subject = f"the arguments of {method!r}"
        try:
            if isinstance(payload, bytes):
                check_size(len(payload), 0, self.limits)
                if max_nesting <= self.limits.max_nesting:
                    return payload
                return self._encode_again(method, payload, memoryview(b""), [])
            if payload.depth > self.limits.max_nesting:
                raise too_deep(self.limits)
            has_tags_to_lose = not payload.features <= self._rules.readable
            is_too_large = payload.features and len(payload) > self.limits.max_message_size
            if not has_tags_to_lose and not is_too_large:
                check_size(len(payload.body), payload.data_size, self.limits)
                is_bare = not (payload.data_size or payload.streams)
                return payload.body if is_bare and len(payload.body) <= LARGE else payload
        except Unsendable as error:
            raise _explain(error, subject, in_arguments=True) from None
        return self._encode_again(method, payload.body, payload.data_view(), payload.streams)

    def _encode_again(
        self, method: str, body: bytes, data: memoryview, streams: list[Any]
    ) -> bytes | Parcel:
        """The caller's values may have changed since, so they are read back from the payload."""
        parts = _OWN_DECODER.decode_inertly(Received(body, data.toreadonly()), streams)
        metadata = parts[2] if len(parts) > 2 else None
        stream_types = tuple(map(type, streams))
        return self.encode_arguments(method, parts[0], parts[1], metadata, stream_types)

    def _write(
        self, value: Any, depth: int, stream_types: tuple[type, ...], lenient: bool
    ) -> Writer:
        """Packed if that works, and else item by item, which also finds an error's exact place."""
        rules = self._rules
        while True:
            writer = Writer(rules)
            writer.stream_types, writer.lenient = stream_types, lenient
            try:
                try:
                    writer.write(value, depth)
                except RecursionError:
                    raise too_deep(self.limits) from None
                # A receiver builds no more rows than it has been sent bytes. And streams are
                # numbered as they appear, in an order that `adapt` must not change.
                if writer.packed_rows <= (0 if writer.streams else len(writer.out)):
                    return writer
            except Unsendable:
                if not writer.tried_packing:
                    raise
            rules = self._unpacked_rules

    def _parcel(self, writer: Writer) -> Parcel:
        check_size(len(writer.out), writer.data_size, self.limits)
        pieces = writer.pieces or []
        return Parcel(bytes(writer.out), pieces, writer.deepest, writer.streams, writer.features)
