"""`trpc.pool`: replicas behind one client."""

import asyncio
import logging
import os
import signal
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack

import anyio
import numpy
import psutil
import pytest
import trio

import trpc
from trpc.testing import Network

from ..faults.watching import PATIENCE, Outcomes, all_end, error_of, read_to_the_end
from ..processes import holdings
from .services import Query, Replica, fails_if_told, is_gone, until


def states(members):
    return [member.state for member in members]


def pids(members):
    return [member.pid for member in members]


async def test_a_call_goes_to_the_least_busy_member_and_nothing_is_left_behind(backend):
    before = holdings()
    async with trpc.pool(Replica, size=3) as pool:
        members = trpc.members(pool)
        assert states(members) == ["ready"] * 3
        assert [await member.client.pid() for member in members] == (first := pids(members))
        assert Counter([await pool.pid() for _ in range(6)]) == dict.fromkeys(first, 2)
        async with (
            pool.pids_after("never", first=True) as stream,
            anyio.create_task_group() as tasks,
        ):
            busy = await anext(stream)
            assert {await pool.pid() for _ in range(4)} == set(first) - {busy}
            error = await error_of(pool.divide(1, 0), trpc.RPCRemoteError)
            assert type(error.cause) is ZeroDivisionError
            for _ in range(2):
                Outcomes(tasks).start(pool.wait_for("never"))
            for member in members:
                await member.client.saw("waiting")
            tasks.cancel_scope.cancel()
        for member in members:
            await member.client.saw("cancelled")
        await error_of(pool.wait_for("never").remote_async(timeout=0.01), trpc.RPCTimeout)
    assert all(map(is_gone, first))
    assert states(members) == ["stopped"] * 3
    after = holdings()
    assert after["threads"] <= before["threads"]
    assert after["descriptors"].items() <= before["descriptors"].items()
    assert not (await error_of(pool.pid(), trpc.RPCCancelled)).may_have_run
    await error_of(members.wait_until(lambda: False), trpc.RPCCancelled)
    await error_of(members.roll(), trpc.RPCCancelled)


def test_with_gives_a_blocking_client_with_every_verb():
    with trpc.pool(Replica, 2) as pool:
        members = trpc.members(pool)
        assert isinstance(pool, trpc.RPCClient)
        assert {pool.pid().remote(), pool.pid().remote_future().result()} == set(pids(members))
        assert pool.gather(number for number in range(3)).remote() == [0, 1, 2]
        with pool.count().remote_streaming() as stream:
            assert next(stream) == (0, None)
        for _ in members:
            pool.note("one way").remote(need_response=False)
        for member in members:
            member.client.saw("one way").remote(timeout=PATIENCE)
        seen = pids(members)
        asyncio.run(members.resize(1))
        assert pids(members) == seen[:1]
    assert all(map(is_gone, seen))


async def test_a_dead_member_is_restarted_and_only_idempotent_calls_run_again(backend):
    async with trpc.pool(Replica, 1, idempotent=["pid_after", "pids_after", "gather"]) as pool:
        [member] = trpc.members(pool)
        first = member.pid

        async def upload():
            yield 1
            await anyio.sleep_forever()

        async with anyio.create_task_group() as tasks:
            again, failed = Outcomes(tasks), Outcomes(tasks)
            again.start(pool.pid_after("go"))
            again.start(read_to_the_end(pool.pids_after("go")))
            failed.start(pool.wait_for("go"))
            failed.start(pool.gather(upload()))  # what it has read is spent
            begun = pool.pids_after("go", first=True).remote_streaming()
            assert await anext(begun) == first
            failed.start(read_to_the_end(begun))
            await pool.saw("waiting", 4)
            await pool.saw("gathering")
            os.kill(first, signal.SIGKILL)
            await until(trpc.members(pool), lambda: member.restarts == 1)
            await pool.note("go")
        assert sorted(again, key=str) == [member.pid, [member.pid]]
        assert member.pid != first
    assert [type(error) for error in failed] == [trpc.RPCConnectionLost] * 3
    assert all("member 0 of Replica was killed by SIGKILL" in str(error) for error in failed)
    assert all(error.may_have_run for error in failed)


