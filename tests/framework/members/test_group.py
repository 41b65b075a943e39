"""`trpc.group`: every call runs on every rank, and the ranks live and die together."""

import os
import signal
import stat
import time
from pathlib import Path

import anyio
import pytest

import trpc

from ..faults.watching import PATIENCE, Outcomes, error_of, read_to_the_end
from . import services
from .services import Query, Rank, is_gone, until
from .test_pool import children, pids, states

# Callers hear of a lost rank within this time.
SOON = 2


async def begun(rank, action):
    with anyio.fail_after(PATIENCE):
        while not await rank.client.has_begun(action):
            pass


async def test_a_call_or_a_stream_runs_on_every_rank_and_gives_lists_in_rank_order(backend):
    async with trpc.group(Rank, size=3) as ranks:
        members = trpc.members(ranks)
        assert await ranks.step("all") == [(0, "all"), (1, "all"), (2, "all")]
        assert await ranks.step(value=trpc.each("abc")) == [(0, "a"), (1, "b"), (2, "c")]
        assert await members[1].client.step("one") == (1, "one")
        assert await read_to_the_end(ranks.numbers(2)) == [[0, 10, 20], [1, 11, 21]]
        async for _ in ranks.numbers():
            assert await ranks.pid() == pids(members)
            break
        await ranks.step("one way").remote_async(need_response=False)
        assert [steps[-1] for steps in await ranks.steps()] == ["one way"] * 3
        names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "INIT_METHOD"
        found = await ranks.environment(*names)
        port, init_method = found[0][4:]
        assert found == [[r, r, "3", "127.0.0.1", port, init_method] for r in "012"]
        folder = Path(init_method.removeprefix("file://")).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert all(map(is_gone, pids(members)))
    assert not folder.exists()
    await error_of(ranks.pid(), trpc.RPCCancelled)


def test_with_gives_a_blocking_client_whose_middleware_sees_each_call_once():
    async def note(request, proceed):
        seen.append(request.method)
        return await proceed()

    seen = []
    with trpc.group(Rank, 2, middleware=[note]) as ranks:
        future = ranks.shout(trpc.each([Query("a"), Query("b")])).remote_future()
        assert (future.result(), seen) == ([Query("A"), Query("B")], ["shout"])
        futures = [ranks.step(number).remote_future() for number in range(20)]
        assert [future.result() for future in futures] == [[(0, n), (1, n)] for n in range(20)]
        assert list(ranks.numbers(1)) == [[0, 10]]
        assert trpc.members(ranks)[1].client.steps().remote() == list(range(20))


async def test_all_ranks_see_calls_in_one_order_whatever_their_sizes(backend):
    async with trpc.group(Rank, 2, max_shared_memory=0) as ranks:
        async with anyio.create_task_group() as tasks:
            for number in range(24):
                ballast = trpc.each([bytes(3 << 20) if number % 4 == r else None for r in (0, 1)])
                tasks.start_soon(ranks.note(number, ballast).remote_async)
                tasks.start_soon(ranks.step(number, ballast).remote_async)
        for first, second in (await ranks.journal(), await ranks.steps()):
            assert first == second
            assert sorted(first) == list(range(24))


async def test_a_bad_call_reaches_no_rank_and_loses_nothing():
    async def upload(number):
        yield number

    async with trpc.group(Rank, 2, straggler_timeout=0) as ranks:
        await error_of(ranks.step(trpc.each([1, object()])), trpc.RPCEncodeError)
        assert "3 values" in str(await error_of(ranks.step(trpc.each("abc")), ValueError))
        assert "trpc.each" in str(await error_of(ranks.gather(upload(1)), trpc.RPCEncodeError))
        assert await ranks.gather(trpc.each([upload(1), upload(2)])) == [[1], [2]]
        assert await ranks.steps() == [[], []]
        with pytest.raises(TypeError, match="group"):
            await trpc.members(ranks).resize(3)


async def test_the_first_error_names_its_rank_and_the_group_goes_on(backend):
    async with trpc.group(Rank, 2) as ranks:
        error = await error_of(ranks.act(trpc.each(["return", "raise"])), trpc.RPCRemoteError)
        assert str(error) == "rank 1 of Rank: 'act' raised ValueError: bad shard"
        assert type(error.cause) is ValueError
        assert "in act" in error.traceback
        await error_of(ranks.missing(), trpc.RPCMethodNotFound)
        error = await error_of(read_to_the_end(ranks.numbers(failing_rank=1)))
        assert str(error).startswith("rank 1 of Rank: 'numbers' raised ValueError")
        error = await error_of(read_to_the_end(ranks.numbers(trpc.each([1, 2]))))
        assert "rank 0 of Rank ended the stream" in str(error)
        assert await ranks.act("return") == ["return"] * 2


