"""Every rank of a group does the same things in the same order."""

import time
from ast import literal_eval
from pathlib import Path

import anyio
import numpy
import pytest

import trpc

from ..faults.watching import PATIENCE, Outcomes, error_of, read_to_the_end
from ..test_task_tree import our_tasks, picture
from .ranks import Diarist, FailsToSave, count_steps, gatekeeper
from .test_group import begun

GUARDED = {"middleware": [gatekeeper]}


async def outcomes_of(calls):
    """Of calls that are made in this order and run at once: each one's result, or its error."""

    async def run(index, call):
        try:
            outcomes[index] = await call
        except trpc.RPCError as error:
            outcomes[index] = error

    outcomes = [None] * len(calls)
    async with anyio.create_task_group() as tasks:
        for index, call in enumerate(calls):
            tasks.start_soon(run, index, call)
            await anyio.wait_all_tasks_blocked()
    return outcomes


async def deeds_of(ranks):
    first, second = await ranks.deeds()
    assert first == second
    return first


def batch_of(ranks, *items):
    return outcomes_of([ranks.four(item, None) for item in items])


# Batches.


async def test_all_ranks_have_the_same_batches_whatever_the_sizes_and_the_middleware():
    options = {"max_shared_memory": 0, "max_buffered_bytes": 1 << 20, "child_options": GUARDED}
    async with trpc.group(Diarist, 2, **options) as ranks:
        for large in [(0, 1), (1, 2), (2, 0)]:
            # On one rank only, a large call waits for room which a later, small one does not need.
            sizes = [[2 << 20 if n in large else 0, 0] for n in range(4)]
            calls = [ranks.four(n, trpc.each(map(bytes, sizes[n]))) for n in range(4)]
            assert await outcomes_of(calls) == [[[0, 1, 2, 3]] * 2] * 4
        outcomes = await outcomes_of([ranks.some(number) for number in range(40)])
        assert all(first == second and n in first for n, (first, second) in enumerate(outcomes))
        calls = [ranks.four(trpc.each([n, -n]), None) for n in range(4)]
        assert await outcomes_of(calls) == [[[0, 1, 2, 3], [0, -1, -2, -3]]] * 4


async def test_a_bad_call_of_a_batch_fails_alone_and_no_caller_gets_a_misplaced_row():
    async def upload():
        yield 1

    async with trpc.group(Diarist, 2, child_options=GUARDED) as ranks:
        # An item's own error, on one rank.
        first, bad, *_ = await batch_of(ranks, 0, trpc.each([1, "bad"]), 2, 3)
        assert first == [[0, 1, 2, 3], [0, "bad", 2, 3]]
        assert str(bad).startswith("rank 1 of Diarist: 'four' raised KeyError")
        # Calls that all ranks leave out of the batch.
        first, forbidden, cached, last = await batch_of(ranks, 0, "forbidden", "cached", 3)
        assert (first, cached, last) == ([[0, 3]] * 2, ["from the cache"] * 2, [[0, 3]] * 2)
        assert type(forbidden.cause) is PermissionError
        # A call that cannot be sent, since the one before it has taken its streams.
        streams = trpc.each([upload(), upload()])
        first, spent, *_ = await outcomes_of(
            [ranks.four(n, streams if n < 2 else 0) for n in range(4)]
        )
        assert (first, type(spent)) == ([[0, 2, 3]] * 2, trpc.RPCEncodeError)
        # Calls that only one rank leaves out, although the sizes of the batches may agree.
        for second, third in [(["forbidden", 1], [2, 2]), (["cached", 1], [2, "cached"])]:
            outcomes = await batch_of(ranks, 0, trpc.each(second), trpc.each(third), 3)
            assert all(isinstance(outcome, trpc.RPCRemoteError) for outcome in outcomes)
            assert "the ranks ran different batches of 'four'" in str(outcomes[0])


async def test_a_failed_upload_fails_only_its_own_call_of_a_batch():
    class Unreadable:
        def __aiter__(self):
            raise OSError("no such file")

    async with trpc.group(Diarist, 2) as ranks:
        broken = ranks.four(0, trpc.each([Unreadable(), Unreadable()]))
        others = [ranks.four(number, None) for number in (1, 2, 3)]
        _, *results = await outcomes_of([error_of(broken, OSError), *others])
        assert results == [[[0, 1, 2, 3]] * 2] * 3


async def test_a_batch_that_raises_on_one_rank_is_split_on_all_only_if_it_is_idempotent():
    items = 0, 1, trpc.each([2, "poison"]), 3
    async with trpc.group(Diarist, 2) as ranks:
        errors = await batch_of(ranks, *items)
        assert all(type(error.cause) is ValueError for error in errors)
        *healthy, error, last = await outcomes_of([ranks.idempotent_four(item) for item in items])
        assert (healthy, type(error.cause), last) == ([[0, 0], [1, 1]], ValueError, [3, 3])
        first, second = await ranks.deeds()
    assert first == [[0, 1, 2, 3], [0, 1, 2, 3], [0, 1], [2, 3], [2], [3]]
    assert second == [["poison" if item == 2 else item for item in batch] for batch in first]


