import asyncio
import contextvars
import gc
import io
import itertools
import os
import queue
import signal
import threading
import traceback
import weakref

import anyio
import numpy as np
import pytest
from tqdm import tqdm
from tqdm.asyncio import tqdm as async_tqdm

import trpc

from ..soak.pipeline import run_pipeline
from .journal import PATIENCE, Journal
from .probe import Probe, blocking_client_of, client_of, collect, offering


async def same(item):
    return item


async def invert(number):
    return 1 / number


async def async_items(items):
    for item in items:
        yield item


def plain_items(items):
    yield from items


iterators = pytest.mark.parametrize("source", [plain_items, async_items])
sources = pytest.mark.parametrize("source", [list, plain_items, async_items])


def map_threads():
    return [thread for thread in threading.enumerate() if thread.name == "trpc map"]


@sources
@pytest.mark.parametrize("count", [0, 200])
async def test_a_map_gives_each_result_of_a_remote_method_in_order(backend, source, count):
    async with client_of(Probe()) as client:
        async with trpc.map(client.echo_in_thread, source(range(count)), limit=7) as results:
            assert await collect(results) == list(range(count))
    assert map_threads() == []


@sources
def test_a_script_maps_a_method_or_any_async_function(source):
    with blocking_client_of(Probe()) as client:
        for function in (client.echo, same, lambda item: client.echo(item).remote_async(60)):
            with trpc.map(function, source(range(200)), limit=7) as results:
                assert list(results) == list(range(200))
    assert map_threads() == []


@pytest.mark.parametrize("ordered", [True, False])
async def test_results_wait_for_their_turn_only_if_they_are_ordered(backend, ordered):
    journal = Journal()

    async def after_the_next(number):
        if number < 2:
            await journal.wait(number + 1)
        journal.note(number)
        return number

    async with trpc.map(after_the_next, range(3), ordered=ordered) as results:
        assert await collect(results) == ([0, 1, 2] if ordered else [2, 1, 0])


@iterators
@pytest.mark.parametrize("ordered", [True, False])
async def test_exactly_limit_items_are_read_ahead(backend, source, ordered):
    journal = Journal()

    async def call(item):
        journal.note("called")

    items = source(journal.note("read") for _ in itertools.count())
    async with trpc.map(call, items, limit=5, ordered=ordered) as results:
        for taken in range(50):
            await journal.wait("called", taken + 5)
            assert journal.count("read") == taken + 5
            await anext(results)


@sources
async def test_neither_items_nor_results_are_kept_once_they_are_taken(backend, source):
    alive = weakref.WeakValueDictionary()

    async def make(number):
        array = alive[number] = np.zeros(1)
        if number % 2:
            raise ValueError(array)
        return array

    gc.disable()
    try:
        async with trpc.map(make, source(range(300)), limit=4, return_exceptions=True) as results:
            async for _ in results:
                assert len(alive) <= 8
    finally:
        gc.enable()


@iterators
async def test_leaving_the_block_cancels_and_joins_the_calls_and_closes_the_items(backend, source):
    journal = Journal()

    async def hang(item):
        with journal.span():
            await anyio.sleep_forever()

    items = source(itertools.count())
    async with trpc.map(hang, items, limit=3) as results:
        await journal.wait("began", 3)
    assert journal.count("began") == journal.count("ended") == 3
    assert (items.gi_frame if source is plain_items else items.ag_frame) is None
    with pytest.raises(RuntimeError, match="has been left"):
        await anext(results)


async def test_a_callers_deadline_cancels_the_handlers(backend):
    journal = Journal()

    async def hang(item):
        with journal.span():
            await anyio.sleep_forever()

    async with client_of({"hang": hang}) as client:
        with anyio.CancelScope() as scope:
            async with trpc.map(client.hang, itertools.count(), limit=3) as results:
                await journal.wait("began", 3)
                scope.deadline = anyio.current_time()
                await collect(results)
        assert scope.cancelled_caught
        await journal.wait("ended", 3)


async def test_a_read_that_is_cancelled_loses_no_result(backend):
    go = anyio.Event()

    async def later(item):
        await go.wait()
        return item

    async with trpc.map(later, range(3)) as results:
        with anyio.move_on_after(0):
            await anext(results)
        go.set()
        assert await collect(results) == [0, 1, 2]


