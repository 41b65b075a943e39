import asyncio
import contextvars
import inspect
import logging
import threading

import anyio
import numpy as np
import pytest

import trpc

from .journal import Journal
from .marks import each_way_of_sending, on_unix_and_ipc
from .probe import Probe, client_of, collect, offering, record, served, settle

MIB = 1 << 20


async def test_tasks_threads_and_both_kinds_of_generator_answer(backend, address):
    async with client_of(Probe(), address) as client:
        assert await client.echo({"a": (1, 2)}) == {"a": (1, 2)}
        assert await client.echo_in_thread(value=b"x") == b"x"
        assert await client.echo(3).remote_async(timeout=30) == 3
        assert await collect(client.count(3)) == [0, 1, 2]
        assert await collect(client.count_in_thread(3).remote_streaming()) == [0, 1, 2]


async def test_a_remote_parameter_may_have_any_name(backend):
    async def names(**given):
        return given

    given = dict.fromkeys(["self", "timeout", "name", "method", "caller", "metadata", "block"], 1)
    async with client_of(offering(names)) as client:
        assert await client.names(**given) == given
        assert await client["names"](**given).remote_async(timeout=30) == given


async def test_a_call_that_is_dropped_unsent_warns_and_sends_nothing(backend):
    async with client_of(probe := Probe()) as client:
        with pytest.warns(RuntimeWarning, match="'note' was never sent"):
            client.note("dropped")
        with pytest.warns(RuntimeWarning, match="'count' was never sent"):
            client.count(3).remote_streaming()
        with pytest.warns(RuntimeWarning, match="never awaited"):
            client.note("dropped").remote_async()
        await settle(client)
    assert probe.journal.entries == []


@pytest.mark.parametrize("backend", ["asyncio"])
async def test_remote_async_gives_a_real_coroutine(backend):
    async with client_of(Probe()) as client:
        coroutine = client.echo(1).remote_async()
        assert inspect.iscoroutine(coroutine)
        assert await asyncio.create_task(coroutine) == 1
        assert await asyncio.gather(client.echo(2), client.echo(3)) == [2, 3]


@pytest.mark.parametrize("scheme", ["unix", "ipc", "inproc"])
async def test_entering_connect_never_waits_for_the_server_and_calls_do(
    backend, make_address, scheme
):
    address, outcomes = make_address(scheme), []
    async with trpc.connect(address) as client, anyio.create_task_group() as early:
        early.start_soon(record, outcomes, client.echo("early"))
        await anyio.wait_all_tasks_blocked()
        assert trpc.connection(client).state == "connecting"
        assert trpc.connection(client).statistics().calls_waiting == 1
        async with trpc.serve(Probe(), address):
            assert await client.echo("late") == "late"
            assert trpc.connection(client).state == "ready"
    assert outcomes == ["early"]
    assert trpc.connection(client).state == "closed"


async def test_every_public_name_of_a_client_is_a_remote_method(backend):
    names = ["close", "state", "aclose", "address", "remote", "not an identifier"]
    async with client_of({name: lambda name=name: name for name in names}) as client:
        assert [name for name in dir(type(client)) if not name.startswith("_")] == []
        assert [await getattr(client, name)() for name in names] == names
        assert [await client[name]() for name in names] == names


async def test_the_connection_describes_the_methods_and_the_running_calls(backend):
    async with client_of(probe := Probe()) as client, client.stall():
        await probe.journal.wait("began")
        connection = trpc.connection(client)
        await connection.wait_ready()
        description = await connection.describe()
        assert connection.statistics().calls_in_flight == 1
    methods = {method["name"]: method for method in description["methods"]}
    assert methods.keys() == trpc.endpoints(probe).keys()
    assert (methods["count"]["signature"], methods["count"]["stream"]) == ("(stop=None)", True)
    assert [(call["method"], call["state"]) for call in description["calls"]] == [
        ("stall", "running")
    ]


@pytest.mark.parametrize("method", ["note", "note_in_thread"])
@on_unix_and_ipc
async def test_calls_start_in_the_order_sent(backend, address, method):
    async with client_of(probe := Probe(), address, server={"num_workers": 1}) as client:
        for number in range(200):
            await client[method](number).remote_async(need_response=False)
        await client[method](200)
    assert probe.journal.entries == list(range(201))


async def test_a_thread_does_not_start_before_a_task_that_was_sent_first(backend):
    async with client_of(probe := Probe()) as client:
        for number in range(100):
            await client.note(("task", number)).remote_async(need_response=False)
            await client.note_in_thread(("thread", number)).remote_async(need_response=False)
        for number in range(100):
            await probe.journal.wait(("thread", number))
    place = probe.journal.entries.index
    assert all(place(("task", number)) < place(("thread", number)) for number in range(100))


