import asyncio
import concurrent.futures
import gc
import threading
import weakref

import anyio
import numpy as np
import pytest

import trpc

from ...conftest import run_on
from ..journal import PATIENCE, Journal
from ..probe import Probe, blocking_client_of, client_of, collect, offering
from ..processes import holdings


def test_every_verb_works(address):
    with blocking_client_of(probe := Probe(), address) as client:
        assert client.echo(1).remote() == 1
        assert client.echo_in_thread(2).remote_future().result() == 2
        assert list(client.count(2).remote_streaming()) == [0, 1]
        assert list(client.count_in_thread(2)) == [0, 1]
        assert asyncio.run(client.echo(3).remote_async()) == 3
        assert asyncio.run(collect(client.count(2).remote_streaming())) == [0, 1]
        assert client.note("a").remote(need_response=False) is None
        assert client.note("b").remote_future(need_response=False).result() is None
        probe.journal.block("b")
    assert probe.journal.entries[-2:] == ["a", "b"]


def test_32_threads_share_one_client_and_each_gets_its_own_answers(address):
    barrier = threading.Barrier(32)

    def work(thread):
        barrier.wait()
        for round in range(8):
            mine = [thread, round]
            assert client.echo(mine).remote() == mine
            assert client.echo_in_thread(mine).remote_future().result() == mine
        return list(client.count(thread).remote_streaming())

    with blocking_client_of(Probe(), address) as client:
        with concurrent.futures.ThreadPoolExecutor(32) as threads:
            assert list(threads.map(work, range(32))) == [list(range(n)) for n in range(32)]


def test_one_client_serves_many_loops_in_turn_and_at_once():
    async def use(name):
        assert await collect(client.count(3)) == [0, 1, 2]
        assert client.echo("blocking").remote() == "blocking"
        with anyio.fail_after(100):
            assert 50 < await client.time_left() <= 100
        return [await client.echo(name) for _ in range(20)]

    loops = ["asyncio", "trio", "uvloop", "asyncio", "trio"]
    with blocking_client_of(Probe()) as client:
        with concurrent.futures.ThreadPoolExecutor(5) as threads:
            for map_ in (map, threads.map):
                answers = map_(lambda loop: run_on(loop, use, loop), loops)
                assert list(answers) == [[loop] * 20 for loop in loops]


def test_a_stream_outlives_the_loop_that_opened_it():
    async def read():
        return await anext(stream)

    with blocking_client_of(Probe()) as client:
        stream = client.count(3).remote_streaming()
        assert [run_on("trio", read), run_on("asyncio", read), *stream] == [0, 1, 2]


async def test_cancelling_a_task_cancels_its_call_on_a_blocking_client(backend):
    with blocking_client_of(probe := Probe()) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.hang().remote_async)
            tasks.start_soon(collect, client.stall())
            await probe.journal.wait("began", 2)
            tasks.cancel_scope.cancel()
        await probe.journal.wait("ended", 2)


def test_calls_of_mixed_verbs_start_in_the_order_made():
    with blocking_client_of(probe := Probe()) as client:
        for number in range(0, 300, 3):
            client.note(number).remote_future()
            client.note(number + 1).remote(need_response=False)
            client.note(number + 2).remote()
    assert probe.journal.entries == list(range(300))


def test_a_call_that_was_sent_has_no_finalizer_to_swallow_ctrl_c():
    with blocking_client_of(Probe()) as client:
        call = client.echo(1)
        assert call.remote() == 1
        stream = client.count(1).remote_streaming()
        assert list(stream) == [0]
        for done in (call, stream):
            assert not hasattr(done, "__del__")
            assert not weakref.getweakrefs(done)


def test_a_future_holds_any_error():
    with blocking_client_of(Probe()) as client:
        futures = {
            trpc.RPCRemoteError: client.fail().remote_future(),
            trpc.RPCMethodNotFound: client.nothing().remote_future(),
            trpc.RPCStreamingError: client.count().remote_future(),
            trpc.RPCEncodeError: client.echo(object()).remote_future(),
            trpc.RPCTimeout: client.hang().remote_future(timeout=0.01),
        }
        assert all(isinstance(future.exception(), kind) for kind, future in futures.items())
    assert type(client.echo().remote_future().exception()) is trpc.RPCCancelled


def test_cancelling_a_future_cancels_its_handler(address):
    with blocking_client_of(probe := Probe(), address) as client:
        future = client.hang().remote_future()
        probe.journal.block("began")
        assert type(future) is concurrent.futures.Future
        assert future.cancel()
        probe.journal.block("ended")
        assert concurrent.futures.wait([future], PATIENCE).done == {future}


