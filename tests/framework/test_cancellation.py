import asyncio
import time
from contextlib import asynccontextmanager

import anyio
import pytest

import trpc
from trpc._runtime import current_runtime

from .journal import Journal
from .marks import on_unix_and_ipc
from .probe import Probe, client_of, collect, offering, record, served, settle

MIB = 1 << 20
on_asyncio = pytest.mark.parametrize("backend", ["asyncio", "uvloop"])


@asynccontextmanager
async def cancelled_at_exit(awaitable):
    outcomes = []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(record, outcomes, awaitable)
        yield
        tasks.cancel_scope.cancel()
    assert outcomes == []


async def test_cancelling_the_caller_runs_the_handlers_finally_once(backend, address):
    async with client_of(probe := Probe(), address) as client:
        async with cancelled_at_exit(client.hang()):
            await probe.journal.wait("began")
        await probe.journal.wait("ended")
        await settle(client)
        assert trpc.connection(client).statistics().calls_in_flight == 0
    assert probe.journal.entries == ["began", "ended"]


@on_asyncio
@pytest.mark.parametrize("method", ["hang", "stall", "count"])
async def test_cancelling_an_asyncio_task_cancels_its_handler(backend, method):
    async with client_of(probe := Probe()) as client:
        call = client[method]()
        task = asyncio.ensure_future(call if method == "hang" else collect(call))
        await probe.journal.wait("began")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await probe.journal.wait("ended")


async def test_a_timeout_raises_and_cancels_the_handler(backend):
    async with client_of(probe := Probe()) as client:
        await client.echo()
        with pytest.raises(trpc.RPCTimeout, match="'hang' timed out after") as caught:
            await client.hang().remote_async(timeout=0.05)
        assert isinstance(caught.value, TimeoutError)
        await settle(client)
        assert probe.journal.count("ended") == probe.journal.count("began")


@pytest.mark.parametrize("backend", ["trio", "asyncio", "uvloop"])
async def test_a_scopes_deadline_is_a_cancellation_and_never_an_rpc_timeout(backend):
    async with client_of(Probe()) as client:
        for step in range(20):
            with anyio.move_on_after(step / 5000) as call_scope:
                await client.hang()
            with anyio.move_on_after(step / 5000) as stream_scope:
                async with client.stall() as stream:
                    await collect(stream)
            assert call_scope.cancelled_caught
            assert stream_scope.cancelled_caught


@on_asyncio
async def test_a_timeout_yields_to_a_scopes_deadline_although_the_loop_stalls(backend):
    def stall():
        end = time.monotonic() + 0.015
        while time.monotonic() < end:
            pass

    for step in range(20):
        with anyio.move_on_after(step / 10_000) as scope:
            asyncio.get_running_loop().call_soon(stall)
            await current_runtime().yield_to_deadline()
        assert scope.cancelled_caught


@pytest.mark.parametrize("verb", ["await", "one way", "async with"])
async def test_in_a_cancelled_scope_a_verb_is_cancelled_and_nothing_runs(backend, verb):
    async with client_of(probe := Probe()) as client:
        await client.echo()
        with anyio.CancelScope() as scope:
            scope.cancel()
            if verb == "async with":
                async with client.stall():
                    pass
            else:
                await client.hang().remote_async(need_response=verb == "await")
        assert scope.cancelled_caught
        await settle(client)
    assert probe.journal.entries == []