@pytest.mark.parametrize("address", ["ipc"], indirect=True)
async def test_a_small_call_overtakes_one_of_over_a_mebibyte(backend, address):
    sizes = []

    async def measure(data):
        sizes.append(len(data))

    async with client_of(offering(measure), address) as client:
        await client.echo()
        async with anyio.create_task_group() as tasks:
            sending = anyio.Event()

            async def send_large():
                sending.set()
                await client.measure(bytes(24 * MIB))

            tasks.start_soon(send_large)
            await sending.wait()
            await client.measure(b"small")
    assert sizes == [5, 24 * MIB]


async def test_plain_handlers_share_num_workers_threads_and_streams_take_none(backend):
    probe, outcomes = Probe(), []
    async with served(probe, server={"num_workers": 2}) as (server, client):
        async with client.count_in_thread(), client.count_in_thread(), client.count_in_thread():
            async with anyio.create_task_group() as tasks:
                for _ in range(5):
                    tasks.start_soon(record, outcomes, client.hold_thread())
                await client.hear("began", 5)
                await client.echo()
                statistics = server.statistics()
                probe.journal.note("release")
    assert (statistics.calls_running, statistics.calls_queued) == (5, 3)
    assert outcomes == [False] * 5


async def test_a_reply_that_arrives_just_as_the_client_sends_is_read_at_once(backend, address):
    """The client's loop is held until the reply is there, and then sends what has no answer."""
    journal = Journal()

    async def answer():
        journal.note("asked")
        journal.block("held", journal.count("asked"))

    async def never():
        await anyio.sleep_forever()

    with trpc.RPCServer(offering(answer, never)) as server:
        server.bind(address)
        server.start()
        with trpc.RPCClient(server.address) as witness:
            async with trpc.connect(server.address) as client:
                await client.echo()

                async def send_over_the_reply(round):
                    await journal.wait("asked", round)
                    journal.note("held")
                    witness.echo().remote()
                    await client.never().remote_async(need_response=False)

                for round in range(1, 21):
                    with anyio.fail_after(5):  # less than a heartbeat's timeout
                        async with anyio.create_task_group() as tasks:
                            tasks.start_soon(send_over_the_reply, round)
                            assert await client.answer().remote_async() is None
    assert journal.count("held") == 20


async def test_a_one_way_call_returns_at_once_and_outlives_its_caller_and_client(backend, address):
    journal = Journal()

    async def work():
        await journal.wait("release")
        journal.note(("time left", trpc.current_call().time_left))

    async with trpc.serve(offering(work), address) as server:
        async with trpc.connect(server.address) as client:
            with anyio.move_on_after(30) as scope:
                assert await client.work().remote_async(need_response=False) is None
                scope.cancel()
        journal.note("release")
        await journal.wait(("time left", None))


@pytest.mark.parametrize("size", [1, 3 * MIB])
async def test_a_clean_close_delivers_one_way_calls_first(backend, address, size):
    journal = Journal()

    def take(data):
        journal.note(len(data))

    calls = 200 if size == 1 else 3
    async with trpc.serve(offering(take), address) as server:
        async with trpc.connect(server.address, close_timeout=30) as client:
            for _ in range(calls):
                await client.take(bytes(size)).remote_async(need_response=False)
        await journal.wait(size, calls)


@pytest.mark.parametrize(("method", "text"), [("fail", "on purpose"), ("nothing", "not found")])
async def test_the_server_logs_the_error_of_a_one_way_call(backend, caplog, method, text):
    async with client_of(Probe()) as client:
        await client[method]().remote_async(need_response=False)
        await settle(client)
        assert trpc.connection(client).statistics().calls_in_flight == 0
    [logged] = caplog.records
    assert logged.levelno == logging.ERROR
    assert text in logged.getMessage()


async def test_current_call_works_in_tasks_threads_and_generators(backend):
    seen = []

    def look():
        call = trpc.current_call()
        seen.append((call.method, call.metadata, call.time_left, call.cancelled, call.server))

    async def task():
        look()

    def thread():
        look()

    async def stream():
        yield look()

    def plain_stream():
        yield look()

    async with served(offering(task, thread, stream, plain_stream)) as (server, client):
        await client.task().remote_async(metadata={"n": 1})
        await client.thread().remote_async(metadata={"n": 1})
        await collect(client.stream().remote_streaming(metadata={"n": 1}))
        await collect(client.plain_stream().remote_streaming(metadata={"n": 1}))
        with pytest.raises(RuntimeError, match="only in a handler"):
            trpc.current_call()
    names = ["task", "thread", "stream", "plain_stream"]
    assert seen == [(name, {"n": 1}, None, False, server) for name in names]


async def test_a_peer_is_one_per_connection_and_tells_when_it_has_left(backend, address):
    peers = []

    def visit():
        peers.append(trpc.current_call().peer)

    async with served(offering(visit), address) as (server, first):
        async with trpc.connect(server.address) as second:
            for client in (first, first, second):
                await client.visit()
            assert peers[0] is peers[1]
            assert len(set(peers)) == 2
        await peers[2].wait_closed()
        assert server.statistics().connections == 1