def test_a_futures_callback_may_make_blocking_calls_and_close_the_client():
    journal = Journal()

    def callback(future):
        answer = client.echo("inner").remote()
        client.close()
        journal.note(answer)

    with blocking_client_of(probe := Probe()) as client:
        client.hear("go").remote_future().add_done_callback(callback)
        probe.journal.note("go")
        journal.block("inner")


def test_a_futures_callback_that_exits_does_not_take_its_thread_along(caplog):
    def leave(future):
        raise SystemExit

    with blocking_client_of(probe := Probe()) as client:
        futures = [client.hear("go").remote_future() for _ in range(8)]
        for future in futures:
            future.add_done_callback(leave)
        probe.journal.note("go")
        assert not concurrent.futures.wait(futures, PATIENCE).not_done
        assert client.echo(1).remote_future().result(PATIENCE) == 1
    assert caplog.text.count("SystemExit") >= 8


@pytest.mark.parametrize("size", [8, 17 << 20])
def test_a_value_is_read_before_remote_future_returns(size):
    array = np.ones(size, np.uint8)
    with blocking_client_of(Probe()) as client:
        future = client.echo(array).remote_future()
        array[:] = 2
        assert future.result().max() == 1


def test_the_clients_timeout_is_the_default_of_every_verb():
    with blocking_client_of(Probe(), timeout=0.01) as client:
        assert 50 < client.time_left().remote(timeout=100) <= 100
        for wait in (
            lambda: client.hang().remote(),
            lambda: client.hang().remote_future().result(),
            lambda: list(client.stall().remote_streaming()),
            lambda: asyncio.run(client.hang().remote_async()),
        ):
            with pytest.raises(trpc.RPCTimeout, match="timed out"):
                wait()


@pytest.mark.parametrize("method", ["count", "count_in_thread"])
def test_breaking_out_of_a_blocking_stream_stops_its_generator(method):
    with blocking_client_of(probe := Probe()) as client:
        for _ in client[method]().remote_streaming():
            break
        probe.journal.block("ended")
    assert probe.journal.entries == ["began", "ended"]


def test_closing_wakes_the_threads_that_wait_with_rpc_cancelled(address):
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        with blocking_client_of(probe := Probe(), address) as client:
            futures = [
                client.hang().remote_future(),
                threads.submit(client.hang().remote),
                threads.submit(list, client.stall()),
            ]
            probe.journal.block("began", 3)
            client.close()
            assert futures[0].done()
            probe.journal.block("ended", 3)
    assert [type(future.exception()) for future in futures] == [trpc.RPCCancelled] * 3
    with pytest.raises(trpc.RPCCancelled, match="was closed"):
        client.echo().remote()


@pytest.mark.parametrize("verb", ["remote", "remote_future"])
def test_closing_delivers_one_way_calls_first(address, verb):
    with trpc.RPCServer(probe := Probe()) as server:
        server.bind(address)
        server.start()
        with trpc.RPCClient(server.address, close_timeout=30) as client:
            client.echo().remote()
            for _ in range(100):
                getattr(client.note_in_thread("sent"), verb)(need_response=False)
        probe.journal.block("sent", 100)


@pytest.mark.parametrize("scheme", ["unix", "ipc"])
def test_a_client_may_be_made_before_its_server(make_address, scheme):
    with trpc.RPCClient(address := make_address(scheme)) as client:
        early = client.echo("early").remote_future()
        with trpc.RPCServer(Probe()) as server:
            server.bind(address)
            server.start()
            assert early.result() == "early"


def test_a_closed_client_fails_the_calls_of_a_thread_that_has_its_old_threads_number():
    with blocking_client_of(Probe()) as client:
        client.echo().remote_future().result()
    for _ in range(5):  # the system hands out the numbers of ended threads again
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            barrier = threading.Barrier(4)

            def call(_, barrier=barrier):
                barrier.wait()
                with pytest.raises(trpc.RPCCancelled):
                    client.echo().remote()
                return type(client.echo().remote_future().exception(PATIENCE))

            assert list(threads.map(call, range(4))) == [trpc.RPCCancelled] * 4