def test_a_call_that_moves_keeps_its_large_arguments_and_passes_the_middleware_once():
    async def note(request, proceed):
        seen.append(request.method)
        return await proceed()

    seen = []
    with trpc.pool(Replica, 1, idempotent=["sum_after"], middleware=[note]) as pool:
        assert pool.shout(Query("admitted")).remote() == Query("ADMITTED")
        array = numpy.ones(3 << 20, numpy.uint8)
        future = pool.sum_after("go", array).remote_future()
        array[:] = 0
        pool.saw("waiting").remote()
        with pytest.raises(trpc.RPCConnectionLost):
            pool.die().remote()
        pool.note("go").remote()
        assert future.result() == 3 << 20
    assert seen == ["shout", "sum_after", "saw", "die", "note"]


async def test_a_member_whose_server_has_failed_is_replaced_although_it_never_exits(monkeypatch):
    monkeypatch.setattr(sys.modules["trpc._members.keeper"], "_LONGEST_ABSENCE", 0.01)
    monkeypatch.setattr("trpc._spawn.reports._LEEWAY", 0)
    async with trpc.pool(Replica, 1, grace=0, thread_timeout=0, close_timeout=0.2) as pool:
        first = await pool.pid()
        assert "out of memory" in str(await error_of(pool.fail_and_stay()))
        assert await pool.pid() != first
        assert is_gone(first)


async def test_an_idempotent_call_that_kills_its_members_is_given_up(tmp_path):
    async with trpc.pool(Replica, 2, idempotent=["count_and_die"]) as pool:
        await error_of(pool.count_and_die(str(tmp_path / "diary")), trpc.RPCConnectionLost)
        assert await pool.echo(1) == 1
    assert (tmp_path / "diary").read_text() == "xxx"


async def test_a_method_that_is_batched_as_idempotent_is_so_for_a_pool_too(tmp_path):
    diary = tmp_path / "diary"
    async with trpc.pool(Replica, 2) as pool:
        await error_of(pool.count_batch_and_die(str(diary)), trpc.RPCConnectionLost)
    assert diary.read_text() == "xxx"


async def test_a_member_that_keeps_crashing_waits_ever_longer_and_callers_hear_why(
    tmp_path, caplog
):
    broken = tmp_path / "broken"
    async with trpc.pool(Replica, 1, args=[str(broken)], connect_timeout=0.05) as pool:
        [member] = members = trpc.members(pool)
        broken.touch()
        await error_of(pool.die(code=3))
        moments = []
        for restarts in range(1, 5):
            await until(members, lambda: member.restarts >= restarts)  # noqa: B023
            moments.append(time.monotonic())
        error = await error_of(pool.echo(1), trpc.RPCConnectionLost)
        assert "member 0 of Replica failed to start: FileNotFoundError" in str(error)
        assert not error.may_have_run
        broken.unlink()
        await until(members, lambda: member.state == "ready")
        assert await pool.echo(1) == 1
    pauses = [record.args[-1] for record in caplog.records if "restarting" in record.msg]
    assert pauses[:4] == [0, 0.1, 0.2, 0.4]
    assert moments[3] - moments[2] >= 0.4


async def test_without_restart_calls_go_to_the_survivors_and_then_fail_at_once():
    async with trpc.pool(Replica, 2, restart=False, connect_timeout=3600) as pool:
        members = trpc.members(pool)
        await error_of(members[0].client.die(code=3))
        assert {await pool.pid() for _ in range(3)} == {members[1].pid}
        await error_of(pool.die(code=4))
        error = await error_of(pool.pid(), trpc.RPCConnectionLost)
        assert "code 3" in str(error)
        assert "code 4" in str(error)
        assert states(members) == ["stopped"] * 2


async def test_a_member_that_fails_to_start_raises_its_error_and_stops_the_rest(backend):
    block = trpc.pool(fails_if_told, 3, env=lambda index: {"FAIL": "yes" if index == 1 else "no"})
    error = await error_of(block.__aenter__(), trpc.RPCRemoteError)
    assert "member 1 of fails_if_told failed to start: FileNotFoundError" in str(error)
    assert children() == []


def children():
    return psutil.Process().children()


