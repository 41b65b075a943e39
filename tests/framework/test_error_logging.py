"""An error that no caller waits for, such as one raised during cancellation, is logged."""

import asyncio
import itertools
import logging

import anyio
import pytest
import trio

import trpc
from trpc.testing import joined

from .faults.watching import error_of
from .journal import Journal
from .probe import Probe, blocking_client_of, client_of, offering, settle


class Fatal(BaseException):
    pass


each_kind_of_error = pytest.mark.parametrize("kind", [KeyError, SystemExit, Fatal])


@pytest.fixture
def log():
    """A journal of the types of the errors that are logged, with each group taken apart."""
    journal = Journal()

    def note(error):
        if isinstance(error, BaseExceptionGroup):
            for part in error.exceptions:
                note(part)
        else:
            journal.note(type(error))

    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: note(record.exc_info and record.exc_info[1])
    logging.getLogger("trpc").addHandler(handler)
    yield journal
    logging.getLogger("trpc").removeHandler(handler)


async def fail_in_cleanup(kind, journal):
    try:
        journal.note("began")
        await anyio.sleep_forever()
    finally:
        raise kind("in cleanup")


async def leave_once_it_has_begun(call, journal):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call.remote_async)
        await journal.wait("began")
        tasks.cancel_scope.cancel()


@each_kind_of_error
async def test_a_cancelled_handlers_error_is_logged(backend, kind, log):
    journal = Journal()

    async def work():
        await fail_in_cleanup(kind, journal)

    async with client_of(offering(work)) as client:
        await leave_once_it_has_begun(client.work(), journal)
        await log.wait(kind)
        await settle(client)
    assert log.entries == [kind]


@pytest.mark.parametrize("does_child_fail", [False, True])
async def test_cancellations_in_a_group_hide_no_error_and_are_none(backend, does_child_fail, log):
    journal = Journal()

    async def work():
        try:
            journal.note("began")
            await anyio.sleep_forever()
        except anyio.get_cancelled_exc_class() as cancelled:
            errors = [cancelled, KeyError()] if does_child_fail else [cancelled]
            raise BaseExceptionGroup("as from a nursery", errors) from None
        finally:
            journal.note("ended")

    async with client_of(offering(work)) as client:
        await leave_once_it_has_begun(client.work(), journal)
        await journal.wait("ended")
        await settle(client)
    assert KeyError in log.entries if does_child_fail else not log.entries


@each_kind_of_error
async def test_a_cancelled_async_sources_error_is_logged(backend, kind, log):
    journal = Journal()

    async def source():
        yield 1
        await fail_in_cleanup(kind, journal)

    async with client_of(Probe()) as client:
        await leave_once_it_has_begun(client.total(source()), journal)
        await log.wait(kind)
        await settle(client)
    assert log.entries == [kind]


@each_kind_of_error
def test_a_stopped_plain_sources_error_is_logged(kind, log):
    def source():
        try:
            yield from itertools.count()
        finally:
            raise kind("in cleanup")

    with blocking_client_of(Probe()) as client:
        with client.double(source()).remote_streaming() as stream:
            assert next(stream) == 0
        log.block(kind)
    assert log.entries == [kind]


@each_kind_of_error
def test_the_error_of_a_cancelled_futures_middleware_is_logged(kind, log):
    journal = Journal()

    async def middleware(request, proceed):
        await fail_in_cleanup(kind, journal)

    with blocking_client_of(Probe(), middleware=[middleware]) as client:
        future = client.echo().remote_future()
        journal.block("began")
        assert future.cancel()
        log.block(kind)
    assert log.entries == [kind]


@pytest.mark.parametrize("method", ["in_task", "in_thread"])
async def test_an_error_that_comes_after_the_deadline_is_logged(mock_clock, method, log):
    journal = Journal()

    async def in_task():
        await fail_in_cleanup(KeyError, journal)

    def in_thread():
        journal.note("began")
        journal.block("timed out")
        raise KeyError

    async with joined(offering(in_task, in_thread)) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(error_of, client[method]().remote_async(timeout=1), trpc.RPCTimeout)
            await journal.wait("began")
            mock_clock.jump(2)
        journal.note("timed out")
        await log.wait(KeyError)
    assert log.entries == [KeyError]


@pytest.mark.parametrize("error", [TimeoutError(), ExceptionGroup("", [trpc.RPCTimeout()])])
async def test_a_timeout_that_comes_with_the_deadline_is_not_logged(mock_clock, error, log):
    async def late():
        mock_clock.jump(2)
        raise error

    async with joined(offering(late)) as client:
        await error_of(client.late().remote_async(timeout=1), trpc.RPCTimeout)
        await settle(client)
    assert log.entries == []


async def test_the_error_of_a_thread_that_middleware_has_left_is_logged(backend, log):
    journal = Journal()

    def fails():
        journal.note("began")
        journal.block("left")
        raise KeyError

    async def leave(request, proceed):
        if request.method == "fails":
            async with anyio.create_task_group() as attempt:
                attempt.start_soon(proceed)
                await journal.wait("began")
                attempt.cancel_scope.cancel()
            journal.note("left")
            return await client.echo_in_thread("fallback")  # once the only thread is free
        return await proceed()

    options = {"middleware": [leave], "num_workers": 1}
    async with client_of(offering(fails), server=options) as client:
        assert await client.fails() == "fallback"
    assert log.entries == [KeyError]


@pytest.mark.parametrize("kind", [KeyError, SystemExit, asyncio.CancelledError])
async def test_an_on_close_callback_fails_alone(backend, kind, log, make_address):
    journal = Journal()

    def fail():
        raise kind

    async def watch():
        trpc.current_call().peer.on_close(fail)
        trpc.current_call().peer.on_close(lambda: journal.note("called"))

    async with trpc.serve(offering(watch), make_address("unix")) as server:
        async with trpc.connect(server.address) as client:
            await client.watch()
        await journal.wait("called")
    assert log.entries == [kind]


@pytest.mark.parametrize("backend", ["trio"])
async def test_a_cancel_scope_that_a_handler_leaves_open_crashes_no_server(backend, log):
    async def careless():
        trio.CancelScope().__enter__()  # as a generator does that yields inside one

    async with client_of(offering(careless)) as client:
        await client.careless()
        await log.wait(RuntimeError)
        assert await client.echo(1) == 1
