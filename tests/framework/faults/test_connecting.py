"""The first connection is waited for, and each later one is sought while calls fail at once."""

import errno
import logging
from contextlib import suppress

import anyio
import pytest

import trpc

from .raw_peer import HELLO, RawPeer, listen
from .subject import Subject
from .watching import PATIENCE, Outcomes, error_of, ready
from .wiretap import Wiretap


@pytest.fixture
async def free_address(address):
    """With a real port, where nobody serves."""
    async with trpc.serve({}, address) as server:
        return server.address


async def test_calls_wait_for_a_server_that_comes_late_and_start_in_order(free_address):
    async with trpc.connect(free_address) as client, anyio.create_task_group() as tasks:
        calls = Outcomes(tasks)
        for number in range(5):
            calls.start(client.note(number))
            await anyio.wait_all_tasks_blocked()
        assert trpc.connection(client).state == "connecting"
        assert trpc.connection(client).statistics().calls_waiting == 5
        async with trpc.serve(Subject(), free_address):
            assert await client.journal() == [0, 1, 2, 3, 4]
    assert calls == [None] * 5


async def test_connect_timeout_fails_a_call_that_never_runs_later(free_address):
    async with trpc.connect(free_address, connect_timeout=0.05) as client:
        for waiting in (client.note("late"), trpc.connection(client).wait_ready()):
            error = await error_of(waiting, trpc.RPCConnectionLost)
            assert not error.may_have_run
            assert free_address in str(error)
            assert "connect_timeout=0.05" in str(error)
        async with trpc.serve(Subject(), free_address):
            with anyio.fail_after(PATIENCE):
                while trpc.connection(client).state != "ready":
                    with suppress(trpc.RPCConnectionLost):  # each wait is as short as that
                        await trpc.connection(client).wait_ready()
            assert await client.journal() == []


async def test_the_wait_is_logged_once_after_two_seconds_and_ends_after_thirty(
    make_address, caplog, autojump_clock
):
    address = make_address("unix")
    async with trpc.connect(address) as client, anyio.create_task_group() as tasks:
        began = anyio.current_time()

        async def fails():
            with pytest.raises(trpc.RPCConnectionLost, match="is it running") as caught:
                await client.echo(1)
            assert caught.value.cause.errno == errno.ENOENT

        tasks.start_soon(fails)
        await anyio.sleep(1.9)
        assert not caplog.records
        await anyio.sleep(0.2)
        assert len(caplog.records) == 1
    assert anyio.current_time() - began == pytest.approx(30, abs=0.1)
    assert caplog.record_tuples == [
        ("trpc", logging.WARNING, f"still waiting for a server at {address}")
    ]


def test_a_listener_that_never_welcomes_runs_into_connect_timeout(remote_address):
    listener, address = listen(remote_address)
    with listener, trpc.RPCClient(address, connect_timeout=0.05) as client:
        with RawPeer(address, listener.accept()[0]) as mute:
            assert mute.receive()[0] == HELLO
            with pytest.raises(trpc.RPCConnectionLost, match="connect_timeout") as caught:
                client.echo(1).remote(PATIENCE)
    assert not caught.value.may_have_run


async def test_after_a_goodbye_calls_fail_at_once_until_a_new_server_comes(address, backend):
    async with trpc.serve(Subject(), address) as old, trpc.connect(old.address) as client:
        await client.note("for the old one")
        await old.shutdown()
        errors = [await error_of(client.note("lost"), trpc.RPCCancelled) for _ in range(2)]
        assert str(errors[0]) == str(errors[1])
        assert not errors[1].may_have_run
        assert trpc.connection(client).state == "lost"
        async with trpc.serve(Subject(), old.address):
            await ready(client)
            assert await client.journal() == []


@pytest.mark.parametrize("scheme", ["unix", "ipc", "tcp"])
async def test_a_cut_connection_is_made_again_and_no_call_is_sent_twice(
    scheme, make_address, backend
):
    async with trpc.serve(subject := Subject(), make_address(scheme)) as server:
        with Wiretap(make_address(scheme), server.address) as link:
            async with trpc.connect(link.address) as client:
                async with anyio.create_task_group() as tasks:
                    calls = Outcomes(tasks)
                    calls.start(client.wait_for("never"))
                    await subject.saw("waiting")
                    link.cut()
                assert (type(calls[0]), calls[0].may_have_run) == (trpc.RPCConnectionLost, True)
                await ready(client)
                await client.saw("cancelled")
                assert await client.journal() == ["waiting", "cancelled"]


_SHORT_OF_DESCRIPTORS = """
    import asyncio, os, resource, sys, trpc, trpc._transport.zmq_listener

    async def use(role, timeout=0.05):
        if role == "server":
            async with trpc.serve({}, "tcp://127.0.0.1:0"):
                return
        async with trpc.connect(sys.argv[1], connect_timeout=timeout) as client:
            await client.echo(1)

    async def main():
        await use("client", 30)  # so that all is imported
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        files = []
        try:
            while True:
                files.append(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            pass
        for spare in range(1, 20):
            os.close(files.pop())
            for role in ("client", "server"):
                try:
                    await use(role)
                except OSError as error:
                    assert spare > 8 or "Too many open files" in str(error), error
        print("survived")

    asyncio.run(main())
"""


def test_a_tcp_end_that_is_short_of_descriptors_raises_os_error_and_does_not_abort(processes):
    server = processes.server(Subject, "tcp://127.0.0.1:0")
    program = processes.script(_SHORT_OF_DESCRIPTORS, server.address)
    assert program.communicate(timeout=PATIENCE)[0] == "survived\n"
