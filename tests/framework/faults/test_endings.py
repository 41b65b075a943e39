"""Programs that are told to stop, are interrupted, or just end."""

import os
import signal
import subprocess

import anyio
import pytest

import trpc

from .subject import Subject
from .watching import (
    OTHER_BACKEND,
    PATIENCE,
    Outcomes,
    error_of,
    freeze,
    on_each_transport_of_a_child,
)


async def _first_refusal(client):
    with anyio.fail_after(PATIENCE), pytest.raises(trpc.RPCCancelled) as caught:
        while True:
            await client.echo(1)
    return caught.value


@on_each_transport_of_a_child
async def test_sigterm_with_a_grace_finishes_running_calls_and_refuses_new_ones(
    remote_address, backend
):
    draining = anyio.Event()

    async def slow_upload():
        yield "before"
        await draining.wait()
        yield "after"

    child = trpc.spawn(Subject, address=remote_address, grace=3600, backend=OTHER_BACKEND[backend])
    async with child as client:
        async with anyio.create_task_group() as tasks:
            running = Outcomes(tasks)
            running.start(client.gather(slow_upload()))
            await client.saw("gathering")
            os.kill(child.pid, signal.SIGTERM)
            assert not (await _first_refusal(client)).may_have_run
            async with trpc.connect(trpc.connection(client).address) as newcomer:
                assert not (await error_of(newcomer.echo(1), trpc.RPCCancelled)).may_have_run
            draining.set()
        assert running == [["before", "after"]]
        assert await child._process.wait(PATIENCE)
        assert child._process.status == 0
        await error_of(client.echo(1), trpc.RPCCancelled)


async def test_a_second_sigterm_ends_the_grace():
    child = trpc.spawn(Subject, grace=3600)
    async with child as client, anyio.create_task_group() as tasks:
        running = Outcomes(tasks)
        running.start(client.wait_for("never"))
        await client.saw("waiting")
        os.kill(child.pid, signal.SIGTERM)
        await _first_refusal(client)
        os.kill(child.pid, signal.SIGTERM)
        assert await child._process.wait(PATIENCE)
    assert [(type(error), error.may_have_run) for error in running] == [(trpc.RPCCancelled, True)]


_CARELESS_PROGRAM = """
    import sys, threading, trpc

    own, stalled, nobody = sys.argv[1:]
    for_ever = {"close_timeout": 3600, "heartbeat_timeout": 3600}
    server = trpc.RPCServer(None, timeout=3600, **for_ever)
    running = threading.Event()
    server.register_function(lambda: (running.set(), threading.Event().wait()), "hang")
    server.bind(own)
    server.start()
    client = trpc.RPCClient(server.address, **for_ever)
    hanging = client.hang().remote_future()
    running.wait()

    unheard = trpc.RPCClient(nobody, **for_ever).echo(1).remote_future()
    sender = trpc.RPCClient(stalled, **for_ever)
    sender.echo(1).remote()
    print("connected", flush=True)
    input()
    unsent = [sender.echo(bytes(500_000)).remote_future() for _ in range(40)]
"""


@pytest.mark.parametrize("remote_address", ["unix", "ipc", "tcp"], indirect=True)
def test_a_program_that_closes_nothing_and_has_unsent_messages_exits_at_once(
    remote_address, make_address, processes
):
    stalled = processes.server(Subject, remote_address)
    own = make_address(remote_address.partition(":")[0])
    program = processes.script(
        _CARELESS_PROGRAM, own, stalled.address, make_address("ipc"), stderr=subprocess.PIPE
    )
    assert program.stdout.readline() == "connected\n"
    freeze(stalled)
    assert program.communicate("\n", PATIENCE) == ("", "")
    assert program.returncode == 0
    assert not os.path.exists(own.partition("://")[2])


_NOTEBOOK_PROGRAM = """
    import asyncio, sys, trpc
    from tests.framework.faults.subject import Subject

    async def main():
        global blocks
        blocks = []
        for address in sys.argv[1:]:
            blocks.append(trpc.serve(Subject(), address, close_timeout=3600))
            server = await blocks[-1].__aenter__()
            blocks.append(trpc.connect(server.address, close_timeout=3600))
            client = await blocks[-1].__aenter__()
            await client.echo(1)

    asyncio.run(main())
"""