@pytest.mark.parametrize("is_remote", [True, False])
def test_ctrl_c_leaves_a_scripts_map_and_cancels_its_calls(is_remote):
    journal = Journal()

    async def hang(item):
        with journal.span():
            if item == 2:
                await journal.wait("reading")
                os.kill(os.getpid(), signal.SIGINT)
            await anyio.sleep_forever()

    with blocking_client_of(offering() | {"stay": hang}) as client:
        with pytest.raises(KeyboardInterrupt):
            with trpc.map(client.stay if is_remote else hang, range(9), limit=3) as results:
                journal.note("reading")
                list(results)
        journal.block("ended", 3)
        assert client.echo(1).remote() == 1
    assert map_threads() == []


async def test_ctrl_c_in_a_call_leaves_the_block_as_itself(backend):
    async def interrupt(item):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        async with trpc.map(interrupt, [1], return_exceptions=True) as results:
            await collect(results)


@sources
async def test_a_calls_error_takes_the_place_of_its_result(backend, source):
    async with client_of(offering(invert)) as client:
        async with trpc.map(client.invert, source([1, 0, object(), 2])) as results:
            assert await anext(results) == 1
            with pytest.raises(ZeroDivisionError):
                await anext(results)
            with pytest.raises(trpc.RPCEncodeError):
                await anext(results)
            assert await collect(results) == [0.5]
        async with trpc.map(client.invert, source([0, 2]), return_exceptions=True) as results:
            error, half = await collect(results)
    assert isinstance(error, ZeroDivisionError)
    assert traceback.extract_tb(error.__traceback__) == []  # it has passed only frames of ours
    assert half == 0.5


@iterators
@pytest.mark.parametrize("ordered", [True, False])
async def test_an_error_of_the_items_is_raised_after_the_results_before_it(
    backend, source, ordered
):
    items, taken = source(1 / number for number in [1, 2, 0, 4]), []
    async with client_of(Probe()) as client:
        with pytest.raises(ZeroDivisionError):
            async with trpc.map(client.echo, items, ordered=ordered, return_exceptions=True) as rs:
                async for result in rs:
                    taken.append(result)
    assert sorted(taken) == [0.5, 1]


@pytest.mark.parametrize("error", [StopAsyncIteration, StopIteration, asyncio.CancelledError])
def test_no_error_of_a_call_passes_for_the_end(error):
    async def fail(item):
        raise error

    for function in (fail, lambda item: next(iter(()))):
        with trpc.map(function, [1]) as results, pytest.raises(RuntimeError, match="raised"):
            list(results)


async def test_an_error_of_a_call_that_is_being_cancelled_is_logged(backend, caplog):
    began = anyio.Event()

    async def untidy(item):
        try:
            began.set()
            await anyio.sleep_forever()
        finally:
            raise ValueError("in the clean-up")

    async with trpc.map(untidy, [1]):
        await began.wait()
    assert "in the clean-up" in caplog.text


@iterators
async def test_an_error_of_items_that_are_being_closed_is_logged(backend, source, caplog):
    def plain():
        try:
            yield from itertools.count()
        finally:
            raise ValueError("in the clean-up")

    async def asynchronous():
        try:
            while True:
                yield 1
        finally:
            raise ValueError("in the clean-up")

    async with trpc.map(same, plain() if source is plain_items else asynchronous()) as results:
        await anext(results)
    assert "in the clean-up" in caplog.text


async def test_items_that_block_hold_up_neither_the_loop_nor_a_result(backend):
    inbox = queue.Queue()
    inbox.put(0)
    async with trpc.map(same, iter(lambda: inbox.get(timeout=PATIENCE), 5)) as results:
        async for number in results:
            inbox.put(number + 1)
    assert number == 4


def test_a_script_can_leave_a_map_whose_items_block_for_ever():
    inbox = queue.Queue()
    inbox.put(0)
    with blocking_client_of(Probe()) as client:
        with trpc.map(client.echo, iter(inbox.get, None)) as results:
            assert next(results) == 0
    inbox.put(None)
    for thread in map_threads():
        thread.join(PATIENCE)
    assert map_threads() == []


