import collections
import datetime as dt
import decimal
import enum
import fractions
import pathlib
import pickle
import zoneinfo

import cbor2
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import trpc
from trpc._codec import Decoder, Encoder, Parcel, Received, tags
from trpc._errors import ProtocolError
from trpc._limits import Limits

from .strategies import Pair, values
from .trips import as_received, decode, encode, exactly, seeded, trip


@seeded(200)
@given(values)
@example([2**64, -(2**64) - 1, -0.0, 1e-320, float("nan"), float("-inf")])
@example({1: "int", 1.5: "float", None: "none", False: "bool", 2**70: "big", "": "text"})
@example({"\ud800": 1, b"bytes": 2, (1, (2,)): 3})
@example({float("nan"): 1, float("nan"): 2})
@example([decimal.Decimal(text) for text in ("1.10", "-0", "NaN", "-sNaN7", "1E+999999")])
@example([dt.datetime(2020, 11, 1, 1, fold=1), dt.timezone(dt.timedelta(hours=1), "named")])
@example([bytearray(), bytearray(b"a"), bytes(20_000), bytearray(2 << 20), "x" * (2 << 20)])
@example([1.0, True, 1, None] * 20)
def test_what_arrives_equals_what_was_sent_and_has_its_type(value):
    assert exactly(trip(value)) == exactly(value)
    arguments, _ = Encoder(Limits()).encode_arguments("method", (value,), {"k": value}, {"m": 1})
    arrived = Decoder(Limits()).decode_arguments(as_received(arguments))
    assert exactly(arrived) == exactly(([value], {"k": value}, {"m": 1}))


@seeded(100)
@given(values, st.data())
def test_a_damaged_body_gives_a_value_or_one_of_two_errors(value, data):
    payload = as_received(encode(value))
    body = bytearray(payload.body if isinstance(payload, Received) else payload)
    start = data.draw(st.integers(0, len(body) - 1))
    body[start : start + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    body = bytes(body)
    try:
        arrived = Decoder(Limits()).decode(
            Received(body, payload.data) if isinstance(payload, Received) else body
        )
    except (ProtocolError, trpc.RPCEncodeError):
        return
    assert exactly(trip(arrived)) == exactly(arrived)


def test_an_int_of_any_size_arrives():
    assert trip([7**50_000, -(7**50_000)]) == [7**50_000, -(7**50_000)]


def test_a_named_time_zone_arrives_as_itself():
    when = dt.datetime(2021, 10, 31, 2, 30, tzinfo=zoneinfo.ZoneInfo("UTC"), fold=1)
    assert repr(trip(when)) == repr(when)


@pytest.mark.parametrize(
    "value",
    [
        *[type("Sub", (base,), {})() for base in (int, float, str, bytes, list, tuple, dict, set)],
        type("Sub", (collections.OrderedDict,), {})(),
        type("Sub", (collections.deque,), {})(),
        type("Sub", (pathlib.PurePosixPath,), {})("a"),
        type("Sub", (fractions.Fraction,), {})(1, 2),
        collections.namedtuple("Point", "x")(1),
        enum.IntEnum("Number", "ONE").ONE,
        enum.StrEnum("Word", "ONE").ONE,
        type("Sub", (dt.date,), {})(2000, 1, 1),
        type("Sub", (Pair,), {})(1, 2),
        type("Sub", (ValueError,), {})(),
    ],
    ids=lambda value: f"{type(value).__name__}-{type(value).__mro__[1].__name__}",
)
def test_a_subclass_is_never_sent_as_its_base(value):
    places = [value, [value], [0] * 40 + [value], [value] * 40, [{"key": value}] * 40]
    for place in places + ([{value: 1}] if value.__hash__ else []):
        with pytest.raises(trpc.RPCEncodeError, match=type(value).__name__):
            encode(place)


@pytest.mark.parametrize(
    ("value", "parts"),
    [
        ({"a": [0, (print,)]}, ["builtin_function_or_method", "value['a'][1][0]", "send data"]),
        (Pair(1, memoryview(b"")), ["memoryview", "value['right']", "bytes()"]),
        ([(n for n in ())], ["generator", "value[0]", "make a list"]),
        (type("Sub", (dict,), {})(), ["Sub", "dict()"]),
        (object(), ["object", "trpc.register"]),
        (collections.OrderedDict(a=collections.deque([0, ...])), ["ellipsis", "value['a'][1]"]),
        ([collections.defaultdict(lambda: 0)], ["defaultdict", "value[0]", "dict()"]),
        ({"ids": range(2**40)}, ["range", "value['ids']", "slice"]),
        (range(0, 2**20_000, 2**19_999), ["range", "16384 bits"]),
        (fractions.Fraction(2**20_000), ["Fraction", "16384 bits"]),
        ({10**5000: print}, ["value[...]"]),
        ([{"a": [n]} for n in (*range(30), print)], ["value[30]['a'][0]"]),
        ([Pair(n, 0) for n in (*range(30), print)], ["value[30]['left']"]),
        (cbor2.CBORTag(tags.TUPLE, []), ["CBORTag"]),
    ],
)
def test_the_error_names_the_type_the_place_and_the_cure(value, parts):
    with pytest.raises(trpc.RPCEncodeError) as caught:
        encode(value)
    assert [part for part in parts if part not in str(caught.value)] == []


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda x: [x], id="list"),
        pytest.param(lambda x: (x,), id="tuple"),
        pytest.param(lambda x: {"k": x}, id="dict"),
        pytest.param(lambda x: {b"": x}, id="dict with other keys"),
        pytest.param(lambda x: Pair(x, 0), id="dataclass"),
        pytest.param(lambda x: collections.OrderedDict({b"": x}), id="OrderedDict"),
        pytest.param(lambda x: collections.deque([x]), id="deque"),
        pytest.param(lambda x: slice(x), id="slice"),
    ],
)
@pytest.mark.parametrize("limit", [1, 32, 33, 200])
def test_a_value_may_nest_to_the_limit_and_no_further(wrap, limit):
    value = dt.datetime(2000, 1, 1, tzinfo=dt.UTC) if limit == 200 else 0
    for _ in range(limit):
        value = wrap(value)
    assert trip(value, max_nesting=limit) == value
    with pytest.raises(trpc.RPCEncodeError, match=f"max_nesting={limit}"):
        encode(wrap(value), max_nesting=limit)