def test_an_async_program_that_never_leaves_its_blocks_exits_at_once(make_address, processes):
    addresses = map(make_address, ["unix", "ipc", "tcp", "inproc"])
    program = processes.script(_NOTEBOOK_PROGRAM, *addresses, stderr=subprocess.PIPE)
    _, errors = program.communicate(timeout=PATIENCE)
    assert program.returncode == 0
    assert "Traceback" not in errors


_INTERRUPTED_PROGRAM = """
    import signal, sys, trpc

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with trpc.RPCClient(sys.argv[1]) as client:
        client.echo(1).remote()
        try:
            client.wait_for("never").remote()
        except KeyboardInterrupt:
            client.saw("cancelled").remote()
        try:
            for _ in client.count():
                client.note("reading").remote()
        except KeyboardInterrupt:
            client.saw("stream closed").remote()
        client.note("still works").remote()
"""


async def test_ctrl_c_during_a_blocking_call_cancels_it_and_spares_the_client(
    remote_address, processes
):
    subject = Subject()
    async with trpc.serve(subject, remote_address) as server:
        program = processes.script(_INTERRUPTED_PROGRAM, server.address)
        with anyio.fail_after(PATIENCE):
            for event in ("waiting", "reading"):
                await subject.saw(event)
                program.send_signal(signal.SIGINT)
            await subject.saw("still works")
    assert program.wait(PATIENCE) == 0


_HAMMERED_PROGRAM = """
    import itertools, random, signal, sys, trpc, warnings

    warnings.filterwarnings("ignore", "the call of|coroutine")  # built, and then interrupted
    is_armed = False

    def interrupt(number, frame):
        if is_armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    # Python discards what a finalizer raises, so that one is sent again.
    sys.unraisablehook = lambda unraisable: signal.setitimer(signal.ITIMER_REAL, 2e-4, 2)
    random.seed(1)
    numbers = itertools.count()

    # Not inline: Python 3.13.0 leaves a loop's jump back out of the `try` around it.
    def call_for_ever():
        for number in numbers:
            assert client.echo(number).remote() == number

    with trpc.RPCClient(sys.argv[1], timeout=10) as client:
        client.echo(1).remote()
        for _ in range(200):
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3), 2)
                call_for_ever()
            except KeyboardInterrupt:
                is_armed = False
            assert client.echo("next").remote() == "next"
        signal.setitimer(signal.ITIMER_REAL, 0)
"""


@pytest.mark.parametrize("remote_address", ["unix", "ipc"], indirect=True)
def test_ctrl_c_at_any_moment_of_a_blocking_call_spares_the_client(remote_address, processes):
    server = processes.server(Subject, remote_address)
    program = processes.script(_HAMMERED_PROGRAM, server.address, stderr=subprocess.PIPE)
    _, errors = program.communicate(timeout=3 * PATIENCE)
    assert (program.returncode, errors) == (0, "")


_FORKING_PROGRAM = """
    import os, sys, trpc

    client = trpc.RPCClient(sys.argv[1])
    client.echo(1).remote()
    if not os.fork():
        try:
            client.note("inherited").remote(timeout=2)
        except Exception as error:
            print("fork" in str(error) or repr(error), flush=True)
        with trpc.RPCClient(sys.argv[1]) as own:
            own.note("own").remote()
        client.close()
        sys.exit()
    assert os.wait()[1] == 0
    print(client.journal().remote(), trpc.connection(client).statistics().connections_made)
"""


def test_a_forked_child_is_told_to_make_its_own_client_and_leaves_its_parents_alone(
    remote_address, processes
):
    with trpc.RPCServer(Subject()) as server:
        server.bind(remote_address)
        server.start()
        program = processes.script(_FORKING_PROGRAM, server.address)
        assert program.communicate(timeout=PATIENCE)[0] == "True\n['own'] 1\n"
