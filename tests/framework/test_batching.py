"""`@trpc.batched`: callers send one item, and share one run of the function."""

import functools
import queue
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import anyio
import anyio.to_thread
import numpy
import pytest
import trio
import trio.testing

import trpc
from trpc.testing import joined

from .faults.watching import PATIENCE, Outcomes, error_of


def answer(number):
    if number == "raise":
        raise KeyError("the whole batch")
    return ValueError(number) if number < 0 else number * 2


class Plain:
    """Each batch waits until the test lets it end."""

    def __init__(self):
        self.started = queue.SimpleQueue()
        self.may_end = threading.Semaphore(0)

    @trpc.batched(max_size=3)
    def double(self, numbers: list[int]) -> list[int]:
        """Twice the number."""
        self.started.put(numbers)
        assert self.may_end.acquire(timeout=PATIENCE)
        return [answer(number) for number in numbers]

    async def ping(self):
        pass

    async def _next_batch(self):
        return await anyio.to_thread.run_sync(self.started.get, True, PATIENCE)


class Async(Plain):
    @trpc.batched(max_size=3)
    async def double(self, numbers):
        self.started.put(numbers)
        assert await anyio.to_thread.run_sync(self.may_end.acquire, True, PATIENCE)
        return [answer(number) for number in numbers]


@pytest.fixture(params=[Plain, Async])
def service(request):
    return request.param()


async def queue_up(client, calls, *numbers):
    for number in numbers:
        calls.start(client.double(number))
        await anyio.wait_all_tasks_blocked()
    await client.ping()


async def test_the_next_batch_is_what_arrived_meanwhile_up_to_its_size(service, backend):
    async with joined(service) as client, anyio.create_task_group() as tasks:
        calls = Outcomes(tasks)
        calls.start(client.double(0))
        assert await service._next_batch() == [0]
        await queue_up(client, calls, 1, 2, 3, 4)
        assert service.started.empty()
        service.may_end.release(3)
        assert [await service._next_batch() for _ in range(2)] == [[1, 2, 3], [4]]
        while len(calls) < 5:
            await client.ping()
    assert sorted(calls) == [0, 2, 4, 6, 8]


async def test_an_exception_in_a_place_fails_that_caller_and_raising_fails_that_batch(
    service, backend
):
    async with joined(service) as client:
        async with anyio.create_task_group() as tasks:
            calls = Outcomes(tasks)
            await queue_up(client, calls, 0, 1, -2, 3, 4, "raise", 5, 6)
            service.may_end.release(4)
    errors = sorted(repr(call.cause) for call in calls if isinstance(call, trpc.RPCError))
    assert errors == ["KeyError('the whole batch')"] * 3 + ["ValueError(-2)"]
    assert sorted(call for call in calls if isinstance(call, int)) == [0, 2, 6, 12]


async def test_a_caller_that_left_is_dropped_and_one_that_leaves_spoils_no_batch(service, backend):
    async with joined(service) as client:
        async with anyio.create_task_group() as tasks:
            calls = Outcomes(tasks)
            await queue_up(client, calls, 0)
            async with anyio.create_task_group() as leaving_late:
                await queue_up(client, Outcomes(leaving_late), 1)
                async with anyio.create_task_group() as leaving_early:
                    await queue_up(client, Outcomes(leaving_early), 2)
                    leaving_early.cancel_scope.cancel()
                await queue_up(client, calls, 3)
                service.may_end.release()
                assert [await service._next_batch() for _ in range(2)] == [[0], [1, 3]]
                leaving_late.cancel_scope.cancel()
            await client.ping()
            service.may_end.release()
    assert calls == [0, 6]


async def test_an_async_batch_is_cancelled_once_all_its_callers_have_left(backend):
    started, ended = anyio.Event(), anyio.Event()

    @trpc.batched(max_size=2, max_wait=3600)
    async def hang(items):
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            ended.set()

    async with joined({"hang": hang}) as client:
        async with anyio.create_task_group() as tasks:
            for item in "ab":
                Outcomes(tasks).start(client.hang(item))
            await started.wait()
            tasks.cancel_scope.cancel()
        with anyio.fail_after(PATIENCE):
            await ended.wait()


async def test_a_batch_does_not_take_on_the_deadline_of_one_caller(backend):
    async def time_left():
        return trpc.current_call().time_left

    async with joined({"time_left": time_left}) as inner:

        @trpc.batched()
        async def ask(items):
            return [await inner.time_left() for _ in items]

        async with joined({"ask": ask}) as client:
            assert await client.ask(1).remote_async(timeout=PATIENCE) is None


