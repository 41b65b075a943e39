"""Finding out what is slow: the stacks of running calls, and timeouts that name the queue."""

import anyio

import trpc
from trpc.testing import joined

from .faults.watching import Outcomes, error_of
from .journal import Journal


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


async def test_a_timeout_of_a_call_that_ran_at_once_says_nothing_of_a_queue():
    async with joined(Slow()) as client:
        assert "queue" not in str(await error_of(client.waits().remote_async(timeout=0.01)))