@on_asyncio
@pytest.mark.parametrize("method", ["call", "waiting_stream", "paused_stream"])
async def test_an_asyncio_handler_that_awaits_its_cleanup_completes_it(backend, method):
    """Though its caller's cancel, the client's close and the server's shutdown all reach it."""
    journal = Journal()

    @asynccontextmanager
    async def cleaning_up():
        try:
            journal.note("began")
            yield
        finally:
            journal.note("cleaning")
            await journal.wait("release")
            await asyncio.sleep(0)
            journal.note("cleaned")

    async def call():
        async with cleaning_up():
            await anyio.sleep_forever()

    async def waiting_stream():
        async with cleaning_up():
            yield await anyio.sleep_forever()

    async def paused_stream():
        async with cleaning_up():
            while True:
                yield

    async def enter(call):
        async with call:
            await anyio.sleep_forever()

    service = offering(call, waiting_stream, paused_stream)
    async with served(service, max_stream_items=1) as (server, client):
        made = client[method]()
        async with cancelled_at_exit(made if method == "call" else enter(made)):
            await journal.wait("began")
        await journal.wait("cleaning")
        server.shutdown_nowait()
        await anyio.wait_all_tasks_blocked()
        journal.note("release")
    assert journal.entries == ["began", "cleaning", "release", "cleaned"]


async def test_a_trio_handler_is_cancelled_by_a_scope_so_its_cleanup_shields_itself():
    journal = Journal()

    async def call():
        try:
            journal.note("began")
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.lowlevel.checkpoint()
                journal.note("shielded")
            await anyio.lowlevel.checkpoint()
            journal.note("unshielded")

    async with client_of(offering(call)) as client, cancelled_at_exit(client.call()):
        await journal.wait("began")
    assert journal.entries == ["began", "shielded"]


async def test_the_time_left_travels_from_the_timeout_or_the_scope_whichever_is_less(backend):
    async with client_of(Probe()) as client:
        assert await client.time_left() is None
        assert 50 < await client.time_left().remote_async(timeout=100) <= 100
        with anyio.fail_after(200):
            assert 150 < await client.time_left() <= 200
            assert 150 < await client.time_left().remote_async(timeout=300) <= 200
            assert 50 < await client.time_left().remote_async(timeout=100) <= 100


async def test_calls_made_inside_a_handler_inherit_its_time(backend):
    async with served(Probe()) as (server, inner):
        with trpc.RPCClient(server.address) as blocking:

            async def from_task():
                return await inner.time_left()

            def from_thread():
                return blocking.time_left().remote(timeout=1000)

            def from_future():
                return blocking.time_left().remote_future().result()

            async with client_of(offering(from_task, from_thread, from_future)) as outer:
                for method in ("from_task", "from_thread", "from_future"):
                    assert 50 < await outer[method]().remote_async(timeout=100) <= 100


async def test_cancellation_reaches_through_a_chain_of_servers(backend):
    async with client_of(probe := Probe()) as inner:

        async def relay():
            await inner.hang()

        async with client_of(offering(relay)) as outer:
            async with cancelled_at_exit(outer.relay()):
                await probe.journal.wait("began")
            await probe.journal.wait("ended")


async def test_the_cleanup_of_a_handler_whose_time_ran_out_can_still_make_calls(backend):
    async with client_of(probe := Probe()) as inner:

        async def call():
            try:
                await anyio.sleep_forever()
            finally:
                with anyio.CancelScope(shield=True):
                    await inner.note("cleaned")

        async with client_of(offering(call)) as outer:
            await outer.echo()
            timeout = 0.02
            while not probe.journal.entries:  # on a busy machine it may expire before it starts
                assert timeout < 10
                with pytest.raises(trpc.RPCTimeout):
                    await outer.call().remote_async(timeout=timeout)
                await settle(outer)
                timeout *= 2
    assert set(probe.journal.entries) == {"cleaned"}


@pytest.mark.parametrize("need_response", [True, False])
async def test_a_call_whose_time_runs_out_while_it_queues_never_runs(backend, need_response):
    async with client_of(probe := Probe(), server={"num_workers": 1}) as client:
        await client.hold_thread().remote_async(need_response=False)
        # A one-way call is never cancelled by its caller: the server must notice by itself.
        await record([], client.note_in_thread("ran").remote_async(0.02, need_response))
        await client.echo()
        with pytest.raises(trpc.RPCTimeout):
            await client.note_in_thread("ran").remote_async(timeout=0.03)
        await client.echo()  # behind the cancel
        probe.journal.note("release")
        await settle(client)
    assert "ran" not in probe.journal.entries


