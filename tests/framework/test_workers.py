"""The threads of plain handlers are shared fairly, and queued calls starve no running one."""

import anyio
import pytest

import trpc
from trpc._server import workers

from .journal import Journal
from .probe import Probe, offering, record, served, settle


async def test_connections_take_turns_at_the_threads(backend):
    async with served(probe := Probe(), server={"num_workers": 1}) as (server, greedy):
        await greedy.hold_thread().remote_async(need_response=False)
        for _ in range(100):
            await greedy.note_in_thread("greedy").remote_async(need_response=False)
        await greedy.echo()
        async with trpc.connect(server.address) as modest:
            await modest.note_in_thread("modest").remote_async(need_response=False)
            await modest.note("release")
            await probe.journal.wait("greedy", 100)
    assert probe.journal.entries[4:7] == ["greedy", "modest", "greedy"]


@pytest.mark.parametrize("address", ["unix", "tcp"], indirect=True)
@pytest.mark.parametrize("size", [100_000, 2 << 20], ids=["small payloads", "large payloads"])
async def test_queued_calls_do_not_hold_the_room_that_uploads_need(backend, address, size):
    outcomes, is_full = [], anyio.Event()

    def measure(pieces):
        return sum(map(len, pieces))

    async def pieces():
        yield bytes(size)
        await is_full.wait()
        for _ in range(9):
            yield bytes(size)

    options = {"num_workers": 2, "max_buffered_bytes": 3 * size}
    async with served(offering(measure), address, server=options) as (server, client):
        async with anyio.create_task_group() as tasks:
            for _ in range(2):
                tasks.start_soon(record, outcomes, client.measure(pieces()))
            while server.statistics().calls_running < 2:
                await client.echo()
            for _ in range(3):
                await client.measure([bytes(size)]).remote_async(need_response=False)
            tasks.start_soon(record, outcomes, client.measure([bytes(size)]))
            await anyio.wait_all_tasks_blocked()
            assert trpc.connection(client).statistics().calls_waiting == 1
            is_full.set()
    assert sorted(outcomes) == [size, 10 * size, 10 * size]


@pytest.mark.parametrize("verb", ["remote", "remote_future", None])
async def test_threads_that_all_wait_for_their_own_server_are_warned_of(
    backend, verb, monkeypatch, caplog
):
    monkeypatch.setattr(workers, "_DEADLOCK_SUSPECTED_AFTER", 0.01)
    journal = Journal()

    def outer():
        journal.note("began")
        journal.block("began", 2)
        if verb is None:  # they are only busy
            return journal.block("release")
        result = getattr(own.echo_in_thread(1), verb)()
        return result.result() if verb == "remote_future" else result

    monkeypatch.setattr(workers.logger, "handle", lambda entry: journal.note(entry.getMessage()))
    async with served(offering(outer), server={"num_workers": 2}) as (server, client):
        async with anyio.create_task_group() as tasks:
            with trpc.RPCClient(server.address) as own:
                for _ in range(2):
                    tasks.start_soon(record, [], client.outer())
                await journal.wait("began", 2)
                while verb and len(journal.entries) == 2:
                    await record([], client.echo_in_thread().remote_async(0.05))
                await record([], client.echo_in_thread().remote_async(0.05))
                warnings = journal.entries[2:]
                journal.note("release")
        await settle(client)
    assert ["all num_workers=2 threads wait" in text for text in warnings] == [True] * bool(verb)
