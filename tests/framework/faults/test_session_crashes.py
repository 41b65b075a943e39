"""A server that crashes still rolls back each plain session, and leaves none to the collector."""

import queue
import threading
from contextlib import AsyncExitStack

import anyio
import pytest

import trpc

from .watching import PATIENCE


class Store:
    def __init__(self):
        self.outcomes = queue.Queue(10)
        self.is_opening, self.may_open = threading.Event(), threading.Event()

    @trpc.session
    def open(self):
        self.is_opening.set()
        self.may_open.wait(PATIENCE)
        try:
            yield Store()
        except BaseException as error:
            self.outcomes.put(type(error))
            raise


async def crash_after(store, address, has_begun, sessions):
    async def hold(opened):
        async with trpc.connect(address) as client, AsyncExitStack() as stack:
            with pytest.raises(trpc.RPCError):
                for _ in range(sessions):
                    await stack.enter_async_context(client.open())
                opened.set()
                await anyio.sleep_forever()

    async def crash(task):
        raise ZeroDivisionError

    async with anyio.create_task_group() as tasks:
        with pytest.raises(ZeroDivisionError):
            async with trpc.serve(store, address, num_workers=1) as server:
                tasks.start_soon(hold, opened := anyio.Event())
                await has_begun(opened)
                server._dispatcher.nursery.start(crash, "a task with a bug")
                await server.wait_closed()
        tasks.cancel_scope.cancel()


async def test_more_sessions_than_threads(backend, make_address):
    store = Store()
    store.may_open.set()
    await crash_after(store, make_address("unix"), lambda opened: opened.wait(), sessions=4)
    assert [store.outcomes.get_nowait() for _ in range(4)] == [trpc.RPCCancelled] * 4


async def test_a_session_that_is_still_opening(backend, make_address):
    async def has_begun(opened):
        await anyio.to_thread.run_sync(store.is_opening.wait)

    store = Store()
    await crash_after(store, make_address("unix"), has_begun, sessions=1)
    store.may_open.set()
    assert store.outcomes.get(timeout=PATIENCE) is trpc.RPCCancelled