@iterators
@pytest.mark.parametrize("form", ["method", "lambda", "async def", "middleware"])
async def test_an_iterator_may_fill_one_object_with_each_item(backend, source, form):
    def refilled():
        record = {"array": np.zeros(10_000)}
        for number in range(40):
            record["number"] = record["array"][:] = number
            yield record

    async def slow(request, proceed):
        await anyio.lowlevel.checkpoint()
        return await proceed()

    async def wrapper(record):
        return await client.echo(record)

    async with client_of(Probe(), middleware=[slow] if form == "middleware" else []) as client:
        function = {"lambda": lambda r: client.echo(r), "async def": wrapper}.get(form, client.echo)
        async with trpc.map(function, source(refilled())) as results:
            arrived = [(record["number"], record["array"][-1]) async for record in results]
    assert arrived == [(number, number) for number in range(40)]


async def test_the_items_may_be_a_generator_that_is_inside_a_map_of_its_own(backend):
    async def stage():
        async with trpc.map(same, itertools.count(1), limit=2) as numbers:
            async for number in numbers:
                yield number

    async with trpc.map(invert, stage(), limit=2) as results:
        assert [await anext(results), await anext(results)] == [1, 0.5]
    assert map_threads() == []


@pytest.mark.parametrize("between", [lambda results: results, plain_items])
def test_a_scripts_maps_chain(between):
    with blocking_client_of(Probe()) as first, blocking_client_of(Probe()) as second:
        with (
            trpc.map(first.echo, first.count(100), limit=3) as once,
            trpc.map(first.echo, between(once), limit=3) as twice,
            trpc.map(second.echo, between(twice), limit=3) as thrice,
        ):
            assert list(thrice) == list(range(100))


def test_closing_the_client_fails_its_map():
    with blocking_client_of(Probe()) as client:
        with trpc.map(client.echo, itertools.count(), return_exceptions=True) as results:
            next(results)
            client.close()
            with pytest.raises(trpc.RPCCancelled):
                list(results)
        with trpc.map(client.echo, [1]) as results, pytest.raises(trpc.RPCCancelled):
            list(results)


def test_the_function_and_the_items_see_the_callers_context():
    variable = contextvars.ContextVar("variable")
    variable.set("set")

    async def pair(item):
        return item, variable.get()

    with trpc.map(pair, (variable.get() for _ in range(1))) as results:
        assert list(results) == [("set", "set")]


def test_a_progress_bar_has_a_total_if_the_items_have_a_length():
    for items, total in [(range(3), 3), (plain_items(range(3)), None)]:
        with trpc.map(same, items) as results:
            bar = tqdm(results, file=io.StringIO())
            assert (list(iter(bar)), bar.total) == ([0, 1, 2], total)


async def test_a_progress_bar_follows_an_async_map(backend):
    async with trpc.map(same, range(3)) as results:
        bar = async_tqdm(results, file=io.StringIO())
        assert (await collect(bar), bar.total) == ([0, 1, 2], 3)


async def test_a_function_that_does_not_fit_gets_a_clear_error(backend):
    with pytest.raises(TypeError, match="async function that returns"):
        trpc.map(async_items, [1])
    for items in ([1], plain_items([1]), async_items([1])):
        async with trpc.map(abs, items, return_exceptions=True) as results:
            with pytest.raises(TypeError, match=r"abs.* returned a value of type int"):
                await collect(results)
    async with client_of(Probe()) as client, trpc.map(client.count, [1]) as results:
        with pytest.raises(trpc.RPCStreamingError, match="'count' is a stream"):
            await collect(results)


async def test_other_mistakes_get_clear_errors(backend):
    with pytest.raises(ValueError, match="limit"):
        trpc.map(same, [1], limit=0)
    with pytest.raises(TypeError, match="type int"):
        trpc.map(same, 1)
    with pytest.raises(TypeError, match="is a block"):
        list(trpc.map(same, [1]))
    with pytest.raises(TypeError, match="enter the first"):
        trpc.map(same, trpc.map(same, [1]))
    async with (block := trpc.map(same, [1])) as results:
        with pytest.raises(RuntimeError, match="would block the event loop"):
            list(results)
    with pytest.raises(RuntimeError, match="only once"), block:
        pass
    async with client_of(Probe()) as client:
        with pytest.raises(RuntimeError, match="would block"), trpc.map(client.echo, [1]):
            pass


async def test_a_pipeline_keeps_its_order_through_a_bad_record_and_a_killed_member(backend):
    assert await run_pipeline(3000) == []