async def test_handlers_see_the_servers_context_and_not_each_others(backend):
    variable = contextvars.ContextVar("variable")

    def swap():
        before = variable.get()
        variable.set("a handler's")
        return before

    async def swap_in_task():
        return swap()

    variable.set("the server's")
    async with client_of(offering(swap, swap_in_task), server={"num_workers": 1}) as client:
        for method in ["swap", "swap_in_task"] * 2:
            assert await client[method]() == "the server's"


async def test_a_plain_handler_does_not_run_on_the_loop(backend):
    async with client_of({"thread": lambda: threading.get_ident()}) as client:
        assert await client.thread() != threading.get_ident()


@each_way_of_sending
class TestAValueIsReadWhenItIsSent:
    async def test_an_argument_of_a_one_way_call(self, backend, address, size):
        journal = Journal()

        async def take(array):
            journal.note((array.min(), array.max()))

        array = np.ones(size, np.uint8)
        async with client_of(offering(take), address) as client:
            await client.take(array).remote_async(need_response=False)
            array[:] = 2
            await journal.wait((1, 1))

    async def test_an_argument_of_a_stream_that_is_read_later(self, backend, address, size):
        async def extremes(array):
            yield [int(array.min()), int(array.max())]

        array = np.ones(size, np.uint8)
        async with client_of(offering(extremes), address) as client:
            stream = client.extremes(array).remote_streaming()
            array[:] = 2
            assert await collect(stream) == [[1, 1]]
            async with client.extremes(array) as stream:
                array[:] = 3
                assert await collect(stream) == [[2, 2]]

    async def test_a_result_that_the_service_keeps(self, backend, address, size):
        kept = []

        async def keep(array):
            kept.append(array)
            return array[::1]

        async def spoil():
            await journal.wait("kept")
            kept[0][:] = 2

        async def signal(request, proceed):
            result = await proceed()
            journal.note("kept" if request.method == "keep" else "other")
            return result

        journal = Journal()
        options = {"middleware": [signal]}
        async with client_of(offering(keep, spoil), address, server=options) as client:
            await client.spoil().remote_async(need_response=False)
            result = await client.keep(np.ones(size, np.uint8))
            await journal.wait("other")
        assert (result.min(), result.max(), kept[0].min()) == (1, 1, 2)


@pytest.mark.parametrize("timeout", [-1, "1", float("nan"), True])
async def test_a_timeout_that_is_no_duration_is_refused(timeout):
    async with client_of(Probe()) as client:
        with pytest.raises(ValueError, match="timeout must be a number of seconds"):
            await client.echo().remote_async(timeout=timeout)


def test_a_misspelt_option_is_refused_with_the_nearest_name(make_address):
    with pytest.raises(TypeError, match="did you mean 'num_workers'"):
        trpc.serve(Probe(), make_address("unix"), num_worker=2)
    with pytest.raises(TypeError, match="did you mean 'connect_timeout'"):
        trpc.connect(make_address("unix"), conect_timeout=2)


@pytest.mark.parametrize("backend", ["trio", "asyncio", "uvloop"])
async def test_a_handler_is_a_whole_task_from_its_first_step(backend):
    """Handlers begin in the reader's turn. Scopes, children and the context must not show it."""
    variable = contextvars.ContextVar("variable", default=None)

    async def child(seen):
        seen.append(variable.get())

    async def handler(number, waits):
        seen, task = [variable.get()], anyio.get_current_task().id
        variable.set(number)
        with anyio.move_on_after(0):
            if waits:
                await anyio.sleep_forever()
        if waits:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(child, seen)
            assert seen.pop() == number
        return number, seen, variable.get(), task == anyio.get_current_task().id

    outcomes = []
    async with client_of(offering(handler)) as client, anyio.create_task_group() as tasks:
        await client.echo()
        for number in range(60):
            call = client.handler(number, number % 3 == 2)
            tasks.start_soon(record, outcomes, call.remote_async(100 if number % 5 else None))
    assert sorted(outcomes) == [(number, [None], number, True) for number in range(60)]


@pytest.mark.parametrize("backend", ["asyncio", "uvloop"])
async def test_asyncios_own_tools_work_in_a_handlers_first_step_in_debug_mode(backend):
    async def timing_out():
        async with asyncio.timeout(0), asyncio.TaskGroup() as tasks:
            tasks.create_task(asyncio.Event().wait())

    async def cancelling_itself():
        asyncio.current_task().cancel()

    asyncio.get_running_loop().set_debug(True)
    async with client_of(offering(timing_out, cancelling_itself)) as client:
        with pytest.raises(trpc.RPCRemoteError, match="TimeoutError"):
            await client.timing_out()
        assert await client.cancelling_itself() is None
        assert await client.echo(1) == 1
