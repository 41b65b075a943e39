"""A process dies, and those who depended on it hear of that without a heartbeat's help."""

import logging
import os
import signal
import socket

import anyio
import pytest

import trpc

from ..processes import holdings
from .raw_peer import RawPeer, call, read_until_hung_up
from .subject import Subject
from .watching import (
    NO_HEARTBEAT,
    OTHER_BACKEND,
    PATIENCE,
    Outcomes,
    error_of,
    freeze,
    on_each_transport,
    read_to_the_end,
    ready,
)


@on_each_transport
async def test_a_server_killed_while_calls_wait_fails_them_and_the_next(
    remote_address, backend, processes, caplog
):
    server = processes.server(Subject, remote_address, OTHER_BACKEND[backend], **NO_HEARTBEAT)
    options = {"close_timeout": 3600, "max_in_flight": 5, **NO_HEARTBEAT}
    async with trpc.connect(server.address, **options) as client:
        async with anyio.create_task_group() as tasks, client.count() as stream:
            calls = Outcomes(tasks)
            for _ in range(3):
                calls.start(client.wait_for("never"))
            await client.saw("waiting", 3)
            await client.wait_for("never").remote_async(need_response=False)
            calls.start(client.echo("has no slot"))
            await anyio.wait_all_tasks_blocked()
            server.kill()
            lost = await error_of(read_to_the_end(stream), trpc.RPCConnectionLost)
        assert lost.may_have_run
        assert server.address in str(lost)
        assert isinstance(lost.cause, OSError)
        assert {type(error) for error in calls} == {trpc.RPCConnectionLost}
        assert sorted(error.may_have_run for error in calls) == [False, True, True, True]
        following = await error_of(client.echo(1), trpc.RPCConnectionLost)
        assert (str(following), following.may_have_run) == (str(lost), False)
        assert trpc.connection(client).state == "lost"
    # With that close_timeout, a close that waited for the dead server would not have come here.
    [warning] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert warning.getMessage().startswith("the one-way call of 'wait_for' may be lost")


def test_a_server_killed_while_idle_fails_the_next_call(remote_address, processes):
    server = processes.server(Subject, remote_address, **NO_HEARTBEAT)
    before = holdings()["descriptors"]
    with trpc.RPCClient(server.address, close_timeout=3600, **NO_HEARTBEAT) as client:
        assert client.echo(1).remote() == 1
        server.kill()
        server.wait()
        for _ in range(2):
            with pytest.raises(trpc.RPCConnectionLost) as caught:
                client.echo(1).remote(PATIENCE)
        assert not caught.value.may_have_run
    assert holdings()["descriptors"].items() <= before.items()


@pytest.mark.parametrize(
    ("remote_address", "in_c"),
    [("unix", False), ("ipc", False), ("tcp", False), ("unix", True)],
    indirect=["remote_address"],
)
async def test_a_killed_server_that_has_forked_tells_its_callers(remote_address, in_c, processes):
    server = processes.server(Subject, remote_address, **NO_HEARTBEAT)
    async with trpc.connect(server.address, **NO_HEARTBEAT) as client:
        await client.fork(in_c)
        async with client.count() as stream:
            await anext(stream)
            server.kill()
            await error_of(read_to_the_end(stream), trpc.RPCConnectionLost)
        if not in_c:  # nor does the child keep the address taken
            os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
            async with trpc.serve(Subject(), server.address):
                await ready(client)
                assert await client.pid() == os.getpid()


@pytest.mark.parametrize("remote_address", ["ipc", "tcp"], indirect=True)
async def test_what_a_lost_client_left_unread_is_not_taken_for_a_new_client(
    remote_address, backend, caplog
):
    async with trpc.serve(subject := Subject(), remote_address, **NO_HEARTBEAT) as server:
        with RawPeer(server.address) as peer:
            await anyio.to_thread.run_sync(peer.greet)
            peer.send(call(0, "watch_peer"))
            await anyio.to_thread.run_sync(peer.receive)
            # The server's loop stands still meanwhile, so its first answers find the peer gone.
            for id in range(1, 200):
                peer.send(call(id, "echo", id))
            peer.socket.shutdown(socket.SHUT_WR)
            read_until_hung_up(peer.socket)  # by libzmq's own thread
        with anyio.fail_after(PATIENCE):
            await subject.saw("peer closed")
            async with trpc.connect(server.address) as client:
                for _ in range(200):  # the server reads its peers in turn
                    assert await client.connections() == 1
    assert not caplog.records


