"""A batch that raises: who gets what, what is run again, and what is kept."""

import asyncio
import gc
import weakref

import anyio
import numpy
import pydantic
import pytest

import trpc
from trpc.testing import joined

from .faults.watching import Outcomes, error_of
from .journal import Journal
from .probe import served


@trpc.register
class BadText(ValueError):
    def __init__(self, text):
        super().__init__()
        self.text = text

    def __str__(self):
        return f"cannot parse {self.text}"


def raise_own_class(text):
    raise BadText(text)


def raise_with_cause(text):
    raise LookupError("no such text") from KeyError(text)


def raise_group(text):
    raise ExceptionGroup(text, [KeyError(text)])


def raise_overloaded(text):
    raise trpc.RPCOverloaded(text)


async def call_from_two_clients(function, *items):
    async with served({"parse": function}) as (server, one):
        async with trpc.connect(server.address) as other, anyio.create_task_group() as tasks:
            calls = Outcomes(tasks)
            for client, item in zip((one, other), items, strict=True):
                calls.start(client.parse(item))
    return calls


@pytest.mark.parametrize(
    ("parse", "kind"),
    [
        (int, ValueError),
        (open, FileNotFoundError),
        (lambda text: f"{text} é".encode("ascii"), UnicodeEncodeError),
        (pydantic.TypeAdapter(int).validate_python, ValueError),
        (raise_own_class, BadText),
        (raise_with_cause, LookupError),
        (raise_group, ExceptionGroup),
    ],
)
async def test_callers_of_several_connections_get_the_type_and_the_log_gets_the_rest(
    parse, kind, caplog
):
    @trpc.batched(max_size=2, max_wait=3600)
    def function(texts):
        parse(max(texts))

    for error in await call_from_two_clients(function, "secret", "2"):
        assert isinstance(error.cause, kind)
        assert "secret" not in f"{error} {error.traceback} {error.cause.args} {vars(error.cause)}"
        assert "server's log" in error.traceback
    [record] = caplog.records
    assert isinstance(record.exc_info[1], kind)
    assert "in function" in caplog.text


async def test_a_batch_of_several_connections_can_still_refuse_them():
    function = trpc.batched(max_size=2, max_wait=3600)(lambda texts: raise_overloaded(max(texts)))
    for error in await call_from_two_clients(function, "secret", "2"):
        assert type(error) is trpc.RPCOverloaded
        assert "secret" not in str(error)


@pytest.mark.parametrize("through", ["a handler", "another batch"])
async def test_an_input_does_not_reach_another_client_through_other_code(through):
    @trpc.batched(max_size=2, max_wait=3600)
    def inner(texts):
        return [int(max(texts))] * 2

    async def report(text):
        try:
            return await inner(text)
        except ValueError as error:
            return str(error)

    async def report_all(texts):
        return [await report(texts[0])]

    own_batches = {text: trpc.batched()(report_all) for text in ("secret", "2")}

    async def parse(text):
        return await (report if through == "a handler" else own_batches[text])(text)

    reports = await call_from_two_clients(parse, "secret", "2")
    assert ["server's log" in report for report in reports] == [True, True]


@pytest.mark.parametrize("is_async", [False, True])
async def test_an_idempotent_batch_is_split_until_a_bad_item_fails_alone(backend, is_async):
    runs = []

    def invert(numbers):
        runs.append(numbers)
        return [1 / number for number in numbers]

    async def invert_async(numbers):
        return invert(numbers)

    batched = trpc.batched(max_size=4, max_wait=3600, idempotent=True)
    async with joined({"invert": batched(invert_async if is_async else invert)}) as client:
        async with anyio.create_task_group() as tasks:
            calls = Outcomes(tasks)
            for number in (1, 0, 2, 4):
                calls.start(client.invert(number))
                await anyio.wait_all_tasks_blocked()
    assert runs == [[1, 0, 2, 4], [1, 0], [1], [0], [2, 4]]
    [error] = [call for call in calls if isinstance(call, trpc.RPCError)]
    assert repr(error.cause) == "ZeroDivisionError('division by zero')"
    assert sorted(call for call in calls if call is not error) == [0.25, 0.5, 1]


async def test_an_item_that_fails_alone_gets_its_whole_error():
    batched = trpc.batched(max_size=2, max_wait=3600, idempotent=True)
    calls = await call_from_two_clients(batched(lambda texts: [*map(int, texts)]), "mine", "2")
    calls.remove(2)
    assert "'mine'" in str(calls[0].cause)


async def test_a_caller_that_left_is_not_run_again(backend):
    runs, journal = [], Journal()

    @trpc.batched(max_size=2, max_wait=3600, idempotent=True)
    def echo(items):
        runs.append(sorted(items))
        journal.note("began")
        journal.block("left")
        if len(items) > 1:
            raise MemoryError
        return items

    async with anyio.create_task_group() as tasks:
        (calls := Outcomes(tasks)).start(echo("stays"))
        async with anyio.create_task_group() as leaving:
            leaving.start_soon(echo, "leaves")
            await journal.wait("began")
            leaving.cancel_scope.cancel()
        journal.note("left")
    assert (calls, runs) == (["stays"], [["leaves", "stays"], ["stays"]])


