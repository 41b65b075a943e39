"""CBOR and buffers to values. All of it is the peer's word, and none is trusted.

cbor2 reads the CBOR, and calls back for each tag once it has read the tag's content. So a value is
built from the inside out, and a tag never knows where in the value it is. When one cannot be built,
the payload is read a second time, with a mark in that one's place, and the mark is searched for.
"""

import functools
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat, takewhile
from types import MethodType
from typing import Any

from .._errors import ProtocolError, RPCEncodeError
from .._limits import LARGE, MAX_CBOR_SIZE, Limits
from . import costs, exceptions, libraries, packing, registry, standard, tags
from .cbor import OnlyTheseTags, TagDecoder, load_cbor
from .parcel import WORTH_KEEPING
from .recycling import lend_part
from .signatures import Admitted
from .tags import Unbuildable, expect
from .unregistered import Unregistered

_NO_DATA = memoryview(b"")
# The first byte of each of our tags, in its shortest form.
_TAG_START = 0xD9
_TENSOR = tags.TENSOR.to_bytes(2)


class Received:
    """A payload that has buffers. Values may keep parts of `data` if it is writable."""

    __slots__ = ("body", "data", "outcome")

    def __init__(self, body: bytes, data: memoryview) -> None:
        self.body = body
        self.data = data
        # The value and the error, if it was decoded ahead.
        self.outcome: tuple[Any, Exception | None] | None = None

    def __len__(self) -> int:
        return len(self.body) + len(self.data)


def _taking(kind: type, build: Callable[[Any], Any]) -> TagDecoder:
    return lambda content, _immutable: build(expect(kind, content))


def _spread(build: Callable[..., Any]) -> TagDecoder:
    return lambda content, _immutable: build(*expect(list, content))


def _of_library(module: str, library: str, function: str) -> TagDecoder:
    return _spread(lambda *parts: getattr(libraries.load(module, library), function)(*parts))


_SELF_CONTAINED = OnlyTheseTags(
    {
        tags.POSITIVE_BIGNUM: _taking(bytes, int.from_bytes),
        tags.NEGATIVE_BIGNUM: _taking(bytes, lambda raw: -1 - int.from_bytes(raw)),
        tags.TUPLE: _taking(list, tuple),
        tags.SURROGATE_STR: _taking(bytes, lambda raw: raw.decode("utf-8", "surrogatepass")),
        tags.EXCEPTION: _taking(list, exceptions.rebuild),
        tags.NUMBERS: _spread(packing.unpack_numbers),
        tags.TEXTS: _spread(packing.unpack_texts),
        tags.GROUPS: _spread(packing.unpack_groups),
        tags.NUMPY_DTYPE: _of_library("arrays", "numpy", "rebuild_dtype"),
        tags.NUMPY_RESULT: _of_library("arrays", "numpy", "rebuild_result"),
        tags.TORCH_CONSTANT: _of_library("tensors", "torch", "rebuild_constant"),
        tags.TORCH_SIZE: _of_library("tensors", "torch", "rebuild_size"),
        tags.TORCH_DEVICE: _of_library("tensors", "torch", "rebuild_device"),
        tags.TORCH_RESULT: _of_library("tensors", "torch", "rebuild_result"),
        **{tag: _spread(build) for tag, _, build in (standard.FIXED | standard.DEFAULT).values()},
    }
)