async def test_a_caller_that_leaves_a_batch_leaves_it_on_all_ranks_or_on_none(backend):
    async with trpc.group(Diarist, 2) as ranks:
        error = await error_of(
            ranks.four("early", None).remote_async(timeout=0.01), trpc.RPCTimeout
        )
        assert "queue" in str(error)
        await ranks.four("one way", None).remote_async(need_response=False)
        async with anyio.create_task_group() as tasks:
            staying = Outcomes(tasks)
            staying.start(ranks.four("block", None))
            await anyio.wait_all_tasks_blocked()
            async with anyio.create_task_group() as leaving:
                Outcomes(leaving).start(ranks.four("late", None))
                Outcomes(leaving).start(ranks.four("late", None))
                await begun(trpc.members(ranks)[0], batch := ["one way", "block", "late", "late"])
                leaving.cancel_scope.cancel()
            await ranks.release()
        assert staying == [[batch, batch]]
        assert await deeds_of(ranks) == [batch]


# Generators.


async def test_the_steps_and_the_cleanups_of_generators_take_turns_with_plain_calls(backend):
    async def read(name, count):
        async with ranks.steps([f"{name}{n}" for n in range(20)], f"{name} closed") as rows:
            for _ in range(count):
                await anext(rows, None)

    async with trpc.group(Diarist, 2) as ranks:
        async with anyio.create_task_group() as tasks:
            for name, count in {"a": 1, "b": 7, "c": 21}.items():
                tasks.start_soon(read, name, count)
            for number in range(30):
                await ranks.plain(number)
        deeds = await deeds_of(ranks)
    assert {"a closed", "b closed", "c closed"} < set(deeds)
    assert deeds.index("c0") < deeds.index(5) < deeds.index("c19")


async def test_a_stream_closed_during_one_ranks_long_step_loses_nothing(backend):
    async with trpc.group(Diarist, 2, straggler_timeout=0.05) as ranks:
        first, _ = trpc.members(ranks)
        async with ranks.steps(["idle"] * 9, "idle closed").remote_streaming(window=1) as idle:
            await anext(idle)
            async with ranks.steps(trpc.each([[1, "block"], [1, 2]]), "busy closed") as busy:
                await anext(busy)
                await begun(first, "block")
        # The step outlasts straggler_timeout, and this call is still in the line behind it.
        await error_of(ranks.plain("dropped").remote_async(timeout=0.2), trpc.RPCTimeout)
        await ranks.release()
        for deeds in await ranks.deeds():
            assert deeds[-2:] == ["busy closed", "idle closed"]


async def test_open_generators_at_max_in_flight_go_on_while_a_plain_call_waits_for_room():
    async with trpc.group(Diarist, 2, max_in_flight=1) as ranks:
        with anyio.fail_after(PATIENCE):
            async with anyio.create_task_group() as tasks:
                rows = ranks.steps([1, 2, 3, 4]).remote_streaming(window=1)
                await anext(rows)
                Outcomes(tasks).start(ranks.plain("plain"))
                await anyio.wait_all_tasks_blocked()
                await error_of(ranks.plain(0).remote_async(block=False), trpc.RPCOverloaded)
                assert await read_to_the_end(rows) == [[2, 2], [3, 3], [4, 4]]
        assert await deeds_of(ranks) == [1, 2, 3, 4, "cleanup", "plain"]


async def test_closing_ten_times_the_streams_takes_ten_times_the_work_here_and_on_the_ranks():
    async def steps_to_close(count):
        streams = [ranks.silence().remote_streaming() for _ in range(count)]
        async with anyio.create_task_group() as tasks:
            for stream in streams:
                tasks.start_soon(anext, stream)
        await ranks.count_steps()
        steps = count_steps()
        for stream in streams:
            stream.close()
        await ranks.wait_for_silences()
        return [steps(), *await ranks.steps_counted()]

    async with trpc.group(Diarist, 2, straggler_timeout=PATIENCE) as ranks:
        few, many = await steps_to_close(100), await steps_to_close(1000)
    assert all(more < 15 * less for less, more in zip(few, many, strict=True))


# Errors.


async def test_no_error_invites_a_retry_of_what_any_rank_has_run():
    def calls_of(deed):
        yield ranks.plain(deed)
        yield ranks.coroutine(deed)
        for stream in (ranks.steps, ranks.async_steps):
            yield read_to_the_end(stream(trpc.each([[d] for d in deed.values])))

    async with trpc.group(Diarist, 2) as ranks:
        for deeds in (["overloaded", "run"], ["run", "overloaded"]):
            errors = [await error_of(call) for call in calls_of(trpc.each(deeds))]
            errors += await batch_of(ranks, *[trpc.each(deeds)] * 4)
            for error in errors:
                assert not isinstance(error, trpc.RPCOverloaded)
                assert "do not simply retry" in str(error)
        # What all ranks have refused may be tried again.
        for call in calls_of(trpc.each(["overloaded"] * 2)):
            await error_of(call, trpc.RPCOverloaded)
        await error_of(read_to_the_end(ranks.missing()), trpc.RPCMethodNotFound)


