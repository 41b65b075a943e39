"""`server.fail`, `shutdown(grace=)`, and closes that no peer can hold up."""

import threading

import anyio
import pytest

import trpc

from .raw_peer import HELLO, WELCOME, RawPeer, listen
from .subject import Subject
from .watching import PATIENCE, Outcomes, error_of, read_to_the_end, ready


async def test_fail_gives_its_cause_to_every_waiting_call_and_stream_and_to_later_ones(
    address, backend
):
    async with trpc.serve(subject := Subject(), address) as server:
        async with trpc.connect(server.address) as one, trpc.connect(server.address) as two:
            async with anyio.create_task_group() as tasks:
                calls = Outcomes(tasks)
                calls.start(one.wait_for("never"))
                calls.start(two.wait_for("never"))
                await subject.saw("waiting", 2)
                stream = two.count().remote_streaming()
                await anext(stream)
                calls.start(read_to_the_end(stream))
                calls.start(one.fail("the engine is dead"))
            await server.wait_closed()
            later = await error_of(two.echo(1))
            assert [error.may_have_run for error in (*calls, later)] == [True] * 4 + [False]
            for error in (*calls, later):
                assert type(error) is trpc.RPCConnectionLost
                assert repr(error.cause) == "MemoryError('the engine is dead')"
                assert "the engine is dead" in str(error)
            assert sorted(await subject.journal())[:3] == ["cancelled"] * 2 + ["stream closed"]
            async with trpc.serve(Subject(), server.address):
                await ready(two)
                assert await two.echo(1) == 1


async def test_fail_from_a_thread_tells_callers_while_a_handler_is_still_stuck(address):
    release = threading.Event()

    def stuck():
        trpc.current_call().server.fail(OSError("lost the device"))
        release.wait()

    async with trpc.serve({"stuck": stuck}, address, thread_timeout=3600) as server:
        try:
            for _ in ("the caller", "a newcomer"):
                async with trpc.connect(server.address) as client:
                    error = await error_of(client.stuck(), trpc.RPCConnectionLost)
                    assert isinstance(error.cause, OSError)
            assert not error.may_have_run
        finally:
            release.set()


async def test_a_grace_lets_running_calls_finish_and_ends_with_the_last(address, backend):
    async with trpc.serve(subject := Subject(), address) as server:
        async with trpc.connect(server.address) as client, anyio.create_task_group() as tasks:
            calls = Outcomes(tasks)
            calls.start(client.wait_for("go"))
            await subject.saw("waiting")
            server.shutdown_nowait(grace=3600)
            assert not (await error_of(client.note("new"), trpc.RPCCancelled)).may_have_run
            await subject.note("go")
            with anyio.fail_after(PATIENCE):
                await server.wait_closed()
    assert calls == ["go"]
    assert await subject.journal() == ["waiting", "go"]


async def test_a_stream_can_end_itself_when_the_grace_begins(address, backend):
    async def news():
        yield "first"
        await trpc.current_call().server.wait_stopping()
        yield "last"

    async with trpc.serve({"news": news}, address) as server:
        async with trpc.connect(server.address) as client, client.news() as stream:
            assert await anext(stream) == "first"
            with anyio.CancelScope() as waiting:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(server.wait_stopping)
                    await anyio.wait_all_tasks_blocked()
                    waiting.cancel()
            assert waiting.cancelled_caught
            with anyio.fail_after(PATIENCE):
                await server.shutdown(grace=3600)
                assert [item async for item in stream] == ["last"]
                await server.wait_stopping()


async def test_what_outlasts_the_grace_is_cancelled(make_address, backend):
    async with trpc.serve(subject := Subject(), make_address("unix")) as server:
        async with trpc.connect(server.address) as client, anyio.create_task_group() as tasks:
            calls = Outcomes(tasks)
            calls.start(client.wait_for("never"))
            await subject.saw("waiting")
            began = anyio.current_time()
            await server.shutdown(grace=0.05)
            assert anyio.current_time() - began >= 0.05
    assert (type(calls[0]), calls[0].may_have_run) == (trpc.RPCCancelled, True)
    assert await subject.journal() == ["waiting", "cancelled"]


def test_a_client_that_ignores_the_goodbye_cannot_hold_up_the_servers_close(remote_address, caplog):
    with trpc.RPCServer(Subject(), close_timeout=0.05, heartbeat_timeout=3600) as server:
        server.bind(remote_address)
        server.start()
        with RawPeer(server.address) as deaf:
            deaf.greet()
            server.shutdown()
            assert "shut down" in deaf.last_words()
    assert "is dropped" in caplog.text


def test_a_server_that_reads_nothing_cannot_hold_up_the_clients_close(remote_address, monkeypatch):
    monkeypatch.setattr("trpc._client.destination._DELIVERY_PATIENCE", 0.05)
    listener, address = listen(remote_address)
    with listener, trpc.RPCClient(address, close_timeout=0.05, heartbeat_timeout=3600) as client:
        with RawPeer(address, listener.accept()[0]) as deaf:
            assert deaf.receive()[0] == HELLO
            deaf.send([WELCOME, "trpc", 2, {}, {}, 1, 1])
            for _ in range(30):
                client.note(bytes(500_000)).remote(need_response=False)
            with pytest.raises(trpc.RPCCancelled, match="30 one-way calls were not taken up"):
                client.close()


@pytest.mark.parametrize("grace", [-1, float("nan"), "5", None])
async def test_a_senseless_grace_is_refused_and_the_server_goes_on(grace, make_address):
    async with trpc.serve(Subject(), make_address("unix")) as server:
        with pytest.raises(ValueError, match="grace"):
            await server.shutdown(grace)
        async with trpc.connect(server.address) as client:
            assert await client.echo(1) == 1


async def test_a_draining_servers_clients_say_lost_while_their_calls_finish(address, backend):
    async with trpc.serve(subject := Subject(), address) as server:
        async with trpc.connect(server.address) as client, anyio.create_task_group() as tasks:
            calls = Outcomes(tasks)
            calls.start(client.wait_for("go"))
            await subject.saw("waiting")
            async with client.count() as stream:
                await anext(stream)
                server.shutdown_nowait(grace=3600)
                with anyio.fail_after(PATIENCE):
                    while trpc.connection(client).state == "ready":  # with no call to tell it
                        await anext(stream)
                assert trpc.connection(client).state == "lost"
                assert not (await error_of(client.echo(1), trpc.RPCCancelled)).may_have_run
                await anext(stream)
            await subject.note("go")
    assert calls == ["go"]


def test_a_server_that_stops_before_a_new_clients_first_call_cancels_that_call(address):
    for _ in range(20):
        with trpc.RPCServer(Subject()) as server:
            server.bind(address)
            server.start()
            with trpc.RPCClient(server.address, connect_timeout=3600) as client:
                server.shutdown()
                with pytest.raises(trpc.RPCCancelled) as caught:
                    client.echo(1).remote(PATIENCE)
                assert not caught.value.may_have_run
