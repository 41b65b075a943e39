"""A pool's queue: a member's room and load, the order of waiting calls, and what a death fails."""

import asyncio
import os
import signal
import sys
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest
import trio

import trpc
from trpc.testing import Network

from ..faults.watching import PATIENCE, Outcomes, error_of
from .services import Replica, Threaded, until


async def start_in_order(outcomes, calls):
    for call in calls:
        outcomes.start(call)
        await anyio.wait_all_tasks_blocked()


def calls_at(member):
    return trpc.connection(member.client).statistics().calls_in_flight


async def test_a_fast_member_and_a_new_one_take_the_backlog_of_a_slow_one():
    async with trpc.pool(Threaded, 1, num_workers=1) as pool, anyio.create_task_group() as outer:
        [slow] = members = trpc.members(pool)
        Outcomes(outer).start(pool.hold())
        await pool.saw("holding")
        async with anyio.create_task_group() as tasks:
            await start_in_order(backlog := Outcomes(tasks), [pool.plain_pid() for _ in range(20)])
            await members.resize(2)
        assert backlog == [members[1].pid] * 20
        assert {await pool.plain_pid() for _ in range(4)} == {members[1].pid}
        await slow.client.release()


async def test_each_kind_of_call_has_its_own_room():
    async with trpc.pool(Threaded, 1, num_workers=2, max_stream_threads=1) as pool:
        [member] = trpc.members(pool)
        async with anyio.create_task_group() as tasks:
            outcomes = Outcomes(tasks)
            await start_in_order(outcomes, [pool.hold() for _ in range(5)])
            assert calls_at(member) == 2
            await start_in_order(outcomes, [pool.hold_batch(n) for n in range(9)])
            assert calls_at(member) == 2 + 4
            await start_in_order(outcomes, [pool.pid_after("go") for _ in range(20)])
            assert calls_at(member) == 2 + 4 + 20
            streams = [pool.held_pids().remote_streaming() for _ in range(2)]
            await anext(streams[0])
            assert calls_at(member) == 2 + 4 + 20 + 1
            await pool.release()
            await pool.note("go")
            assert [[pid async for pid in each] for each in streams] == [
                [member.pid],
                [member.pid] * 2,
            ]
        assert outcomes == [member.pid] * 34


async def test_max_per_member_bounds_calls_but_neither_open_streams_nor_closed_ones():
    async with trpc.pool(Threaded, 1, max_per_member=1) as pool:
        [member] = trpc.members(pool)
        async with pool.held_pids() as closed:
            await anext(closed)
            await pool.saw("holding")  # so its thread outlives it
        async with pool.count() as first, anyio.create_task_group() as tasks:
            await anext(first)
            await start_in_order(outcomes := Outcomes(tasks), [pool.wait_for("go")] * 3)
            async with pool.count() as second:
                await anext(second)
            assert (await member.client.journal()).count("waiting") == 1
            await error_of(pool.pid().remote_async(block=False), trpc.RPCOverloaded)
            await member.client.note("go")
        assert outcomes == ["go"] * 3
        await pool.release()


async def test_a_thread_counts_as_load_although_nobody_waits_for_its_call():
    async def time_out(call):
        await error_of(call.remote_async(timeout=0.2), trpc.RPCTimeout)

    async def send_one_way(call):
        await call.remote_async(need_response=False)

    async with trpc.pool(Threaded, 3, num_workers=1) as pool:
        members = trpc.members(pool)
        for leave, free in ((time_out, 2), (send_one_way, 1)):
            await leave(pool.hold())
            with anyio.fail_after(PATIENCE):
                assert len({await pool.plain_pid() for _ in range(6)}) == free
        for member in members:
            await member.client.release()
        with anyio.fail_after(PATIENCE):
            served = set()
            while len(served) < 3:
                served.add(await pool.plain_pid())


async def test_calls_wait_in_order_and_for_their_own_timeout_and_not_for_connect_timeout(backend):
    async with trpc.pool(Threaded, 1, num_workers=1, connect_timeout=0) as pool:
        async with anyio.create_task_group() as tasks:
            calls = [pool.hold(), *map(pool.record, range(10))]
            await start_in_order(outcomes := Outcomes(tasks), calls)
            error = await error_of(pool.record("poison").remote_async(0.1), trpc.RPCTimeout)
            assert "never left the queue of the pool of Threaded" in str(error)
            await pool.release()
        assert outcomes[1:] == list(range(10))


