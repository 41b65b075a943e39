"""pandas' frames, series, indexes, arrays and scalars."""

import datetime as dt
import decimal

import attrs
import dateutil.tz
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trpc
from trpc._codec import tags
from trpc._codec.buffers import Buffer
from trpc._codec.copying import copy_buffers, copy_result

from .trips import decode, encode, exactly, refusal_of, seeded, trip

PARIS = "Europe/Paris"
FOLD = pd.Timestamp("2021-10-31 00:30", tz="UTC")  # an hour on, Paris has the same time again


def holes(numbers, convert=int):
    return [None if number % 3 == 0 else convert(number) for number in numbers]


def times(numbers, unit="us"):
    hours = pd.to_timedelta(np.array(holes(numbers), float), "h")
    return (FOLD + hours).as_unit(unit)


# Each makes values from a list of small numbers.
ARRAYS = {
    **{
        dtype: lambda ns, dtype=dtype: np.array(ns, int).astype(dtype)
        for dtype in ["?", "i1", "u8", "f4", "f8", "c16", "M8[s]", "M8[ns]", "m8[ms]"]
    },
    **{
        dtype: lambda ns, dtype=dtype: pd.array(holes(ns), dtype)
        for dtype in ["Int8", "UInt64", "Float32", "int32[pyarrow]", "Sparse[float64]"]
    },
    **{
        dtype: lambda ns, dtype=dtype: pd.array(holes(ns, lambda n: "é" * (n - 1)), dtype)
        for dtype in ["str", "string[python]", "string[pyarrow]"]
    },
    "boolean": lambda ns: pd.array(holes(ns, lambda n: n > 4), "boolean"),
    "texts as objects": lambda ns: pd.Index(holes(ns, str), object),
    "times as objects": lambda ns: pd.Index([dt.datetime(2020, 1, 1 + n) for n in ns], object),
    "mixed": lambda ns: pd.Index(
        [[1, "a", (1, 2), decimal.Decimal(1), pd.NA, FOLD][n % 6] for n in ns],
        object,
        tupleize_cols=False,
    ),
    "ordered": lambda ns: pd.Categorical(holes(ns, str), [*"9876543210x"], ordered=True),
    "categories of a range": lambda ns: pd.Categorical(ns, pd.RangeIndex(10)),
    "bins": lambda ns: pd.cut(np.array(ns, int), [0, 2, 5, 7]),
    "zoned": lambda ns: times(ns).tz_convert(PARIS),
    "offset": lambda ns: times(ns, "s").tz_convert(dt.timezone(dt.timedelta(minutes=90))),
    "periods": lambda ns: times(ns).tz_localize(None).to_period("Q-MAR"),
    "intervals": lambda ns: pd.arrays.IntervalArray.from_arrays(times(ns), times(ns), "both"),
    "sparse blocks": lambda ns: pd.arrays.SparseArray(
        np.array(ns, int), fill_value=1, kind="block"
    ),
}
NUMBERS = st.integers(0, 9)
NAMES = st.sampled_from([None, "a", 1, ("a", 2), FOLD])


@st.composite
def arrays(draw, length, kinds=tuple(ARRAYS)):
    numbers = draw(st.lists(NUMBERS, min_size=length, max_size=length))
    return ARRAYS[draw(st.sampled_from(kinds))](numbers)


def indexes(length):
    levels = arrays(length, ["i1", "f8", "str", "Int8", "zoned", "ordered", "periods"])
    freqs = st.sampled_from(["D", "2h", "B", "ME", "W-TUE"])
    unnamed = st.one_of(
        arrays(length).map(lambda values: pd.Index(values, values.dtype)),
        st.sampled_from([pd.RangeIndex(length), pd.RangeIndex(5, 5 - 2 * length, -2)]),
        st.lists(levels, min_size=1, max_size=3).map(pd.MultiIndex.from_arrays),
        freqs.map(lambda freq: pd.date_range("2021-10-29", periods=length, freq=freq, tz=PARIS)),
        st.just(pd.timedelta_range(0, periods=length, freq="3s")),
    )
    return st.builds(lambda index, name: index.set_names([name] * index.nlevels), unnamed, NAMES)


@st.composite
def frames(draw):
    length, width = draw(st.integers(0, 20)), draw(st.integers(0, 5))
    columns = [draw(arrays(length)) for _ in range(width)]
    frame = pd.DataFrame(
        {place: pd.Series(values, dtype=values.dtype) for place, values in enumerate(columns)},
        pd.RangeIndex(length),
    )
    frame.index, frame.columns = draw(indexes(length)), draw(indexes(width))
    frame.attrs = draw(st.sampled_from([{}, {"source": ("a", 1)}]))
    return frame.iloc[draw(st.sampled_from([slice(None), slice(1, None), slice(None, None, -2)]))]