async def test_ranks_that_stay_stuck_after_an_error_lose_the_group_and_run_no_later_call(backend):
    async with trpc.group(Rank, 2, straggler_timeout=0.2) as ranks:
        members = trpc.members(ranks)
        async with anyio.create_task_group() as tasks:
            first, later = Outcomes(tasks), Outcomes(tasks)
            first.start(ranks.act(trpc.each(["block", "raise"])))
            await anyio.wait_all_tasks_blocked()
            later.start(ranks.act("return"))  # on rank 1, it would join rank 0's collective
        assert "rank 1 of Rank: 'act' raised ValueError" in str(first[0])
        assert type(later[0]) is trpc.RPCConnectionLost
        assert "rank 0 did not finish 'act' within straggler_timeout=0.2 s" in str(later[0])
        assert not later[0].may_have_run
        await until(members, lambda: states(members) == ["stopped"] * 2)
        assert all(map(is_gone, pids(members)))


async def test_after_a_cancelled_call_the_clock_starts_when_the_first_rank_has_finished(backend):
    async with trpc.group(Rank, 2, straggler_timeout=0.5) as ranks:
        members = trpc.members(ranks)
        async with anyio.create_task_group() as tasks:
            Outcomes(tasks).start(ranks.act("block"))
            Outcomes(tasks).start(ranks.wait_for("never"))
            await ranks.saw("waiting")
            for rank in members:
                await begun(rank, "block")
            tasks.cancel_scope.cancel()
        await ranks.saw("cancelled")
        # Longer than straggler_timeout, and no rank has finished.
        error = await error_of(ranks.act("dropped").remote_async(timeout=0.7), trpc.RPCTimeout)
        assert "whose ranks still run 'act'" in str(error)
        assert await ranks.has_begun("dropped") == [False, False]
        await members[1].client.release()
        error = await error_of(ranks.act("return"), trpc.RPCConnectionLost)
        assert "rank 0 did not finish 'act'" in str(error)


async def test_a_long_step_that_times_out_and_ends_on_all_ranks_loses_nothing():
    async with trpc.group(Rank, 2) as ranks:
        await error_of(ranks.act("block").remote_async(timeout=0.1), trpc.RPCTimeout)
        await ranks.release()
        assert await ranks.act("return") == ["return"] * 2


async def test_a_rank_lost_between_calls_stops_the_rest_and_is_named(backend):
    async with trpc.group(Rank, 3) as ranks:
        members = trpc.members(ranks)
        stream = ranks.pids_after("never", first=True).remote_streaming()
        await anext(stream)
        os.kill(members[2].pid, signal.SIGKILL)
        with anyio.fail_after(SOON):
            await until(members, lambda: states(members) == ["stopped"] * 3)
            errors = [await error_of(call) for call in (anext(stream), ranks.pid())]
        assert all(map(is_gone, pids(members)))
    assert [type(error) for error in errors] == [trpc.RPCConnectionLost] * 2
    assert all("rank 2 of Rank was killed by SIGKILL" in str(error) for error in errors)
    assert [error.may_have_run for error in errors] == [True, False]


@pytest.mark.worker
async def test_a_rank_lost_inside_a_collective_is_named_and_not_the_errors_that_follow():
    async with trpc.group(services.Collective, 2) as ranks:
        members = trpc.members(ranks)
        assert await ranks.total(trpc.each([1, 2])) == [3, 3]
        with anyio.fail_after(SOON):
            error = await error_of(ranks.total(trpc.each([1, "die"])), trpc.RPCConnectionLost)
        assert "rank 1 of Collective was killed by SIGKILL" in str(error)
        await until(members, lambda: states(members) == ["stopped"] * 2)
        assert all(map(is_gone, pids(members)))


async def test_a_rank_lost_while_it_starts_is_named_and_stops_the_rest(tmp_path, backend):
    moment = tmp_path / "moment"
    block = trpc.group(services.rank_that_dies_while_it_starts, 2, args=[str(moment)])
    error = await error_of(block.__aenter__(), trpc.RPCConnectionLost)
    assert time.monotonic() - float(moment.read_text()) < SOON
    assert "rank 1 of rank_that_dies_while_it_starts was killed by SIGKILL" in str(error)
    assert children() == []


def test_a_rank_lost_while_another_still_starts_is_named_and_stops_the_rest():
    with pytest.raises(trpc.RPCConnectionLost, match=r"rank 1 of .* exited with code 3"):
        with trpc.group(services.rank_that_dies_once_it_serves, 2):
            pass
    assert children() == []
