"""What cbor2 does that the codec guards against or builds on. If one changes, look there."""

import datetime as dt
import re
import sys

import cbor2
import pytest
from cbor2 import CBORTag, dumps, loads


def test_dumps_has_no_limit_on_depth():
    value = []
    for _ in range(2000):  # far deeper, it overflows the C stack
        value = [value]
    assert len(dumps(value)) == 2001


def test_dumps_runs_python_code_for_a_list_and_none_for_a_flat_dict():
    def functions_run(value):
        names = []
        sys.setprofile(
            lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name)
        )
        dumps(value)
        sys.setprofile(None)
        return names

    assert functions_run([1]) == ["__instancecheck__"]
    assert functions_run({"a": 1, "b": "é", "c": 0.5, "d": None, "e": True, "f": 2**70}) == []


def test_loads_compiles_regular_expressions_and_builds_cycles_by_default():
    assert isinstance(loads(dumps(CBORTag(35, "a+"))), re.Pattern)
    cycle = loads(b"\xd8\x1c\x81\xd8\x1d\x00")
    assert cycle[0] is cycle


@pytest.mark.parametrize("tag", [2, 28, 35, 36, 256, 258, 55799])
def test_semantic_decoders_are_asked_first_and_through_missing(tag):
    class Everything(dict):
        def __missing__(self, tag):
            return lambda content, immutable: (tag, content)

    assert loads(dumps(CBORTag(tag, "a")), semantic_decoders=Everything()) == (tag, "a")


def test_loads_accepts_trailing_bytes_and_duplicate_keys():
    assert loads(b"\x01\x02") == 1
    assert loads(b"\xa2\x01\x01\x01\x02") == {1: 2}


def test_dumps_loses_types():
    class Text(str):
        pass

    assert loads(dumps((1, memoryview(b"a"), bytearray(b"b")))) == [1, [97], b"b"]
    assert type(loads(dumps(Text("a")))) is str


def test_dumps_fails_on_naive_datetimes_and_lone_surrogates():
    with pytest.raises(cbor2.CBOREncodeError):
        dumps(dt.datetime(2000, 1, 1))
    with pytest.raises(UnicodeEncodeError):
        dumps("\ud800")


def test_a_tag_hook_and_a_maps_key_get_frozen_values_and_a_semantic_decoder_does_not():
    tagged = dumps(CBORTag(57600, [[1]]))
    assert loads(tagged, tag_hook=lambda tag, immutable: tag.value) == ((1,),)
    assert loads(tagged, semantic_decoders={57600: lambda content, immutable: content}) == [[1]]
    assert loads(b"\xa1\x81\x01\x00") == {(1,): 0}
