import asyncio
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import trpc
from trpc.testing import joined

from .faults.watching import error_of
from .journal import Journal
from .marks import each_way_of_sending, on_unix_and_ipc
from .probe import (
    Probe,
    blocking_client_of,
    client_of,
    collect,
    offering,
    record,
    served,
    settle,
    upload,
)

MIB = 1 << 20
both_totals = pytest.mark.parametrize("method", ["total", "total_in_thread"])
both_doubles = pytest.mark.parametrize("method", ["double", "double_in_thread"])


@both_totals
@on_unix_and_ipc
async def test_an_async_iterable_reaches_the_handler_as_a_stream(backend, address, method):
    async with client_of(Probe(), address, max_stream_items=32) as client:
        assert await client[method](upload(range(300))) == sum(range(300))
        assert await client[method](numbers=upload([])) == 0


@both_doubles
async def test_a_two_way_stream_answers_each_item_before_the_next_is_made(backend, method):
    sender, receiver = anyio.create_memory_object_stream(1)
    with receiver:
        async with client_of(Probe()) as client, client[method](receiver) as answers:
            with sender:
                for number in range(5):
                    await sender.send(number)
                    assert await anext(answers) == 2 * number
            assert await collect(answers) == []


async def test_streams_may_sit_anywhere_among_the_arguments(backend):
    async def gather(nested, *, named):
        return [await collect(stream) for stream in (named, nested["b"][1], nested["a"])]

    async with client_of(offering(gather)) as client:
        nested = {"a": upload("a"), "b": (bytes(2 * MIB), upload("bb"))}
        assert await client.gather(nested, named=upload("c")) == [["c"], ["b", "b"], ["a"]]


async def test_a_handler_that_stops_reading_pauses_the_source(backend):
    source = Journal()

    async def read_one(numbers):
        yield await anext(numbers)
        await anyio.sleep_forever()

    async with client_of(offering(read_one), max_stream_items=10) as client:
        async with client.read_one(upload(itertools.count(), source)) as stream:
            assert await anext(stream) == 0
            await source.wait("made", 10)
            await settle(client)
            assert source.count("made") == 10
        await source.wait("ended")


@both_doubles
async def test_a_slow_reader_of_a_two_way_stream_pauses_its_source(backend, method):
    source = Journal()
    async with client_of(Probe(), max_stream_items=10) as client:
        async with client[method](upload(itertools.count(), source)):
            await source.wait("made", 20)
            await settle(client)
            assert source.count("made") == 20


@pytest.mark.parametrize("method", ["returns", "raises", "closes"])
async def test_the_source_is_closed_when_the_handler_is_done_with_it(backend, method):
    source = Journal()

    async def returns(numbers):
        await anext(numbers)

    async def raises(numbers):
        raise ValueError(await anext(numbers))

    async def closes(numbers):
        await anext(numbers)
        numbers.close()
        await source.wait("ended")

    async with client_of(offering(returns, raises, closes)) as client:
        await record(outcomes := [], client[method](upload([1], source, then_hang=True)))
        await source.wait("ended")
    assert isinstance(outcomes[0], trpc.RPCRemoteError if method == "raises" else type(None))
    assert source.entries == ["began", "made", "ended"]


@both_totals
async def test_cancelling_the_caller_ends_both_the_source_and_the_handler(backend, method):
    source, outcomes = Journal(), []
    async with client_of(probe := Probe()) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(record, outcomes, client[method](upload([1], source, then_hang=True)))
            await source.wait("made")
            tasks.cancel_scope.cancel()
        await source.wait("ended")
        await probe.journal.wait("ended")
    assert outcomes == []


@pytest.mark.parametrize("method", ["store", "store_in_thread"])
async def test_a_failing_source_fails_the_call_and_half_an_upload_is_not_taken_for_all(
    backend, method
):
    journal = Journal()

    async def failing():
        yield 1
        raise KeyError("mine")

    async def store(items):
        with journal.span():
            journal.note(tuple(await collect(items)))

    def store_in_thread(items):
        with journal.span():
            journal.note(tuple(items))

    async with client_of(offering(store, store_in_thread)) as client:
        with pytest.raises(KeyError, match="mine"):
            await client[method](failing())
        await journal.wait("ended")
    assert journal.entries == ["began", "ended"]


@pytest.mark.parametrize("backend", ["asyncio"])
async def test_a_source_that_is_cancelled_from_elsewhere_does_not_hang_its_call(backend):
    async def awaiting_what_was_cancelled():
        yield 1
        future = asyncio.Future()
        future.cancel()
        await future

    async with client_of(Probe()) as client:
        with pytest.raises(Exception, match="CancelledError"):
            await client.total(awaiting_what_was_cancelled()).remote_async(timeout=5)


