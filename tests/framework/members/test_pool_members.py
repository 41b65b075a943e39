"""A pool's members: how they are prepared, retired and replaced, and what they say of it."""

import os
import threading

import anyio
import numpy
import pytest

import trpc

from ..faults.watching import PATIENCE, Outcomes, error_of, read_to_the_end
from ..test_task_tree import our_tasks, picture
from .services import Replica, Threaded, fails_in_its_teardown, is_gone, until

# So that a member whose thread never returns is ended soon.
HASTY = {"thread_timeout": 0, "close_timeout": 0.1, "grace": 0}


@pytest.mark.parametrize(
    ("method", "limit"),
    [
        ("hold", "num_workers"),
        ("hold", "max_per_member"),
        ("hold_with_the_gil", "num_workers"),
        ("hold_batch", "num_workers"),
    ],
)
async def test_a_stuck_member_gets_no_plain_calls_and_is_replaced(
    method, limit, caplog, monkeypatch, tmp_path
):
    monkeypatch.setattr("trpc._spawn.reports._LEEWAY", 0)
    async with trpc.pool(Threaded, 1, stuck_timeout=0.2, **{limit: 1}, **HASTY) as pool:
        [old] = members = trpc.members(pool)
        os.mkfifo(sign := tmp_path / "sign")
        call = pool[method](*[str(sign)] * (method != "hold"))
        async with anyio.create_task_group() as tasks:
            Outcomes(tasks).start(call)
            if method == "hold_with_the_gil":
                with anyio.fail_after(PATIENCE):  # it can answer nothing any more
                    await anyio.to_thread.run_sync(sign.read_text, abandon_on_cancel=True)
            else:
                await old.client.saw("holding")
            tasks.cancel_scope.cancel()
        await until(members, lambda: old.state != "ready")
        assert await pool.plain_pid().remote_async(PATIENCE) != old.pid
        await until(members, lambda: old.state == "stopped")
        assert is_gone(old.pid)
    assert "member 0 of Threaded has been stuck for 0.2 s" in caplog.text


async def test_a_stuck_server_that_is_not_ours_stays_and_gets_calls_once_it_is_free():
    class Stuck:
        def hold(self):
            released.wait()

        async def ping(self):
            return "pong"

    released, network = threading.Event(), trpc.testing.Network()
    async with trpc.serve(Stuck(), network.address, num_workers=1):
        async with trpc.connect(network.address) as stranger:
            await error_of(stranger.hold().remote_async(0.1), trpc.RPCTimeout)
        async with trpc.pool([network.address], stuck_timeout=0) as pool:
            try:
                assert await pool.ping() == "pong"
                error = await error_of(pool.hold().remote_async(0.1), trpc.RPCTimeout)
            finally:
                released.set()
            assert "never left the queue of the pool" in str(error)
            await pool.hold().remote_async(PATIENCE)
            assert [(each.state, each.restarts) for each in trpc.members(pool)] == [("ready", 0)]


async def test_on_start_prepares_every_new_process_before_it_gets_a_call():
    async def on_start(client):
        await client.load(["weights", await client.pid()])

    async with trpc.pool(Threaded, 1, on_start=on_start) as pool:
        members = trpc.members(pool)
        assert await pool.state() == ["weights", members[0].pid]
        await error_of(pool.die(code=3))
        assert await pool.state() == ["weights", members[0].pid]
        await members.roll()
        assert await pool.state() == ["weights", members[0].pid]


def test_on_start_is_plain_for_a_blocking_pool():
    with trpc.pool(Threaded, 1, on_start=lambda client: client.load("weights").remote()) as pool:
        with pytest.raises(trpc.RPCConnectionLost):
            pool.die().remote()
        assert pool.state().remote() == "weights"
    with pytest.raises(TypeError, match="never sent"), pytest.warns(RuntimeWarning):
        with trpc.pool(Threaded, 1, on_start=lambda client: client.load("weights")):
            pass


