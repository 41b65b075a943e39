"""Values to payloads: CBOR, and the raw buffers beside it."""

from collections.abc import Iterable
from typing import Any

from .._errors import RPCEncodeError
from .._limits import LARGE, Limits
from . import tags
from .cbor import ARRAY, MAP, TINY, dump_if_flat
from .parcel import Parcel
from .refusals import check_size, too_deep
from .signatures import Admitted
from .tags import Unsendable
from .writer import Rules, Writer

# A call's arguments lie two containers deep, and those two do not count against max_nesting.
_ARGUMENTS = -2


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
    """Encodes to bytes where a value has no buffers, and else to a parcel. It keeps no state.

    `admitted` are the classes of its block's service.
    """

    def __init__(self, limits: Limits, admitted: Admitted | None = None) -> None:
        admitted = admitted or Admitted()
        self.limits = limits
        self._rules = Rules(limits, admitted, may_pack=True)
        self._unpacked_rules = Rules(limits, admitted, may_pack=False)
        self._most_bytes = min(LARGE, limits.max_message_size)

    def encode(self, value: Any, subject: str, *, lenient: bool = False) -> bytes | Parcel:
        """Encode one value. With `lenient`, any exception in it goes, if only as a stand-in."""
        if (flat := dump_if_flat(value)) and len(flat) <= self._most_bytes:
            return flat
        try:
            writer = self._write(value, 0, (), lenient)
            if writer.pieces is None and len(writer.out) <= self._most_bytes:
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
    ) -> tuple[bytes | Parcel, int]:
        """The payload, and how deeply its values nest, for `check_arguments`."""
        args = [*args]
        flat = None if metadata else _dump_if_all_flat(args, kwargs)
        if flat and len(flat) <= self._most_bytes:
            return flat, 1
        parts = [args, kwargs, metadata] if metadata else [args, kwargs]
        try:
            writer = self._write(parts, _ARGUMENTS, stream_types, False)
            if not (writer.pieces or writer.streams) and len(writer.out) <= self._most_bytes:
                return bytes(writer.out), writer.deepest
            return self._parcel(writer), writer.deepest
        except Unsendable as error:
            subject = f"the arguments of {method!r}"
            raise _explain(error, subject, in_arguments=True) from error.__cause__

    def check_arguments(self, method: str, payload: bytes | Parcel, depth: int) -> None:
        """Hold arguments that were encoded under higher limits to this encoder's."""
        try:
            if depth > self.limits.max_nesting:
                raise too_deep(self.limits)
            data_size = 0 if isinstance(payload, bytes) else payload.data_size
            check_size(len(payload) - data_size, data_size, self.limits)
        except Unsendable as error:
            raise _explain(error, f"the arguments of {method!r}", in_arguments=True) from None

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
                # A receiver builds no more rows than it has been sent bytes. And packing would
                # number the streams column by column, not in the order of the arguments.
                if writer.packed_rows <= (0 if writer.streams else len(writer.out)):
                    return writer
            except Unsendable:
                if not writer.tried_packing:
                    raise
            rules = self._unpacked_rules

    def _parcel(self, writer: Writer) -> Parcel:
        check_size(len(writer.out), writer.data_size, self.limits)
        pieces = writer.pieces or []
        return Parcel(bytes(writer.out), pieces, writer.streams)