async def test_an_item_that_cannot_be_sent_fails_its_call_alone(backend):
    source = Journal()
    async with client_of(Probe()) as client:
        with pytest.raises(trpc.RPCEncodeError, match="a stream passed to 'total'"):
            await client.total(upload([1, object(), 3], source))
        assert source.count("ended") == 1
        assert await client.total(upload([1, 2])) == 3


async def test_a_stream_is_refused_where_it_cannot_work(backend):
    async with client_of(Probe()) as client:
        with pytest.raises(trpc.RPCEncodeError, match="async_generator"):
            await client.total(upload([])).remote_async(need_response=False)
        with pytest.raises(trpc.RPCEncodeError, match="same stream twice"):
            await client.echo([upload([])] * 2)
        with pytest.raises(trpc.RPCEncodeError, match="Stream"):
            await client.echo(upload([]))


@each_way_of_sending
async def test_an_uploaded_buffer_is_read_when_it_is_yielded(backend, address, size):
    async def reusing():
        array = np.empty(size, np.uint8)
        for number in range(3):
            array[:] = number
            yield array

    async def extremes(arrays):
        return [(array.min(), array.max()) async for array in arrays]

    async with client_of(offering(extremes), address) as client:
        assert await client.extremes(reusing()) == [(0, 0), (1, 1), (2, 2)]


async def test_one_calls_stream_can_be_anothers_argument(backend):
    async with client_of(probe := Probe()) as client:
        assert await client.total(client.double(client.count(100))) == 9900
        async for _ in client.double(client.count()):
            break
        await probe.journal.wait("ended", 5)


async def test_a_shutdown_ends_the_source_and_tells_the_caller(backend):
    source, outcomes = Journal(), []
    async with served(Probe()) as (server, client), anyio.create_task_group() as tasks:
        tasks.start_soon(record, outcomes, client.total(upload([1], source, then_hang=True)))
        await source.wait("made")
        await server.shutdown()
        await source.wait("ended")
    assert type(outcomes[0]) is trpc.RPCCancelled


async def test_no_source_outlives_the_clients_block(backend, make_address):
    source = Journal()
    async with trpc.serve(Probe(), make_address("unix")) as server:
        async with trpc.connect(server.address) as client:
            stream = client.double(upload([1], source, then_hang=True)).remote_streaming()
            assert await anext(stream) == 2
        assert source.count("ended") == 1


@both_totals
def test_a_blocking_client_uploads_plain_and_async_generators(method):
    with blocking_client_of(Probe(), max_stream_items=8) as client:
        assert client[method](n for n in range(100)).remote() == 4950
        assert client[method](upload(range(100))).remote() == 4950
        assert client[method](n for n in range(100)).remote_future().result() == 4950


@both_doubles
def test_leaving_a_blocking_two_way_stream_closes_its_source_and_its_handler(method):
    source = Journal()

    def endless():
        with source.span():
            yield from itertools.count()

    with blocking_client_of(probe := Probe(), max_stream_items=8) as client:
        with client[method](endless()).remote_streaming() as stream:
            assert list(itertools.islice(stream, 30)) == list(range(0, 60, 2))
        source.block("ended")
        probe.journal.block("ended")


async def test_a_blocking_client_reads_an_async_source_on_the_callers_loop(backend):
    journal = Journal()

    async def bound_to_this_loop():
        await event.wait()
        with journal.span():
            yield 5

    event = anyio.Event()
    event.set()
    with blocking_client_of(Probe()) as client:
        assert await client.total(bound_to_this_loop()) == 5
        assert await collect(client.double(upload([1, 2]))) == [2, 4]
    assert journal.entries == ["began", "ended"]


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@pytest.mark.parametrize("is_call_over", [False, True])
def test_a_source_whose_loop_ends_fails_its_call_and_logs_nothing(loop, is_call_over, caplog):
    async def source():
        try:
            yield 1
            await anyio.sleep_forever()
        finally:
            if is_call_over:
                stream.close()

    async def read_one_and_leave():
        assert await anext(stream) == 2

    with blocking_client_of(Probe()) as client:
        stream = client.double(source()).remote_streaming()
        anyio.run(read_one_and_leave, backend=loop)
        if not is_call_over:
            with pytest.raises(RuntimeError, match="among the arguments raised Cancelled"):
                next(stream)
    assert caplog.records == []


