"""What arrives is what was sent, although the sender goes on writing, and sends things again."""

import tempfile
from contextlib import suppress

import anyio
import numpy as np
import pytest
import trio

import trpc
from trpc._limits import COPIED_AT_ONCE
from trpc.testing import Network, joined

from .faults.watching import error_of, read_to_the_end
from .journal import Journal

LARGER = COPIED_AT_ONCE + (1 << 20)


class Reader:
    async def distinct(self, value):
        return np.unique(np.frombuffer(value, "u1") if type(value) is bytearray else value).tolist()

    async def first_of(self, values):
        async for value in values:
            return await self.distinct(value)

    async def total(self, numbers):
        return sum([number async for number in numbers])

    async def refuse(self, numbers):
        raise trpc.RPCOverloaded("not now")


def tensor(size):
    torch = pytest.importorskip("torch")
    return torch.zeros(size, dtype=torch.uint8)


def inference_tensor(size):
    with pytest.importorskip("torch").inference_mode():
        return tensor(size)


def memmap(size):

    with tempfile.TemporaryFile() as file:
        return np.memmap(file, "u1", "w+", shape=size)


def overwrite(value):
    if type(value) is bytearray:
        value[0] = value[-1] = 1
    elif isinstance(value, np.ndarray):
        value[:] = 1
    else:
        with pytest.importorskip("torch").inference_mode(value.is_inference()):
            value[:].fill_(1)


# With what happens to a write while a large one is being sent.
VALUES = {
    "array": (lambda size: np.zeros(size, "u1"), "the write fails"),
    "memmap": (memmap, "the write fails"),
    "bytearray": (bytearray, "it was copied"),
    "tensor": (tensor, "the call fails"),
    "inference tensor": (inference_tensor, "it was copied"),
    "array of a tensor": (lambda size: tensor(size).numpy(), "it was copied"),
}


@pytest.mark.parametrize("way", ["argument", "item", "pool"])
@pytest.mark.parametrize("scheme", ["unix", "tcp"])
@pytest.mark.parametrize("kind", VALUES)
async def test_a_write_never_tears_a_large_value(kind, scheme, way, make_address):
    make, expected = VALUES[kind]
    value, is_sending, seen = make(LARGER), anyio.Event(), []

    async def items():
        is_sending.set()
        yield value

    async def send():
        if way != "item":
            is_sending.set()
        try:
            seen.append(
                await (client.first_of(items()) if way == "item" else client.distinct(value))
            )
        except trpc.RPCEncodeError as error:
            seen.append("the call fails" if "was changed while" in str(error) else error)

    async with trpc.serve(Reader(), make_address(scheme)) as server:
        async with (
            trpc.pool([server.address]) if way == "pool" else trpc.connect(server.address) as client
        ):
            await client.distinct([0])
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(send)
                await is_sending.wait()
                try:
                    overwrite(value)
                except ValueError:
                    seen.append("the write fails")
            assert seen == {"the write fails": [expected, [0]], "the call fails": [expected]}.get(
                expected, [[0]]
            )
            overwrite(value)
            assert 1 in await client.distinct(value)


async def test_arrays_are_writeable_again_after_calls_that_overlap_or_are_cancelled():
    base = np.zeros(2 * LARGER, "u1")
    view, frozen = base[:LARGER], np.zeros(LARGER, "u1")
    frozen.flags.writeable = False
    async with joined(Reader()) as client:
        for is_cancelled in (False, True):
            async with anyio.create_task_group() as tasks:
                for value in (view, base, base, frozen):
                    tasks.start_soon(client.distinct(value).remote_async)
                    await anyio.lowlevel.checkpoint()
                if is_cancelled:
                    tasks.cancel_scope.cancel()
            assert [each.flags.writeable for each in (base, view, frozen)] == [True, True, False]