def test_lists_may_nest_to_the_highest_limit():
    value = 0
    for _ in range(400):
        value = [value]
    assert trip(value, max_nesting=400) == value


def test_a_value_that_is_very_deep_or_contains_itself_is_refused():
    deep, cyclic = [], {}
    for _ in range(100_000):
        deep = [deep]
    cyclic["a"] = cyclic["b"] = cyclic
    for value in (deep, cyclic):
        with pytest.raises(trpc.RPCEncodeError, match="max_nesting=200"):
            encode(value)


def test_a_large_value_that_repeats_its_parts_arrives_whole():
    part = {"text": "x" * 300, (1,): [{"n": n} for n in range(20)]}
    value = ["x" * (1 << 20), part, part, {"a": part, "b": part, (2,): part}, [[part]]]
    value += [[bytearray(b"ab"), "y" * 300]] * 3
    assert exactly(trip(value)) == exactly(value)


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        (cbor2.CBORTag(tags.PATH, ["WindowsPath", "a"]), "send a PureWindowsPath"),
        (cbor2.CBORTag(tags.RANGE, [0, 2**40, 1]), "a range has more than"),
        (cbor2.CBORTag(tags.ZONEINFO, ["Nowhere/Land"]), "Nowhere/Land"),
        (cbor2.CBORTag(tags.REGISTERED, ["tests.values.Pair", {}]), "'left' is missing"),
    ],
)
def test_an_error_in_rebuilding_says_where_in_the_arguments_it_is(part, problem):
    sound = cbor2.CBORTag(tags.REGISTERED, ["tests.values.Pair", {"left": 0, "right": 0}])
    body = cbor2.dumps([[sound], {"k": [sound, {"deep": part}, part]}])
    with pytest.raises(trpc.RPCEncodeError, match=r" at kwargs\['k'\]\[1\]\['deep'\]: ") as caught:
        Decoder(Limits()).decode_arguments(body)
    assert problem in str(caught.value)


def test_large_bytes_travel_beside_the_cbor():
    parcel = encode([bytes(100_000), bytearray(100_000)])
    assert isinstance(parcel, Parcel)
    assert len(parcel.body) < 32


def test_a_shared_part_arrives_as_two_copies():
    first, second = trip([[1]] * 2)
    assert first == second
    assert first is not second


@pytest.mark.parametrize(
    "body",
    [
        b"",
        cbor2.dumps([1, 2])[:-1],
        cbor2.dumps(1) + b"\0",
        b"\xa2\x01\x01\x01\x02",
        b"\x9f\x01\xff",
        b"\x81" * 100_000 + b"\0",
        b"\x5b" + b"\x7f" * 8,
        pickle.dumps([1]),
        *[cbor2.dumps(cbor2.CBORTag(tag, "a")) for tag in (0, 28, 35, 36, 256, 55799, 99999)],
        cbor2.dumps(cbor2.CBORTag(tags.TUPLE, "text")),
        cbor2.dumps(cbor2.CBORTag(tags.BYTES, 10)),
        cbor2.dumps(cbor2.CBORTag(tags.STREAM, 0)),
        cbor2.dumps(cbor2.CBORTag(tags.DICT, [1, 1, 1, 2])),
        cbor2.dumps(cbor2.CBORTag(tags.DEFAULT_DICT, ["print", {}])),
        cbor2.dumps(cbor2.CBORTag(tags.PATH, ["Path", "a"])),
        cbor2.dumps(cbor2.CBORTag(tags.FRACTION, ["1e999999999"])),
        cbor2.dumps(cbor2.CBORTag(tags.FRACTION, [2**20_000, 3])),
        cbor2.dumps(cbor2.CBORTag(tags.DEQUE, [cbor2.CBORTag(tags.RANGE, [0, 2**26, 1]), None])),
    ],
    ids=lambda body: body[:6].hex(),
)
def test_what_no_encoder_of_ours_makes_is_malformed(body):
    with pytest.raises(ProtocolError):
        decode(body)
