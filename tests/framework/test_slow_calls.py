"""Finding out what is slow: the stacks of running calls, and timeouts that name the queue."""

import anyio
import pytest

import trpc
from trpc.testing import joined

from .faults.watching import Outcomes, error_of
from .journal import Journal
from .probe import upload


class Slow:
    def __init__(self):
        self._journal = Journal()

    async def waits(self):
        await self._fetch_rows()

    async def yields(self):
        yield await self._fetch_rows()

    def blocks(self, until="released"):
        self._journal.note("began")
        self._journal.block(until)

    @trpc.batched()
    def batch(self, items):
        return [self.blocks()] * len(items)

    async def _fetch_rows(self):
        self._journal.note("began")
        await anyio.sleep_forever()


async def test_describe_shows_where_each_call_is_in_its_task_or_its_thread(backend):
    async def delays(request, proceed):
        if request.args == ["in middleware"]:
            await service._fetch_rows()
        return await proceed()

    async with trpc.serve(service := Slow(), "inproc://slow", middleware=[delays]) as server:
        async with trpc.connect(server.address) as client, anyio.create_task_group() as tasks:
            calls = [
                client.waits(),
                anext(aiter(client.yields())),
                client.blocks(),
                client.batch(1),
            ]
            for count, call in enumerate([*calls, client.waits("in middleware")], 1):
                Outcomes(tasks).start(call)
                await service._journal.wait("began", count)
            assert "stack" not in (await trpc.connection(client).describe())["calls"][0]
            described = await trpc.connection(client).describe(stacks=True)
            service._journal.note("released")
            tasks.cancel_scope.cancel()
    waits, yields, blocks, batch, delayed = (call["stack"] for call in described["calls"])
    assert waits.splitlines()[0].endswith("in waits")
    assert "in yields" in yields
    assert all("await anyio.sleep_forever()" in stack for stack in (waits, yields, delayed))
    assert blocks.splitlines()[0].endswith("in blocks")
    assert "in batch" in batch
    assert "in delays" in delayed


async def test_a_timeout_names_the_queue_for_a_call_with_a_stream_argument_too(mock_clock):
    async with joined(service := Slow(), num_workers=1) as client:
        await client.blocks().remote_async(need_response=False)
        await service._journal.wait("began")
        async with anyio.create_task_group() as tasks:
            (errors := Outcomes(tasks)).start(client.blocks(upload([])).remote_async(timeout=1))
            await anyio.wait_all_tasks_blocked()
            mock_clock.jump(2)
        service._journal.note("released")
    assert "never left the server's queue" in str(errors[0])


@pytest.mark.parametrize("kind", ["client", "pool"])
async def test_a_timeout_says_that_a_call_never_left_the_queue_only_if_so(kind, backend):
    async with trpc.serve(service := Slow(), "inproc://queue", num_workers=1) as server:
        block = trpc.pool([server.address]) if kind == "pool" else trpc.connect(server.address)
        async with block as client, anyio.create_task_group() as tasks:
            tasks.start_soon(client.blocks("first").remote_async)
            await service._journal.wait("began")
            error = await error_of(client.blocks().remote_async(timeout=0.2), trpc.RPCTimeout)
            queue = "the queue of the pool" if kind == "pool" else "the server's queue"
            assert f"never left {queue}" in str(error)
            (late := Outcomes(tasks)).start(client.blocks().remote_async(timeout=0.5))
            await anyio.wait_all_tasks_blocked()
            while kind == "client" and not server.statistics().calls_queued:
                await anyio.lowlevel.checkpoint()
            service._journal.note("first")
        service._journal.note("released")
    assert str(late[0]) == "the call of 'blocks' timed out after 0.5 s"


async def test_a_timeout_of_a_call_that_ran_at_once_says_nothing_of_a_queue():
    async with joined(Slow()) as client:
        assert "queue" not in str(await error_of(client.waits().remote_async(timeout=0.01)))
