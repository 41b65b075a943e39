"""Many small arrays are described and copied together, and arrive as if each had come alone."""

import cbor2
import numpy as np
import pytest

from trpc._codec import Decoder, Received, tags
from trpc._errors import ProtocolError
from trpc._limits import Limits

from .trips import encode, exactly, trip

LAYOUTS = [("u1", (3,)), ("f8", (2, 5)), ("?", ()), ("c8", (700,)), ("f2", (1, 1, 3))]


def many():
    return [np.full(shape, n, dtype) for n, (dtype, shape) in enumerate(LAYOUTS * 4)]


def is_packed(value):
    encoded = encode(value)
    return tags.ARRAYS.to_bytes(2) in getattr(encoded, "body", encoded)


@pytest.mark.parametrize(
    "shape_up",
    [list, tuple, lambda arrays: {str(n): a for n, a in enumerate(arrays)}],
    ids=["list", "tuple", "dict"],
)
def test_they_arrive_the_same_and_each_owns_its_memory(shape_up):
    value = [b"x" * 20_001, shape_up(many())]
    assert is_packed(value)
    arrived = trip(value)
    assert exactly(arrived) == exactly(value)
    arrays = arrived[1].values() if type(arrived[1]) is dict else arrived[1]
    assert all(a.flags.owndata and a.flags.writeable and a.flags.aligned for a in arrays)


@pytest.mark.parametrize(
    "odd",
    [
        np.zeros(0),
        np.arange(6).reshape(2, 3).T,
        np.asfortranarray(np.eye(2, 3)),
        np.arange(3, dtype=">i4"),
        np.array(["text"]),
        np.ones(100_000),
        np.ones((1,) * 9),
        np.float32(1),
    ],
)
def test_one_that_does_not_fit_among_them_arrives_the_same(odd):
    assert exactly(trip(value := [*many(), odd])) == exactly(value)


def test_ties_hold_before_among_and_after_them():
    arrays, other = many(), np.ones(3)
    first, packed, same, view, again = trip([other, arrays, arrays[3], arrays[1][:], other])
    assert is_packed([other, arrays])
    assert (same is packed[3], again is first) == (True, True)
    assert np.shares_memory(view, packed[1])
    view, later = trip([arrays[1][:], arrays])
    assert np.shares_memory(view, later[1])
    repeated = trip([*arrays, arrays[0]])
    assert repeated[0] is repeated[-1]


@pytest.mark.parametrize(
    "parts",
    [
        [None, [["|u1", [0]], ["|u1", [8]]], b"\0\0\0\1", 8],
        [None, [["|u1", [8]]], b"\0\0", 8],
        [None, [["|u1", [4]]], b"\0", 8],
        [None, [["|u1", [8]]], b"\1", 8],
        [None, [["|O", [1]]], b"\0", 8],
        [None, [["|u1", [1] * 9]], bytes(8), 8],
        [["a", "a"], [["|u1", [4]]], b"\0\0", 8],
        [["a"], [["|u1", [4]]], b"\0\0", 8],
        [[1], [["|u1", [8]]], b"\0", 8],
    ],
)
def test_a_description_that_does_not_fit_its_buffer_is_refused(parts):
    payload = Received(cbor2.dumps(cbor2.CBORTag(tags.ARRAYS, parts)), memoryview(bytes(8)))
    with pytest.raises(ProtocolError):
        Decoder(Limits()).decode(payload)
