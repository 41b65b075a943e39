"""Both sides of a conversation. As a script, it runs on whichever trpc comes first on the path.

`peer.py serve|call ADDRESS...` first prints where its trpc is. An address may end in `#KEY`.
"""

import collections
import contextlib
import dataclasses
import fcntl
import fractions
import itertools
import pathlib
import sys

import anyio
import numpy as np

import trpc


@trpc.register(name="peer.Record")
@dataclasses.dataclass
class Record:
    number: int


# The present version has a packed form for each, which the released one cannot read.
LISTS = [
    [np.float32(1)],
    *([1000] * 100, [0.5] * 100, ["text"] * 100, [(1, "a")] * 100, [Record(1000)] * 100),
    *([{"a": 1000}] * 100, [{"a": 1000}, {"b": 1000}] * 50),
]


def later_values():
    """One for each tag that only the present version has."""
    values = [collections.OrderedDict(), collections.Counter(), collections.deque(), slice(1)]
    values += [collections.defaultdict(list), range(3), fractions.Fraction(1), pathlib.Path("a")]
    values += [np.dtype("f4"), np.linalg.slogdet([[1]])]
    if torch := sys.modules.get("torch"):
        values += [torch.int8, torch.Size(), torch.device("cpu"), torch.ones(1).topk(1)]
    return values


class Service:
    def __init__(self):
        self._events = {}

    async def echo(self, value):
        return value

    def echo_in_thread(self, value):
        return value

    async def count_later_values(self):
        return len(later_values())

    async def later_value(self, index):
        return later_values()[index]

    async def fail_with_a_later_value(self):
        raise KeyError(range(3))

    async def context(self):
        call = trpc.current_call()
        return dict(call.metadata), call.time_left

    async def fail(self):
        raise KeyError("on purpose")

    async def note(self, name):
        self._events.setdefault(name, anyio.Event()).set()

    async def wait(self, name):
        await self._events.setdefault(name, anyio.Event()).wait()

    async def hang(self, name):
        try:
            await self.note(f"{name} began")
            await anyio.sleep_forever()
        finally:
            await self.note(f"{name} ended")

    async def count(self, name):
        try:
            for number in itertools.count():
                yield number
        finally:
            await self.note(f"{name} ended")

    def double(self, values):
        for value in values:
            yield 2 * value
        raise ValueError("at the end")

    async def drain(self):
        trpc.current_call().server.shutdown_nowait(grace=60)

    async def outlast_the_drain(self, values):
        async for value in values:
            yield value


async def error_of(awaitable):
    try:
        await awaitable
    except trpc.RPCError as error:
        return error
    raise AssertionError("it did not fail")


async def upload(values):
    for value in values:
        yield value


async def check_values(client):
    for _ in ("encoded before the handshake", "and after it"):
        assert await client.echo(LISTS) == LISTS
    async with client.double(upload(LISTS)) as doubled:
        assert [await anext(doubled) for _ in LISTS] == [2 * each for each in LISTS]
    value = {"a": [1, 2.5, None], "b": (b"x", {3})}
    assert await client.echo(value) == await client.echo_in_thread(value=value) == value
    for size in (8, 40_000, 600_000, 2 << 20, 17 << 20):
        array = np.arange(size // 4, dtype=np.int32)
        assert np.array_equal(await client.echo(array), array)
    metadata, time_left = await client.context().remote_async(100, metadata={"user": "a"})
    assert metadata == {"user": "a"}
    assert 50 < time_left <= 100


async def check_later_values(client):
    """Each fails its own call, in whichever direction it would have to reach the older side."""
    if __name__ == "__main__":
        calls = [client.later_value(n) for n in range(await client.count_later_values())]
    else:
        calls = [client.echo(value) for value in later_values()]
    for call in calls:
        error = await error_of(call)
        assert (type(error), "the peer is older" in str(error)) == (trpc.RPCEncodeError, True)
    assert type((await error_of(client.fail_with_a_later_value())).cause) is KeyError


async def check_errors(client):
    error = await error_of(client.fail())
    assert (type(error), repr(error.cause)) == (trpc.RPCRemoteError, "KeyError('on purpose')")
    assert type(await error_of(client.nothing())) is trpc.RPCMethodNotFound
    assert type(await error_of(client.hang("late").remote_async(0.01))) is trpc.RPCTimeout


async def check_streams(client):
    async with client.double(upload([*range(100), np.ones(2 << 20, np.uint8)])) as doubled:
        assert [await anext(doubled) for _ in range(100)] == list(range(0, 200, 2))
        assert (await anext(doubled)).sum() == 4 << 20
        assert type(await error_of(anext(doubled))) is trpc.RPCStreamingError


async def check_cancellation(client):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(client.hang("call").remote_async)
        await client.wait("call began")
        tasks.cancel_scope.cancel()
    await client.wait("call ended")
    async for number in client.count("stream"):
        if number == 100:
            break
    await client.wait("stream ended")
    await client.note("one way").remote_async(need_response=False)
    await client.wait("one way")


async def check_drain(client):
    sender, receiver = anyio.create_memory_object_stream(1)
    with sender, receiver:
        async with client.outlast_the_drain(receiver) as echoes:
            await client.drain()
            refusal = await error_of(client.echo(1))
            assert (type(refusal), refusal.may_have_run) == (trpc.RPCCancelled, False)
            await sender.send("still here")
            assert await anext(echoes) == "still here"


async def converse(address):
    """It ends the server."""
    address, _, key = address.partition("#")
    with anyio.fail_after(60):
        async with trpc.connect(address, key=key or None, max_stream_items=16) as client:
            for check in (check_values, check_errors, check_streams, check_cancellation):
                await check(client)
            await check_later_values(client)
            assert trpc.connection(client).statistics().connections_made == 1
            await check_drain(client)


@contextlib.asynccontextmanager
async def serving(address):
    """Gives the real address, with its key."""
    address, mark, key = address.partition("#")
    async with trpc.serve(Service(), address, key=key or None) as server:
        yield server.address + mark + key


async def serve(addresses):
    async with contextlib.AsyncExitStack() as servers:
        for address in addresses:
            print(await servers.enter_async_context(serving(address)), flush=True)
        await anyio.sleep_forever()


async def call(addresses):
    for address in addresses:
        await converse(address)


if __name__ == "__main__":
    # The release needs these to receive shared memory, and conda-forge's Python lacks them.
    vars(fcntl).update(F_GET_SEALS=1034, F_SEAL_SHRINK=2)
    print(trpc.__file__, flush=True)
    anyio.run({"serve": serve, "call": call}[sys.argv[1]], sys.argv[2:])