class _Reader(dict[int, TagDecoder]):
    """The tags' decoders for one payload. It hands out buffers and streams in order, each once."""

    # A reader is made for each payload, and most need none of these.
    decoder: "Decoder"
    body: bytes
    data = _NO_DATA
    streams: Sequence[Any] = ()
    records_built = 0
    in_arguments = False
    _offset = 0
    _streams_taken = 0
    _rows = 0
    _implied_items = 0
    # The arrays and tensors so far that are not empty, each with the module that knows it.
    _arrays: list[tuple[Any, Any]] | None = None
    _tied_bytes = 0

    def __missing__(self, tag: int) -> TagDecoder:
        method = _OF_THE_PAYLOAD.get(tag)
        return MethodType(method, self) if method else _SELF_CONTAINED[tag]

    def check_all_taken(self) -> None:
        if self._offset != len(self.data) or self._streams_taken != len(self.streams):
            raise ProtocolError("a message has buffers or streams that its value does not use")

    def take_bytes(self, size: Any, _immutable: bool) -> bytes:
        return bytes(self._take(size))

    def take_bytearray(self, size: Any, _immutable: bool) -> bytearray:
        return bytearray(self._take(size))

    def take_array(self, fields: Any, _immutable: bool, *, may_be_tied: bool = True) -> Any:
        description, item_size, shape, buffer = expect(list, fields)[:4]
        data = self._take_items(item_size, shape, buffer)
        if type(memory := self.data.obj) is bytearray and len(memory) == buffer:
            data = self.data  # a copy already, and of nothing else
        library = libraries.load("arrays", "numpy")
        array = library.rebuild(description, item_size, shape, data)
        return self._number(library, array) if may_be_tied and len(data) else array

    def take_array_scalar(self, fields: Any, _immutable: bool) -> Any:
        return self.take_array(fields, _immutable, may_be_tied=False)[()]

    def take_buffer(self, fields: Any, _immutable: bool) -> Any:
        array = self.take_array(fields, _immutable, may_be_tied=False)
        return libraries.load("buffers", "numpy").Buffer(array)

    def take_arrays(self, parts: Any, _immutable: bool) -> list[Any] | dict[str, Any]:
        keys, layouts, order, size = expect(list, parts)
        library = libraries.load("arrays", "numpy")
        arrays = library.rebuild_many(expect(list, layouts), expect(bytes, order), self._take(size))
        self._arrays = self._arrays or []
        self._arrays += zip(repeat(library), arrays)
        if keys is None:
            return arrays  # type: ignore[no-any-return]
        if {*map(type, expect(list, keys))} != {str} or len({*keys}) != len(keys):
            raise ValueError("the keys of packed arrays are not distinct texts")
        return dict(zip(keys, arrays, strict=True))

    def take_tensor(self, fields: Any, _immutable: bool) -> Any:
        dtype, item_size, shape, buffer, requires_grad, is_parameter = expect(list, fields)[:6]
        data, library = (
            self._take_items(item_size, shape, buffer),
            libraries.load("tensors", "torch"),
        )
        tensor = library.rebuild(
            dtype, item_size, shape, data, requires_grad, is_parameter, self.decoder.tensor_device
        )
        return self._number(library, tensor) if len(data) else tensor

    def take_tied(self, parts: Any, _immutable: bool) -> Any:
        number, *flags = expect(list, parts)
        if self._arrays is None or not 0 <= expect(int, number) < len(self._arrays):
            raise ValueError("an array is tied to one that has not come")
        library, array = self._arrays[number]
        # A handler that stacks them gets what would have had to be sent.
        self._tied_bytes += array.nbytes
        if self._tied_bytes > self.decoder.max_message_size:
            raise Unbuildable("the arrays that it repeats come to more than max_message_size")
        if not flags:
            return array
        return self._number(library, library.share(array, *[expect(bool, f) for f in flags]))

    def _number(self, library: Any, array: Any) -> Any:
        if self._arrays is None:
            self._arrays = []
        self._arrays.append((library, array))
        return array

    def take_stream(self, index: Any, _immutable: bool) -> Any:
        if index != self._streams_taken or index >= len(self.streams):
            raise ValueError("a stream is out of order")
        self._streams_taken += 1
        return self.streams[index]

    def build_set(self, members: Any, _immutable: bool) -> Any:
        return self._hash(set, expect(list, members), members)

    def build_frozenset(self, members: Any, _immutable: bool) -> Any:
        return self._hash(frozenset, expect(list, members), members)

    def build_dict(self, flat: Any, _immutable: bool) -> Any:
        keys = expect(list, flat)[::2]
        mapping = self._hash(dict, keys, zip(keys, flat[1::2]))  # noqa: B905 (checked below)
        if 2 * len(mapping) != len(flat):
            raise ValueError("a key is repeated, or has no value")
        return mapping

    def _hash(self, kind: type, keys: list[Any], content: Any) -> Any:
        may_imply_items = self._implied_items > costs.MOST_IMPLIED_ITEMS
        try:
            if may_imply_items or len(keys) > costs.MOST_COLLISIONS:
                costs.check_hashes(keys, may_imply_items=may_imply_items)
            return kind(content)
        except TypeError as error:  # say, a type that is hashable only as the sender defines it
            raise Unbuildable(f"a key or member is not hashable here: {error}") from error

    def build_range(self, parts: Any, immutable: bool) -> range:
        span: range = _SELF_CONTAINED[tags.RANGE](parts, immutable)
        if span[self.decoder.longest_list :]:
            raise Unbuildable(f"a range has more than {self.decoder.longest_list} items")
        self._implied_items += len(span)
        return span

    def build_composite(self, parts: Any, _immutable: bool, *, tag: int) -> Any:
        value = libraries.rebuild_composite(tag, expect(list, parts))
        # A row that was really sent takes a bit or more. Any other counts like a range's item.
        if (rows := costs.count_rows(value)) > 8 * (len(self.body) + len(self.data)):
            if rows > self.decoder.longest_list:
                most = self.decoder.longest_list
                raise Unbuildable(
                    f"it has over {most} rows, and next to no data; send it in slices"
                )
            self._implied_items += rows
        return value

    def build_rows(self, parts: Any, _immutable: bool) -> list[Any]:
        as_tuples, lengths, flat = expect(list, parts)
        self._count_rows(lengths)
        return packing.unpack_rows(as_tuples, lengths, flat)

    def build_table(self, parts: Any, _immutable: bool) -> list[Any]:
        self._count_rows(expect(list, parts)[1])
        return packing.unpack_table(*parts)

    def build_record(self, parts: Any, _immutable: bool) -> Any:
        if type(parts) is not list or len(parts) < 2 or type(parts[0]) is not str:
            raise ValueError("a registered type has no name, or no value")
        at_default = expect(str, parts[1]) if len(parts) > 2 else ""
        return self._build(parts[0], (parts[-1],), at_default)[0]

    def build_records(self, parts: Any, _immutable: bool) -> list[Any]:
        name, *more, rows = expect(list, parts)
        self._count_rows(rows)
        return self._build(expect(str, name), rows, expect(str, more[0]) if more else "")

    def _build(self, name: str, rows: Sequence[Any], at_default: str) -> list[Any]:
        entry = registry.by_name.get(name) or self.decoder.admitted.find_name(name)
        if entry is None or entry.coder is None:
            self.records_built += len(rows)
            return [Unregistered(name, row, _at_default=at_default) for row in rows]
        if (record := entry.coder.record) is not None:
            if len(rows) > 1 and (built := record.decode_all(rows)):
                self.records_built += len(built)
                return built
            is_at_risk = record.runs_code and self._implied_items > costs.MOST_IMPLIED_ITEMS
            if is_at_risk and costs.implies_items(rows):
                raise Unbuildable(f"a {name} holds a long range or empty array; send it a list")
        ignorable = at_default if self.in_arguments else None
        built = []
        try:
            for row in rows:
                built.append(record.decode(row, ignorable) if record else entry.coder.decode(row))
        except Exception as error:
            raise Unbuildable(f"decoding a {name} raised {error!r:.1000}") from error
        finally:
            self.records_built += len(built)
        return built

    def _count_rows(self, rows: Any) -> None:
        """Packed forms within each other could build many objects from each byte."""
        self._rows += len(expect(list, rows))
        if self._rows > len(self.body):
            raise ValueError("packed lists have more rows than their payload has bytes")

    def _take_items(self, item_size: Any, shape: Any, buffer: Any) -> memoryview:
        if type(shape) is not list or len(shape) > 64:
            raise ValueError("an array's shape is not a short list")
        for count in (item_size, *shape):
            if type(count) is not int or not 0 <= count < 2**63:
                raise ValueError("an array's shape is not made of counts")
        data = memoryview(buffer) if type(buffer) is bytes else self._take(buffer)
        if math.prod(shape) * item_size != len(data):
            raise ValueError("an array's shape and buffer disagree")
        if not data:
            self._implied_items += math.prod(takewhile(bool, shape))
        if data.readonly:
            return data
        size = len(data)
        if size >= WORTH_KEEPING and (part := lend_part(self.data, self._offset - size, size)):
            return part
        # A small array is copied, so that it does not keep a large message's memory alive.
        return data if size >= LARGE else data.toreadonly()

    def _take(self, size: Any) -> memoryview:
        if type(size) is not int or size < 0:
            raise ValueError("a buffer's size is not a count")
        start = self._offset + (-self._offset % tags.ALIGNMENT if size else 0)
        if start + size > len(self.data):
            raise ValueError("a buffer reaches past the message's data")
        self._offset = start + size
        return self.data[start : self._offset]