async def test_a_half_whose_callers_have_left_is_cancelled_and_the_other_half_runs(backend):
    journal = Journal()

    @trpc.batched(max_size=2, max_wait=3600, idempotent=True)
    async def echo(items):
        if len(items) > 1:
            raise MemoryError
        if items == ["hangs"]:
            journal.note("began")
            await anyio.sleep_forever()
        return items

    async with anyio.create_task_group() as tasks, anyio.create_task_group() as leaving:
        leaving.start_soon(echo, "hangs")
        await anyio.wait_all_tasks_blocked()
        (calls := Outcomes(tasks)).start(echo("stays"))
        await journal.wait("began")
        leaving.cancel_scope.cancel()
    assert calls == ["stays"]


async def test_an_error_that_no_caller_stayed_for_is_logged(backend, caplog):
    journal = Journal()

    @trpc.batched()
    def fail(items):
        journal.note("began")
        journal.block("left")
        raise KeyError("too late")

    async with joined({"fail": fail}):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(fail, 1)
            await journal.wait("began")
            tasks.cancel_scope.cancel()
        journal.note("left")
    assert "KeyError: 'too late'" in caplog.text


@pytest.mark.parametrize("error", [SystemExit, StopIteration, asyncio.CancelledError])
@pytest.mark.parametrize("is_async", [False, True])
async def test_an_exit_or_the_like_fails_its_batch_and_the_next_one_runs(backend, error, is_async):
    def echo(items):
        if items == ["bad"]:
            raise error
        return items

    async def echo_async(items):
        return echo(items)

    async with joined({"echo": trpc.batched()(echo_async if is_async else echo)}) as client:
        await error_of(client.echo("bad"), trpc.RPCRemoteError)
        assert await client.echo("good") == "good"


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("ending", ["returns", "raises", "returns errors", "is split"])
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_batch_keeps_nothing_alive_once_it_has_ended(
    backend, ending, is_async, no_cycle_collector
):
    references, alive_at_each_start = [], []

    def layer():
        activations = numpy.zeros(10)
        references.append(weakref.ref(activations))
        if ending != "returns":
            raise MemoryError

    def predict(rows):
        alive_at_each_start.append(sum(reference() is not None for reference in references))
        inputs.extend(map(weakref.ref, rows))
        try:
            layer()
        except MemoryError as error:
            if ending == "returns errors":
                return [error] * len(rows)
            raise RuntimeError("out of memory") from error
        return [0] * len(rows)

    async def predict_async(rows):
        return predict(rows)

    async def wait():
        pass

    inputs = []
    batched = trpc.batched(max_size=2, max_wait=3600, idempotent=ending == "is split")
    service = {"predict": batched(predict_async if is_async else predict), "wait": wait}
    async with joined(service) as client:
        async with anyio.create_task_group() as tasks:
            for _ in range(4):
                Outcomes(tasks).start(client.predict(numpy.ones(3)))
        with anyio.fail_after(5):  # its thread lets go of its job a moment after the answer
            while any(reference() is not None for reference in inputs):
                await client.wait()
    assert len(alive_at_each_start) >= 2
    assert not any(alive_at_each_start)


async def test_freeing_an_errors_frames_does_not_close_the_generator_that_caught_it():
    def keeper():
        try:
            raise KeyError
        except KeyError as error:
            yield error
        yield "still open"

    @trpc.batched()
    def fail(items):
        raise items[0]

    await error_of(fail(next(generator := keeper())), KeyError)
    assert next(generator) == "still open"


async def test_a_split_batch_gets_its_arguments_as_they_were_sent(backend):
    @trpc.batched(max_size=3, max_wait=60, idempotent=True)
    def scale(images):
        for image in images:
            image /= 255
        return numpy.stack([image.reshape(2, 2) for image in images]).mean(axis=(1, 2))

    async with joined({"scale": scale}) as client, anyio.create_task_group() as tasks:
        outcomes = Outcomes(tasks)
        for size in (4, 4, 5):
            outcomes.start(client.scale(numpy.full(size, 255.0)))
    assert [each for each in outcomes if not isinstance(each, ValueError)] == [1, 1]


async def test_a_batch_that_has_read_streams_is_not_split(backend):
    @trpc.batched(max_size=3, max_wait=60, idempotent=True)
    async def total(streams):
        return [sum([number async for number in stream]) for stream in streams]

    async def upload(*items):
        for item in items:
            yield item

    async with joined({"total": total}) as client, anyio.create_task_group() as tasks:
        outcomes = Outcomes(tasks)
        for items in ([1, 2], [10, 20], ["x"]):
            outcomes.start(client.total(upload(*items)))
    assert [isinstance(outcome, TypeError) for outcome in outcomes] == [True] * 3
