"""The live tasks are those of the manual's picture, and a crash of one ends its block."""

import asyncio
import errno
import gc
import logging
import subprocess
import sys

import anyio
import pytest
import trio

import trpc
from trpc._client.end import ClientEnd
from trpc._protocol import inbox
from trpc._server.call import ServerCall
from trpc._server.end import ServerEnd
from trpc._transport.unix import UnixDialer, UnixListener

from .journal import PATIENCE, Journal
from .probe import Probe, blocking_client_of, client_of, offering, record, served, settle, upload


def our_tasks():
    """Each of trpc's live tasks, with the task that holds its nursery."""
    if trio.lowlevel.in_trio_task():
        parents, tasks = {}, [trio.lowlevel.current_root_task()]
        for task in tasks:
            children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
            parents |= dict.fromkeys(children, task)
            tasks += children
        return {
            task: parent for task, parent in parents.items() if name_of(task).startswith("trpc")
        }
    # A TaskGroup has no public list of its tasks.
    groups = [group for group in gc.get_objects() if type(group) is asyncio.TaskGroup]
    parents = {task: group._parent_task for group in groups for task in group._tasks}
    return {t: parents.get(t) for t in asyncio.all_tasks() if name_of(t).startswith("trpc")}


def name_of(task):
    return task.get_name() if isinstance(task, asyncio.Task) else task.name


def picture():
    tasks = our_tasks()

    def draw(siblings, indent):
        for task in sorted(siblings, key=name_of):
            yield indent + name_of(task).removeprefix("trpc ").partition("://")[0]
            yield from draw([t for t in tasks if tasks[t] is task], indent + "  ")

    return "\n" + "\n".join(draw([t for t in tasks if tasks[t] not in tasks], "")) + "\n"


async def passing(request, proceed):
    return await proceed()


class ProbeWithASession(Probe):
    @trpc.session
    def open(self):
        yield self


_PICTURE = """
client of {scheme}
  call of 'open'
  call of 'stall'
  dialer{client_monitor}
    reader
    sender
    upload to 'total'
server at {scheme}
  acceptor
  call of 'hang'
  call of 'open'
    call of 'hang'
  connection 1
    call of 'hang'
    call of 'hold_thread'
    call of 'stall'
    call of 'total'
    reader
    sender{server_monitor}
"""


@pytest.mark.parametrize("scheme", ["unix", "tcp", "memory"])
async def test_the_live_tasks_are_the_picture_and_none_outlives_its_block(
    backend, scheme, make_address
):
    probe, network = ProbeWithASession(), trpc.testing.Network()
    address = network.address if scheme == "memory" else make_address(scheme)
    async with anyio.create_task_group() as callers:
        async with trpc.serve(probe, address) as server:
            async with trpc.connect(server.address, middleware=[passing]) as client:
                await client.hang().remote_async(need_response=False)
                for call in (client.hang(), client.hold_thread()):
                    callers.start_soon(record, [], call)
                callers.start_soon(record, [], client.total(upload([], then_hang=True)))
                stream = client.stall().remote_streaming()
                await anext(stream)
                async with client.open() as session:
                    callers.start_soon(record, [], session.hang())
                    await probe.journal.wait("began", 6)
                    await client.echo()
                    await anyio.wait_all_tasks_blocked()
                    seen = picture()
                probe.journal.note("release")
            assert "client of" not in picture()
        assert not our_tasks()
    assert seen == _PICTURE.format(
        scheme=scheme,
        client_monitor="\n    monitor" * (scheme == "tcp"),
        server_monitor="\n  monitor\n  prober" * (scheme == "tcp"),
    )


@pytest.mark.parametrize("backend", ["asyncio"])
async def test_a_call_may_have_run_if_its_clients_tasks_are_cancelled_in_a_drain(backend):
    async def drain():
        await trpc.current_call().server.shutdown(grace=30)

    with trpc.RPCServer(offering(drain)) as server:
        server.bind("tcp://127.0.0.1:0")
        server.start()
        async with trpc.connect(server.address) as client:
            hanging = asyncio.create_task(client.hang())
            await settle(client)
            await client.drain()
            for task in asyncio.all_tasks():
                if task.get_name().startswith("trpc"):
                    task.cancel()
            with pytest.raises(trpc.RPCCancelled) as caught:
                await hanging
    assert caught.value.may_have_run


