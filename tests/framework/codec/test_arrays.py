import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpies

import trpc

from .trips import encode, exactly, seeded, trip


def assert_arrives(array):
    _, arrived = trip([bytearray(3), array])  # the buffer before it has an odd size
    assert (type(arrived), arrived.dtype, arrived.shape) == (np.ndarray, array.dtype, array.shape)
    for name in array.dtype.names or [...]:
        assert arrived[name].tobytes() == array[name].tobytes()
    assert arrived.flags.writeable
    assert arrived.flags.aligned
    assert not np.shares_memory(arrived, array)


dtypes = st.one_of(
    numpies.scalar_dtypes(),
    numpies.byte_string_dtypes(),
    numpies.unicode_string_dtypes(),
    numpies.array_dtypes(allow_subarrays=True, max_size=3),
)


@seeded(100)
@given(dtypes, numpies.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4), st.data())
def test_an_array_of_any_dtype_shape_and_stride_arrives_equal_writable_and_aligned(
    dtype, shape, data
):
    size = int(np.prod(shape)) * dtype.itemsize
    array = np.frombuffer(np.random.default_rng(size).bytes(size), dtype).reshape(shape)
    view = array[(*[data.draw(st.slices(side)) for side in shape], ...)]
    assert_arrives(view.transpose(data.draw(st.permutations(range(view.ndim)))))
    assert_arrives(array)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(1 << 18, dtype=np.float64),
        np.arange(1 << 16, dtype=np.longdouble),
        np.arange(9 << 17, dtype=">i8").reshape(9, -1).T,
        np.broadcast_to(np.arange(3), (4, 3)),
        np.frombuffer(bytes(range(17)), np.float64, offset=1),
        np.ones(3, np.dtype([("a", "u1"), ("b", "f8")], align=True)),
        np.ones(3, np.dtype([("outer", [("inner", "i2", (2,))])])),
        np.zeros(3, "V5"),
        np.zeros(3, np.dtype([])),
    ],
    ids=lambda array: f"{array.dtype}-{array.shape}",
)
def test_a_large_or_unusual_array_arrives(array):
    assert_arrives(array)


@pytest.mark.parametrize(
    "scalar",
    [
        *[np.dtype(code).type(1) for code in "?bhilBHILefdgFDG"],
        np.str_("é"),
        np.str_(""),
        np.bytes_(b"a"),
        np.datetime64("2020-01-01"),
        np.timedelta64(3, "ms"),
        np.ones(1, "i2,f4")[0],
    ],
    ids=repr,
)
def test_a_numpy_scalar_keeps_its_type(scalar):
    arrived = trip(scalar)
    assert (type(arrived), repr(arrived)) == (type(scalar), repr(scalar))


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (np.array([None]), "dtype object"),
        (np.zeros(1, [("field", object)]), "dtype"),
        (np.ma.masked_array([1], [True]), "MaskedArray"),
        (np.zeros(1, "i2,i2").view(np.recarray), "recarray"),
        (np.broadcast_to(np.uint8(0), (1 << 40,)), "max_message_size"),
    ],
    ids=["objects", "object field", "masked", "recarray", "vast"],
)
def test_an_array_that_cannot_arrive_the_same_is_refused(value, named):
    with pytest.raises(trpc.RPCEncodeError, match=named):
        encode(value)


def test_an_array_in_a_mapped_file_arrives_as_a_plain_one(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(6000).reshape(2, -1))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    for array in (mapped, mapped[1, :5]):
        assert exactly(trip(array)) == exactly(np.array(array))
    assert not encode(np.load(tmp_path / "a.npy", mmap_mode="r")).is_private()


@seeded(50)
@given(dtypes | st.sampled_from([np.dtype(object), np.dtype(("f4", (2, 3)))]))
def test_a_dtype_arrives_equal(dtype):
    assert exactly(trip(dtype)) == exactly(dtype)


def test_a_scalar_type_which_is_how_a_dtype_is_usually_named_arrives_as_itself():
    classes = [np.float32, np.int64, np.longlong, np.bool_, np.str_, np.datetime64]
    assert trip(classes) == classes
    with pytest.raises(trpc.RPCEncodeError, match="code never crosses"):
        encode(np.ndarray)


def test_the_results_of_numpys_functions_keep_their_types():
    for result in (np.linalg.svd(np.eye(2)), np.linalg.slogdet(np.eye(2)), np.unique_all([1, 1])):
        assert exactly(trip(result)) == exactly(result)


def test_small_and_large_arrays_in_one_value_each_keep_their_own_data():
    sizes = [0, 1, 3, 5000, 7, 9000, 9001, 2, 0, 1 << 17, 5]
    arrays = [np.full(size, index, "u1" if size % 2 else "i8") for index, size in enumerate(sizes)]
    assert exactly(trip(arrays)) == exactly(arrays)


def test_array_data_travels_beside_the_cbor():
    parcel = encode(np.zeros(10_000))
    assert (parcel.data_size, len(parcel.body) < 32) == (80_000, True)


def test_only_an_array_that_nothing_else_reaches_is_read_late():
    """A result that is private is not copied before it is sent."""
    kept, raw = np.zeros(8192), bytearray(65536)
    received = trip(np.zeros(1 << 18))
    views = []

    def held_by_a_memoryview():
        views.append(memoryview(array := np.zeros(8192)))
        return array

    for make, is_private in [
        (lambda: np.zeros(8192), True),
        (lambda: kept[::2], True),
        (lambda: trip(np.zeros(1 << 18)), True),
        (lambda: kept, False),
        (held_by_a_memoryview, False),
        (lambda: np.zeros(8192)[2:].reshape(2, -1), True),
        (lambda: kept[2:], False),
        (lambda: kept.reshape(2, -1), False),
        (lambda: np.frombuffer(raw), False),
        (lambda: received, False),
        (lambda: received[8:], False),
        (lambda: [np.zeros(8192), raw], False),
    ]:
        parcel = encode(make())
        assert parcel.is_private() == is_private


def test_importing_trpc_and_coding_plain_values_loads_no_library_of_data(processes):
    source = """
        import sys
        from trpc._codec import Decoder, Encoder, Received
        from trpc._limits import Limits

        parcel = Encoder(Limits()).encode([(1, {2}), bytearray(2 << 20)], "it")
        parcel.snapshot()
        Decoder(Limits()).decode(Received(parcel.body, memoryview(parcel.data())))
        libraries = {"numpy", "torch", "pandas", "pyarrow", "PIL", "transformers", "tokenizers"}
        print(sorted(libraries & sys.modules.keys()))
    """
    assert processes.script(source).stdout.read() == "[]\n"
