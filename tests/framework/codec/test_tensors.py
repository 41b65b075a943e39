import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trpc

from ..probe import Probe, client_of
from .strategies import nested
from .trips import encode, exactly, seeded, trip

torch = pytest.importorskip("torch", reason="needs the extra `worker`")
pytestmark = pytest.mark.worker

DENSE_DTYPES = sorted(
    {
        dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype) and not str(dtype).startswith(("torch.qi", "torch.qu"))
    },
    key=str,
)


def bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    dense = torch.empty(plain.shape, dtype=plain.dtype).copy_(plain)
    return dense.reshape(-1).view(torch.uint8).tolist()


def assert_same(arrived, tensor):
    tensor = tensor if tensor.is_leaf else tensor.detach()
    for fact in ("__class__", "dtype", "shape", "requires_grad"):
        assert getattr(arrived, fact) == getattr(tensor, fact)
    assert bits(arrived) == bits(tensor)
    assert arrived.is_leaf


async def test_bfloat16_float8_strided_empty_and_0d_tensors_and_ones_that_require_grad(backend):
    base = torch.linspace(-2, 2, 24).reshape(2, 3, 4)
    tensors = [
        base.bfloat16(),
        base.to(torch.float8_e4m3fn),
        base.to(torch.float8_e5m2).permute(2, 0, 1),
        base[:, 1:, ::2],
        base[0, 0, :1].expand(5, 3),
        torch.empty(0, 3),
        torch.empty(2, 0, dtype=torch.bfloat16),
        base[1, 1, 1],
        torch.tensor(True),
        base.clone().requires_grad_(),
        base.clone().requires_grad_() * 2,
        torch.nn.Parameter(base),
        torch.nn.Parameter(base, requires_grad=False),
        torch.complex(base, -base).conj(),
        torch.complex(base, -base).conj().imag,
    ]
    async with client_of(Probe()) as client:
        for arrived, tensor in zip(await client.echo(tensors), tensors, strict=True):
            assert_same(arrived, tensor)


async def test_a_large_tensor_arrives_equal_and_can_be_trained(address):
    tensor = torch.arange(1 << 20, dtype=torch.float32).reshape(1024, -1).T.requires_grad_()
    async with client_of(Probe(), address) as client:
        arrived = await client.echo_in_thread(tensor)
    assert torch.equal(arrived, tensor)
    arrived.sum().backward()
    with torch.no_grad():
        arrived -= arrived.grad
    assert torch.equal(arrived, tensor - 1)


@pytest.mark.parametrize("dtype", DENSE_DTYPES, ids=str)
def test_every_dense_dtype_arrives_bit_for_bit(dtype):
    raw = torch.arange(96, dtype=torch.uint8) % (2 if dtype is torch.bool else 255)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls some of them experimental
        tensor = raw.view(dtype).reshape(2, -1)
    arrived = trip(tensor)
    assert (arrived.dtype, arrived.shape) == (dtype, tensor.shape)
    assert torch.equal(arrived.view(torch.uint8).reshape(-1), raw)


@pytest.mark.parametrize("dtype", DENSE_DTYPES, ids=str)
def test_every_dense_dtype_arrives_when_strided(dtype):
    raw = (torch.arange(6 * dtype.itemsize, dtype=torch.uint8) % 2).reshape(2, 3, -1)
    raw[0, 1] = 1 - raw[0, 1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tensor = raw.view(dtype).squeeze(2).T
    arrived = trip(tensor)
    assert torch.equal(arrived.unsqueeze(2).view(torch.uint8), raw.transpose(0, 1))


@seeded(100)
@given(
    st.sampled_from([torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.complex128]),
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=4),
    st.integers(0, 9),
)
def test_a_tensor_of_any_shape_stride_and_offset_arrives_equal(dtype, dimensions, offset):
    shape, strides = [size for size, _ in dimensions], [stride for _, stride in dimensions]
    tensor = (torch.arange(200) % 7).to(dtype).as_strided(shape, strides, offset)
    assert_same(trip([bytearray(1), tensor])[1], tensor)