async def test_each_call_is_a_task_of_its_own_to_a_limiter_and_a_lock(backend):
    limiter, lock = anyio.CapacityLimiter(3), anyio.Lock()

    async def lease():
        limiter.acquire_nowait()
        try:
            lock.acquire_nowait()
        except anyio.WouldBlock:
            return "taken"
        return "mine"

    async with client_of(offering(lease)) as client:
        assert [await client.lease(), await client.lease()] == ["mine", "taken"]
    assert limiter.borrowed_tokens == 2


async def test_calls_of_any_kind_start_in_order_in_tasks_that_bear_their_names(backend):
    started = []

    def handler(name):
        async def handle(number):
            started.append((number, name, anyio.get_current_task().name))

        return handle

    names = ["a", "a", "a", "b", "a", "c", "c"] * 30
    async with client_of({name: handler(name) for name in "abc"}, max_in_flight=1000) as client:
        await trpc.connection(client).wait_ready()
        async with anyio.create_task_group() as tasks:
            numbers = iter(enumerate(names))

            async def call_next():
                number, name = next(numbers)
                await client[name](number).remote_async(need_response=number % 5 != 0)

            for _ in names:
                tasks.start_soon(call_next)
        await client.a(len(names))
    assert started == [(n, name, f"trpc call of {name!r}") for n, name in enumerate([*names, "a"])]


class Bug(Exception):
    pass


@pytest.fixture
def break_now(monkeypatch):
    def patch(owner, method):
        def crash(*args, **kwargs):
            raise Bug(method)

        monkeypatch.setattr(owner, method, crash)

    return patch


@pytest.mark.parametrize("method", ["on_event", "_end_upload"])
async def test_a_crash_in_a_client_tells_its_callers_and_is_raised_from_its_block(
    backend, make_address, break_now, method
):
    probe, outcomes = Probe(), []
    async with trpc.serve(probe, make_address("unix")) as server:
        async with anyio.create_task_group() as callers:
            with pytest.raises(Bug):
                async with trpc.connect(server.address) as client:
                    callers.start_soon(record, outcomes, client.hang())
                    await probe.journal.wait("began")
                    break_now(ClientEnd, method)
                    callers.start_soon(record, outcomes, client.total(upload([])))
                    await anyio.sleep_forever()
            assert "client of" not in picture()
        await probe.journal.wait("ended", probe.journal.count("began"))
    await record(outcomes, client.echo())
    assert [(type(e), type(e.cause)) for e in outcomes] == [(trpc.RPCConnectionLost, Bug)] * 3


async def test_a_crash_of_the_dialer_is_not_reported_as_a_close(backend, make_address, break_now):
    outcomes = []
    with pytest.raises(Bug):
        async with trpc.connect(make_address("unix")) as client:
            await anyio.wait_all_tasks_blocked()
            break_now(UnixDialer, "dial")
            await record(outcomes, client.echo())
    assert type(outcomes[0].cause) is Bug


@pytest.mark.parametrize(
    ("owner", "method"),
    [(ServerEnd, "_on_call"), (ServerCall, "_answer"), (UnixListener, "_greet")],
)
async def test_a_crash_in_a_server_tells_its_callers_and_is_raised_from_its_block(
    backend, make_address, break_now, owner, method
):
    probe, outcomes, address = Probe(), [], make_address("unix")

    async def come_late():
        async with trpc.connect(address, connect_timeout=1) as client:
            await record([], client.echo())

    async with trpc.connect(address) as client, anyio.create_task_group() as callers:
        with pytest.raises(Bug):
            async with trpc.serve(probe, address):
                callers.start_soon(record, outcomes, client.hang())
                await probe.journal.wait("began")
                break_now(owner, method)
                callers.start_soon(come_late)
                await anyio.sleep_forever()
        assert probe.journal.entries == ["began", "ended"]
        assert "server at" not in picture()
    assert type(outcomes[0]) is trpc.RPCConnectionLost
    assert "Bug" in str(outcomes[0].cause)


