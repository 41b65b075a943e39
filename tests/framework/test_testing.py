"""trpc.testing, mostly under trio's mock clock, where hours pass at once."""

import anyio
import pytest
import trio

import trpc
from trpc.testing import Network, joined

from .probe import Probe, collect, offering, record, upload
from .processes import holdings


async def test_a_joined_client_works_without_sockets_or_threads(backend):
    before = holdings()
    async with joined(Probe()) as client:
        assert await client.total(upload([1, 2])) == 3
        assert await collect(client.count(3)) == [0, 1, 2]
        during = holdings()
    assert during["threads"] <= before["threads"]
    assert during["descriptors"].items() <= before["descriptors"].items()


async def test_values_go_through_the_real_codec(backend):
    value = [(1, 2), bytes(3 << 20)]
    async with joined(Probe()) as client:
        echoed = await client.echo(value)
        with pytest.raises(trpc.RPCEncodeError):
            await client.echo(object())
    assert echoed == value
    assert echoed[0] is not value[0]


async def test_a_timeout_of_an_hour_comes_after_exactly_an_hour(autojump_clock):
    async with joined(probe := Probe()) as client:
        with pytest.raises(trpc.RPCTimeout):
            await client.hang().remote_async(timeout=3600)
        assert trio.current_time() == 3600
        await probe.journal.wait("ended")


async def test_a_delay_is_paid_in_each_direction(autojump_clock):
    async with joined(Probe(), network := Network(delay=5)) as client:
        await client.echo()
        for network.delay in (5, 0, 60):
            began = trio.current_time()
            await client.echo()
            assert trio.current_time() - began == 2 * network.delay


async def test_a_cancelled_caller_returns_at_once_and_its_handler_ends_when_told(autojump_clock):
    async with joined(probe := Probe(), Network(delay=5)) as client:
        await client.echo()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(record, [], client.hang())
            await probe.journal.wait("began")
            cancelled = trio.current_time()
            tasks.cancel_scope.cancel()
        assert trio.current_time() == cancelled
        await probe.journal.wait("ended")
        assert trio.current_time() == cancelled + 5


async def test_the_time_left_travels_as_a_duration(autojump_clock):
    async with joined(Probe(), Network(delay=5)) as client:
        await client.echo()
        assert await client.time_left().remote_async(timeout=100) == 100


async def test_a_streams_timeout_is_for_each_item_and_not_for_all(autojump_clock):
    async def slowing():
        for pause in (9, 9, 9, 11):
            await trio.sleep(pause)
            yield pause

    items = []
    async with joined(offering(slowing)) as client:
        with pytest.raises(trpc.RPCTimeout):
            async for item in client.slowing().remote_streaming(timeout=10):
                items.append(item)
        assert (items, trio.current_time()) == ([9, 9, 9], 37)


async def test_a_cut_fails_calls_and_cancels_handlers_and_a_heal_restores(autojump_clock):
    async with joined(probe := Probe(), network := Network()) as client:
        async with client.stall() as stream:
            await anext(stream)
            network.cut()
            with pytest.raises(trpc.RPCConnectionLost) as running:
                await anext(stream)
        await probe.journal.wait("ended")
        with pytest.raises(trpc.RPCConnectionLost) as unsent:
            await client.echo()
        network.heal()
        await trpc.connection(client).wait_ready()
        assert await client.echo(1) == 1
    assert (running.value.may_have_run, unsent.value.may_have_run) == (True, False)


async def test_a_grace_lasts_exactly_as_long_as_asked(autojump_clock):
    network = Network()
    async with trpc.serve(Probe(), network.address) as server:
        async with trpc.connect(network.address) as client, client.stall() as stream:
            await anext(stream)
            await server.shutdown(grace=600)
            assert trio.current_time() == 600


async def test_each_option_goes_to_the_side_that_takes_it(autojump_clock):
    options = {"allow_remote_shutdown": True, "connect_timeout": 7, "max_in_flight": 1}
    async with joined(Probe(), network := Network(), **options) as client:
        network.cut()
        with pytest.raises(trpc.RPCConnectionLost, match="connect_timeout=7"):
            await client.echo()
        network.heal()
        await trpc.connection(client).shutdown_server()
    with pytest.raises(TypeError, match="did you mean 'max_in_flight'"):
        async with joined(Probe(), max_inflight=1):
            pass


@pytest.mark.parametrize("start", [0, 0.3, 2.1, 2.3, 6.2])
async def test_the_wait_for_a_server_ends_however_its_start_is_rounded(start, autojump_clock):
    await trio.sleep(start)
    (network := Network()).cut()
    async with joined(Probe(), network) as client:
        with pytest.raises(trpc.RPCConnectionLost):
            await client.echo()
    assert trio.current_time() == pytest.approx(start + 30)