def assert_same(arrived, sent):
    assert type(arrived) is type(sent)
    if isinstance(sent, pd.Index):
        pd.testing.assert_index_equal(arrived, sent, exact="equiv", check_exact=True)
        assert getattr(arrived, "freq", None) == getattr(sent, "freq", None)
        assert repr(arrived.tolist()) == repr(sent.tolist())
        return
    for axes in zip(arrived.axes, sent.axes, strict=True):
        assert_same(*axes)
    assert (arrived.attrs, arrived.flags) == (sent.attrs, sent.flags)
    if isinstance(sent, pd.Series):
        assert (arrived.name, arrived.dtype) == (sent.name, sent.dtype)
        pd.testing.assert_extension_array_equal(arrived.array, sent.array, check_exact=True)
        assert repr(arrived.tolist()) == repr(sent.tolist())
        return
    arrived, sent = (each.set_axis(range(each.shape[1]), axis=1) for each in (arrived, sent))
    for place in sent:
        assert_same(arrived[place], sent[place])


@seeded(150)
@given(frames())
def test_a_frame_arrives_the_same_and_is_copied_the_same(frame):
    assert_same(trip(frame), frame)
    twin = copy_result(frame)
    assert twin is not frame
    assert_same(twin, frame)


@pytest.mark.parametrize("kind", ARRAYS)
@pytest.mark.parametrize("length", [0, 7, 3000])
def test_values_of_each_dtype_arrive_as_a_series_an_index_and_an_array(kind, length):
    values = ARRAYS[kind]([number % 10 for number in range(length)])
    series = pd.Series(values, dtype=values.dtype, name=("a", 1))
    for value in (series, series[2:5], pd.Index(values, values.dtype, name="a")):
        assert_same(trip(value), value)
    pd.testing.assert_extension_array_equal(trip(series.array), series.array, check_exact=True)


@pytest.mark.parametrize(
    "scalar",
    [
        pd.Timestamp("2020-01-02 03:04:05.000000006"),
        pd.Timestamp("2020").as_unit("s"),
        pd.Timestamp(dt.datetime(2020, 1, 1), fold=1),
        FOLD.tz_convert(PARIS),
        (FOLD + pd.Timedelta(hours=1)).tz_convert(PARIS),
        pd.Timedelta(1),
        pd.Timedelta(days=-1).as_unit("ms"),
        *(pd.Period("2020-05-06", freq) for freq in ["M", "2D", "Y-JUN", "W", "min"]),
        pd.Interval(0, 0.5, "neither"),
        pd.Interval(FOLD, FOLD),
        pd.NA,
        pd.NaT,
    ],
    ids=repr,
)
def test_a_scalar_arrives_the_same(scalar):
    def details(value):
        return type(value), repr(value), getattr(value, "unit", 0), getattr(value, "fold", 0)

    assert details(trip(scalar)) == details(scalar)
    assert trip({scalar: 1}) == {scalar: 1}


def test_the_items_of_an_object_column_go_through_the_codec():
    items = [[1], {"a": (2,)}, np.arange(2), b"raw", "\udc80"]
    assert exactly(trip(pd.Series(items)).tolist()) == exactly(items)
    with pytest.raises(trpc.RPCEncodeError, match="code never crosses the wire"):
        encode(pd.DataFrame({"a": [print]}))


def test_a_frame_that_allows_no_duplicate_labels_still_allows_none():
    frame = pd.DataFrame({"a": [1, 2]}, ["x", "y"]).set_flags(allows_duplicate_labels=False)
    with pytest.raises(pd.errors.DuplicateLabelError):
        trip(frame).loc[["x", "x"]]


@pytest.mark.parametrize("length", [3, 300_000])
@pytest.mark.parametrize("move", [trip, copy_result, copy_buffers])
def test_columns_and_frames_that_shared_memory_can_each_be_written_to_alone(move, length):
    frame = pd.DataFrame({"a": np.zeros(length)})
    frame["b"] = frame["a"]
    first, second, column = move([frame, frame.copy(deep=False), frame["a"]])
    first.loc[0, "a"] = 1
    assert first.sum().tolist() == [1, 0]
    assert second.sum().sum() == column.sum() == frame.sum().sum() == 0


@pytest.mark.parametrize("dtype", ["f8", "Int64", "category", "M8[s]", "datetime64[s, UTC]"])
def test_a_frame_that_is_written_to_while_it_is_sent_arrives_as_it_was(dtype):
    frame = pd.DataFrame({"a": np.arange(50_000) % 2}).astype(dtype).copy()
    before = frame.copy()
    parcel = encode(frame)
    parcel.lock()
    frame.iloc[0, 0] = frame.iloc[1, 0]
    assert_same(decode(parcel), before)
    parcel.unlock()


@pytest.mark.parametrize("order", "CF")
def test_a_frames_numbers_are_not_copied_to_be_sent_but_are_for_a_snapshot(order):
    numbers = np.zeros((100_000, 3), order=order)
    frame = pd.DataFrame(numbers, copy=False)
    parcel, twin = encode(frame), copy_result(frame)
    assert any(np.shares_memory(np.asarray(part), numbers) for part in parcel.slices(1 << 30))
    assert not parcel.is_private()
    parcel.snapshot()
    numbers += 1
    assert decode(parcel).sum().sum() == twin.sum().sum() == 0


