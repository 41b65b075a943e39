"""What the codec relies on cbor2 to do. If a test here fails, see trpc/_codec/cbor.py."""

import sys

import pytest
from cbor2 import CBORDecodeError, CBORTag, dumps, loads


def test_dumps_runs_no_python_code_for_a_flat_dict():
    """Python code is where a Ctrl-C could land, and cbor2 may discard what such code raises."""
    value = {"a": 1, "b": "é", "c": 0.5, "d": None, "e": True, "f": 2**70}
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        dumps(value)
    finally:
        sys.setprofile(None)
    assert names == []


def test_dumps_refuses_a_lone_surrogate_with_a_unicode_error():
    with pytest.raises(UnicodeEncodeError):
        dumps("\ud800")


@pytest.mark.parametrize("tag", [2, 28, 35, 36, 256, 258, 55799])
def test_semantic_decoders_are_asked_first_and_through_missing(tag):
    class Everything(dict):
        def __missing__(self, tag):
            return lambda content, immutable: (tag, content)

    assert loads(dumps(CBORTag(tag, "a")), semantic_decoders=Everything()) == (tag, "a")


def test_a_semantic_decoder_gets_lists_that_are_not_frozen():
    tagged = dumps(CBORTag(57600, [[1]]))
    assert loads(tagged, semantic_decoders={57600: lambda content, immutable: content}) == [[1]]


def test_what_a_semantic_decoder_raises_can_be_found_among_the_causes():
    def fail(content, immutable):
        raise KeyError

    with pytest.raises(CBORDecodeError) as caught:
        loads(dumps([CBORTag(57600, 0)]), semantic_decoders={57600: fail})
    cause = caught.value
    while isinstance(cause, CBORDecodeError):
        cause = cause.__cause__
    assert type(cause) is KeyError


@pytest.mark.parametrize(
    ("data", "option"),
    [
        (b"\xa2\x01\x01\x01\x02", {"allow_duplicate_keys": False}),
        (b"\x9f\x01\xff", {"allow_indefinite": False}),
        (b"\x81\x81\x81\x01", {"max_depth": 2}),
    ],
    ids=["duplicate keys", "an indefinite length", "depth"],
)
def test_loads_refuses_what_its_options_forbid(data, option):
    with pytest.raises(CBORDecodeError):
        loads(data, **option)
