import anyio
import pytest

import trpc
from gpu_worker import RpcWorker

from .clients import deltas_of, scripted, tokens_of
from .scripted_engine import ScriptedEngine

ENGINE_THREAD = "gpu_worker engine"


async def test_an_engines_endpoint_runs_on_its_thread_and_sees_its_call(backend):
    async with scripted() as (llm, _):
        assert await llm.whereabouts() == (ENGINE_THREAD, "whereabouts")
        with pytest.raises(trpc.RPCRemoteError, match="argument"):
            await llm.whereabouts(1)
        with pytest.raises(trpc.RPCMethodNotFound):
            await llm.step()


async def test_an_endless_stream_runs_between_steps_and_closes_on_that_thread(backend):
    async with scripted() as (llm, _):
        async with llm.count().remote_streaming() as stream:
            assert await anext(stream) == (ENGINE_THREAD, 0)
            assert await tokens_of(llm, "x", max_tokens=3) == [0, 1, 2]
        async for _ in llm.fetch_stats_loop_async():
            if threads := await llm.streams_closed_on():
                break
        assert threads == [ENGINE_THREAD]


async def test_a_future_answers_its_caller_later_and_is_cancelled_with_it(backend):
    outcomes = []

    async def wait_for_promise(task_status):
        with anyio.CancelScope() as scope:
            task_status.started(scope)
            try:
                outcomes.append(await handlers["promise"]())
            except LookupError as error:
                outcomes.append(str(error))
        ended.set()

    async with RpcWorker(ScriptedEngine) as worker, anyio.create_task_group() as tasks:
        await worker.setup_engine()
        handlers, ended = worker._all_endpoints(), anyio.Event()
        scopes = [await tasks.start(wait_for_promise) for _ in range(3)]
        await worker.info()  # Jobs run in order, so all three promises have been made.
        scopes[0].cancel()
        await ended.wait()
        assert await handlers["settle"]() == [True, False, False]
    assert sorted(outcomes) == ["broken", "kept"]


async def test_at_shutdown_a_stream_closes_before_its_engine(backend):
    engine = ScriptedEngine()
    async with (
        RpcWorker(lambda: engine) as worker,
        trpc.serve(worker, "tcp://127.0.0.1:0") as server,
    ):
        async with trpc.connect(server.address) as llm:
            await llm.setup_engine()
            async with llm.count().remote_streaming() as stream:
                await anext(stream)
                await llm.shutdown()
                await server.wait_closed()
    assert engine.streams_closed_on() == [ENGINE_THREAD]


async def test_a_stream_that_outlives_a_failed_engine_gets_the_cause(backend):
    with pytest.raises(MemoryError):
        async with RpcWorker(ScriptedEngine) as worker:
            await worker.setup_engine()
            stream = worker._all_endpoints()["count"]()
            await anext(stream)
            with pytest.raises(MemoryError):
                await deltas_of(worker, "raise")
            with pytest.raises(MemoryError):
                await anext(stream)
            with pytest.raises(RuntimeError, match="has failed: out of memory"):
                await worker.health()


class Adder:
    @trpc.endpoint
    def add(self, a, b):
        return a + b


async def test_an_engine_that_generates_no_text_needs_only_its_endpoints():
    async with RpcWorker(Adder) as worker, trpc.serve(worker, "tcp://127.0.0.1:0") as server:
        async with trpc.connect(server.address) as adder:
            await adder.setup_engine()
            assert await adder.add(1, 2) == 3
            assert await adder.info() == {"model": "Adder", "ranks": 1}
            assert await adder.health() is None
            with pytest.raises(trpc.RPCStreamingError, match="generates no text; it offers add"):
                await deltas_of(adder, "x")


class Clashing:
    @trpc.endpoint
    def shutdown(self): ...


async def test_an_endpoint_that_takes_the_name_of_the_workers_fails_the_load():
    with pytest.raises(ValueError, match=r"rename Clashing\.shutdown"):
        async with RpcWorker(Clashing) as worker:
            await worker.setup_engine()