async def test_a_frame_that_cannot_be_taken_drops_its_peer_and_crashes_nothing(
    backend, monkeypatch
):
    def no_memory(recycler, size):
        raise OSError(errno.ENOMEM, "no memory")

    async with served(Probe(), max_shared_memory=0) as (server, client):
        async with trpc.connect(server.address) as bystander:
            monkeypatch.setattr(inbox.Recycler, "allocate", no_memory)
            with pytest.raises(trpc.RPCConnectionLost, match="no memory"):
                await client.echo(bytes(2 << 20))
            assert await bystander.echo(1) == 1


def test_a_crash_in_a_blocking_client_reaches_its_caller_and_its_close(break_now, caplog):
    with pytest.raises(Bug), blocking_client_of(Probe()) as client:
        client.echo().remote()
        break_now(ClientEnd, "on_event")
        with pytest.raises(trpc.RPCConnectionLost) as caught:
            client.echo().remote()
    assert type(caught.value.cause) is Bug


@pytest.mark.parametrize("backend", ["asyncio"])
async def test_a_crash_between_the_cells_of_a_notebook_is_logged_and_raised_at_the_exit(
    backend, make_address, break_now, caplog
):
    async with trpc.serve(Probe(), make_address("unix")) as server:
        block = trpc.connect(server.address)
        client = await asyncio.create_task(block.__aenter__())
        break_now(ClientEnd, "on_event")
        await record([], client.echo())
        with pytest.raises(Bug):
            await anyio.wait_all_tasks_blocked()
            await block.__aexit__(None, None, None)
    assert [record.levelno for record in caplog.records] == [logging.ERROR]


@pytest.mark.parametrize("method", ["task", "thread", "stream"])
async def test_a_handler_that_raises_generator_exit_fails_alone(backend, method):
    def thread():
        raise GeneratorExit

    async def task():
        thread()

    async def stream():
        yield thread()

    async with client_of(offering(task, thread, stream)) as client:
        with pytest.raises(trpc.RPCRemoteError, match="GeneratorExit"):
            await (anext(aiter(client.stream())) if method == "stream" else client[method]())
        assert await client.echo(1) == 1


@pytest.mark.parametrize("backend", ["asyncio", "uvloop"])
async def test_asyncio_makes_a_task_of_a_call(backend):
    async with client_of(probe := Probe()) as client:
        call = client.echo(1)
        assert [await asyncio.create_task(call), await asyncio.create_task(call)] == [1, 1]
        async with asyncio.TaskGroup() as group:
            hanging = group.create_task(client.hang())
            await probe.journal.wait("began")
            hanging.cancel()
            group.create_task(client.hang()).cancel()  # before its first step
        await probe.journal.wait("ended")
        await settle(client)
    assert probe.journal.entries == ["began", "ended"]


@pytest.mark.parametrize("backend", ["asyncio"])
async def test_a_swallowed_cancellation_is_named_at_shutdown_with_where_it_waits(backend, caplog):
    journal = Journal()

    async def stubborn():
        try:
            journal.note("began")
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await journal.wait("warned")

    class Note(logging.Handler):
        def emit(self, record):
            journal.note("warned")

    logging.getLogger("trpc").addHandler(note := Note())
    try:
        async with client_of(offering(stubborn), server={"thread_timeout": 0.01}) as client:
            await client.stubborn().remote_async(need_response=False)
            await journal.wait("began")
    finally:
        logging.getLogger("trpc").removeHandler(note)
    warning = caplog.records[0].getMessage()
    for part in ("'stubborn' still runs", f"{__file__}:", "in stubborn", "cancel_again_after"):
        assert part in warning