async def test_a_member_whose_on_start_fails_is_never_ready():
    async def on_start(client):
        if is_broken:
            raise FileNotFoundError("no such checkpoint")

    is_broken = True
    error = await error_of(trpc.pool(Replica, 1, on_start=on_start).__aenter__(), FileNotFoundError)
    assert error.__notes__ == ["It was raised by on_start, for member 0 of Replica."]
    is_broken = False
    async with trpc.pool(Replica, 1, on_start=on_start) as pool:
        [member] = members = trpc.members(pool)
        is_broken = True
        await error_of(members.roll(), FileNotFoundError)
        assert await pool.pid() == member.pid
        await error_of(pool.die(code=3))
        await until(members, lambda: "on_start raised" in (member.problem or ""))
        is_broken = False
        assert await pool.pid() == member.pid
        assert member.problem is None


async def test_on_start_prepares_each_server_that_comes_to_an_address(backend, make_address):
    address = make_address("unix")
    async with trpc.pool([address], on_start=lambda client: client.note("prepared")) as pool:
        for _ in range(2):
            async with trpc.serve(Replica(), address):
                assert await pool.journal() == ["prepared"]


async def test_a_retiring_member_is_listed_as_draining_until_its_grace_has_passed():
    async with trpc.pool(Replica, 2) as pool, anyio.create_task_group() as outer:
        _, old = members = trpc.members(pool)
        outcomes = Outcomes(outer)
        for _ in members:
            outcomes.start(pool.wait_for("go"))
        for member in members:
            await member.client.saw("waiting")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(members.resize, 1, 0.2)
            await until(members, lambda: old.state == "draining")
            assert members[-1] is old
            assert old.problem == "it is finishing its calls, and then stops"
        assert is_gone(old.pid)
        assert old not in members
        await pool.note("go")
    assert (type(outcomes[0]), outcomes[1]) == (trpc.RPCCancelled, "go")


async def test_what_outlasts_the_grace_of_a_roll_is_cancelled_or_else_runs_again():
    async with trpc.pool(Replica, 1, idempotent=["pid_after"]) as pool:
        members = trpc.members(pool)
        async with anyio.create_task_group() as tasks:
            again, cancelled = Outcomes(tasks), Outcomes(tasks)
            again.start(pool.pid_after("go"))
            cancelled.start(pool.wait_for("go"))
            cancelled.start(read_to_the_end(pool.pids_after("go")))
            await pool.saw("waiting", 3)
            await members.roll(grace=0)
            await pool.note("go")
        assert again == [members[0].pid]
    assert [type(error) for error in cancelled] == [trpc.RPCCancelled] * 2
    assert all("outlasted the grace" in str(error) and error.may_have_run for error in cancelled)


async def test_a_resize_spares_two_way_streams_whose_large_arguments_are_on_their_way():
    async def numbers():
        for number in range(3):
            yield number

    array = numpy.ones(40 << 20, numpy.uint8)
    async with trpc.pool(Threaded, 2, address="tcp://127.0.0.1:0") as pool:
        streams = [pool.add_to_each(array, numbers()).remote_streaming() for _ in range(2)]
        async with anyio.create_task_group() as tasks:
            outcomes = Outcomes(tasks)
            for stream in streams:
                outcomes.start(read_to_the_end(stream))
            await trpc.members(pool).resize(1)
    assert outcomes == [[array.size + number for number in range(3)]] * 2


async def test_a_failed_teardown_is_raised_by_a_resize_and_by_a_clean_exit():
    with pytest.raises(trpc.RPCRemoteError, match=r"member 0 .* the checkpoint was not saved"):
        async with trpc.pool(fails_in_its_teardown, 2) as pool:
            error = await error_of(trpc.members(pool).resize(1), trpc.RPCRemoteError)
    assert "member 1 of fails_in_its_teardown failed in its teardown" in str(error)


@pytest.mark.parametrize("scheme", ["unix", "tcp"])
async def test_problem_says_why_a_member_is_not_ready_and_a_wrong_key_is_logged_once(
    scheme, make_address, caplog
):
    absent = make_address("unix")
    async with trpc.serve(Replica(), make_address(scheme), key="another") as server:
        async with trpc.pool([absent, server.address], key="ours", connect_timeout=0.5) as pool:
            members = trpc.members(pool)
            await until(members, lambda: "key" in members[1].problem)
            await error_of(pool.pid(), trpc.RPCConnectionLost)  # they are dialled again meanwhile
            assert f"no server has answered at {absent}" in members[0].problem
            assert caplog.messages.count(members[1]._named(members[1].problem)) == 1