_OF_THE_PAYLOAD: dict[int, Callable[[_Reader, Any, bool], Any]] = {
    tags.BYTES: _Reader.take_bytes,
    tags.BYTEARRAY: _Reader.take_bytearray,
    tags.ARRAY: _Reader.take_array,
    tags.ARRAY_SCALAR: _Reader.take_array_scalar,
    tags.ARRAYS: _Reader.take_arrays,
    tags.BUFFER: _Reader.take_buffer,
    tags.TENSOR: _Reader.take_tensor,
    tags.TIED: _Reader.take_tied,
    tags.STREAM: _Reader.take_stream,
    tags.SET: _Reader.build_set,
    tags.FROZENSET: _Reader.build_frozenset,
    tags.DICT: _Reader.build_dict,
    tags.RANGE: _Reader.build_range,
    tags.ROWS: _Reader.build_rows,
    tags.TABLE: _Reader.build_table,
    tags.REGISTERED: _Reader.build_record,
    tags.RECORDS: _Reader.build_records,
    **{tag: functools.partial(_Reader.build_composite, tag=tag) for tag in libraries.COMPOSITES},
}


class _Locator(_Reader):
    """Reads a payload again, with `mark` in the place of its first failure.

    It runs none of the program's code: every record stays an `Unregistered`.
    """

    def __init__(self, failed: _Reader) -> None:
        self.decoder, self.body = failed.decoder, failed.body
        self.data, self.streams = failed.data, failed.streams
        self.mark = object()
        self._is_marked = False
        self._records_left = failed.records_built

    def __missing__(self, tag: int) -> TagDecoder:
        decode = super().__missing__(tag)

        def decode_or_mark(content: Any, immutable: bool) -> Any:
            try:
                return decode(content, immutable)
            except Unbuildable:
                return self._take_mark()

        return decode_or_mark

    def _build(self, name: str, rows: Sequence[Any], at_default: str) -> list[Any]:
        records: list[Any] = [Unregistered(name, row) for row in rows]
        if 0 <= self._records_left < len(rows):
            records[self._records_left] = self._take_mark()
        self._records_left -= len(rows)
        return records

    def _take_mark(self) -> object:
        mark, self._is_marked = object() if self._is_marked else self.mark, True
        return mark


