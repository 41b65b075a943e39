"""pyarrow's tables and record batches."""

import decimal
import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trpc
from trpc._codec import tags
from trpc._codec.copying import copy_result

from .trips import encode, refusal_of, seeded, trip


def of(kind, convert=int):
    return lambda numbers: pa.array([convert(n) if n else None for n in numbers], kind)


# Each makes an array from a list of small numbers.
ARRAYS = [
    *map(of, [pa.int8(), pa.uint64(), pa.float32(), pa.date32(), pa.timestamp("ns", "Asia/Tokyo")]),
    of(pa.bool_(), lambda n: n > 4),
    of(pa.null(), lambda n: None),
    of(pa.string(), lambda n: "é" * n),
    of(pa.large_binary(), bytes),
    of(pa.uuid(), lambda n: bytes([n]) * 16),
    of(pa.decimal128(5, 2), decimal.Decimal),
    of(pa.list_(pa.int16()), lambda n: [n, None] * n),
    of(pa.list_(pa.float32(), 2), lambda n: [n, n]),
    of(pa.struct({"a": pa.int8(), "b": pa.string()}), lambda n: {"a": n}),
    of(pa.map_(pa.string(), pa.int8()), lambda n: [("a", n)]),
    lambda numbers: of(pa.string(), str)(numbers).dictionary_encode(),
    lambda numbers: pc.run_end_encode(pa.array(numbers, pa.int8())),
]


@st.composite
def tables(draw):
    makers = draw(st.lists(st.sampled_from(ARRAYS), max_size=4))
    names = [draw(st.sampled_from(["a", "b", ""])) for _ in makers]
    metadata = draw(st.sampled_from([None, {b"k": b"\xff"}]))
    chunks = draw(st.lists(st.lists(st.integers(0, 9), max_size=12), min_size=1, max_size=3))
    batches = [
        pa.record_batch([make(numbers) for make in makers], names).replace_schema_metadata(metadata)
        for numbers in chunks
    ]
    value = batches[0] if draw(st.booleans()) else pa.Table.from_batches(batches)
    return value.slice(min(len(value), draw(st.integers(0, 2))))


@seeded(200)
@given(tables())
def test_a_table_or_a_batch_arrives_the_same(table):
    arrived = trip(table)
    assert type(arrived) is type(table)
    assert arrived.equals(table, check_metadata=True)


def test_a_table_without_columns_keeps_its_rows():
    assert len(trip(pa.table({"a": [1, 2]}).select([]))) == 2


def test_a_copy_of_a_table_does_not_share_the_memory_that_it_was_made_from():
    numbers = np.zeros(9)
    twin = copy_result(pa.table({"a": numbers}))
    numbers += 1
    assert twin["a"].to_pylist() == [0] * 9


def stream_of(*batches, **options):
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(**options)
    with pa.ipc.new_stream(sink, batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write(batch)
    return sink.getvalue().to_pybytes()


def with_extension(name):
    field = pa.field("a", pa.int8(), metadata={"ARROW:extension:name": name})
    return pa.table([[1]], pa.schema([field]))


def sharing_a_dictionary():
    chunk = pa.DictionaryArray.from_arrays([0], ["a" * (1 << 20)])
    return pa.table({"a": pa.chunked_array([chunk] * 500)})


REFUSED = {
    "storage type": lambda: with_extension("arrow.py_extension_type"),
    "extension type": lambda: with_extension("ray.data.arrow_pickled_object"),
    "large_string": lambda: pa.table({"a": pa.array(["a"], pa.string_view())}),
    "combine_chunks": sharing_a_dictionary,
    "null columns": lambda: pa.table({"a": pa.nulls(2**27)}),
    "in slices": lambda: pa.table({"a": pa.RunEndEncodedArray.from_arrays([2**30], [1])}),
}


@pytest.mark.parametrize("advice", REFUSED)
def test_a_table_that_is_unsafe_to_read_is_refused_by_both_sides(advice):
    table = REFUSED[advice]()
    with pytest.raises(trpc.RPCEncodeError, match=advice):
        encode(table)
    assert advice in refusal_of(tags.ARROW, stream_of(table), True)


def test_a_bare_array_is_refused_with_what_to_do():
    with pytest.raises(trpc.RPCEncodeError, match=r"pyarrow\.table\(\)"):
        encode(pa.array([1]))


def test_a_compressed_stream_is_not_expanded():
    stream = stream_of(pa.table({"a": np.zeros(1 << 20)}), compression="zstd")
    assert "compressed" in refusal_of(tags.ARROW, stream, True)


def test_a_dictionary_is_not_grown_delta_by_delta():
    columns = [pa.DictionaryArray.from_arrays([0], [*words]) for words in ("a", "ab")]
    stream = stream_of(*(pa.record_batch({"a": c}) for c in columns), emit_dictionary_deltas=True)
    assert "whole dictionary" in refusal_of(tags.ARROW, stream, True)


def test_offsets_that_point_outside_their_data_are_found():
    stream = stream_of(pa.table({"a": ["abc", "de"]}))
    stream = stream.replace(struct.pack("<3i", 0, 3, 5), struct.pack("<3i", 0, 1 << 30, 5))
    assert "ArrowInvalid" in refusal_of(tags.ARROW, stream, True)


def test_columns_cannot_share_one_buffer():
    stream = stream_of(pa.table({"a": np.zeros(100), "b": np.zeros(100)}))
    stream = stream.replace(struct.pack("<2q", 0, 800), struct.pack("<2q", 0, 1600))
    assert "buffers overlap" in refusal_of(tags.ARROW, stream, True)


def test_fields_cannot_share_one_long_name():
    names = ["x" * 10_000, *map(str, range(76))]
    stream = bytearray(stream_of(pa.table([[1]] * len(names), names)))
    pointers = stream.index(struct.pack("<I", len(names))) + 4
    (to_first,) = struct.unpack_from("<I", stream, pointers)
    for place in range(0, 4 * len(names), 4):
        struct.pack_into("<I", stream, pointers + place, to_first - place)
    assert "parts overlap" in refusal_of(tags.ARROW, bytes(stream), True)


def test_fields_cannot_share_one_dictionary():
    column = pa.array(["x"]).dictionary_encode()
    stream = stream_of(pa.table({"a": column, "b": column, "c": column}))
    stream = stream.replace(struct.pack("<q", 2), struct.pack("<q", 1), 1)
    assert "share a dictionary" in refusal_of(tags.ARROW, stream, True)