async def test_max_wait_counts_from_the_oldest_item_and_a_full_batch_waits_no_more(autojump_clock):
    seen = []

    @trpc.batched(max_size=3, max_wait=10)
    async def note(items):
        seen.append((trio.current_time(), items))
        return items

    async with trio.open_nursery() as nursery:
        for item, pause in enumerate([6, 6, 1, 1, 0]):
            nursery.start_soon(note, item)
            await trio.sleep(pause)
    assert seen == [(10, [0, 1]), (14, [2, 3, 4])]


class Table:
    """As a DataFrame is: its length counts its rows, and iterating gives its columns' names."""

    shape = (1, 1)

    def __len__(self):
        return 1

    def __iter__(self):
        return iter(["label"])


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([1, 2], "list of length 2 for a batch of 1"),
        (None, "not NoneType"),
        ("a", "not str"),
        ({"label": [1]}, "not dict"),
        ({"label": [1]}.keys(), "not dict_keys"),
        (namedtuple("Scores", "values")([1]), "not Scores"),
        (Table(), "not Table"),
        (numpy.array(1), "not ndarray"),
    ],
)
async def test_a_result_of_the_wrong_length_or_kind_is_an_error_that_says_so(results, message):
    async with joined({"bad": trpc.batched()(lambda items: results)}) as client:
        assert message in str(await error_of(client.bad(0), trpc.RPCRemoteError))


async def test_each_parameter_is_a_list_and_a_call_that_does_not_fit_fails_alone():
    @trpc.batched(max_size=2, max_wait=3600)
    def scale(rows, /, factor=10, *, offset=0):
        return numpy.array(rows) * numpy.array(factor)[:, None] + numpy.array(offset)[:, None]

    async with joined({"scale": scale}) as client:
        async with anyio.create_task_group() as tasks:
            calls = Outcomes(tasks)
            calls.start(client.scale([1, 2]))
            assert "'colour'" in str(await error_of(client.scale([0, 0], colour=1)))
            calls.start(client.scale([3, 4], 2, offset=1))
    assert sorted(row.tolist() for row in calls) == [[7, 9], [10, 20]]


def passed_on(method):
    @functools.wraps(method)
    async def wrapper(*args):
        return await method(*args)

    return wrapper


class Named:
    __slots__ = ("name",)

    def __init__(self, name):
        self.name = name

    @trpc.endpoint
    @trpc.batched(max_size=2, max_wait=3600)
    def outer(self, items):
        return [(self.name, sorted(items))] * 2

    @trpc.batched(max_size=2, max_wait=3600)
    @trpc.endpoint
    def inner(self, items):
        return [(self.name, sorted(items))] * 2

    @passed_on
    @trpc.batched(max_size=2, max_wait=3600)
    def wrapped(self, items):
        return [(self.name, sorted(items))] * 2


@pytest.mark.parametrize("method", ["outer", "inner", "wrapped"])
async def test_each_instance_has_its_own_batches_also_when_called_locally(method):
    first, second = Named("first"), Named("second")
    assert set(trpc.endpoints(first)) == {"outer", "inner"}
    async with anyio.create_task_group() as tasks:
        calls = Outcomes(tasks)
        for item, instance in enumerate([first, second, first, second]):
            calls.start(getattr(instance, method)(item))
    assert sorted(calls) == [("first", [0, 2])] * 2 + [("second", [1, 3])] * 2


async def test_a_runner_chooses_the_thread_and_a_caller_that_left_meanwhile_is_dropped():
    may_start = anyio.Event()

    @trpc.batched(max_size=2, max_wait=3600)
    def where(items):
        return [(items, threading.current_thread().name)] * len(items)

    with ThreadPoolExecutor(1, "chosen") as executor:

        async def runner(job):
            await may_start.wait()
            return await anyio.to_thread.run_sync(executor.submit(job).result)

        moved = where.with_runner(runner)
        async with anyio.create_task_group() as tasks:
            calls = Outcomes(tasks)
            calls.start(moved("stays"))
            await anyio.wait_all_tasks_blocked()
            async with anyio.create_task_group() as leaving:
                leaving.start_soon(moved, "leaves")
                await anyio.wait_all_tasks_blocked()
                leaving.cancel_scope.cancel()
            may_start.set()
    assert calls == [(["stays"], "chosen_0")]


async def test_describe_shows_the_signature_of_one_item():
    async with joined(Plain()) as client:
        method = (await trpc.connection(client).describe())["methods"][0]
    assert (method["signature"], method["doc"]) == ("(numbers: int) -> int", "Twice the number.")


def test_what_cannot_be_batched_is_refused_where_it_is_defined():
    def stream(items):
        yield items

    for function, reason in [
        (stream, "is a stream"),
        (lambda *items: items, "name each parameter"),
        (lambda self: [], "needs a parameter"),
    ]:
        with pytest.raises(TypeError, match=reason):
            trpc.batched()(function)
    with pytest.raises(ValueError, match="max_size"):
        trpc.batched(max_size=0)