async def test_a_call_that_is_cancelled_while_it_waits_for_a_slot_is_never_sent(backend):
    async with client_of(probe := Probe(), max_in_flight=1) as client:
        async with client.stall():
            async with cancelled_at_exit(client.note("ran")):
                await anyio.wait_all_tasks_blocked()
                assert trpc.connection(client).statistics().calls_waiting == 1
        await settle(client)
    assert "ran" not in probe.journal.entries


async def test_a_cancelled_thread_frees_its_caller_sees_cancelled_and_keeps_its_slot(backend):
    async with client_of(probe := Probe(), server={"num_workers": 1}) as client:
        async with cancelled_at_exit(client.hold_thread()):
            await probe.journal.wait("began")
        await client.note_in_thread("next").remote_async(need_response=False)
        await client.echo()
        await client.note("release")
        await probe.journal.wait("next")
    assert probe.journal.entries == ["began", "release", ("cancelled", True), "ended", "next"]


@on_unix_and_ipc
async def test_a_large_call_can_be_cancelled_at_any_step_and_leaves_nothing(backend, address):
    data = bytes(range(256)) * (17 * MIB // 256)
    async with served(Probe(), address) as (server, client):
        await client.echo()
        for steps in (1, 2, 4, 8, 16, 32, 64, 128):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(record, [], client.echo(data))
                for _ in range(steps):
                    await anyio.lowlevel.checkpoint()
                tasks.cancel_scope.cancel()
        assert await client.echo(data) == data
        await settle(client)
        statistics = trpc.connection(client).statistics()
        assert (statistics.calls_in_flight, statistics.connections_made) == (0, 1)
        assert statistics.buffered_bytes < MIB
        assert server.statistics().buffered_bytes < MIB


async def test_closing_the_client_wakes_its_calls_and_streams_with_rpc_cancelled(backend, address):
    probe, outcomes = Probe(), []
    async with trpc.serve(probe, address) as server, anyio.create_task_group() as tasks:
        async with trpc.connect(server.address, max_in_flight=4) as client:
            for _ in range(2):
                tasks.start_soon(record, outcomes, client.hang())
                tasks.start_soon(record, outcomes, collect(client.stall()))
            await probe.journal.wait("began", 4)
            tasks.start_soon(record, outcomes, client.hang())
            await anyio.wait_all_tasks_blocked()
        await probe.journal.wait("ended", 4)
    await record(outcomes, client.echo())
    await record(outcomes, collect(client.count()))
    assert [type(outcome) for outcome in outcomes] == [trpc.RPCCancelled] * 7
    assert sorted(outcome.may_have_run for outcome in outcomes) == [False] * 3 + [True] * 4


async def test_a_cancellation_around_both_blocks_ends_them_and_their_handlers(backend, address):
    probe = Probe()
    with anyio.CancelScope() as scope:
        async with client_of(probe, address) as client:
            await client.hang().remote_async(need_response=False)
            async for _ in client.count_in_thread():
                scope.cancel()
    assert scope.cancelled_caught
    assert probe.journal.count("ended") == probe.journal.count("began") == 2


async def test_connect_takes_a_default_timeout_for_every_verb(backend):
    async with client_of(Probe(), timeout=0.01) as client:
        await trpc.connection(client).wait_ready()
        assert 50 < await client.time_left().remote_async(timeout=100) <= 100
        for waiting in (client.hang(), client.hang().remote_async(), collect(client.stall())):
            with pytest.raises(trpc.RPCTimeout, match=r"after 0\.0"):
                await waiting


@pytest.mark.parametrize("backend", ["asyncio"])
async def test_asyncio_timeout_cancels_a_call_and_sends_no_deadline(backend):
    async with client_of(probe := Probe()) as client:
        async with asyncio.timeout(100):
            assert await client.time_left() is None
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout, anyio.create_task_group() as tasks:
                tasks.start_soon(client.hang().remote_async)
                await probe.journal.wait("began")
                timeout.reschedule(0)
        await probe.journal.wait("ended")
