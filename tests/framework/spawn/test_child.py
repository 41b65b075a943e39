"""A child's threads, its logs, and the ways to wait for it and to stop it."""

import asyncio
import logging
import os
import signal
import sqlite3
import threading
import time
from contextlib import asynccontextmanager

import anyio
import pytest

import trpc

from ..faults import factories
from ..faults.subject import Subject
from ..faults.watching import PATIENCE, Outcomes, error_of


class Store(Subject):
    """SQLite refuses to be used from any thread but the one that opened it."""

    def __init__(self):
        super().__init__()
        self._settings = asyncio.run(asyncio.sleep(0, {"size": 3}))
        self._database = sqlite3.connect(":memory:")
        self._database.execute("create table notes (text)")

    def add(self, text):
        asyncio.run(asyncio.sleep(0))
        self._database.execute("insert into notes values (?)", [text])

    def counts(self):
        try:
            while True:
                yield self._database.execute("select count(*) from notes").fetchone()[0]
        finally:
            self.add("closed")

    @trpc.batched()
    def has(self, texts):
        notes = {text for (text,) in self._database.execute("select text from notes")}
        return [text in notes for text in texts]

    def stuck(self):
        yield
        threading.Event().wait()


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
async def test_one_thread_runs_the_factory_and_every_plain_handler_with_no_loop(loop):
    async with trpc.spawn(Store, one_thread=True, backend=loop, thread_timeout=0) as store:
        async with store.counts().remote_streaming(window=1) as counts:
            assert await anext(counts) == 0
            await store.add("first")  # a stream that waits for its reader holds no thread
            assert 1 in [await anext(counts), await anext(counts)]
        with anyio.fail_after(PATIENCE):
            while not await store.has("closed"):
                pass
        async with store.stuck() as stream:
            await anext(stream)
            with anyio.fail_after(PATIENCE):
                while "in stuck" not in str(await trpc.connection(store).describe(stacks=True)):
                    pass


def test_a_factory_that_runs_a_loop_of_its_own_is_told_of_one_thread():
    with pytest.raises(trpc.RPCRemoteError, match="needs one_thread=True"):
        trpc.spawn(Store, env={"PYTHONWARNINGS": "ignore"}).__enter__()
    with pytest.raises(ValueError, match="num_workers"):
        trpc.spawn(Store, one_thread=True, num_workers=2)


class Predictor:
    def __init__(self):
        import torch

        self._torch = torch
        torch.set_grad_enabled(False)
        torch.set_default_device("meta")

    def modes(self):
        return self._torch.is_grad_enabled(), self._torch.ones(1).device.type

    def stream(self):
        yield self.modes()

    @trpc.batched()
    def batch(self, items):
        return [self.modes()] * len(items)


@pytest.mark.worker
def test_torchs_modes_hold_in_plain_handlers_as_the_factory_left_them():
    with trpc.spawn(Predictor) as model:
        found = [model.modes().remote(), *model.stream(), model.batch(0).remote()]
    assert found == [(False, "meta")] * 3


async def test_the_client_is_ready_at_once_and_wait_gives_the_exit_code(backend):
    child = trpc.spawn(Subject)
    with pytest.raises(RuntimeError, match="until the block is entered"):
        await child.wait()
    async with child as client:
        assert trpc.connection(client).state == "ready"
        async with anyio.create_task_group() as tasks:
            Outcomes(tasks).start(client.die(code=7))
            assert await child.wait() == 7
        error = await error_of(trpc.connection(client).wait_ready(), trpc.RPCConnectionLost)
        assert "exited with code 7" in str(error)
    assert await child.stop() == 7


