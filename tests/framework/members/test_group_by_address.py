"""A group of servers that somebody else has started."""

import threading
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest

import trpc

from ..faults.watching import PATIENCE, error_of
from .services import until


class Shard:
    def __init__(self):
        self.steps = []
        self.begun = threading.Event()
        self.released = threading.Event()

    def step(self, value):
        self.steps.append(value)
        return value

    def act(self, action):
        if action == "raise":
            raise ValueError("bad shard")
        self.begun.set()
        self.released.wait(PATIENCE)

    @trpc.batched()
    def act_in_a_batch(self, actions):
        return [self.act(action) for action in actions]

    async def echo(self, value):
        await anyio.lowlevel.checkpoint()
        return value

    def count(self):
        yield from range(3)


class Ranks(list):
    """The shards, with their `servers` and `addresses`."""


@pytest.fixture
def serve(make_address):
    @asynccontextmanager
    async def serve_two(scheme="unix", **options):
        async with AsyncExitStack() as stack:
            ranks = Ranks([Shard(), Shard()])
            ranks.servers = []
            for shard in ranks:
                serving = trpc.serve(shard, make_address(scheme), **options)
                ranks.servers.append(await stack.enter_async_context(serving))
                stack.callback(shard.released.set)
            ranks.addresses = [server.address for server in ranks.servers]
            yield ranks

    return serve_two


async def enter(addresses, **options):
    async with trpc.group(addresses, **options) as group:
        return await group.echo("in")


@pytest.mark.parametrize("scheme", ["unix", "tcp"])
async def test_ranks_run_the_same_calls_in_one_order_and_outlive_the_block(backend, serve, scheme):
    async with serve(scheme) as ranks:
        async with trpc.group(ranks.addresses) as group:
            assert await group.echo(trpc.each(["a", "b"])) == ["a", "b"]
            assert [row async for row in group.count()] == [[0, 0], [1, 1], [2, 2]]
            assert [member.address for member in trpc.members(group)] == ranks.addresses
            async with anyio.create_task_group() as tasks:
                for number in range(50):
                    tasks.start_soon(group.step(number).remote_async)
        assert ranks[0].steps == ranks[1].steps
        assert len(ranks[0].steps) == 50
        for _ in range(10):
            assert await enter(ranks.addresses) == ["in", "in"]


async def test_a_group_by_address_can_be_entered_without_an_event_loop(serve):
    def use(addresses):
        with trpc.group(addresses) as group:
            return group.step(1).remote()

    async with serve() as ranks:
        assert await anyio.to_thread.run_sync(use, ranks.addresses) == [1, 1]


async def test_entering_waits_for_a_late_rank_and_names_one_that_never_comes(serve, make_address):
    async def come_late():
        await anyio.wait_all_tasks_blocked()
        async with trpc.serve(Shard(), late):
            await anyio.sleep_forever()

    late = make_address("unix")
    async with serve() as ranks, anyio.create_task_group() as tasks:
        error = await error_of(enter([*ranks.addresses, late], connect_timeout=0.5))
        assert f"rank 2 cannot join: no server answered at {late}" in str(error)
        assert (type(error), error.may_have_run) == (trpc.RPCConnectionLost, False)
        tasks.start_soon(come_late)
        assert await enter([*ranks.addresses, late]) == ["in"] * 3
        tasks.cancel_scope.cancel()


async def test_a_rank_with_another_key_is_named(serve):
    async with serve(key="secret") as ranks:
        error = await error_of(enter(ranks.addresses[:1], key="other"), trpc.RPCAuthError)
    assert str(error).startswith("rank 0 cannot join: ")


async def test_a_rank_that_raises_is_named_and_a_straggler_ends_the_group(backend, serve):
    async with serve() as ranks, trpc.group(ranks.addresses, straggler_timeout=0.1) as group:
        error = await error_of(group.act(trpc.each(["wait", "raise"])), ValueError)
        assert str(error).startswith(f"rank 1 at {ranks.addresses[1]}: ")
        assert "rank 0 did not finish" in str(await error_of(group.step(1), trpc.RPCConnectionLost))


