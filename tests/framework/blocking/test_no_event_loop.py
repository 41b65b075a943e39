"""What a plain script can do besides calls: connect, resize, describe, stop, and test."""

import asyncio
import contextvars
import dataclasses
import inspect
import os
import signal
import threading

import anyio
import pytest

import trpc

from ...conftest import run_on
from ..probe import Probe, blocking_client_of

COUNTER = "collections:Counter"


@dataclasses.dataclass
class Point:
    x: int


class Plane:
    def mirror(self, point: Point) -> Point:
        return Point(-point.x)


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("trpc")}


@pytest.mark.parametrize("make_client", [trpc.connect, trpc.RPCClient])
def test_a_blocking_client_admits_the_classes_of_its_service(make_client, make_address):
    with trpc.RPCServer(Plane()) as server:
        server.bind(make_address("unix"))
        server.start()
        with make_client(server.address, service=Plane, timeout=30) as plane:
            assert isinstance(plane, trpc.RPCClient)
            assert plane.mirror(Point(1)).remote() == Point(-1)
        assert trpc.connection(plane).state == "closed"
        with pytest.raises(TypeError, match="class"):
            make_client(server.address, service=Plane())


def test_a_pool_is_resized_rolled_and_watched():
    with trpc.pool(COUNTER, 1) as pool:
        members = trpc.members(pool)
        assert members.resize(2).remote() is None
        assert [member.state for member in members] == ["ready", "ready"]
        with pytest.raises(ValueError, match="size"):
            members.resize(0).remote()
        asyncio.run(members.resize(1))
        before = members[0].pid
        members.roll().remote()
        assert members[0].pid != before
        os.kill(killed := members[0].pid, signal.SIGKILL)
        members.wait_until(lambda: members[0].pid != killed).remote()
        assert pool.total().remote() == 0


def test_a_child_is_stopped_and_waited_for_also_after_its_block():
    threads = our_threads()
    with (child := trpc.spawn(COUNTER)) as counter:
        with pytest.raises(trpc.RPCTimeout, match="'wait' timed out"):
            child.wait().remote(timeout=0.01)
        assert counter.total().remote() == 0
        assert child.stop().remote() == 0
    assert child.wait().remote() == 0
    assert our_threads() <= threads


def test_a_server_is_awaited_described_and_shut_down():
    user, seen = contextvars.ContextVar("user"), []

    async def note_user(request, proceed):
        seen.append(user.get())
        return await proceed()

    user.set("ada")
    with blocking_client_of(Plane(), middleware=[note_user]) as plane:
        connection = trpc.connection(plane)
        connection.wait_ready().remote()
        assert connection.state == "ready"
        assert "mirror" in [method["name"] for method in connection.describe().remote()["methods"]]
        connection.shutdown_server().remote()
        with pytest.raises(trpc.RPCError):
            plane.mirror(0).remote()
    assert seen[:2] == ["ada", "ada"]


def test_ctrl_c_cancels_an_operation_and_keeps_the_client():
    has_ended = threading.Event()

    async def interrupt_describe(request, proceed):
        if request.method != "trpc.describe":
            return await proceed()
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await anyio.sleep_forever()
        finally:
            has_ended.set()

    with blocking_client_of(Probe(), middleware=[interrupt_describe]) as client:
        with pytest.raises(KeyboardInterrupt):
            trpc.connection(client).describe().remote()
        assert has_ended.wait(30)
        assert "trpc describe" not in {thread.name for thread in our_threads()}
        assert client.echo(1).remote() == 1


def test_an_operation_without_its_verb_fails_at_once_and_says_what_to_write():
    with (child := trpc.spawn(COUNTER)) as counter:
        for _ in range(100):  # often enough for Python to rewrite the loop's bytecode
            with pytest.raises(TypeError, match=r"stop\(...\).remote\(\)"):
                child.stop()
        with pytest.raises(TypeError, match=r"stop\(...\).remote\(\)"):
            child.stop(grace=1)
        description, code = trpc.connection(counter).describe(), child.wait()
        mistakes = [
            lambda: description["methods"],
            lambda: description.items(),
            lambda: list(description),
            lambda: not code,
            lambda: code == 0,
            lambda: code < 0,
        ]
        for mistake in mistakes:
            with pytest.raises((TypeError, AttributeError), match=r"\.remote\(\)"):
                mistake()
        assert "wait(...).remote()" in repr(code)
        description.close()
        code.close()
        with pytest.warns(RuntimeWarning, match=r"never sent.*stop\(...\).remote\(\)"):
            assert [child.stop()]
        assert counter.total().remote() == 0


def test_an_operation_is_a_coroutine_to_every_library(backend):
    async def use(connection):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(connection.wait_ready)
            tasks.start_soon(child.wait)
            tasks.cancel_scope.cancel()
        assert (await connection.describe())["call_count"] >= 0
        assert connection.describe().remote()["methods"]  # as a notebook's cell would
        if backend == "asyncio":
            waiting = asyncio.create_task(child.wait())
            assert "wait" in repr(waiting)
            assert await asyncio.gather(waiting, asyncio.wait_for(child.stop(), 30)) == [0, 0]

    with (child := trpc.spawn(COUNTER)) as counter:
        assert inspect.iscoroutinefunction(child.stop)
        assert list(inspect.signature(child.stop).parameters) == ["grace"]
        run_on(backend, trpc.connection(counter).wait_ready)
        run_on(backend, use, trpc.connection(counter))


async def test_an_operation_refuses_to_block_its_own_loop(backend):
    async with trpc.testing.joined(Probe()) as client:
        with pytest.raises(RuntimeError, match="would block the event loop"):
            trpc.connection(client).describe().remote()
        assert await anyio.to_thread.run_sync(trpc.connection(client).describe().remote)


def test_joined_gives_a_blocking_client_and_a_thread_can_cut_its_network():
    threads, network = our_threads(), trpc.testing.Network()
    with trpc.testing.joined(Plane()) as plane:
        assert plane.mirror(Point(2)).remote() == Point(-2)
    with trpc.testing.joined(Probe(), network) as client:
        hanging = client.hang().remote_future()
        assert client.echo(1).remote() == 1
        network.cut()
        assert type(hanging.exception()) is trpc.RPCConnectionLost
        network.heal()
        trpc.connection(client).wait_ready().remote()
        assert client.echo(2).remote() == 2
    assert "trpc client" not in {thread.name for thread in our_threads() - threads}