@pytest.mark.parametrize("size", [100_000, 2 << 20])
async def test_a_call_that_waits_for_its_server_has_copied_its_value(size, autojump_clock):
    network, value, seen = Network(), np.zeros(size, "u1"), []

    async def send():
        seen.append(await client.distinct(value))

    async with trpc.connect(network.address) as client, trio.open_nursery() as tasks:
        tasks.start_soon(send)
        await trio.sleep(1)
        value[:] = 1
        async with trpc.serve(Reader(), network.address):
            await trio.sleep(1)
    assert seen == [[0]]


async def test_a_pools_retry_sends_what_was_first_sent(make_address):
    journal, value, seen = Journal(), np.zeros(2 << 20, "u1"), []

    async def spoil(array):
        array[:] = 2
        journal.note("began")
        await anyio.sleep_forever()

    async def send():
        seen.append(await pool.distinct(value))

    async with trpc.serve({"distinct": spoil}, make_address("unix")) as first:
        async with trpc.pool([first.address], idempotent=["distinct"]) as pool:
            async with trpc.serve(Reader(), make_address("unix")) as second:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(send)
                    await journal.wait("began")
                    value[:] = 1
                    trpc.members(pool).add(second.address)
                    first.shutdown_nowait()
    assert seen == [[0]]


@pytest.mark.parametrize("size", [8, 100_000, LARGER])
@pytest.mark.parametrize("kind", [*VALUES, "transposed", "list"])
@pytest.mark.parametrize("is_stream", [False, True])
async def test_a_retry_by_middleware_sends_what_was_first_sent_or_fails(kind, size, is_stream):
    others = {"transposed": lambda n: np.zeros((n // 2, 2), "u1").T, "list": lambda n: [0] * 8}
    value, seen = (others.get(kind) or VALUES[kind][0])(size), []

    async def note(value, attempt):
        seen.append(await Reader().distinct(value))

    async def notes(value, attempt):
        yield await note(value, attempt)

    async def thrice(request, proceed):
        for request.kwargs["attempt"] in (1, 2):
            await proceed()
        with suppress(ValueError):
            value.append(1) if kind == "list" else overwrite(value)  # as another task might
        with suppress(trpc.RPCEncodeError):
            await proceed()

    async with trpc.serve({"f": notes if is_stream else note}, (network := Network()).address):
        async with trpc.connect(network.address, middleware=[thrice]) as client:
            await (read_to_the_end(client.f(value)) if is_stream else client.f(value))
    assert seen in ([[0]] * 2, [[0]] * 3)


async def generate():
    for number in range(100):
        yield number


class Slotted:
    __slots__ = ("_numbers",)

    def __init__(self):
        self._numbers = generate()

    def __aiter__(self):
        return self._numbers


@pytest.mark.parametrize("first", ["refuse", "total"])
@pytest.mark.parametrize("make", [generate, Slotted])
async def test_a_stream_that_a_call_has_had_is_refused_by_any_later_call(make, first, backend):
    numbers = make()
    async with joined(Reader()) as client, joined(Reader()) as other:
        if first == "total":
            assert await client.total(numbers) == 4950
        else:
            await error_of(client.refuse(numbers), trpc.RPCOverloaded)
        for each in (client, other):
            error = await error_of(each.total(numbers), trpc.RPCEncodeError)
            assert "pass a fresh one" in str(error)
        assert await client.total(make()) == 4950


def test_of_two_futures_with_one_generator_only_the_first_is_sent(make_address):
    numbers = (number for number in range(100))
    with (
        trpc.RPCClient(address := make_address("unix")) as client,
        trpc.RPCServer(Reader()) as server,
    ):
        first, second = (client.total(numbers).remote_future() for _ in range(2))
        server.bind(address)
        server.start()
        assert first.result() == 4950
        assert type(second.exception()) is trpc.RPCEncodeError


async def test_a_stream_whose_call_was_never_sent_can_go_to_another(autojump_clock):
    numbers, network = generate(), Network()
    async with trpc.connect(network.address) as absent, joined(Reader()) as client:
        await error_of(absent.total(numbers).remote_async(timeout=1), trpc.RPCTimeout)
        assert await client.total(numbers) == 4950
