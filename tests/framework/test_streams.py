import asyncio
import contextlib
import gc
import math
import threading

import anyio
import numpy as np
import pytest

import trpc

from .journal import Journal
from .marks import each_way_of_sending, on_unix_and_ipc
from .probe import Probe, blocking_client_of, client_of, collect, offering, record, served, settle

MIB = 1 << 20
both_generators = pytest.mark.parametrize("method", ["count", "count_in_thread"])


@pytest.fixture(autouse=True)
def no_collector():
    """A stream that only the cycle collector would close is not closed promptly."""
    gc.disable()
    yield
    gc.enable()


@both_generators
@on_unix_and_ipc
async def test_every_item_arrives_in_order_across_many_windows(backend, address, method):
    async with client_of(Probe(), address, max_stream_items=100) as client:
        assert await collect(client[method](1000)) == list(range(1000))
        assert await collect(client[method](0)) == []


@both_generators
async def test_breaking_out_of_an_endless_stream_runs_its_finally_once(backend, address, method):
    async with client_of(probe := Probe(), address) as client:
        async for number in client[method]():
            if number == 3:
                break
        await probe.journal.wait("ended")
    assert probe.journal.entries == ["began", "ended"]


@pytest.mark.parametrize("method", ["count", "count_in_thread", "stall"])
async def test_cancelling_the_reader_of_an_endless_stream_runs_its_finally_once(
    backend, address, method
):
    async with client_of(probe := Probe(), address) as client:
        with anyio.CancelScope() as scope:
            async for _ in client[method]():
                scope.cancel()
        assert scope.cancelled_caught
        await probe.journal.wait("ended")
    assert probe.journal.entries == ["began", "ended"]


async def test_an_error_in_the_loops_body_closes_the_stream_while_the_error_is_held(backend):
    async with client_of(probe := Probe()) as client:
        with pytest.raises(KeyError) as held:
            async for _ in client.stall():
                raise KeyError
        await probe.journal.wait("ended")
        assert held.tb is not None


async def test_a_cancelled_read_closes_a_bare_calls_stream_though_it_is_still_held(backend):
    async with client_of(probe := Probe()) as client:
        stream = aiter(client.stall())
        await anext(stream)
        with anyio.move_on_after(0):
            await anext(stream)
        await probe.journal.wait("ended")


@pytest.mark.parametrize("way", ["close", "aclose", "async with", "collection"])
async def test_each_way_of_closing_a_stream_stops_its_generator(backend, way):
    async with client_of(probe := Probe()) as client:
        stream = client.stall(5).remote_streaming()
        assert await anext(stream) == 0
        if way == "close":
            stream.close()
        elif way == "aclose":
            await stream.aclose()
        elif way == "async with":
            async with stream:
                pass
        else:
            del stream
        await probe.journal.wait("ended")
        if way != "collection":
            assert await collect(stream) == []
            stream.close()
        await settle(client)
        assert trpc.connection(client).statistics().calls_in_flight == 0


async def test_a_stream_is_sent_on_entering_it_or_at_its_first_read(backend):
    async with client_of(probe := Probe()) as client:
        first, second, closed = (client.stall().remote_streaming() for _ in range(3))
        closed.close()
        assert await collect(closed) == []
        await settle(client)
        assert probe.journal.entries == []
        async with first:
            await probe.journal.wait("began")
            await anext(second)
            assert probe.journal.entries == ["began", "began"]


async def test_a_stream_from_remote_streaming_loses_no_item_to_cancelled_reads(backend):
    items, cancelled = [], 0
    async with client_of(Probe(), max_stream_items=16) as client:
        stream = client.count(300).remote_streaming()
        while len(items) < 300:
            with anyio.move_on_after(0) as scope:
                items.append(await anext(stream))
            cancelled += scope.cancelled_caught
            if len(items) < 300:
                items.append(await anext(stream))
        assert await collect(stream) == []
    assert items == list(range(300))
    assert cancelled


async def test_a_stream_is_opened_read_and_closed_in_three_tasks(backend, address):
    async def in_a_task_of_its_own(function, *args):
        outcomes = []
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: record(outcomes, function(*args)))
        return outcomes[0]

    async with client_of(probe := Probe(), address) as client:
        stream = await in_a_task_of_its_own(client.count().remote_streaming().__aenter__)
        assert await in_a_task_of_its_own(anext, stream) == 0
        await in_a_task_of_its_own(stream.aclose)
        await probe.journal.wait("ended")