# asyncio gives no sign that it is ending, and abandons a task that starts then.
@pytest.mark.parametrize(
    ("loop", "when"),
    [("trio", "as it ends"), ("trio", "after its end"), ("asyncio", "after its end")],
)
def test_a_source_that_is_due_to_start_on_a_loop_that_ends_fails_its_call(
    loop, when, make_address, caplog
):
    address, held = make_address("unix"), []

    async def source():
        yield 1
        await anyio.sleep_forever()

    def let_the_call_through():
        server.bind(address)
        server.start()
        assert client.total(number for number in [1]).remote() == 1

    async def closed_with_the_loop():
        try:
            yield
        finally:
            let_the_call_through()

    async def begin_and_leave():
        with anyio.move_on_after(0):  # the stream stays open, and its call waits for a server
            await anext(stream)
        if when == "as it ends":
            held.append(closed_with_the_loop())
            await anext(held[0])

    with trpc.RPCServer(Probe()) as server, trpc.RPCClient(address) as client:
        stream = client.double(source()).remote_streaming(timeout=10)
        anyio.run(begin_and_leave, backend=loop)
        if when == "after its end":
            let_the_call_through()
        with pytest.raises(RuntimeError, match=r"event loop .* has ended"):
            list(stream)
    assert caplog.records == []


class Mortal:
    async def die_after_an_item(self, items):
        await anext(items)
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("backend", ["asyncio"])
async def test_a_source_that_waits_for_credit_is_not_cancelled_in_its_cleanup(backend):
    """A loss stops the stream at once, but fails the call only when its cause is known."""
    journal = Journal()

    async def endless():
        try:
            while True:
                yield 0
        finally:
            await journal.wait("failed")
            journal.note("ended")

    async with trpc.spawn(Mortal, max_stream_items=1) as client:
        with pytest.raises(trpc.RPCConnectionLost):
            await client.die_after_an_item(endless())
        journal.note("failed")
        await journal.wait("ended")


@pytest.mark.parametrize("loop", ["trio", "asyncio", "the client's own", "a thread"])
def test_an_upload_has_ended_when_a_blocking_clients_close_returns(loop):
    source = Journal()

    async def slow_to_clean_up():
        try:
            yield source.note("made")
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.02)
            source.note("ended")

    def plain():
        try:
            while True:
                yield source.note("made")
        finally:
            threading.Event().wait(0.02)
            source.note("ended")

    async def call_and_stay():
        await record([], client.count_them(slow_to_clean_up()))
        await source.wait("closed")

    async def count_them(items):
        await anext(items)
        await anyio.sleep_forever()

    options = {"close_timeout": 30, "max_stream_items": 1}
    with (
        ThreadPoolExecutor(1) as threads,
        blocking_client_of(offering(count_them), **options) as client,
    ):
        if loop in ("trio", "asyncio"):
            threads.submit(anyio.run, call_and_stay, backend=loop)
        else:
            client.count_them(plain() if loop == "a thread" else slow_to_clean_up()).remote_future()
        source.block("made")
        client.close()
        source.note("closed")
    assert source.entries[-2:] == ["ended", "closed"]


@pytest.mark.parametrize(
    "error",
    [
        trpc.RPCConnectionLost("down", may_have_run=False),
        trpc.RPCCancelled("down", may_have_run=False),
        trpc.RPCOverloaded("down"),
    ],
    ids=lambda error: type(error).__name__,
)
async def test_a_sources_error_invites_no_retry_of_a_call_that_has_run(backend, error):
    async def from_another_server():
        yield 1
        raise error

    async with client_of(Probe()) as client:
        raised = await error_of(client.total(from_another_server()))
    assert raised.cause is error
    if hasattr(error, "may_have_run"):
        assert (type(raised), raised.may_have_run) == (type(error), True)
    else:
        assert type(raised) is trpc.RPCStreamingError


@pytest.mark.parametrize(("is_endless", "then"), [(True, "read"), (True, "sent"), (False, "sent")])
async def test_a_stream_that_was_passed_on_does_not_look_empty(backend, is_endless, then):
    async def refuse(numbers):
        await (anext(numbers) if is_endless else collect(numbers))
        raise trpc.RPCOverloaded("not now")

    async def gateway(numbers):
        try:
            return await behind.refuse(numbers)
        except trpc.RPCOverloaded:
            await settle(behind)
            return await (behind.total(numbers) if then == "sent" else collect(numbers))

    async with joined(offering(refuse)) as behind, joined(offering(gateway)) as client:
        error = await error_of(client.gateway(upload([1, 2, 3], then_hang=is_endless)))
    assert ("has spent their stream" if then == "sent" else "was passed on") in str(error)
