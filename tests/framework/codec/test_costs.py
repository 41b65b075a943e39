"""No small message makes its receiver allocate much, or work for long."""

import collections
import dataclasses
import decimal
import itertools
import tracemalloc
from collections.abc import Sequence
from typing import Union

import attrs
import cbor2
import numpy as np
import pydantic
import pytest
from cbor2 import CBORTag
from typing_extensions import TypeAliasType

import trpc
from trpc._codec import tags
from trpc._errors import ProtocolError

from .trips import admitting, decode, encode, forged, model_of, trip

Tree = TypeAliasType("Tree", Union[list["Tree"], Sequence["Tree"], int])  # noqa: UP007
VAST = [range(2**24), np.empty((2**24, 0))]
COLLIDING_INTS = [n * (2**61 - 1) for n in range(256)]
COLLIDING_TUPLES = [*itertools.product((-1, -2), repeat=8)]


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 << 20


def exception(name, arguments, attributes):
    parts = encode(["built-in", name, "text", arguments, attributes])
    return decode(cbor2.dumps(CBORTag(tags.EXCEPTION, None))[:-1] + parts)


@pytest.mark.parametrize("vast", VAST, ids=["range", "array"])
def test_an_exception_makes_no_tuple_of_items_that_nobody_sent(vast, little_memory):
    for parts in [
        ("SyntaxError", ["bad", vast], {}),
        ("ExceptionGroup", ["many", vast], {}),
        ("ValueError", [], {"args": vast}),
        ("ValueError", [], {"__notes__": vast}),
    ]:
        assert isinstance(exception(*parts), trpc.RemoteException)
    assert len(trip(ValueError(vast)).args[0]) == len(vast)


@pytest.mark.parametrize(
    "parts",
    [
        ("SyntaxError", ["bad", ("file", 1, 1, "text", 1, 2**31)], {}),
        ("SyntaxError", ["bad", ("file", 1, 1, "text")], {"offset": 2**31}),
        ("ValueError", [], {"add_note": 1}),
    ],
)
def test_an_exception_that_could_not_be_handled_safely_arrives_as_a_stand_in(parts):
    assert isinstance(exception(*parts), trpc.RemoteException)


@pytest.mark.parametrize("vast", VAST, ids=["range", "array"])
def test_a_validator_of_attrs_is_not_given_items_that_nobody_sent(vast, little_memory):
    box = dataclasses.make_dataclass("Box", ["items"])
    field = attrs.field(validator=lambda _, __, box: [*box.items])
    cls = attrs.make_class("Checked", {"box": field})
    with pytest.raises(trpc.RPCEncodeError, match="send it a list"):
        trip(trpc.Unregistered("Checked", {"box": box(vast)}), admitting(cls, box))


@pytest.mark.parametrize("keys", [COLLIDING_INTS, COLLIDING_TUPLES], ids=["ints", "tuples"])
@pytest.mark.parametrize("kind", [set, frozenset, dict.fromkeys, collections.Counter])
def test_keys_that_all_have_one_hash_are_refused(kind, keys):
    assert trip(kind(keys[:64])) == kind(keys[:64])
    with pytest.raises(trpc.RPCEncodeError, match="the same hash"):
        trip(kind(keys))


@pytest.mark.parametrize("keys", [COLLIDING_INTS, COLLIDING_TUPLES], ids=["ints", "tuples"])
def test_such_keys_cannot_come_in_a_plain_map_or_as_a_records_items(keys):
    with pytest.raises(ProtocolError):
        decode(cbor2.dumps(dict.fromkeys(keys)))
    for base, items in [(set, keys), (dict, [[key, 0] for key in keys])]:
        cls = dataclasses.make_dataclass("Both", [], bases=(base,))
        with pytest.raises(trpc.RPCEncodeError, match="the same hash"):
            forged(cls, {"__items__": items})


def test_real_keys_that_collide_now_and_then_arrive():
    for keys in [itertools.product(range(-3, 3), repeat=4), (2.0**n for n in range(-1000, 1000))]:
        assert trip(members := set(keys)) == members


def test_a_range_is_never_compared_with_a_scalar_of_numpys(little_memory):
    span = next(r for r in (range(n, 2**24) for n in range(999)) if 0 <= hash(r) < 2**60)
    members = encode([np.int64(hash(span)), span])
    with pytest.raises(trpc.RPCEncodeError, match="long range"):
        decode(cbor2.dumps(CBORTag(tags.SET, None))[:-1] + members)


@pytest.mark.parametrize(
    "tag",
    [tags.COMPLEX, tags.TIMEDELTA, tags.DATE, tags.FRACTION, tags.RANGE, tags.UUID, tags.PATH],
)
@pytest.mark.parametrize(
    "part", [decimal.Decimal("1e4000000"), *VAST], ids=["big", "range", "array"]
)
def test_a_standard_type_converts_none_of_its_parts(tag, part, little_memory):
    for count in (1, 2, 3):
        with pytest.raises(ProtocolError):
            decode(cbor2.dumps(CBORTag(tag, None))[:-1] + encode([part] * count))


def test_a_recursive_union_looks_at_each_part_once():
    value = "no tree"
    for _ in range(50):  # which would take 2**50 steps
        value = [value]
    with pytest.raises(trpc.RPCEncodeError, match="validation error"):
        forged(model_of(Tree), {"x": value})


def test_a_pattern_of_pydantics_does_not_backtrack():
    with pytest.raises(trpc.RPCEncodeError, match="pattern"):
        forged(model_of(pydantic.constr(pattern="^(a+)+$")), {"x": "a" * 100 + "b"})