async def test_roll_and_resize_fail_no_call_and_let_running_ones_finish(backend):
    async def keep_calling():
        while True:
            served.add(await pool.pid())

    served = set()
    async with trpc.pool(Replica, 1, grace=0) as pool, anyio.create_task_group() as load:
        [old] = members = trpc.members(pool)
        load.start_soon(keep_calling)
        async with anyio.create_task_group() as tasks:
            running = Outcomes(tasks)
            running.start(pool.pid_after("go"))
            running.start(read_to_the_end(pool.pids_after("go")))
            await old.client.saw("waiting", 2)
            tasks.start_soon(members.roll)
            await until(members, lambda: old.state == "draining")
            assert await pool.pid() == members[0].pid != old.pid
            await old.client.note("go")
        assert sorted(running, key=str) == [old.pid, [old.pid]]
        assert is_gone(old.pid)
        await members.resize(3)
        grown = pids(members)
        assert states(members) == ["ready"] * 3
        while not served.issuperset(grown):
            served.add(await pool.pid())
        await members.resize(2)
        assert pids(members) == grown[:2]
        assert is_gone(grown[2])
        load.cancel_scope.cancel()


async def test_a_roll_or_a_resize_that_cannot_start_a_member_raises_and_changes_nothing(tmp_path):
    broken = tmp_path / "broken"
    async with trpc.pool(Replica, 1, args=[str(broken)]) as pool:
        members = trpc.members(pool)
        before = pids(members)
        broken.touch()
        for change in (members.roll(), members.resize(2)):
            assert "no such checkpoint" in str(await error_of(change, trpc.RPCRemoteError))
            assert pids(members) == before == [await pool.pid()]
        with pytest.raises(ValueError, match="size"):
            await members.resize(0)
        with pytest.raises(TypeError, match="pool of addresses"):
            members.add("unix://@elsewhere")


async def test_a_member_that_drains_on_sigterm_gets_no_new_calls_and_is_replaced():
    async with trpc.pool(Replica, 2) as pool:
        draining, other = members = trpc.members(pool)
        first = draining.pid
        async with draining.client.pids_after("never", first=True) as stream:
            await anext(stream)
            os.kill(first, signal.SIGTERM)
            while draining.state == "ready":
                await pool.pid()
            assert {await pool.pid() for _ in range(4)} == {other.pid}
        await until(members, lambda: draining.restarts == 1 and draining.state == "ready")


async def test_members_get_their_gpus_their_share_of_the_cores_and_their_own_env(monkeypatch):
    names = "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SHARD"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,GPU-6,7,8")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(17))
    with pytest.raises(ValueError, match="need 6 GPUs, and 5 are visible"):
        trpc.pool(Replica, 3, gpus_each=2)

    def env(index):
        return {"SHARD": f"shard-{index}"} | ({"OMP_NUM_THREADS": "3"} if index else {})

    async with trpc.pool(Replica, 2, gpus_each=2, env=env, connect_timeout=0) as pool:
        members = trpc.members(pool)
        with pytest.raises(ValueError, match="need 6 GPUs"):
            await members.resize(3)
        await members.resize(1)
        await members.resize(2)
        assert [await member.client.environment(*names) for member in members] == [
            ["4,5", "8", "shard-0"],
            ["GPU-6,7", "3", "shard-1"],
        ]
        await members.resize(1)
        old = members[0].pid
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(members.roll)
            while (pid := await pool.pid()) == old:  # calls wait for the one member
                pass
            assert is_gone(old), f"{pid} shared its GPUs"


async def test_a_members_log_records_reach_the_parent_with_its_name(caplog):
    caplog.set_level(logging.INFO, "app")
    async with trpc.pool(Replica, 1, name="the embedders") as pool:
        await pool.log(logging.DEBUG, "too fine")
        await pool.log(logging.INFO, "loaded")
    [record] = caplog.records
    assert record.getMessage() == "[member 0 of the embedders] loaded!"
    assert (record.name, record.levelname, record.funcName) == ("app.model", "INFO", "log")
    assert (record.processName, record.step) == ("member 0 of the embedders", 7)


def test_bad_arguments_are_refused_before_anything_starts():
    for arguments, error, reason in [
        ({"size": 0}, ValueError, "size must be"),
        ({}, TypeError, "needs a size"),
        ({"size": 2, "workers": 1}, TypeError, "did you mean 'num_workers'"),
        ({"size": 2, "idempotent": "embed"}, TypeError, "list of names"),
        ({"size": 2, "address": "tcp://127.0.0.1:5555"}, ValueError, "cannot share"),
        ({"size": 2, "args": [object()]}, trpc.RPCEncodeError, "arguments of"),
    ]:
        with pytest.raises(error, match=reason):
            trpc.pool(Replica, **arguments)
    with pytest.raises(TypeError, match="takes no size"):
        trpc.pool(["tcp://127.0.0.1:5555"], 2)
    with pytest.raises(TypeError, match="client of a pool or a group"):
        trpc.members(object())