async def test_closing_a_stream_wakes_the_task_that_waits_on_it(backend):
    outcomes = []
    async with client_of(Probe()) as client, client.stall(0) as stream:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(record, outcomes, collect(stream))
            await settle(client)
            stream.close()
    assert outcomes == [[]]


async def test_several_tasks_share_a_streams_items(backend):
    shares = []
    async with client_of(Probe(), max_stream_items=8) as client:
        stream = client.count(500).remote_streaming()
        async with anyio.create_task_group() as tasks:
            for _ in range(4):
                tasks.start_soon(record, shares, collect(stream))
    assert sorted(item for share in shares for item in share) == list(range(500))


@pytest.mark.parametrize("method", ["fast", "fast_in_thread"])
@pytest.mark.parametrize(
    ("address", "size", "window"),
    [
        ("unix", 1, 4096),
        ("unix", 5 * MIB, 1),
        *[(scheme, MIB // 2, 8) for scheme in ("unix", "ipc", "tcp", "inproc")],
    ],
    indirect=["address"],
)
async def test_a_reader_that_stops_pauses_its_generator_and_other_calls_flow(
    backend, address, method, size, window
):
    journal, item = Journal(), bytes(size)

    def fast_in_thread():
        while True:
            journal.note("made")
            yield item

    async def fast():
        for item in fast_in_thread():
            yield item

    async with served(offering(fast, fast_in_thread), address) as (server, client):
        async with client[method]() as stream:
            await journal.wait("made", window)
            await settle(client)
            assert await collect(client.count(3)) == [0, 1, 2]
            assert journal.count("made") == window
            assert server.statistics().buffered_bytes <= 4 * MIB + size + 1024
            for _ in range(window + 1):
                assert await anext(stream) == item


@pytest.mark.parametrize("method", ["failing", "failing_in_thread"])
@on_unix_and_ipc
async def test_items_before_an_error_arrive_before_it(backend, address, method):
    def failing_in_thread():
        yield from (b"small", bytes(2 * MIB), b"after")
        raise ValueError("at the end")

    async def failing():
        for item in failing_in_thread():
            yield item

    sizes = []
    async with client_of(offering(failing, failing_in_thread), address) as client:
        with pytest.raises(trpc.RPCStreamingError, match="at the end") as caught:
            async for item in client[method]():
                sizes.append(len(item))
    assert sizes == [5, 2 * MIB, 5]
    assert type(caught.value.cause) is ValueError


@pytest.mark.parametrize("method", ["reusing", "reusing_in_thread"])
@each_way_of_sending
async def test_a_reused_buffer_shows_what_it_held_when_yielded(backend, address, method, size):
    def reusing_in_thread():
        array, raw, plain = np.empty(size, np.uint8), bytearray(1), []
        try:
            for number in range(3):
                array[:] = raw[0] = number
                plain[:] = [number]
                yield array, raw, plain
        finally:
            array[:] = 99

    async def reusing():
        for item in reusing_in_thread():
            yield item

    async with client_of(offering(reusing, reusing_in_thread), address) as client:
        items = await collect(client[method]())
    seen = [(array.min(), array.max(), raw[0], plain[0]) for array, raw, plain in items]
    assert seen == [(number,) * 4 for number in range(3)]


async def test_a_plain_generator_runs_and_closes_on_one_thread_of_its_own(backend):
    journal = Journal()

    def threads():
        try:
            while True:
                yield threading.current_thread().native_id
        finally:
            journal.note(threading.current_thread().native_id)

    async with client_of(offering(threads), max_stream_items=2) as client:
        async with client.threads() as first, client.threads() as second:
            seen = [{await anext(stream) for _ in range(20)} for stream in (first, second)]
        [one], [other] = seen
        assert len({one, other, threading.get_native_id()}) == 3
        await journal.wait(one)
        await journal.wait(other)


async def test_generator_threads_are_bounded_and_come_free_again(backend):
    async with client_of(Probe(), server={"max_stream_threads": 1}, max_in_flight=2) as client:
        async with client.count_in_thread() as first:
            await anext(first)
            with pytest.raises(trpc.RPCOverloaded, match="max_stream_threads=1"):
                await collect(client.count_in_thread(1))
        while trpc.connection(client).statistics().calls_in_flight:
            await client.echo()
        for _ in range(20):
            assert await collect(client.count_in_thread(1)) == [0]


async def test_a_generator_may_yield_inside_a_task_group(backend):
    journal = Journal()

    async def child():
        with journal.span():
            await anyio.sleep_forever()

    async def with_child():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(child)
            await journal.wait("began")
            while True:
                yield 1

    async with client_of(offering(with_child), max_stream_items=2) as client:
        async with client.with_child() as stream:
            assert await anext(stream) == 1
        await journal.wait("ended")
        assert await client.echo(1) == 1


async def test_an_item_is_on_its_way_before_its_generator_blocks_the_loop(backend, make_address):
    journal = Journal()

    async def blocking():
        yield "first"
        journal.block("read")

    def read(address):
        with trpc.RPCClient(address) as client:
            for _ in client.blocking():
                journal.note("read")

    async with trpc.serve(offering(blocking), make_address("unix")) as server:
        await anyio.to_thread.run_sync(read, server.address)
    assert journal.entries == ["read"]


async def test_the_timeout_of_a_stream_bounds_each_wait_and_sets_no_deadline(backend):
    journal = Journal()

    async def one_item():
        with journal.span():
            yield trpc.current_call().time_left
            await anyio.sleep_forever()

    async with client_of(offering(one_item)) as client:
        stream = client.one_item().remote_streaming(timeout=30)
        assert await anext(stream) is None
        stream.close()
        with pytest.raises(trpc.RPCTimeout, match=r"timed out after 0\.02 s"):
            await collect(client.one_item().remote_streaming(timeout=0.02))
        await journal.wait("ended", journal.count("began"))


async def test_a_reads_scope_sets_no_remote_deadline_and_an_entering_scope_does(backend):
    async def time_left():
        yield trpc.current_call().time_left

    async with client_of(offering(time_left)) as client:
        with anyio.fail_after(60):
            assert await collect(client.time_left()) == [None]
            async with client.time_left() as stream:
                assert 30 < await anext(stream) <= 60


async def test_a_blocking_read_on_the_clients_own_loop_is_refused(backend):
    async with client_of(Probe()) as client:
        stream = client.count().remote_streaming()
        with pytest.raises(RuntimeError, match="would block the event loop"):
            next(stream)
        stream.close()


@both_generators
@pytest.mark.parametrize(("window", "ahead"), [(1, 1), (3, 3), (100, 10)])
async def test_a_window_bounds_that_one_stream(backend, method, window, ahead):
    journal = Journal()

    def count_in_thread(name):
        while True:
            yield journal.note(name)

    async def count(name):
        for item in count_in_thread(name):
            yield item

    async with client_of(offering(count, count_in_thread), max_stream_items=10) as client:
        async with client[method]("bounded").remote_streaming(window=window) as stream:
            for read in range(25):
                await journal.wait("bounded", read + 1)
                await settle(client)
                assert journal.count("bounded") <= read + ahead
                assert read or journal.count("bounded") == ahead
                await anext(stream)
            async with client[method]("other"):
                await journal.wait("other", 10)


@pytest.mark.parametrize("window", [0, -1, 1.5, True])
async def test_a_senseless_window_is_refused(window):
    async with client_of(Probe()) as client:
        with pytest.raises(ValueError, match="window must be a whole number"):
            client.count().remote_streaming(window=window)


@pytest.mark.parametrize("backend", ["asyncio"])
async def test_a_generator_that_swallows_its_deadline_does_not_end_cleanly(backend):
    async def quiet():
        yield 1
        with contextlib.suppress(asyncio.CancelledError):
            await anyio.sleep_forever()

    async with client_of(offering(quiet)) as client:
        await client.echo()
        with anyio.move_on_after(0.1) as scope:
            async with client.quiet() as stream:
                scope.deadline = math.inf  # only the server's copy is left
                with pytest.raises(trpc.RPCTimeout):
                    await collect(stream)


@pytest.mark.parametrize("stop", [StopIteration, StopAsyncIteration])
def test_a_hooks_stop_iteration_is_not_taken_for_the_end_of_its_stream(stop):
    def hook(item):
        raise stop

    async def middleware(request, proceed):
        request.map_items(hook)
        await proceed()

    with blocking_client_of(Probe(), middleware=[middleware]) as client:
        with pytest.raises(RuntimeError, match=stop.__name__):
            list(client.count(3))
        with pytest.raises(RuntimeError, match=stop.__name__):
            anyio.run(collect, client.count(3))


async def test_a_scope_in_a_streams_middleware_expires_although_the_server_is_first(backend):
    scopes = []

    async def middleware(request, proceed):
        with anyio.move_on_after(60) as scope:
            scopes.append(scope)
            request.map_items(expire_soon)
            await proceed()

    def expire_soon(item):
        scopes[0].deadline = anyio.current_time() + 0.005
        raise trpc.RPCTimeout("as the server would report that same deadline")

    async with client_of(Probe(), middleware=[middleware]) as client:
        assert await collect(client.stall()) == []
    assert scopes[0].cancelled_caught
