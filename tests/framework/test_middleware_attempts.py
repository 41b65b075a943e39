"""Middleware that calls `proceed` more than once: part of a stream never passes for all of it."""

import anyio
import pytest

import trpc

from .faults.watching import error_of, ready
from .journal import Journal
from .probe import Probe, client_of, collect, offering, retry_on, served, settle, upload


def give_up_once_it_has_begun(journal):
    """Middleware that cancels its first attempt, as a timeout would, and tries again."""

    async def retry(request, proceed):
        if request.method.startswith("echo"):
            return await proceed()
        async with anyio.create_task_group() as first:
            first.start_soon(proceed)
            await journal.wait("began")
            first.cancel_scope.cancel()
        journal.note("retried")
        return await proceed()

    return retry


async def test_a_stream_that_is_retried_without_a_pause_lets_the_client_dial(backend, make_address):
    address, journal = make_address("unix"), Journal()

    async def retry(request, proceed):
        for attempts in range(1_000_000):
            try:
                return await proceed()
            except trpc.RPCCancelled:
                journal.note("refused")
                if attempts == 100:
                    assert journal.count("others ran")

    async def come_back():
        await journal.wait("refused")
        journal.note("others ran")
        async with trpc.serve(Probe(), address):
            await journal.wait("read")

    async with trpc.connect(address, middleware=[retry]) as client:
        async with trpc.serve(Probe(), address):
            await ready(client)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(come_back)
            assert await collect(client.count(2)) == [0, 1]
            journal.note("read")


@pytest.mark.parametrize("where", ["argument", "keyword", "inside a list"])
@pytest.mark.parametrize("use", ["read", "closed", "untouched"])
async def test_a_servers_retry_never_gives_a_handler_a_spent_upload(backend, use, where):
    totals = []

    async def flaky(numbers):
        numbers = numbers[0] if isinstance(numbers, list) else numbers
        if not totals:
            totals.append("refused")
            if use == "read":
                await anext(numbers)
            elif use == "closed":
                numbers.close()
            raise trpc.RPCOverloaded("not now")
        totals.append(sum(await collect(numbers)))
        return totals[-1]

    middleware = [retry_on(trpc.RPCOverloaded)]
    async with client_of(offering(flaky), server={"middleware": middleware}) as client:
        source = upload([1, 2, 3])
        if where == "keyword":
            call = client.flaky(numbers=source)
        else:
            call = client.flaky(source if where == "argument" else [source])
        if use == "untouched":
            assert await call == 6
        else:
            assert "an earlier attempt" in str(await error_of(call, trpc.RPCRemoteError))
            assert totals == ["refused"]


async def test_a_servers_retry_may_bring_a_stream_of_its_own(backend):
    async def replay(request, proceed):
        items = await collect(request.args[0])
        for _ in range(2):
            request.args[0] = upload(items)
            total = await proceed()
        return total

    async with client_of(Probe(), server={"middleware": [replay]}) as client:
        assert await client.total(upload([1, 2, 3])) == 6


async def test_two_threads_never_share_an_upload(backend):
    journal = Journal()

    def total_later(numbers):
        journal.note("began")
        journal.block("retried")
        return sum(numbers)

    middleware = [give_up_once_it_has_begun(journal)]
    async with client_of(offering(total_later), server={"middleware": middleware}) as client:
        error = await error_of(client.total_later(upload([], then_hang=True)))
    assert "an earlier attempt" in str(error)


@pytest.mark.parametrize("method", ["in_task", "in_thread"])
async def test_middleware_may_merge_two_generators_within_one_window(backend, method):
    journal = Journal()

    async def in_task():
        journal.note("began")
        await journal.wait("began", 2)  # each has seen the credit for one item
        yield "item"

    def in_thread():
        journal.note("began")
        journal.block("began", 2)
        if turns.pop():
            journal.block("sent")
        yield "item"

    async def merge(request, proceed):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(proceed)
            tasks.start_soon(proceed)

    turns = [True, False]
    async with client_of(offering(in_task, in_thread), server={"middleware": [merge]}) as client:
        async with client[method]().remote_streaming(window=1) as stream:
            first = await anext(stream)
            journal.note("sent")
            assert [first, *await collect(stream)] == ["item", "item"]


async def test_two_attempts_never_send_on_one_stream(backend):
    journal = Journal()

    def slow_to_start():
        journal.note("began")
        journal.block("released")
        yield from range(4)

    middleware = [give_up_once_it_has_begun(journal)]
    async with client_of(offering(slow_to_start), server={"middleware": middleware}) as client:
        error = await error_of(collect(client.slow_to_start().remote_streaming(window=1)))
        journal.note("released")
        await settle(client)
    assert type(error) is trpc.RPCStreamingError
    assert journal.count("began") == 1


async def test_a_stream_that_lost_a_large_item_is_not_ended_cleanly_by_a_retry(backend):
    scopes = []

    async def large():
        scopes[0].cancel()  # which takes effect while this item is being read
        yield bytearray(17 << 20)

    async def retry(request, proceed):
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await proceed()
        await proceed()

    async with client_of(offering(large), server={"middleware": [retry]}) as client:
        await error_of(collect(client.large()), trpc.RPCStreamingError)


async def test_a_retry_starts_no_handler_for_a_call_that_was_cancelled(backend):
    journal = Journal()

    async def fails_to_clean_up():
        try:
            journal.note("began")
            await journal.wait("began", 2)
        finally:
            raise OSError

    options = {"middleware": [retry_on(OSError)]}
    async with served(offering(fails_to_clean_up), server=options) as (server, client):
        await client.fails_to_clean_up().remote_async(need_response=False)
        await journal.wait("began")
        await server.shutdown()
    assert journal.entries == ["began"]


async def test_a_timeout_does_not_blame_the_queue_once_an_attempt_has_run(backend):
    probe = Probe()
    options = {"middleware": [give_up_once_it_has_begun(probe.journal)], "num_workers": 1}
    async with client_of(probe, server=options) as client:
        error = await error_of(client.hold_thread().remote_async(0.3), trpc.RPCTimeout)
        probe.journal.note("release")
    assert "queue" not in str(error)
