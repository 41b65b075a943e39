import asyncio
import os
import threading

import anyio
import pytest
import trio

import trpc

from .journal import Journal
from .probe import Probe, client_of, collect, offering, record, served, settle, upload
from .processes import holdings

MIB = 1 << 20


def all_tasks():
    if not trio.lowlevel.in_trio_task():
        return asyncio.all_tasks()
    tasks = [trio.lowlevel.current_root_task()]
    for task in tasks:
        tasks.extend(child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return set(tasks)


async def test_a_shutdown_with_1000_calls_and_streams_in_flight_leaves_nothing(backend, address):
    probe, sources, outcomes = Probe(), Journal(), []

    async def read_after_the_shutdown(call):
        async with call as stream:
            await probe.journal.wait("closed")
            await collect(stream)

    before, tasks_before = holdings(), all_tasks()
    async with served(probe, address, max_stream_items=4) as (server, client):
        async with anyio.create_task_group() as tasks:
            for times, make in [
                (450, lambda: client.hang()),
                (300, lambda: collect(client.stall())),
                (130, lambda: read_after_the_shutdown(client.count())),
                (20, lambda: read_after_the_shutdown(client.count_in_thread())),
                (100, lambda: client.total(upload([1], sources, then_hang=True))),
            ]:
                for _ in range(times):
                    tasks.start_soon(record, outcomes, make())
            await probe.journal.wait("began", 1000)
            await sources.wait("began", 100)
            await server.shutdown()
            assert probe.journal.count("ended") == 1000
            probe.journal.note("closed")
    after = holdings()
    assert [type(outcome) for outcome in outcomes] == [trpc.RPCCancelled] * 1000
    assert sources.count("ended") == 100
    assert all_tasks() == tasks_before
    assert after["threads"] <= before["threads"]
    assert after["descriptors"].items() <= before["descriptors"].items()


async def test_a_shutdown_with_one_call_running_and_ten_queued_cancels_all_eleven(backend, address):
    probe, outcomes = Probe(), []
    async with served(probe, address, server={"num_workers": 1}) as (server, client):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(record, outcomes, client.hold_thread())
            await probe.journal.wait("began")
            for _ in range(10):
                tasks.start_soon(record, outcomes, client.note_in_thread("started"))
            await anyio.wait_all_tasks_blocked()
            await client.echo()
            assert server.statistics().calls_queued == 10
            server.shutdown_nowait()
            probe.journal.note("release")
    assert [type(outcome) for outcome in outcomes] == [trpc.RPCCancelled] * 11
    assert sorted(outcome.may_have_run for outcome in outcomes) == [False] * 10 + [True]
    assert probe.journal.entries == ["began", "release", ("cancelled", True), "ended"]


async def test_leaving_serve_waits_for_finally_blocks_and_releases_the_address(backend, address):
    journal, outcomes = Journal(), []

    async def slow_to_clean_up():
        try:
            journal.note("began")
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                for _ in range(50):
                    await anyio.lowlevel.checkpoint()
                journal.note("cleaned")

    async def call(address):
        async with trpc.connect(address) as client:
            await record(outcomes, client.slow_to_clean_up())
            await record(outcomes, client.echo())

    async with anyio.create_task_group() as tasks:
        async with trpc.serve(offering(slow_to_clean_up), address) as server:
            tasks.start_soon(call, server.address)
            await journal.wait("began")
        assert journal.entries == ["began", "cleaned"]
        assert not os.path.exists(server.address.partition("://")[2])
    assert [type(outcome) for outcome in outcomes] == [trpc.RPCCancelled] * 2
    async with client_of(Probe(), server.address) as client:
        assert await client.echo(1) == 1


async def test_replies_and_items_that_were_already_made_are_delivered(backend, address):
    journal, outcomes = Journal(), []

    async def large():
        journal.note("made")
        return bytes(8 * MIB)

    options = {"close_timeout": 30}
    async with served(offering(large), address, server=options) as (server, client):
        async with client.count(5) as finished, client.stall(3) as unfinished:
            await client.hear("ended")
            await settle(client)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(record, outcomes, client.large())
                await journal.wait("made")
                await server.shutdown()
            assert await collect(finished) == [0, 1, 2, 3, 4]
            assert [await anext(unfinished) for _ in range(3)] == [0, 1, 2]
            with pytest.raises(trpc.RPCCancelled, match="shut down"):
                await anext(unfinished)
    assert outcomes == [bytes(8 * MIB)]


async def test_a_grace_lets_running_calls_finish_and_refuses_new_ones(backend):
    probe, outcomes = Probe(), []
    async with served(probe) as (server, client), anyio.create_task_group() as tasks:
        tasks.start_soon(record, outcomes, client.hold_thread())
        tasks.start_soon(record, outcomes, client.hear("release"))
        await anyio.wait_all_tasks_blocked()
        await client.hear("began")
        tasks.start_soon(server.shutdown, 1000)
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(trpc.RPCCancelled) as refused:
            await client.echo()
        probe.journal.note("release")
    assert sorted(outcomes) == [False, 1]
    assert not refused.value.may_have_run


async def test_calls_that_outlast_the_grace_are_cancelled(backend):
    async with served(probe := Probe()) as (server, client), client.stall() as stream:
        await anext(stream)
        await server.shutdown(grace=0.01)
        assert probe.journal.entries == ["began", "ended"]
        with pytest.raises(trpc.RPCCancelled):
            await anext(stream)
        await server.shutdown()
        await server.wait_closed()


@pytest.mark.parametrize("method", ["stop", "stop_in_thread"])
async def test_a_method_that_stops_its_own_server_gets_its_answer_out(backend, address, method):
    async def stop():
        await trpc.current_call().server.shutdown()
        for _ in range(20):
            await anyio.lowlevel.checkpoint()
        return "stopped", trpc.current_call().cancelled

    def stop_in_thread():
        trpc.current_call().server.shutdown_nowait()
        return "stopped", trpc.current_call().cancelled

    async with served(offering(stop, stop_in_thread), address) as (server, client):
        async with client.stall(0) as other:
            assert await client[method]() == ("stopped", False)
            await server.wait_closed()
            with pytest.raises(trpc.RPCCancelled):
                await anext(other)


async def test_a_running_thread_is_given_time_to_answer(backend):
    journal, outcomes = Journal(), []

    def work():
        journal.note("began")
        journal.block("release")
        return "answer"

    async with served(offering(work), server={"thread_timeout": 60}) as (server, client):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(record, outcomes, client.work())
            await journal.wait("began")
            server.shutdown_nowait()
            await anyio.wait_all_tasks_blocked()
            journal.note("release")
    assert outcomes == ["answer"]


async def test_a_thread_that_does_not_answer_in_time_is_named_and_left_behind(backend, caplog):
    probe, outcomes = Probe(), []
    before = set(threading.enumerate())
    async with served(probe, server={"thread_timeout": 0.01}) as (server, client):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(record, outcomes, client.hold_thread())
            await probe.journal.wait("began")
            await server.shutdown()
    [left] = set(threading.enumerate()) - before
    probe.journal.note("release")
    left.join()
    assert left.daemon
    assert type(outcomes[0]) is trpc.RPCCancelled
    assert "'hold_thread' still runs" in caplog.text


async def test_a_client_that_does_not_read_cannot_hold_up_the_servers_close(
    backend, address, caplog
):
    """The client's loop is this one, and it is blocked while the server shuts down."""
    with trpc.RPCServer(Probe(), close_timeout=0.01) as server:
        server.bind(address)
        server.start()
        async with trpc.connect(server.address) as client, client.count() as stream:
            await anext(stream)
            server.shutdown()
            assert "did not answer the goodbye" in caplog.text
            with pytest.raises((trpc.RPCCancelled, trpc.RPCConnectionLost)):
                await collect(stream)


async def test_a_server_that_does_not_read_cannot_hold_up_the_clients_close(
    backend, address, monkeypatch
):
    monkeypatch.setattr("trpc._client.destination._DELIVERY_PATIENCE", 0.05)
    journal = Journal()

    async def block_the_loop():
        journal.note("blocked")
        journal.block("release")

    with trpc.RPCServer(offering(block_the_loop)) as server:
        server.bind(address)
        server.start()
        with pytest.raises(trpc.RPCCancelled, match="one-way calls were not taken up"):
            async with trpc.connect(server.address, close_timeout=0.01) as client:
                await client.block_the_loop().remote_async(need_response=False)
                await journal.wait("blocked")
                await client.block_the_loop().remote_async(need_response=False)
        journal.note("release")


async def test_a_remote_shutdown_works_only_where_it_is_allowed(backend):
    async with client_of(Probe()) as client:
        with pytest.raises(trpc.RPCRemoteError, match="allow_remote_shutdown=True"):
            await trpc.connection(client).shutdown_server()
        await settle(client)
    async with served(Probe(), server={"allow_remote_shutdown": True}) as (server, client):
        await trpc.connection(client).shutdown_server()
        await server.wait_closed()


def test_the_library_installs_no_signal_handler_and_a_stuck_thread_does_not_hold_up_the_exit(
    processes, make_address
):
    source = """
        import signal, sys, threading, trpc

        def stuck():
            began.set()
            threading.Event().wait()

        def handlers():
            return [signal.getsignal(number) for number in signal.valid_signals()]

        began, before = threading.Event(), handlers()
        with trpc.RPCServer({"stuck": stuck}, timeout=0.01) as server:
            server.bind(sys.argv[1])
            server.start()
            with trpc.RPCClient(server.address) as client:
                future = client.stuck().remote_future()
                began.wait()
                print(handlers() == before)
                server.shutdown()
                print(type(future.exception()).__name__)
    """
    process = processes.script(source, make_address("ipc"))
    assert process.stdout.read().split() == ["True", "RPCCancelled"]
    assert process.wait() == 0
