"""Whose task a batch is, on which thread it runs, and how its callers leave it."""

import asyncio
import gc
import sqlite3
import threading
from pathlib import Path

import anyio
import pytest
import trio

import trpc
from trpc.testing import joined

from .faults.watching import PATIENCE, Outcomes, error_of
from .journal import Journal
from .probe import served


def waiting_function(journal, is_async):
    def wait(items):
        with journal.span():
            journal.block("release")
        return items

    async def wait_async(items):
        with journal.span():
            await journal.wait("release")
        return items

    return wait_async if is_async else wait


@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
async def test_the_first_caller_leaves_a_batch_at_once_and_the_others_get_their_results(
    backend, is_served, is_async
):
    journal = Journal()
    echo = trpc.batched(max_size=2, max_wait=3600)(waiting_function(journal, is_async))
    async with joined({"echo": echo} if is_served else {}), anyio.create_task_group() as tasks:
        async with anyio.create_task_group() as leaving:
            leaving.start_soon(echo, "first")
            await anyio.wait_all_tasks_blocked()
            (calls := Outcomes(tasks)).start(echo("second"))
            await journal.wait("began")
            leaving.cancel_scope.cancel()
        assert not journal.count("ended")
        journal.note("release")
    assert calls == ["second"]


@pytest.mark.parametrize("is_served", [False, True])
async def test_the_last_caller_leaves_a_thread_and_no_batch_starts_beside_it(backend, is_served):
    journal = Journal()
    echo = trpc.batched()(waiting_function(journal, is_async=False))
    async with joined({"echo": echo} if is_served else {}), anyio.create_task_group() as tasks:
        async with anyio.create_task_group() as leaving:
            leaving.start_soon(echo, "first")
            await journal.wait("began")
            leaving.cancel_scope.cancel()
        (calls := Outcomes(tasks)).start(echo("second"))
        await anyio.wait_all_tasks_blocked()
        journal.note("release")
    assert calls == ["second"]
    assert journal.entries == ["began", "release", "ended", "began", "ended"]


async def test_a_batch_is_a_task_of_its_server():
    @trpc.batched()
    async def parent(items):
        return [trio.lowlevel.current_task().parent_nursery.parent_task.name]

    async with served({"parent": parent}, "inproc://batches") as (_, client):
        assert await client.parent(0) == await parent(0) == "trpc server at inproc://batches"


async def test_a_server_waits_for_a_batch_whose_callers_have_left(backend):
    journal = Journal()
    echo = trpc.batched()(waiting_function(journal, is_async=False))
    async with served({"echo": echo}) as (server, client), anyio.create_task_group() as tasks:
        tasks.start_soon(server.wait_closed)
        async with anyio.create_task_group() as calling:
            (calls := Outcomes(calling)).start(client.echo(1))
            await journal.wait("began")
            server.shutdown_nowait()
        assert type(calls[0]) is trpc.RPCCancelled
        assert server.statistics().connections == 1  # it has not said its goodbye
        journal.note("release")
    assert journal.count("ended")


async def test_a_server_leaves_a_stuck_batch_behind_and_tells_its_callers(backend, caplog):
    journal = Journal()
    echo = trpc.batched()(waiting_function(journal, is_async=False))
    async with anyio.create_task_group() as tasks:
        async with joined({"echo": echo}, thread_timeout=0):
            (calls := Outcomes(tasks)).start(echo(1))
            await journal.wait("began")
    journal.note("release")
    assert type(calls[0]) is trpc.RPCCancelled
    assert "is left behind" in caplog.text


async def test_two_servers_of_one_service_share_its_batches_and_either_may_stop(backend):
    journal = Journal()
    service = {"echo": trpc.batched(max_size=2, max_wait=3600)(waiting_function(journal, True))}
    async with served(service) as (stopping, one), served(service) as (_, other):
        async with anyio.create_task_group() as tasks:
            (first := Outcomes(tasks)).start(one.echo(1))
            while not stopping.statistics().calls_running:
                await anyio.lowlevel.checkpoint()
            (second := Outcomes(tasks)).start(other.echo(2))
            await journal.wait("began")
            stopping.shutdown_nowait()
            while not first:
                await anyio.lowlevel.checkpoint()
            journal.note("release")
    assert second == [2]