_PARENT = """
    import sys, trpc
    from tests.framework.members.services import Rank

    with getattr(trpc, sys.argv[1])(Rank, 2) as client:
        members = trpc.members(client)
        print(*[member.pid for member in members], members[0].client.fork().remote(), flush=True)
        members[1].client.hold_the_gil_for_ever().remote()
"""


@pytest.mark.parametrize(
    ("kind", "end"),
    [("pool", signal.SIGINT), ("pool", signal.SIGKILL), ("group", signal.SIGKILL)],
)
def test_no_process_is_left_when_the_parent_is_killed(kind, end, processes, tmp_path):
    with open(tmp_path / "errors", "w") as errors:
        env = os.environ | {"TMPDIR": str(tmp_path)}
        parent = processes.script(_PARENT, kind, env=env, stderr=errors)
    with all_end(parent.pid, *map(int, parent.stdout.readline().split())):
        assert parent.stdout.readline() == "holding\n"
        parent.send_signal(end)


class Named(Replica):
    def __init__(self, name):
        super().__init__()
        self._name = name

    async def name(self):
        return self._name


async def names_of(pool, calls=4):
    return {await pool.name() for _ in range(calls)}


async def test_a_pool_of_addresses_follows_its_servers_and_owns_none(backend, make_address):
    a, b, c = (make_address("unix") for _ in range(3))
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(trpc.serve(first := Named("a"), a))
        async with trpc.pool([a, b]) as pool:
            members = trpc.members(pool)
            assert await names_of(pool) == {"a"}
            for _ in range(2):  # it comes, goes and comes back
                async with trpc.serve(Named("b"), b):
                    await until(members, lambda: states(members) == ["ready"] * 2)
                    assert await names_of(pool) == {"a", "b"}
                assert await names_of(pool) == {"a"}
            async with trpc.serve(Named("c"), c), anyio.create_task_group() as tasks:
                (running := Outcomes(tasks)).start(pool.wait_for("go"))
                await first.saw("waiting")
                members.remove(a)
                members.add(c)
                assert [(member.address, member.pid) for member in members] == [
                    (b, None),
                    (c, None),
                    (a, None),
                ]
                assert members[2].state == "draining"
                assert await names_of(pool) == {"c"}
                await first.note("go")
            assert running == ["go"]
            with pytest.raises(ValueError, match="already"):
                members.add(b)
            with pytest.raises(ValueError, match="no member"):
                members.remove(a)
            with pytest.raises(TypeError, match="does not own"):
                await members.roll()
        async with trpc.connect(a) as client:
            assert await client.name() == "a"


async def test_with_no_server_a_call_fails_at_connect_timeout_with_each_reason(make_address):
    absent, locked = make_address("unix"), make_address("unix")
    async with trpc.serve(Named("locked"), locked, key="another"):
        async with trpc.pool([absent, locked], key="ours", connect_timeout=0.2) as pool:
            await error_of(trpc.members(pool)[1].client.name(), trpc.RPCError)
            error = await error_of(pool.name(), trpc.RPCConnectionLost)
            await error_of(pool.name().remote_async(timeout=0.01), trpc.RPCTimeout)
    assert absent in str(error)
    assert "key" in str(error)


async def test_a_member_that_is_silent_with_calls_gets_no_more_until_it_answers(autojump_clock):
    slow, quick = Network(), Network()
    async with trpc.serve(Named("slow"), slow.address), trpc.serve(Named("quick"), quick.address):
        async with trpc.pool([slow.address, quick.address], heartbeat_timeout=3600) as pool:
            members = trpc.members(pool)
            await until(members, lambda: states(members) == ["ready"] * 2)
            await trio.sleep(100)  # to be idle is no silence
            slow.delay = 4
            async with anyio.create_task_group() as tasks:
                for _ in range(2):
                    tasks.start_soon(pool.wait_for("never").remote_async)
                await trio.sleep(4.9)
                assert states(members) == ["ready"] * 2
                await trio.sleep(0.2)
                assert states(members) == ["unresponsive", "ready"]
                assert await names_of(pool) == {"quick"}
                await trio.sleep(8)
                assert states(members) == ["ready"] * 2
                tasks.cancel_scope.cancel()
            slow.delay = 0
