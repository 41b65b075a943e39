"""What a call has carried is let go when it ends, without the cycle collector: it may be large."""

import gc
import weakref

import anyio
import numpy as np
import pytest

import trpc

from .journal import Journal
from .probe import blocking_client_of, client_of, offering, record


@pytest.fixture
def journal():
    gc.disable()
    yield Journal()
    gc.enable()


def watched(journal, value):
    weakref.finalize(value, journal.note, "freed")
    return value


@pytest.mark.parametrize("method", ["task", "thread"])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("has_middleware", [False, True])
async def test_arguments_and_results_are_freed_on_both_sides(
    backend, journal, method, fails, has_middleware
):
    def thread(array):
        result = watched(journal, watched(journal, array).copy())
        if fails:
            raise MemoryError
        return result

    async def task(array):
        return thread(array)

    async def passing(request, proceed):
        return await proceed()

    options = {"middleware": [passing] * has_middleware}
    async with client_of(offering(task, thread), server=options, **options) as client:
        try:
            watched(journal, await client[method](watched(journal, np.ones(8))))
        except trpc.RPCRemoteError:
            assert fails
        await journal.wait("freed", 3 if fails else 4)


@pytest.mark.parametrize("method", ["task", "stream"])
async def test_the_arguments_of_a_cancelled_handler_are_freed(backend, journal, method):
    async def task(array):
        watched(journal, array)
        journal.note("began")
        await anyio.sleep_forever()

    async def stream(array):
        yield await task(array)

    async with client_of(offering(task, stream)) as client:
        call = client[method](np.ones(8))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(record, [], call if method == "task" else anext(aiter(call)))
            await journal.wait("began")
            tasks.cancel_scope.cancel()
        await journal.wait("freed")


async def test_the_arguments_of_a_call_that_timed_out_are_freed(backend, journal):
    async with client_of(offering()) as client:
        try:
            await client.echo(watched(journal, np.ones(8))).remote_async(timeout=1e-6)
        except trpc.RPCTimeout:
            journal.note("timed out")
        await journal.wait("freed")
    assert "timed out" in journal.entries


def test_a_dropped_future_frees_its_result(journal):
    with blocking_client_of(offering()) as client:
        watched(journal, client.echo(np.ones(8)).remote_future().result())
        journal.block("freed")


def test_neither_an_open_stream_nor_a_failed_future_keeps_its_arguments(journal):
    async def stream(array):
        yield 1
        await anyio.sleep_forever()

    with blocking_client_of(offering(stream)) as client:
        with client.stream(watched(journal, np.ones(8))).remote_streaming() as items:
            next(items)
            journal.block("freed")
        assert client.nothing(watched(journal, np.ones(8))).remote_future().exception()
        journal.block("freed", 2)
