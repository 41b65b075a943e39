"""Each limit is agreed at the handshake and checked by the sender, and past it one call fails."""

import threading
from contextlib import asynccontextmanager

import anyio
import pytest

import trpc

from .faults.subject import Subject
from .faults.watching import PATIENCE, Outcomes, error_of, read_to_the_end, ready

KIB, MIB = 1 << 10, 1 << 20


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


class Source(Subject):
    def __init__(self):
        super().__init__()
        self.yielded = 0
        self.release = threading.Event()

    async def zeros(self, size):
        return bytes(size)

    async def nested(self, depth):
        return nested(depth)

    async def pieces(self, sizes):
        for size in sizes:
            self.yielded += 1
            yield bytes(size)

    def block_a_thread(self, ballast=None):
        self.release.wait(PATIENCE)


@pytest.fixture(params=["the server", "the client"])
def joined(request, make_address):
    """A service and its client, of which only one side was given the limits."""

    @asynccontextmanager
    async def join(scheme="unix", **limits):
        ours, theirs = (limits, {}) if request.param == "the client" else ({}, limits)
        source = Source()
        async with trpc.serve(source, make_address(scheme), num_workers=1, **theirs) as server:
            async with trpc.connect(server.address, **ours) as client:
                try:
                    yield source, client
                finally:
                    source.release.set()
                assert trpc.connection(client).statistics().connections_made == 1

    return join


async def settled(client):
    """Both ends share this loop, so after some round trips all that could move has moved."""
    for _ in range(5):
        await client.echo(1)
        await anyio.wait_all_tasks_blocked()


def test_the_defaults_are_those_of_the_manual(make_address):
    defaults = {
        "max_message_size": 2048 * MIB,
        "max_nesting": 200,
        "max_in_flight": 4096,
        "max_buffered_bytes": 256 * MIB,
        "max_calls": 65536,
        "max_stream_items": 4096,
        "max_stream_bytes": 4 * MIB,
    }
    with trpc.RPCServer(Subject()) as server:
        server.bind(make_address("unix"))
        server.start()
        with trpc.RPCClient(server.address) as client:
            assert {name: client.get_server_attr(name) for name in defaults} == defaults


@pytest.mark.parametrize("limit", [1000, 2 * MIB])
@pytest.mark.parametrize("scheme", ["unix", "ipc", "tcp"])
async def test_a_message_past_the_size_limit_fails_alone_and_names_it(joined, scheme, limit):
    async with joined(scheme, max_message_size=limit) as (source, client):
        # The first is encoded before the limits are agreed.
        for call in (
            client.note(1, bytes(limit)),
            client.note(2, "x" * limit),
            client.zeros(limit),
        ):
            assert f"max_message_size={limit}" in str(await error_of(call, trpc.RPCEncodeError))
        stream = client.pieces([1, limit]).remote_streaming()
        assert await anext(stream) == b"\0"
        assert "max_message_size" in str(await error_of(anext(stream), trpc.RPCStreamingError))
        assert await client.echo(bytes(limit - 100)) == bytes(limit - 100)
        assert await source.journal() == []


@pytest.mark.parametrize("limit", [3, 50])
async def test_a_value_past_the_nesting_limit_fails_alone_and_names_it(joined, limit):
    async with joined(max_nesting=limit) as (source, client):
        too_deep = nested(limit + 1)
        for call in (client.note(too_deep), client.note(event=too_deep), client.nested(limit + 1)):
            assert f"max_nesting={limit}" in str(await error_of(call, trpc.RPCEncodeError))
        assert await client.echo(nested(limit)) == nested(limit)
        assert await source.journal() == []


@pytest.mark.parametrize(
    ("limit", "value"),
    [({"max_message_size": 5000}, "x" * 6000), ({"max_nesting": 4}, nested(9))],
    ids=["size", "nesting"],
)
async def test_a_call_built_for_an_earlier_server_fails_alone(backend, make_address, limit, value):
    address = make_address("unix")
    async with trpc.connect(address) as client:
        async with trpc.serve(Source(), address):
            await ready(client)
            stream = client.count(value).remote_streaming()
        async with trpc.serve(Source(), address, **limit):
            await ready(client)
            assert next(iter(limit)) in str(await error_of(anext(stream), trpc.RPCEncodeError))
            assert await client.echo(1) == 1


async def test_past_max_in_flight_a_caller_waits_or_with_block_false_is_refused(joined, backend):
    async with joined(max_in_flight=2) as (source, client), anyio.create_task_group() as tasks:
        calls = Outcomes(tasks)
        calls.start(client.wait_for("go"))
        await source.saw("waiting")
        await client.wait_for("never").remote_async(need_response=False)
        await source.saw("waiting", 2)
        for refused in (
            client.note("refused").remote_async(block=False),
            client.note("refused").remote_async(need_response=False, block=False),
            read_to_the_end(client.count().remote_streaming(block=False)),
        ):
            assert "max_in_flight=2" in str(await error_of(refused, trpc.RPCOverloaded))
        await error_of(client.note("expired").remote_async(0.01), trpc.RPCTimeout)
        assert trpc.connection(client).statistics().calls_waiting == 0

        await source.note("before the slot")
        tasks.start_soon(source.note, "go")
        await client.note("patient")
    assert (await source.journal())[2:5] == ["before the slot", "go", "patient"]
    assert calls == ["go"]


async def test_cancelled_calls_give_their_slots_back(joined):
    async with joined(max_in_flight=1) as (source, client):
        for times in range(1, 4):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(client.wait_for("never").remote_async)
                with anyio.fail_after(PATIENCE):
                    await source.saw("waiting", times)
                tasks.cancel_scope.cancel()
        assert await client.echo(1).remote_async(PATIENCE) == 1