def test_a_frame_that_nothing_else_holds_needs_no_snapshot():
    parcel = encode(trip(pd.DataFrame(np.zeros((300_000, 2)))))
    assert parcel.is_private()


class Subframe(pd.DataFrame):
    pass


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (Subframe(), r"pandas\.DataFrame\(\)"),
        (pd.bdate_range("2020", periods=2, freq="C", holidays=["2020-01-02"]), "freq to None"),
        (pd.date_range("2020", periods=2, freq=pd.DateOffset(months=1)), "freq to None"),
        (pd.Timestamp("2020", tz=dateutil.tz.tzoffset("east", 3600)), "tz_convert"),
        (pd.RangeIndex(10**12), "in slices"),
        (pd.DataFrame(index=pd.RangeIndex(10**12)), "in slices"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_arrive_exactly_is_refused_with_what_to_do(value, advice):
    with pytest.raises(trpc.RPCEncodeError, match=advice):
        trip(value)


def test_a_programs_own_registration_wins(own_registry):
    trpc.register(pd.DataFrame, encode=len, decode=str)
    assert trip(pd.DataFrame({"a": [1, 2]})) == "2"


def test_a_receiver_without_pyarrow_builds_a_frame_with_texts(processes, tmp_path):
    frame = pd.DataFrame({"a": ["é", None], "b": pd.Categorical(["x", "y"])})
    source = f"""
        import sys
        sys.modules["pyarrow"] = None
        from trpc._codec import Decoder, Received
        from trpc._limits import Limits

        frame = Decoder(Limits()).decode({encode(frame)!r})
        print(ascii(frame.to_dict("list")), *frame.dtypes)
    """
    expected = "{'a': ['\\xe9', nan], 'b': ['x', 'y']} str category\n"
    assert processes.script(source).stdout.read() == expected


ONE, LONG = np.zeros(1, int), 2**26
LONG_RANGE = ["range", None, 0, LONG, 1]
LONG_SPARSE = ["sparse", ["plain", ONE], ONE, LONG, 0, False]
LABEL = ["labels", None, ["plain", ONE]]
COLLIDING = ["labels", None, ["objects", [n * (2**61 - 1) for n in range(5000)]]]


@pytest.mark.parametrize(
    ("tag", "parts", "reason"),
    [
        (tags.INDEX, [["range", None, -(2**63), 2**63, 1]], "64 bits"),
        (tags.INDEX, [["multi", [None], [LONG_RANGE], [ONE], None]], "are a range"),
        (tags.INDEX, [["multi", [None], [LABEL], [ONE + 1], None]], "has no label"),
        (tags.INDEX, [["multi", [None], [COLLIDING], [ONE], None]], "same hash"),
        (tags.INDEX, [["times", None, LONG_SPARSE, "D"]], "no form"),
        (tags.PANDAS_ARRAY, [["categorical", ONE - 2, LABEL, False]], "has no label"),
        (tags.PANDAS_ARRAY, [["categorical", ONE, ["labels", 0, LONG_SPARSE], False]], "astype"),
        (tags.PANDAS_ARRAY, [["sparse", ["plain", ONE], ONE, 2**31 - 1, 0, False]], "in slices"),
        (tags.PANDAS_ARRAY, [["sparse", ["plain", ONE], ONE + 9, 2, 0, False]], "less than"),
        (tags.PANDAS_ARRAY, [["objects", range(LONG)]], "no form"),
        (tags.PANDAS_ARRAY, [["plain", np.empty((LONG, 0))]], "shape"),
        (tags.PANDAS_ARRAY, [["utf8", b"a", np.array([0, 9]), ONE > 0, True]], "disagree"),
        (tags.PANDAS_ARRAY, [["utf8", b"\xff", np.array([0, 1]), ONE > 0, True]], "UTF8"),
        (tags.SERIES, [LONG_RANGE, ["plain", ONE], None, {}, True], "differ in length"),
        (tags.FRAME, [LABEL, LONG_RANGE, [], {}, True], "each column once"),
        (tags.FRAME, [LABEL, LABEL, [[ONE + 5, ["plain", ONE], False]], {}, True], "column once"),
    ],
)
def test_a_forged_value_is_refused_at_little_cost(tag, parts, reason):
    def with_buffers(part):
        if type(part) is list:
            return [*map(with_buffers, part)]
        return Buffer(part) if type(part) is np.ndarray else part

    assert reason in refusal_of(tag, *with_buffers(parts))


def test_a_validator_is_not_made_to_go_through_rows_that_were_never_sent(own_registry):
    @trpc.register(name="Each")
    @attrs.define
    class Each:
        items: object = attrs.field(
            validator=attrs.validators.deep_iterable(attrs.validators.ge(0))
        )

    sparse = pd.arrays.SparseArray(np.zeros(1 << 20, int))
    with pytest.raises(trpc.RPCEncodeError, match="send it a list"):
        trip(trpc.Unregistered("Each", {"items": sparse}))