def _path_to(value: Any, is_wanted: Callable[[Any], bool]) -> list[str] | None:
    """The steps to the first part of a value that is wanted, from the outside in."""
    if is_wanted(value):
        return []
    parts: Iterable[tuple[Any, Any]] = ()
    if type(value) is Unregistered:
        return _path_to(value.value, is_wanted)
    if isinstance(value, dict):
        parts = ((key, part) for key, item in value.items() for part in (key, item))
    elif isinstance(value, list | tuple | deque | set | frozenset):
        parts = enumerate(value)
    for key, part in parts:
        if (path := _path_to(part, is_wanted)) is not None:
            return [tags.step(key), *path]
    return None


def is_gpu(tensor_device: Any) -> bool:
    return str(tensor_device).partition(":")[0] not in ("None", "cpu", "meta")


def pin_device(tensor_device: Any) -> Any:
    """Which GPU a bare "cuda" means differs from thread to thread. Name this thread's."""
    if str(tensor_device) != "cuda":
        return tensor_device
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    # Choosing a GPU initializes CUDA. Asking would do so too, and take seconds.
    return f"cuda:{cuda.current_device() if cuda and cuda.is_initialized() else 0}"


class Decoder:
    """Raises ProtocolError for what is malformed, and RPCEncodeError for what cannot be built.

    It keeps no state. `admitted` are the classes of its block's service.
    """

    def __init__(
        self, limits: Limits, tensor_device: Any = None, admitted: Admitted | None = None
    ) -> None:
        self.tensor_device = tensor_device
        self.is_for_gpu = is_gpu(tensor_device)
        self.admitted = admitted or Admitted()
        self.max_message_size = limits.max_message_size
        self.longest_list = min(MAX_CBOR_SIZE, limits.max_message_size)
        # A level of a value takes at most four of CBOR, and a leaf has a few of its own.
        self._max_depth = 4 * limits.max_nesting + 32

    def decode(
        self, payload: bytes | Received, streams: Sequence[Any] = (), *, in_arguments: bool = False
    ) -> Any:
        if type(payload) is bytes and _TAG_START not in payload and not streams:
            # Most payloads have no tag, and need no reader. Any other is judged below.
            try:
                return load_cbor(payload, self._max_depth)
            except ProtocolError:
                pass
        reader = _Reader()
        reader.decoder = self
        if isinstance(payload, bytes):
            reader.body = payload
        elif (outcome := payload.outcome) is not None:
            if outcome[1] is not None:
                raise outcome[1]
            return outcome[0]
        else:
            reader.body, reader.data = payload.body, payload.data
        if streams:
            reader.streams = streams
        if in_arguments or self.admitted.only_parameters:  # a server also reads uploaded items
            reader.in_arguments = True
        try:
            value = load_cbor(reader.body, self._max_depth, reader)
        except Unbuildable as error:
            place = tags.place(self._locate(reader), in_arguments=in_arguments)
            message = f"cannot rebuild a value that arrived{place}: {error}"
            raise RPCEncodeError(message, error.__cause__) from error.__cause__
        if streams or reader.data:
            reader.check_all_taken()
        return value

    def decode_arguments(
        self, payload: bytes | Received, streams: Sequence[Any] = ()
    ) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
        """The positional arguments, the keyword arguments and the metadata."""
        parts = self.decode(payload, streams, in_arguments=True)
        if type(parts) is list and len(parts) >= 2:
            args, kwargs = parts[0], parts[1]
            metadata = parts[2] if len(parts) > 2 else {}
            if type(args) is list and type(kwargs) is dict and type(metadata) is dict:
                return args, kwargs, metadata
        raise ProtocolError("a call's arguments are not a list and a map")

    def decode_ahead(
        self, payload: Received, streams: Sequence[Any] = (), *, in_arguments: bool = False
    ) -> None:
        """Do the work of `decode` now, in this thread."""
        try:
            payload.outcome = self.decode(payload, streams, in_arguments=in_arguments), None
        except (ProtocolError, RPCEncodeError) as error:
            payload.outcome = None, error

    def hold(self, payload: bytes | Received) -> bytes | Received:
        """The payload in a form that `decode_ahead` takes, if it may have a tensor for a GPU."""
        if self.is_for_gpu and isinstance(payload, bytes) and _TENSOR in payload:
            return Received(payload, _NO_DATA)
        return payload

    def needs_device(self, payload: Received) -> bool:
        """Whether decoding it may wait for a GPU, and so must not run on an event loop."""
        return self.is_for_gpu and payload.outcome is None and _TENSOR in payload.body

    def _locate(self, failed: _Reader) -> list[str]:
        locator = _Locator(failed)
        try:
            value = load_cbor(failed.body, self._max_depth, locator)
            return _path_to(value, lambda part: part is locator.mark) or []
        except (ProtocolError, RecursionError):
            return []  # the mark stands where it cannot, such as for a datetime's zone