_PICTURE = """
client of pool of Threaded
  call of 'wait_for'
  cancelled call of 'hold'
  stream of 'count'
  supervisor of member 0 of Threaded
    client of member 0 of Threaded
      dialer
        reader
        sender
        watcher of the peer's process
      reports of member 0 of Threaded
      wait for member 0 of Threaded
      watcher of process {pid}
"""


async def test_the_live_tasks_are_the_picture_and_none_outlives_the_pool(backend):
    async with trpc.pool(Threaded, 1) as pool:
        await pool.wait_for("go").remote_async(need_response=False)
        async with anyio.create_task_group() as tasks:
            Outcomes(tasks).start(pool.hold())
            await pool.saw("holding")
            tasks.cancel_scope.cancel()
        async with pool.count() as stream:
            await anext(stream)
            seen = picture()
        await pool.release()
        await pool.note("go")
    assert not our_tasks()
    expected = _PICTURE.format(pid=trpc.members(pool)[0].pid)
    if backend == "asyncio":  # it does not record which task holds a block open
        seen, expected = (sorted(map(str.strip, each.splitlines())) for each in (seen, expected))
    assert seen == expected


class Embedder:
    @trpc.batched()
    def pid(self, hangs):
        if any(hangs):
            threading.Event().wait()
        return [os.getpid()] * len(hangs)


async def test_a_member_whose_batch_is_stuck_gets_no_more_of_them_and_is_replaced():
    async with trpc.pool(Embedder, 2, stuck_timeout=0.5, **HASTY) as pool:
        members = trpc.members(pool)
        first = {member.pid for member in members}
        await error_of(pool.pid(True).remote_async(timeout=1), trpc.RPCTimeout)
        await until(members, lambda: len(members) == 2 and {m.pid for m in members} != first)
        assert len({await pool.pid(False) for _ in range(4)} - first) == 1


async def test_a_misspelt_idempotent_method_is_refused():
    block = trpc.pool(Embedder, 1, idempotent=["pdi"])
    assert "'pdi'" in str(await error_of(block.__aenter__(), ValueError))


class Host:
    def __init__(self, gate=None):
        if gate and os.environ["SLOW"] == "yes":
            with open(gate) as file:
                file.read()
        self._is_held = threading.Event()

    @trpc.session
    def open(self):
        yield self

    def hold(self):
        self._is_held.set()
        threading.Event().wait()

    async def is_held(self):
        return self._is_held.is_set()

    def pid(self):
        return os.getpid()


async def test_a_new_member_is_listed_once_it_gets_calls(tmp_path):
    os.mkfifo(gate := tmp_path / "gate")

    def env(index):
        return {"SLOW": "yes" if index == 2 else "no"}

    async with trpc.pool(Host, 1, args=[str(gate)], env=env) as pool:
        members = trpc.members(pool)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(members.resize, 3)
            while (pid := await pool.pid()) == members[0].pid:
                pass
            assert [member.pid for member in members] == [members[0].pid, pid]
            await anyio.Path(gate).write_text("go")


async def test_a_sessions_call_takes_its_members_thread_and_a_stuck_member_ends_it(monkeypatch):
    monkeypatch.setattr("trpc._spawn.reports._LEEWAY", 0)
    async with trpc.pool(Host, 2, num_workers=1, stuck_timeout=0.2, **HASTY) as pool:
        with pytest.raises(trpc.RPCError), anyio.fail_after(PATIENCE):
            async with pool.open() as session, anyio.create_task_group() as tasks:
                busy = await session.pid()
                tasks.start_soon(session.hold().remote_async)
                while not await session.is_held():
                    pass
                others = Outcomes(tasks)
                for _ in range(6):
                    others.start(pool.pid())
                while len(others) < 6:
                    await session.is_held()
                assert busy not in others
                tasks.cancel_scope.cancel()