@pytest.mark.parametrize("size", [100 * KIB, 2 * MIB], ids=["small payloads", "large payloads"])
async def test_past_max_buffered_bytes_a_caller_waits_or_is_refused(joined, size):
    async with joined(max_buffered_bytes=3 * size) as (source, client):
        await client.block_a_thread().remote_async(need_response=False)
        for _ in range(3):  # they queue for the thread, and so stay buffered
            await client.block_a_thread(bytes(size)).remote_async(need_response=False, block=False)
        refused = client.note("refused", bytes(size)).remote_async(block=False)
        assert f"max_buffered_bytes={3 * size}" in str(await error_of(refused, trpc.RPCOverloaded))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.note("patient", bytes(size)).remote_async)
            await anyio.wait_all_tasks_blocked()
            if size > MIB:  # counted apart
                await settled(client)
            assert trpc.connection(client).statistics().calls_waiting == 1
            assert await source.journal() == []
            source.release.set()
        assert await source.journal() == ["patient"]


async def test_max_buffered_bytes_always_admits_one_message(joined):
    async with joined(max_buffered_bytes=1) as (_, client):
        sizes = [1, 100 * KIB, 2 * MIB, 1, 2 * MIB]
        for size in sizes:
            assert await client.echo(bytes(size)).remote_async(PATIENCE) == bytes(size)
        assert [len(piece) async for piece in client.pieces(sizes)] == sizes


async def test_past_max_calls_a_server_refuses_the_calls_of_any_client(make_address, backend):
    source = Source()
    async with trpc.serve(source, make_address("unix"), max_calls=3, num_workers=1) as server:
        async with trpc.connect(server.address) as one, trpc.connect(server.address) as two:
            for _ in ("running", "queued"):
                await one.block_a_thread().remote_async(need_response=False)
            async with anyio.create_task_group() as tasks:
                Outcomes(tasks).start(one.wait_for("go"))
                await source.saw("waiting")
                for client in (one, two):
                    error = await error_of(client.note("refused"), trpc.RPCOverloaded)
                    assert "max_calls=3" in str(error)
                await source.note("go")
            source.release.set()
            assert await two.journal() == ["waiting", "go"]


@pytest.mark.parametrize(
    ("limits", "size", "window"),
    [
        ({"max_stream_items": 7}, 1, 7),
        ({"max_stream_bytes": 10_000}, 1000, 10),
        ({"max_stream_bytes": 1}, 1000, 1),
    ],
)
async def test_past_a_streams_window_the_generator_pauses(joined, limits, size, window):
    async with joined(**limits) as (source, client), client.pieces([size] * 50) as stream:
        await settled(client)
        assert source.yielded == window
        assert len(await read_to_the_end(stream)) == 50


async def test_before_the_first_connection_block_false_queues_up_to_the_limit(make_address):
    address = make_address("unix")
    async with trpc.connect(address, max_in_flight=2) as client, anyio.create_task_group() as tasks:
        calls = Outcomes(tasks)
        for number in range(2):
            calls.start(client.note(number).remote_async(block=False))
        await anyio.wait_all_tasks_blocked()
        await error_of(client.note(2).remote_async(block=False), trpc.RPCOverloaded)
        async with trpc.serve(Subject(), address):
            assert sorted(await client.journal()) == [0, 1]


@pytest.mark.parametrize("value", [0, -1, 1.5, True, None, "8"])
@pytest.mark.parametrize("name", ["max_in_flight", "max_message_size"])
def test_a_senseless_limit_is_refused_by_name(name, value, make_address):
    with pytest.raises(ValueError, match=name):
        trpc.serve({}, make_address("unix"), **{name: value})
    with pytest.raises(ValueError, match=name):
        trpc.connect(make_address("unix"), **{name: value})


_CAPPED_SENDER = """
    import re, resource, sys, time, numpy, trpc

    def laughs(leaf, levels, kind=list):
        for _ in range(levels):
            leaf = kind([leaf] * 10)
        return leaf

    def deep():
        value = []
        for _ in range(100_000):
            value = [value]
        return value

    cycle = []
    cycle.append(cycle)
    with trpc.RPCServer({"echo": lambda value: value}) as server:
        server.bind(sys.argv[1])
        server.start()
        with trpc.RPCClient(server.address) as client:
            client.echo(1).remote()
            value = eval(sys.argv[2])
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (512 << 20),) * 2)
            resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 5,) * 2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for each in value:
                try:
                    client.echo(each).remote()
                except trpc.RPCEncodeError as error:
                    print(re.search("max_[a-z_]+", str(error))[0])
            print(client.echo("next").remote())
"""


@pytest.mark.parametrize(
    ("values", "limit"),
    [
        (["deep()", "cycle"], "max_nesting"),
        (
            [
                "numpy.broadcast_to(numpy.zeros(1), (2**20, 2**20))",
                "[numpy.zeros(2**27, 'u1')] * 100",
                "bytes(2**31 + 1)",
                "'x' * 2**27",
                "['x' * 2**20] * 2**20",
            ],
            "max_message_size",
        ),
        (["laughs(0, 12)", "laughs(0, 12, tuple)"], "max_message_size"),
        (["[1 << 2**23] * 2**20"], "max_message_size"),
    ],
    ids=["deep", "vast", "a list that repeats itself", "a vast number that repeats itself"],
)
def test_input_past_a_limit_is_refused_under_caps_on_memory_and_processor_time(
    values, limit, make_address, processes
):
    sender = processes.script(_CAPPED_SENDER, make_address("unix"), f"[{', '.join(values)}]")
    assert sender.communicate()[0].split() == [limit] * len(values) + ["next"]