def test_a_tensor_that_is_not_dense_data_is_refused_with_the_cure():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sparse = torch.eye(2).to_sparse()
    for tensor, cure in [
        (sparse, "to_dense"),
        (torch.empty(2, device="meta"), "no data"),
        (torch.ones(1).as_subclass(type("Sub", (torch.Tensor,), {})), "Sub"),
        (torch.ones(1).expand(1 << 40), "max_message_size"),
    ]:
        with pytest.raises(trpc.RPCEncodeError, match=cure):
            encode(tensor)


@pytest.mark.parametrize("size", [4, 1 << 16])
def test_a_tensor_whose_storage_was_freed_is_refused(size):
    tensor = torch.ones(size)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(trpc.RPCEncodeError, match="cannot be read"):
        encode(tensor)


def test_the_small_values_that_come_with_tensors_arrive_as_themselves():
    tensor = torch.arange(6.0).reshape(2, 3)
    values = [*DENSE_DTYPES, torch.qint8, torch.sparse_coo, torch.channels_last]
    values += [tensor.shape, torch.Size(), {tensor.shape: tensor.device}]
    values += [torch.device("cuda"), torch.device("cuda:3"), torch.device("meta")]
    values += [tensor.topk(2), tensor.max(0), tensor.sort(), torch.linalg.svd(tensor)]
    values += [torch.nn.Linear(1, 1).load_state_dict({"other": tensor}, strict=False)]
    assert exactly(trip(values)) == exactly(values)


_tensors = st.builds(
    lambda size, dtype: (torch.arange(size) % 7).to(dtype),
    st.sampled_from([1, 5, 3000]),
    st.sampled_from([torch.int64, torch.bfloat16, torch.float32]),
)


@seeded(60)
@given(
    nested(
        st.one_of(
            _tensors,
            _tensors.map(torch.sort),
            st.lists(st.integers(0, 2**40), max_size=3).map(torch.Size),
            st.sampled_from([*DENSE_DTYPES, torch.sparse_coo, torch.channels_last]),
            st.sampled_from(["cpu", "cuda", "cuda:3", "meta"]).map(torch.device),
        )
    )
)
def test_torchs_values_arrive_as_themselves_inside_any_container(value):
    assert exactly(trip(value)) == exactly(value)


def test_a_state_dict_keeps_the_versions_of_its_modules():
    state = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).state_dict()
    arrived = trip(state)
    assert exactly(arrived) == exactly(state)
    assert arrived._metadata["1"] == {"version": 2}


def test_a_tensor_made_in_inference_mode_arrives_as_an_ordinary_one():
    with torch.inference_mode():
        tensor = torch.ones(3)
    assert trip(tensor).add_(1).tolist() == [2, 2, 2]


def test_only_a_tensor_that_nothing_else_reaches_is_read_late():
    kept, raw = torch.zeros(8192), bytearray(65536)
    storage = torch.zeros(8192).untyped_storage()
    received = trip(torch.zeros(1 << 19))
    for make, is_private in [
        (lambda: torch.zeros(8192), True),
        (lambda: trip(torch.zeros(1 << 19)), True),
        (lambda: kept, False),
        (lambda: kept.detach(), False),
        (lambda: received[8:], False),
        (lambda: torch.from_dlpack(kept), False),
        (lambda: kept[2:], False),
        (lambda: torch.frombuffer(raw, dtype=torch.uint8), False),
        (lambda: torch.empty(0).set_(storage), False),
    ]:
        parcel = encode(make())
        assert parcel.is_private() == is_private


async def test_the_receiver_alone_chooses_the_device():
    def device(tensor):
        return tensor.device.type, torch.ones(1)

    async with client_of({"device": device}, server={"tensor_device": "meta"}) as client:
        there, tensor = await client.device(torch.ones(1))
    assert (there, tensor.device.type) == ("meta", "cpu")
