"""Every type that can be sent with no more than numpy, nested, for the property tests."""

import collections
import dataclasses
import datetime as dt
import enum
import pathlib
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import trpc
from trpc._codec.packing import SHORTEST


@trpc.register(name="tests.values.Pair")
@dataclasses.dataclass(frozen=True)
class Pair:
    left: object
    right: object


@trpc.register(name="tests.values.Single")
class Single(NamedTuple):
    only: object


@trpc.register(name="tests.values.Suit")
class Suit(enum.StrEnum):
    HEARTS = "a"
    SPADES = "b"


texts = st.text(st.sampled_from("ab\0é€😀\ud800\udfff"))
_zones = st.none() | st.builds(dt.timezone, st.timedeltas(-dt.timedelta(0.9), dt.timedelta(0.9)))
_small = st.integers(-1000, 1000)
_paths = st.sampled_from([pathlib.Path, pathlib.PurePosixPath, pathlib.PureWindowsPath])
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.floats(),
    st.complex_numbers(),
    texts,
    st.binary(),
    st.sampled_from([16383, 16384]).map(bytes),
    st.dates(),
    st.times(timezones=_zones),
    st.datetimes(timezones=_zones),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.fractions(),
    st.builds(range, _small, _small, _small.filter(bool)),
    st.builds(lambda cls, text: cls(text), _paths, st.sampled_from(["", "/a/b", "C:a", "\udc80"])),
    st.sampled_from([*Suit, np.dtype("f2"), np.float32, np.int8(3)]),
)
keys = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3).map(tuple)
        | st.frozensets(inner, max_size=3)
        | st.builds(Pair, inner, inner)
    ),
    max_leaves=4,
)


def _with_metadata(items, metadata):
    mapping = collections.OrderedDict(items)
    mapping._metadata = metadata
    return mapping


def _containers(inner):
    lists, dicts = st.lists(inner, max_size=4), st.dictionaries(keys, inner, max_size=4)
    factories = st.sampled_from([None, list, dict, set, int, float, str])
    return st.one_of(
        lists,
        lists.map(tuple),
        lists.map(lambda items: items * SHORTEST),
        dicts,
        dicts.map(collections.OrderedDict),
        dicts.map(collections.Counter),
        st.builds(_with_metadata, dicts, st.dictionaries(texts, _small, max_size=2)),
        st.builds(collections.defaultdict, factories, dicts),
        st.builds(collections.deque, lists, st.none() | st.integers(0, 9)),
        st.builds(slice, inner, inner, inner),
        st.builds(Pair, inner, inner),
        st.builds(Single, inner),
    )


def nested(innermost):
    return st.recursive(innermost, _containers, max_leaves=8)


values = nested(
    st.one_of(
        keys,
        st.binary().map(bytearray),
        st.sets(keys, max_size=3),
        st.lists(st.floats(), max_size=3).map(np.array),
    )
)