# One-way calls, and the block's end.


async def test_one_way_calls_wait_for_nothing_and_a_clean_exit_runs_them_in_order(tmp_path):
    async with trpc.group(Diarist, 2, args=[str(tmp_path / "rank")]) as ranks:
        with anyio.fail_after(PATIENCE):
            for deed in ("block", *range(20)):
                await ranks.plain(deed).remote_async(need_response=False)
        await ranks.release()
    assert diaries(tmp_path) == [["block", *range(20)]] * 2


async def test_a_clean_exit_closes_the_open_generators_in_one_order_before_the_teardown(tmp_path):
    async with trpc.group(Diarist, 2, args=[str(tmp_path / "rank")]) as ranks:
        streams = [ranks.steps([0] * 9, n).remote_streaming(window=1) for n in range(1, 13)]
        for stream in streams:
            await anext(stream)
    first, second = diaries(tmp_path)
    assert first == second
    assert set(first) == set(range(13))


async def test_a_clean_exit_says_how_many_one_way_calls_it_has_dropped():
    options = {"grace": 0.1, "thread_timeout": 0.1}
    with pytest.raises(trpc.RPCCancelled, match="3 one-way calls"):
        async with trpc.group(Diarist, 2, **options) as ranks:
            for deed in ("block", 1, 2):
                await ranks.plain(deed).remote_async(need_response=False)


async def test_a_ranks_failed_teardown_is_raised_by_a_clean_exit_only():
    with pytest.raises(trpc.RPCError, match=r"rank 1 of FailsToSave.*the disk is full"):
        async with trpc.group(FailsToSave, 2) as ranks:
            assert await ranks.step() == [0, 1]
    with pytest.raises(ZeroDivisionError):
        async with trpc.group(FailsToSave, 2):
            raise ZeroDivisionError


def diaries(folder):
    return [literal_eval(path.read_text()) for path in sorted(Path(folder).iterdir())]


# The task tree.


async def test_all_of_a_groups_tasks_are_children_of_its_block(backend):
    async with trpc.group(Diarist, 2) as ranks:
        async with anyio.create_task_group() as tasks:
            Outcomes(tasks).start(ranks.plain("block"))
            for rank in trpc.members(ranks):
                await begun(rank, "block")
            tasks.cancel_scope.cancel()
        await ranks.four(0, None).remote_async(need_response=False)
        async with ranks.silence() as rows:
            await anext(rows)
            # Without the ranks' own clients, which are blocks like any other.
            _, *lines = picture().partition("\nclient of rank")[0].splitlines()
            tree = [line for line in lines if not line.startswith("    ")]
        await ranks.release()
        await ranks.plain("a plain call sends the open batch on its way")
    assert tree == [
        "client of group of Diarist",
        "  batch of 'four'",
        "  call of 'four'",
        "  stream of 'silence'",
        "  supervisor of rank 0 of Diarist",
        "  supervisor of rank 1 of Diarist",
        "  wait for the ranks of 'plain'",
    ]
    assert not our_tasks()


async def give_up_after_a_moment(request, proceed):
    with anyio.move_on_after(0.2):
        return await proceed()


class Modal:
    def __init__(self):
        self._mode, self._sizes = "train", []

    def evaluate(self):
        self._mode = "eval"
        try:
            while True:
                yield
        finally:
            self._mode = "train"

    def mode(self):
        return self._mode

    def take(self, array):
        self._sizes.append(int(array.max()))

    def taken(self):
        return self._sizes

    def nap(self, seconds):
        time.sleep(seconds)
        self._mode = "rested"

    async def mode_now(self):
        return self._mode


async def test_a_closed_generators_cleanup_comes_before_the_next_call():
    async with trpc.group(Modal, 2) as ranks:
        for _ in range(200):  # the reader must leave just as a step ends
            async with ranks.evaluate().remote_streaming(window=2) as stream:
                await anext(stream)
                await ranks.mode_now()
            assert await ranks.mode() == ["train"] * 2


async def test_a_turn_lasts_until_the_thread_that_a_ranks_middleware_left_has_ended():
    options = {"middleware": [give_up_after_a_moment]}
    async with trpc.group(Modal, 2, child_options=options) as ranks:
        await ranks.nap(trpc.each([0, 0.5]))
        assert await ranks.mode_now() == ["rested"] * 2


async def test_a_caller_that_leaves_a_half_sent_call_can_write_and_every_rank_still_runs_it():
    large = numpy.zeros(100 << 20, "u1")
    async with trpc.group(Modal, 2, max_shared_memory=0) as ranks:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ranks.take(trpc.each([large, large[:1].copy()])).remote_async)
            while not await trpc.members(ranks)[1].client.taken():
                pass
            tasks.cancel_scope.cancel()
        large += 1
        assert await ranks.taken() == [[0], [0]]