@pytest.mark.parametrize(("first", "second"), [("trio", "asyncio"), ("asyncio", "trio")])
def test_a_closed_client_fails_the_calls_of_the_next_loop_in_its_thread(first, second):
    async def open_and_close():
        async with client_of(Probe()) as client:
            return client

    async def use(client):
        with pytest.raises(trpc.RPCCancelled, match="was closed"):
            await client.echo()
        with pytest.raises(trpc.RPCCancelled, match="was closed"):
            await anext(aiter(client.count()))
        with pytest.raises(trpc.RPCCancelled, match="was closed"):
            await trpc.connection(client).wait_ready()

    anyio.run(use, anyio.run(open_and_close, backend=first), backend=second)


@pytest.mark.parametrize(("calls", "size"), [(1, 0), (1, 5 << 20), (200, 0)])
def test_close_delivers_one_way_futures_that_were_not_yet_sent(calls, size):
    journal = Journal()

    async def note(ballast):
        journal.note("arrived")

    with blocking_client_of(offering(note), max_in_flight=2, close_timeout=PATIENCE) as client:
        ballast = bytes(size)
        futures = [client.note(ballast).remote_future(need_response=False) for _ in range(calls)]
        client.close()
        assert [future.exception() for future in futures] == [None] * calls
        journal.block("arrived", calls)


def test_close_raises_for_the_one_way_futures_that_it_cannot_send(make_address):
    with pytest.raises(trpc.RPCCancelled, match="1 one-way call was not taken up"):
        with trpc.RPCClient(make_address("unix"), connect_timeout=0.2) as client:
            future = client.note().remote_future(need_response=False)
    assert type(future.exception()) is trpc.RPCConnectionLost


def test_a_client_has_three_names_of_its_own_and_brackets_reach_past_them():
    own = ["close", "get_server_attr", "shutdown_server"]
    with blocking_client_of({name: lambda name=name: name for name in own}) as client:
        assert [name for name in dir(client) if not name.startswith("_")] == own
        assert [client[name]().remote() for name in own] == own


def test_get_server_attr_tells_only_harmless_settings(make_address):
    options = {"num_workers": 3, "hmac_key": b"a secret of some length"}
    address = make_address("unix")
    with blocking_client_of(Probe(), address, server=options, key=options["hmac_key"]) as client:
        assert client.get_server_attr("address") == address
        assert client.get_server_attr("num_workers") == 3
        for name in ("hmac_key", "key", "instance", "__class__"):
            with pytest.raises(trpc.RPCRemoteError, match="does not tell"):
                client.get_server_attr(name)


def test_a_closed_client_and_server_leave_no_thread_or_descriptor(address):
    before = holdings()
    with blocking_client_of(Probe(), address) as client:
        assert client.echo_in_thread(1).remote_future().result() == 1
        stream = client.count_in_thread().remote_streaming()
        assert next(stream) == 0
    after = holdings()
    stream.close()
    assert after["threads"] <= before["threads"]
    assert after["descriptors"].items() <= before["descriptors"].items()


def test_a_client_that_is_dropped_lives_until_its_last_call_and_no_longer(make_address):
    with trpc.RPCServer(probe := Probe()) as server:
        server.bind(make_address("unix"))
        server.start()
        before = set(threading.enumerate())
        stream = trpc.RPCClient(server.address).stall(2).remote_streaming()
        [thread] = set(threading.enumerate()) - before
        gc.collect()
        assert [next(stream), next(stream)] == [0, 1]
        del stream
        probe.journal.block("ended")
        thread.join(PATIENCE)
        assert not thread.is_alive()


def test_a_call_made_behind_the_unsent_rest_of_an_abandoned_one_gets_through(make_address):
    journal = Journal()

    async def block_the_loop():
        journal.note("blocked")
        journal.block("release")

    service, address = offering(block_the_loop), make_address("unix")
    with blocking_client_of(service, address, max_shared_memory=0) as client:
        client.echo().remote()
        with trpc.RPCClient(address) as other:
            other.block_the_loop().remote(need_response=False)
            journal.block("blocked")
            with pytest.raises(trpc.RPCTimeout):
                client.echo(bytes(8 << 20)).remote(timeout=0.1)
            client.echo().remote(need_response=False)
            journal.note("release")
        assert client.echo(1).remote(timeout=PATIENCE) == 1


def test_with_no_thread_to_be_had_an_upload_fails_alone_and_a_future_completes(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with blocking_client_of(Probe()) as client, monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(RuntimeError, match="new thread"):
            client.total(number for number in [1]).remote()
        assert client.echo(1).remote_future().result(PATIENCE) == 1