async def test_cancelling_a_long_queue_wakes_each_caller_once_and_starts_no_batch(mock_clock):
    class Steps(trio.abc.Instrument):
        count = 0

        def before_task_step(self, task):
            self.count += 1

    echo = trpc.batched(max_size=10_000, max_wait=3600)(lambda items: pytest.fail("it ran"))
    async with trio.open_nursery() as callers:
        for item in range(1000):
            callers.start_soon(echo, item)
        await trio.testing.wait_all_tasks_blocked()
        trio.lowlevel.add_instrument(steps := Steps())
        callers.cancel_scope.cancel()
    assert steps.count < 1010


async def test_a_stream_that_calls_a_batched_method_for_each_item_does_not_grow(backend):
    step = trpc.batched()(lambda items: items)

    async def generate():
        while True:
            yield await step(0)

    counts = []
    async with joined({"generate": generate}, max_stream_items=2) as client:
        async with client.generate() as items:
            for _ in range(2):
                for _ in range(300):
                    await anext(items)
                gc.collect()
                counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 200


class Database:
    """SQLite refuses any thread but the one that connected."""

    def __init__(self, diary):
        self._connection = sqlite3.connect(":memory:")
        self._diary = Path(diary)

    async def __aenter__(self):
        self._asked = asyncio.Event()
        self._background = asyncio.create_task(self._look_up_when_asked())
        self._at_start = await self._look_up("at the start")
        return self

    async def __aexit__(self, *exc_info):
        self._diary.write_text(await self._look_up("at the end"))

    @trpc.batched()
    def _look_up(self, keys):
        return [self._connection.execute("select ?", [key]).fetchone()[0] for key in keys]

    async def _look_up_when_asked(self):
        await self._asked.wait()
        return await self._look_up("in the background")

    async def start_job(self):
        self._job = asyncio.create_task(self._look_up_when_asked())

    async def results(self):
        self._asked.set()
        return self._at_start, await self._background, await self._job

    @trpc.batched()
    async def in_another_batch(self, keys):
        return [await self._look_up(key) for key in keys]

    def in_another_loop(self):
        return asyncio.run(self._look_up("asyncio")), trio.run(self._look_up, "trio")


async def test_a_batch_runs_on_the_one_thread_whoever_calls_it(tmp_path):
    diary = tmp_path / "diary"
    async with trpc.spawn(Database, args=[str(diary)], one_thread=True, backend="asyncio") as child:
        await child.start_job()
        assert await child.results() == ("at the start", "in the background", "in the background")
        assert await child.in_another_batch("key") == "key"
        assert await child.in_another_loop() == ("asyncio", "trio")
    assert diary.read_text() == "at the end"


async def test_a_task_beside_the_server_has_its_batch_run_on_a_worker(backend):
    class Service:
        @trpc.batched()
        def _where(self, items):
            return [threading.current_thread().name]

        def offered(self):
            pass

    async with joined(service := Service()):
        assert await service._where(0) == "trpc worker"
    assert await service._where(0) == "trpc batch"


async def test_handlers_that_hold_every_thread_can_run_batches_in_loops_of_their_own(backend):
    barrier, at_work = threading.Barrier(2), threading.Lock()

    @trpc.batched()
    def double(numbers):
        assert at_work.acquire(blocking=False), "two batches run at once"
        threading.Event().wait(0.001)
        at_work.release()
        return [2 * number for number in numbers]

    def handler(number):
        barrier.wait(PATIENCE)
        return [asyncio.run(double(number)) for _ in range(10)]

    async with joined({"handler": handler}, num_workers=2) as client:
        async with anyio.create_task_group() as tasks:
            calls = Outcomes(tasks)
            for number in (1, 2):
                calls.start(client.handler(number))
    assert sorted(calls) == [[2] * 10, [4] * 10]


async def test_a_runner_sees_the_functions_own_error_and_its_own_reaches_the_callers():
    async def runner(job):
        try:
            return job()
        except KeyError:
            raise LookupError("from the runner") from None

    function = trpc.batched()(lambda keys: [{}[key] for key in keys])
    assert "from the runner" in str(await error_of(function.with_runner(runner)(1), LookupError))