@pytest.mark.parametrize("backend", ["asyncio", "uvloop"])
@pytest.mark.parametrize("cause", ["the caller", "its deadline", "the shutdown"])
async def test_cancel_again_after_ends_a_handler_that_swallows_cancellations(backend, cause):
    journal = Journal()

    async def stubborn():
        with journal.span():
            for _ in range(3):
                try:
                    await asyncio.Event().wait()
                except asyncio.CancelledError:
                    journal.note("swallowed")

    async with client_of(offering(stubborn), server={"cancel_again_after": 0.001}) as client:
        if cause == "the caller":
            call = asyncio.create_task(client.stubborn())
            await journal.wait("began")
            call.cancel()
        elif cause == "its deadline":
            timeout = 0.02
            while not journal.entries:  # on a busy machine it may expire before it starts
                await client.stubborn().remote_async(timeout := 2 * timeout, need_response=False)
                await settle(client)
        else:
            await client.stubborn().remote_async(need_response=False)
            await journal.wait("began")
        if cause != "the shutdown":
            await journal.wait("ended")
    assert journal.entries == ["began", *["swallowed"] * 3, "ended"]


@pytest.mark.parametrize("backend", ["asyncio"])
async def test_a_thread_that_is_cancelled_again_and_again_still_gives_its_slot_back(backend):
    options = {"cancel_again_after": 0, "max_in_flight": 2}
    async with client_of(probe := Probe(), server=options) as client:
        call = asyncio.create_task(client.hold_thread())
        await probe.journal.wait("began")
        call.cancel()
        await settle(client)
        probe.journal.note("release")
        while trpc.connection(client).statistics().calls_in_flight:
            await client.echo()
    assert ("cancelled", True) in probe.journal.entries


@pytest.mark.parametrize("backend", ["asyncio"])
@pytest.mark.parametrize("name", ["trpc reader", "trpc sender"])
async def test_a_connection_whose_task_is_cancelled_from_outside_is_replaced(backend, name):
    async with client_of(probe := Probe()) as client:
        call = asyncio.create_task(client.hang())
        await probe.journal.wait("began")
        for task in asyncio.all_tasks():
            if task.get_name() == name:
                task.cancel()
        with pytest.raises(trpc.RPCConnectionLost):
            await call
        await trpc.connection(client).wait_ready()
        assert await client.echo(1) == 1


async def test_a_task_that_outlives_its_handler_does_not_inherit_its_deadline(backend):
    seen, journal = [], Journal()

    async def follow():
        seen.append(await inner.time_left())
        journal.note("followed")

    async def subscribe():
        service_tasks.start_soon(follow)
        await journal.wait("followed")

    async with client_of(Probe()) as inner, anyio.create_task_group() as service_tasks:
        async with client_of(offering(subscribe)) as outer:
            await outer.subscribe().remote_async(timeout=100)
    assert seen == [None]


@pytest.mark.parametrize("backend", ["asyncio"])
async def test_calls_that_a_handler_gathers_or_makes_in_its_own_group_inherit_its_deadline(backend):
    async def fan_out():
        seen = await asyncio.gather(inner.time_left(), asyncio.wait_for(inner.time_left(), 1000))

        async def child():
            seen.append(await inner.time_left())

        async with anyio.create_task_group() as children:
            children.start_soon(child)
        return seen

    async with client_of(Probe()) as inner, client_of(offering(fan_out)) as outer:
        assert [50 < left <= 100 for left in await outer.fan_out().remote_async(100)] == [True] * 3


_NESTED_LOOP = """
    import asyncio, nest_asyncio, sys, trpc

    async def echo(value):
        return value

    async def main():
        nest_asyncio.apply()
        async with trpc.serve({"echo": echo}, sys.argv[1]), trpc.connect(sys.argv[1]) as client:
            print(await client.echo(1), asyncio.run(client.echo(2).remote_async()))

    asyncio.run(main())
"""


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="nest_asyncio does not work there")
def test_a_nested_asyncio_loop_can_make_a_call(processes, make_address):
    program = processes.script(_NESTED_LOOP, make_address("unix"), stderr=subprocess.PIPE)
    assert program.communicate(timeout=PATIENCE) == ("1 2\n", "")