async def test_a_one_way_call_leaves_the_queue_at_its_timeout(caplog):
    async with trpc.pool(Threaded, 1, num_workers=1) as pool:
        await pool.hold().remote_async(need_response=False)
        await pool.record("poison").remote_async(0.01, need_response=False)
        await error_of(pool.plain_pid().remote_async(0.2), trpc.RPCTimeout)
        assert "'record' timed out after 0.01 s, and never left the queue" in caplog.text
        await pool.release()


async def test_a_death_fails_only_the_call_that_was_running():
    async with trpc.pool(Threaded, 1, num_workers=1) as pool, anyio.create_task_group() as tasks:
        await start_in_order(
            outcomes := Outcomes(tasks), [pool.hold(), *map(pool.record, range(9))]
        )
        await pool.saw("holding")
        os.kill(trpc.members(pool)[0].pid, signal.SIGKILL)
    assert isinstance(outcomes[0], trpc.RPCConnectionLost)
    assert outcomes[1:] == list(range(9))


@pytest.mark.parametrize("backend", ["asyncio"])
async def test_a_record_that_kills_its_member_fails_alone_after_three_runs(backend):
    records = [*range(50), "poison", *range(50, 400)]
    async with trpc.pool(Threaded, 2, idempotent=["record"]) as pool:
        outcomes = await asyncio.gather(*map(pool.record, records), return_exceptions=True)
        members = trpc.members(pool)
        await until(members, lambda: sum(member.restarts for member in members) == 3)
    assert outcomes.pop(50).may_have_run
    assert outcomes == list(range(400))


class Diary(Replica):
    async def write(self, path, number):
        with open(path, "a") as file:
            file.write(f"{number}\n")


async def test_one_way_calls_that_meet_a_drain_all_run_once_and_in_order(backend, tmp_path):
    async with trpc.pool(Diary, 1) as pool:
        [member] = trpc.members(pool)
        # It finds the signal and the calls waiting together.
        for signal_number in (signal.SIGSTOP, signal.SIGTERM):
            os.kill(member.pid, signal_number)
        for number in range(10):
            await pool.write(str(tmp_path / "diary"), number).remote_async(need_response=False)
        os.kill(member.pid, signal.SIGCONT)
    assert (tmp_path / "diary").read_text().split() == [str(number) for number in range(10)]


@asynccontextmanager
async def pool_in_memory(*services, delay=0, **options):
    networks = [Network(delay=delay) for _ in services]
    async with AsyncExitStack() as stack:
        servers = [
            await stack.enter_async_context(trpc.serve(service, network.address))
            for service, network in zip(services, networks, strict=True)
        ]
        async with trpc.pool([network.address for network in networks], **options) as pool:
            members = trpc.members(pool)
            await until(members, lambda: all(member.state == "ready" for member in members))
            yield pool, servers
        await trio.sleep(1)


async def test_a_healthy_member_that_is_at_max_in_flight_stays_ready(autojump_clock):
    async with pool_in_memory(Replica(), max_in_flight=2) as (pool, _):
        members = trpc.members(pool)
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(pool.wait_for("never").remote_async)
            with trio.move_on_after(60) as minute:
                await members.wait_until(lambda: members[0].state != "ready")
            assert minute.cancelled_caught
            tasks.cancel_scope.cancel()


async def test_the_exit_of_a_pool_of_addresses_moves_what_a_server_refuses(autojump_clock):
    async with pool_in_memory(Replica(), other := Replica(), delay=0.1) as (pool, servers):
        servers[0].shutdown_nowait()
        for number in range(10):
            await pool.note(number).remote_async(need_response=False)
    assert Counter(await other.journal()) == Counter(range(10))


@pytest.mark.parametrize("end", ["served", "cancelled", "closed"])
async def test_the_work_for_a_waiting_call_does_not_grow_with_the_queue(end, autojump_clock):
    async def lines_for_each(count):
        def count_lines(frame, event, argument):
            nonlocal lines
            lines += 1
            return count_lines if "_members" in frame.f_code.co_filename else None

        lines, tracer = 0, sys.gettrace()
        async with (
            anyio.create_task_group() as tasks,
            pool_in_memory(service := Replica(), max_per_member=1) as (pool, _),
        ):
            sys.settrace(count_lines)
            try:
                outcomes = Outcomes(tasks)
                for _ in range(count):
                    outcomes.start(pool.saw("go"))
                await anyio.wait_all_tasks_blocked()
                if end == "served":
                    await service.note("go")
                elif end == "cancelled":
                    tasks.cancel_scope.cancel()
                else:
                    pool._caller.destination.close()
                with anyio.CancelScope(shield=True):
                    await anyio.wait_all_tasks_blocked()
            finally:
                sys.settrace(tracer)
        return lines / count

    assert await lines_for_each(500) < 1.2 * await lines_for_each(50)
