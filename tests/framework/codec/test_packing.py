"""Long lists whose items are alike go in packed forms, and nobody can tell from what arrives."""

import enum
import tracemalloc

import cbor2
import numpy as np
import pytest
from cbor2 import CBORTag
from hypothesis import example, given
from hypothesis import strategies as st

import trpc
from trpc._codec import tags
from trpc._codec.packing import SHORTEST
from trpc._errors import ProtocolError

from .strategies import Pair, Single, Suit, leaves, texts
from .trips import decode, encode, exactly, seeded, trip

_EDGES = [
    n + step for bits in (0, 8, 32, 63, 64) for n in (2**bits, -(2**bits)) for step in (-1, 0)
]
# Each is a strategy for the items of one list.
shapes = st.recursive(
    st.sampled_from(
        [
            *(st.integers(0, 255), st.integers(0, 2**32 - 1), st.sampled_from(_EDGES)),
            *(st.floats(), st.booleans(), texts, st.sampled_from(["a", ""]), st.sampled_from(Suit)),
        ]
    ),
    lambda inner: st.one_of(
        inner.map(lambda item: st.lists(item, max_size=2)),
        inner.map(lambda item: st.builds(Single, item)),
        st.builds(st.tuples, inner, inner),
        st.builds(lambda left, right: st.builds(Pair, left, right), inner, inner),
        st.dictionaries(st.sampled_from(["a", "b", 1]), inner).map(st.fixed_dictionaries),
    ),
    max_leaves=3,
)
alike = shapes.flatmap(lambda item: st.lists(item, min_size=3, max_size=3)).map(lambda x: x * 6)


@seeded(150)
@given(alike, st.lists(leaves, max_size=1))
@example([1] * 20, [True])
@example([1.0] * 20, [1])
@example([1.0] * 20, [np.float64(1)])
@example(["a"] * 20, [Suit.HEARTS])
@example([{"a": 1}] * 20, [{Suit.HEARTS: 1}])
@example([{"a": 1, "b": 2}] * 20, [{"b": 2, "a": 1}])
@example([{"a": 1, "b": 2}] * 20, [{"a": 1}, {"b": 2, "a": 1, "c": 3}])
@example([{1: 0}] * 20, [{True: 0}])
@example([[1]] * 20, [(1,)])
@example([{"a": 1000}, {"b": [1000]}, {"a": 2000}, {1: 0}] * 50, [{True: 0}])
@example([{}] * 20, [])
@example([Single(Single(Single(0)))] * 200, [])
def test_a_list_arrives_the_same_whatever_is_amid_it(items, strangers):
    for value in (items, (*items[:9], *strangers, *items[9:])):
        assert exactly(trip(value)) == exactly(value)


@pytest.mark.parametrize(
    ("item", "tag"),
    [
        (1000, tags.NUMBERS),
        (-1, tags.NUMBERS),
        (0.5, tags.NUMBERS),
        ("é", tags.TEXTS),
        ((1, "a"), tags.ROWS),
        ({"a": 1000}, tags.TABLE),
        (Pair(1000, 1000), tags.RECORDS),
    ],
)
def test_a_list_of_like_items_is_packed(item, tag):
    assert cbor2.loads(encode([item] * SHORTEST)).tag == tag


def test_dicts_with_a_few_sets_of_keys_become_a_table_for_each():
    rows = [{"id": 1000 + n, "ab"[n % 3 == 0]: n} for n in range(100)]
    packed = cbor2.loads(encode(rows))
    assert [packed.tag, *(group.tag for group in packed.value[1:])] == [
        tags.GROUPS,
        *[tags.TABLE] * 2,
    ]
    assert exactly(trip(rows, max_nesting=2)) == exactly(rows)


def test_a_subclass_amid_a_list_is_still_refused():
    with pytest.raises(trpc.RPCEncodeError, match=r"Number at value\[20\]"):
        encode([1] * 20 + [enum.IntEnum("Number", "ONE").ONE] + [1] * 20)


def test_buffers_in_a_table_reach_their_own_rows():
    rows = [{"a": np.full(n, n), "b": Pair(bytearray([n]), np.full(2000, n))} for n in range(20)]
    assert exactly(trip(rows)) == exactly(rows)


def test_a_list_that_fits_the_limit_only_item_by_item_is_still_sent():
    value = [-1] + [0] * 1000
    assert trip(value, max_message_size=1100) == value


@pytest.mark.parametrize("row", [[1000], (1000,), {"k": 1000}, Pair(1000, 1000), Single(1000)])
def test_a_packed_list_is_as_deep_as_any_other(row):
    assert trip([row] * 20, max_nesting=2) == [row] * 20
    with pytest.raises(trpc.RPCEncodeError, match="max_nesting=1"):
        encode([row] * 20, max_nesting=1)


def test_a_record_that_cannot_be_built_is_named_by_its_row():
    rows = [{"left": 0, "right": 0}] * 7 + [{"left": 0}]
    body = cbor2.dumps({"k": CBORTag(tags.RECORDS, ["tests.values.Pair", rows])})
    with pytest.raises(trpc.RPCEncodeError, match=r"value\['k'\]\[7\]: .*'right' is missing"):
        decode(body)


@pytest.mark.parametrize(
    ("tag", "content"),
    [
        (tags.NUMBERS, ["I", b"odd"]),
        (tags.NUMBERS, ["u", b"text"]),
        (tags.NUMBERS, ["B", CBORTag(tags.RANGE, [0, 9, 1])]),
        (tags.TEXTS, [b"a"]),
        (tags.GROUPS, [b"\0\0", [1], [2]]),
        (tags.GROUPS, [b"\2", [1]]),
        (tags.GROUPS, [b"\0", [1, 2]]),
        (tags.ROWS, [False, [2], [1]]),
        (tags.ROWS, [False, [2, -1], [1]]),
        (tags.ROWS, [False, [1], "a"]),
        (tags.TABLE, [[]]),
        (tags.TABLE, [["a", "a"], [1], [2]]),
        (tags.TABLE, [["a", "b"], [1], []]),
        (tags.TABLE, [["a", "b"], [1]]),
        (tags.TABLE, [["a"], CBORTag(tags.RANGE, [0, 2**26, 1])]),
        (tags.RECORDS, ["name", CBORTag(tags.RANGE, [0, 2**26, 1])]),
    ],
)
def test_a_malformed_form_is_refused(tag, content):
    with pytest.raises(ProtocolError):
        decode(cbor2.dumps(CBORTag(tag, content)))


@pytest.mark.parametrize(("tag", "first"), [(tags.TABLE, ["k"]), (tags.RECORDS, "name")])
def test_forms_within_forms_cannot_build_much_from_little(tag, first):
    column = CBORTag(tags.NUMBERS, ["B", bytes(4000)])
    for _ in range(200):
        column = CBORTag(tag, [first, column])
    body = cbor2.dumps(column)
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError, match="more rows than"):
            decode(body)
        assert tracemalloc.get_traced_memory()[1] < 300 * len(body)
    finally:
        tracemalloc.stop()