_STREAMING_CLIENT = """
    import sys, trpc
    from tests.framework.faults.subject import fork_idle_child

    client = trpc.RPCClient(sys.argv[1], sys.argv[2] or None, heartbeat_timeout=3600)
    client.watch_peer().remote()
    waiting = client.wait_for("never").remote_future()
    stream = client.count().remote_streaming()
    next(stream)
    fork_idle_child()
    client.note("reading").remote()
    for item in stream:
        pass
"""


@pytest.mark.parametrize(
    ("remote_address", "backend", "key"),
    [("unix", "trio", ""), ("ipc", "asyncio", ""), ("tcp", "trio", ""), ("tcp", "asyncio", "k")],
    indirect=["remote_address"],
)
async def test_a_client_killed_in_mid_stream_has_its_handlers_cancelled(
    remote_address, backend, key, processes
):
    subject = Subject()
    async with trpc.serve(subject, remote_address, key=key or None, **NO_HEARTBEAT) as server:
        async with trpc.connect(server.address, key=key or None) as bystander:
            doomed = processes.script(_STREAMING_CLIENT, server.address, key)
            with anyio.fail_after(PATIENCE):
                await bystander.saw("reading")
                doomed.kill()
                for event in ("stream closed", "cancelled", "peer closed"):
                    await bystander.saw(event)
            assert await bystander.connections() == 1
    assert (await subject.journal()).count("stream closed") == 1


@on_each_transport
async def test_a_restarted_server_gets_no_old_call_and_the_client_recovers(
    remote_address, backend, processes
):
    old = processes.server(Subject, remote_address, OTHER_BACKEND[backend])
    async with trpc.connect(old.address) as client:
        assert await client.pid() == old.pid
        freeze(old)
        async with anyio.create_task_group() as tasks:
            calls = Outcomes(tasks)
            # More than the kernel takes, so that some are still queued in this process.
            for _ in range(40):
                await client.note("old", bytes(500_000)).remote_async(need_response=False)
            calls.start(client.note("old"))
            calls.start(client.note("old", bytes(8 << 20)))
            await anyio.wait_all_tasks_blocked()
            old.kill()
            old.wait()
        assert [type(error) for error in calls] == [trpc.RPCConnectionLost] * 2
        await error_of(client.note("between"), trpc.RPCConnectionLost)
        async with trpc.serve(Subject(), old.address):
            await ready(client)
            assert [await client.echo(n) for n in range(50)] == list(range(50))
            assert await client.journal() == []
            statistics = trpc.connection(client).statistics()
            assert (statistics.connections_made, statistics.dropped_replies) == (2, 0)
            assert statistics.calls_in_flight == 0


async def test_items_that_a_server_sent_before_it_was_killed_arrive_first(
    remote_address, processes
):
    server = processes.server(Subject, remote_address, max_stream_items=10)
    async with trpc.connect(server.address) as client, client.count() as stream:
        await client.echo("once this is back, the whole window has been sent")
        await client.echo("and this, even if the stream gave way")
        await error_of(client.die("SIGKILL"), trpc.RPCConnectionLost)
        numbers = []
        with pytest.raises(trpc.RPCConnectionLost):
            async for number, _ in stream:
                numbers.append(number)
        assert numbers == list(range(len(numbers)))
        assert numbers


@pytest.mark.parametrize("remote_address", ["ipc", "tcp"], indirect=True)
async def test_a_stopped_server_is_given_up_and_found_again(remote_address, processes):
    server = processes.server(Subject, remote_address)
    async with trpc.connect(server.address, heartbeat_timeout=0.8) as client:
        await client.watch_peer()
        freeze(server)
        lost = await error_of(client.note("once"), trpc.RPCConnectionLost)
        assert lost.may_have_run
        server.send_signal(signal.SIGCONT)
        await ready(client)
        with anyio.fail_after(PATIENCE):
            await client.saw("peer closed")
        assert (await client.journal()).count("once") <= 1
