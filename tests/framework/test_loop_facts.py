"""What the runtime relies on Python, asyncio and anyio to do."""

import asyncio
import concurrent.futures
import contextlib
import weakref

import anyio
import pytest

on_asyncio = pytest.mark.parametrize("backend", ["asyncio"])


@on_asyncio
async def test_a_task_is_cancelled_once_so_its_cleanup_can_await(backend):
    cleaned = []

    async def work():
        try:
            await anyio.sleep_forever()
        finally:
            for _ in range(3):
                await asyncio.sleep(0)
            cleaned.append("task")

    task = asyncio.create_task(work())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert cleaned == ["task"]


@on_asyncio
async def test_anyio_names_a_tasks_parent_by_the_id_of_the_native_task(backend):
    parents = []

    async def child():
        parents.append(anyio.get_current_task().parent_id)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(child)
    assert parents == [id(asyncio.current_task())]


def test_the_locals_of_an_exceptions_frames_are_freed_once_it_has_been_handled():
    references = []

    def fail():
        local = set()
        references.append(weakref.ref(local))
        raise KeyError

    with contextlib.suppress(KeyError):
        fail()
    assert references[0]() is None


def test_a_future_can_be_cancelled_only_while_it_is_pending():
    pending, running = concurrent.futures.Future(), concurrent.futures.Future()
    running.set_running_or_notify_cancel()
    assert (pending.cancel(), running.cancel()) == (True, False)