@pytest.mark.parametrize("what", ["restarts", "loses its connection"])
async def test_a_rank_that_could_be_reached_again_has_still_lost_the_group(backend, serve, what):
    async with serve() as ranks, trpc.group(ranks.addresses) as group, AsyncExitStack() as stack:
        if what == "restarts":
            await ranks.servers[1].shutdown()
            await stack.enter_async_context(trpc.serve(Shard(), ranks.addresses[1]))
        else:
            ranks.servers[1]._connections()[0].close()
        members = trpc.members(group)
        await until(members, lambda: all(member.state == "stopped" for member in members))
        error = await error_of(group.step(1), trpc.RPCConnectionLost)
        assert f"rank 1 at {ranks.addresses[1]}" in str(error)
        assert (error.may_have_run, ranks[0].steps) == (False, [])
        assert await enter(ranks.addresses) == ["in", "in"]


async def test_ranks_that_differ_are_refused(serve):
    async with serve() as ranks, serve(max_calls=5) as limited:
        with pytest.raises(ValueError, match=r"rank 0 at .* rank 1 at .* the limit 'max_calls'"):
            await enter([ranks.addresses[0], limited.addresses[0]])
        ranks.servers[1].register_function(lambda: None, "extra")
        with pytest.raises(ValueError, match="differ in the method 'extra'"):
            await enter(ranks.addresses)


async def test_the_same_server_is_refused_as_two_ranks_under_any_name(serve):
    async with serve("tcp") as ranks:
        address = ranks.addresses[0]
        for second in (address, address.replace("127.0.0.1", "localhost")):
            with pytest.raises(ValueError, match="the same server as another rank"):
                await enter([address, second])


async def test_calls_wait_for_room_within_the_servers_own_limits(serve):
    async with (
        serve(max_calls=2) as ranks,
        trpc.group(ranks.addresses) as group,
        trpc.map(group.echo, range(30)) as results,
    ):
        assert [result async for result in results] == [[n, n] for n in range(30)]


@pytest.mark.parametrize("method", ["act", "act_in_a_batch"])
async def test_a_second_group_is_refused_until_all_of_the_first_has_ended(backend, serve, method):
    async with serve(close_timeout=0.3) as ranks:
        async with trpc.group(ranks.addresses) as first:
            error = await error_of(enter(ranks.addresses), trpc.RPCOverloaded)
            assert "is in another group" in str(error)
            assert await first.step(1) == [1, 1]
        async with trpc.group(ranks.addresses, grace=0) as first:
            await first[method]("wait").remote_async(need_response=False)
            for shard in ranks:
                await anyio.to_thread.run_sync(shard.begun.wait)
        error = await error_of(enter(ranks.addresses), trpc.RPCOverloaded)
        assert "still runs a call of another group" in str(error)
        for shard in ranks:
            shard.released.set()
        assert await enter(ranks.addresses) == ["in", "in"]


async def test_one_way_calls_at_the_end_of_the_block_run_on_every_rank(backend, serve):
    async with serve() as ranks:
        async with trpc.group(ranks.addresses) as group:
            for number in range(100):
                await group.step(number).remote_async(need_response=False)
        assert ranks[0].steps == ranks[1].steps == list(range(100))


@pytest.mark.parametrize("trouble", ["no time", "a lost rank"])
async def test_one_way_calls_that_the_end_of_the_block_loses_are_counted(backend, serve, trouble):
    async def leave_two_calls(ranks):
        async with trpc.group(ranks.addresses, grace=0.1 if trouble == "no time" else 60) as group:
            await group.act("wait").remote_async(need_response=False)
            await group.step(1).remote_async(need_response=False)
            if trouble == "a lost rank":
                ranks.servers[1]._connections()[0].close()

    async with serve() as ranks:
        assert "2 one-way calls" in str(await error_of(leave_two_calls(ranks), trpc.RPCCancelled))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([[]], {}, "at least one address"),
        ([["unix://a"], 1], {}, "takes no size"),
        (["unix://a"], {}, "as a list"),
        ([{"unix://a"}], {}, "in rank order"),
        ([["a"]], {}, "not an address"),
        ([["unix://a"]], {"gpus_each": 1}, "no option 'gpus_each'"),
        ([Shard], {}, "needs a size"),
    ],
)
def test_arguments_that_cannot_work_are_refused(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trpc.group(*arguments, **options)