async def test_stop_lets_running_calls_finish_refuses_new_ones_and_waits(tmp_path, backend):
    child = trpc.spawn(factories.tidy, args=[str(tmp_path / "diary")])
    async with child as client, anyio.create_task_group() as tasks:
        sender, receiver = anyio.create_memory_object_stream(1)
        with sender, receiver:
            async with anyio.create_task_group() as calling:
                (calls := Outcomes(calling)).start(client.gather(receiver))
                await client.saw("gathering")
                (stops := Outcomes(tasks)).start(child.stop())
                while trpc.connection(client).state == "ready":
                    await anyio.lowlevel.checkpoint()
                assert not (await error_of(client.echo(1), trpc.RPCCancelled)).may_have_run
                await sender.send("last")
                sender.close()
        await error_of(trpc.connection(client).wait_ready())
    assert (calls, stops) == ([["last"]], [0])
    assert (tmp_path / "diary").read_text() == "tidied up"


@asynccontextmanager
async def lingering(test_address):
    """The process outlives its server, until the test lets it go."""

    async def end(by_failure):
        server = trpc.current_call().server
        server.fail(OSError()) if by_failure else server.shutdown_nowait()

    try:
        yield {"end": end}
    finally:
        async with trpc.connect(test_address) as test:
            await test.wait_for("released")


@pytest.mark.parametrize(
    ("by_failure", "has_exited", "remote_address"),
    [(False, True, "unix"), (False, False, "tcp"), (True, True, "ipc"), (True, False, "unix")],
    indirect=["remote_address"],
)
async def test_a_childs_client_never_takes_the_next_server_at_its_address_for_it(
    by_failure, has_exited, remote_address, backend, make_address
):
    async with trpc.serve(test := Subject(), make_address("unix")) as server:
        child = trpc.spawn(lingering, args=[server.address], address=remote_address)
        async with child as client:
            await client.end(by_failure).remote_async(need_response=False)
            await test.saw("waiting")
            if has_exited:
                await test.note("released")
                await child.wait()
            async with trpc.serve({}, trpc.connection(client).address):
                await anyio.sleep(0.4)  # nothing is to happen, and a client dials every 0.25 s
                state = trpc.connection(client).state
            await test.note("released")
    assert state == "lost"


def test_stop_cancels_what_outlasts_its_grace_from_any_loop():
    child = trpc.spawn(Subject)
    with child as client:
        future = client.wait_for("never").remote_future()
        client.saw("waiting").remote()
        assert asyncio.run(child.stop(grace=0.01)) == 0
        assert type(future.exception()) is trpc.RPCCancelled


async def test_cancelling_the_exit_kills_a_child_that_is_stopped(backend):
    child = trpc.spawn(Subject, thread_timeout=3600)
    began = time.monotonic()
    with anyio.CancelScope() as scope:
        async with child:
            os.kill(child.pid, signal.SIGSTOP)
            scope.deadline = anyio.current_time() + 0.05
    assert time.monotonic() - began < PATIENCE
    assert await child.wait() == -signal.SIGKILL


@pytest.mark.parametrize("backend", ["trio", "asyncio", "uvloop"])
async def test_a_death_that_resets_the_connection_is_noticed(backend):
    child = trpc.spawn(Subject)
    async with child as client, anyio.create_task_group() as tasks:
        await client.echo(1)
        os.kill(child.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, child.pid, os.WSTOPPED)
        await client.note("unread").remote_async(need_response=False)
        tasks.start_soon(anyio.to_thread.run_sync, os.kill, child.pid, signal.SIGKILL)
        assert "SIGKILL" in str(await error_of(client.echo(2), trpc.RPCConnectionLost))


def logs_and_fails():
    log = logging.getLogger("app")
    for number in range(2000):  # more than the socket holds
        log.warning("line %d %s", number, "x" * 200)
    try:
        raise KeyError("weights")
    except KeyError:
        log.exception("cannot load")
    os.kill(os.getpid(), signal.SIGKILL)


def test_forwarded_logs_arrive_whole_even_from_a_child_that_dies_as_it_starts(caplog):
    with pytest.raises(trpc.RPCConnectionLost):
        trpc.spawn(logs_and_fails, forward_logs=True, name="the loader").__enter__()
    assert len(caplog.records) == 2001
    assert caplog.records[-1].getMessage() == "[the loader] cannot load"
    assert "KeyError: 'weights'" in caplog.text
