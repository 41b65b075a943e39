"""Engines as users write them: with the least that will do, or with every optional part."""

import dataclasses
import inspect
import itertools
import math
import threading
import time
from concurrent.futures import Future

import anyio
import numpy as np
import pytest

import gpu_worker
import trpc
from gpu_worker import Delta, GenerationRequest, RpcWorker, SamplingParams

from .clients import connected, deltas_of, scripted, stats_when, tokens_of, until_live
from .processes import SCRIPTED, ends_within, run, serving
from .scripted_engine import ScriptedEngine

ENGINE_THREAD = "gpu_worker engine"


class Bare:
    """Only the two methods that an engine must have. It counts down from the prompt's token."""

    def __init__(self):
        self.left = {}

    def add_request(self, request):
        self.request = request
        self.left[request.id] = request.prompt_token_ids[0]

    def step(self):
        news = {id: Delta(f"{n} ", [n], None if n else "stop") for id, n in self.left.items()}
        self.left = {id: n - 1 for id, n in self.left.items() if n}
        return news


def engine_with(base=object, **members):
    return type("Mine", (base,), members)


async def coroutine(self): ...


def method(self, *args): ...


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (engine_with(add_request=method), r"no step\(\) method"),
        (engine_with(has_work=method, info=dict), r"no step\(\) method"),
        (engine_with(step=method), r"no engine: give it add_request\(\)"),
        (engine_with(Bare, step=coroutine), "Mine.step .* not `async def`"),
        (engine_with(Bare, stats={}), "Mine.stats must be a method"),
        (engine_with(Bare, abort_request=lambda self: 0), r"calls Mine.abort_request\(id\)"),
        (engine_with(Bare, supported_features="seed"), "must be a set of names"),
        (engine_with(Bare, supported_features={"update_weights"}), r"no update_weights\(\)"),
        (engine_with(Bare, supported_features={"chat_options"}), r"no tokenize\(\)"),
        (engine_with(gpu_worker.GeneratorEngine), r"no run\(\)"),
        (engine_with(gpu_worker.GeneratorEngine, run=method), "must set self.tokenizer"),
    ],
)
async def test_an_engine_that_cannot_work_is_refused_at_load_by_what_it_lacks(engine, message):
    with pytest.raises(TypeError, match=message):
        async with RpcWorker(engine) as worker:
            await worker.setup_engine()


async def test_with_no_optional_method_nothing_hangs_or_dies(backend):
    async with connected(Bare) as (llm, address):
        assert await tokens_of(llm, [2]) == [2, 1, 0]
        async with llm.generate([10**9]).remote_streaming() as endless:
            await anext(endless)
            await stats_when(llm, lambda stats: stats["numActiveRequests"] == 1)
        idle = await stats_when(llm, lambda stats: not stats["numActiveRequests"])
        assert idle["numCompletedRequests"] == 1
        async with gpu_worker.route([address]) as router:
            assert await tokens_of(router, [1]) == [1, 0]
        await llm.health()


class Doubler:
    """It has no `has_work`, and its step settles futures."""

    def __init__(self):
        self.waiting = []

    @trpc.endpoint
    def double(self, number):
        self.waiting.append((number, Future()))
        return self.waiting[-1][1]

    def step(self):
        number, future = self.waiting.pop()
        future.set_result(2 * number)


async def test_with_no_has_work_an_engine_is_stepped_while_it_owes_a_future():
    async with connected(Doubler) as (worker, _):
        assert [await worker.double(n) for n in (1, 2)] == [2, 4]


NEW_OPTIONS = {
    "logprobs": 0,
    "prompt_logprobs": 0,
    "stop_token_ids": [1],
    "min_tokens": 1,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "logit_bias": {1: 1},
    "chat_options": {"tools": []},
    "extra": {"a": 1},
}


async def test_with_no_features_the_basic_options_pass_and_the_rest_is_refused_by_name():
    async with connected(Bare, allow_updates=True) as (llm, _):
        assert await tokens_of(llm, [0], seed=1, stop="x", cache_salt="s", logit_bias={}) == [0]
        for name, value in NEW_OPTIONS.items():
            with pytest.raises(trpc.RPCStreamingError, match=f"Bare does not support {name}:"):
                await deltas_of(llm, [0], **{name: value})
        with pytest.raises(trpc.RPCRemoteError, match="does not support update_weights"):
            await llm.update_weights({})
        with pytest.raises(trpc.RPCRemoteError, match="unexpected keyword argument 'tempo'"):
            await deltas_of(llm, [0], tempo=1)
        await llm.submit(GenerationRequest(1, [0], SamplingParams(min_p=0.5)))
        [response] = await llm.fetch_responses()
        assert "does not support min_p" in response.error


class Echo(Bare):
    supported_features = frozenset(["max_tokens", "extra", "chat_options", "typo"])

    def tokenize(self, prompt, chat_options=None):
        return [len(chat_options or ())]

    def step(self):
        extra = {
            **self.request.extra,
            "type": type(self.request.sampling_params.max_tokens).__name__,
        }
        return {id: dataclasses.replace(d, extra=extra) for id, d in super().step().items()}


async def test_an_engine_gets_the_features_that_it_names_and_no_other(caplog):
    chat = [{"role": "user", "content": "hi"}]
    async with connected(Echo) as (llm, _):
        [delta] = await deltas_of(llm, [0], extra={"a": 1}, max_tokens=np.int64(2), top_p=1)
        assert delta.extra == {"a": 1, "type": "int"}
        assert await llm.tokenize(chat, chat_options={"a": 1, "b": 2}) == [2]
        for prompt, options, message in [
            ([0], {"seed": 0, "temperature": 0}, "does not support seed, temperature"),
            ([0], {"extra": 7}, "extra must be"),
            ("hi", {"chat_options": {"a": 1}}, "chat messages only"),
            (chat, {"chat_options": {"chat_template": "{{ 1 }}"}}, "cannot set 'chat_template'"),
            (chat, {"chat_options": {"tools": [[]] * 100_000}}, "too large"),
        ]:
            with pytest.raises(trpc.RPCStreamingError, match=message):
                await deltas_of(llm, prompt, **options)
    assert "names that mean nothing: ['typo']" in caplog.text


def test_generate_shows_every_sampling_option_with_its_default():
    shown = inspect.signature(RpcWorker.generate).parameters
    for option in dataclasses.fields(SamplingParams):
        assert shown[option.name].default == option.default


class Older(Bare):
    """Written before the worker had options and endpoints of these names."""

    def __init__(self, engine=None, fatal_timeout=None, allow_updates=None):
        self.given = [engine, fatal_timeout, allow_updates]

    @trpc.endpoint
    def update_weights(self, path):
        return [path, *self.given]


async def test_an_engines_own_names_win_over_the_workers_newer_ones():
    async with connected(Older, engine="v8", fatal_timeout="1h", allow_updates="yes") as (llm, _):
        assert await llm.update_weights("file") == ["file", "v8", "1h", "yes"]


def test_an_unknown_engine_is_refused_with_the_choices():
    with pytest.raises(ValueError, match="'tgi': use one of torch, vllm, transformers"):
        RpcWorker("a/model", engine="tgi")


class Waiting(Bare):
    """Its requests can run only once another thread says so."""

    def __init__(self, asked, ready, wakers):
        super().__init__()
        self.asked, self.ready = asked, ready
        wakers.append(gpu_worker.waker())

    def has_work(self):
        ready = self.ready.is_set()
        self.asked.append(ready)
        return ready and bool(self.left)


async def test_a_waker_has_a_sleeping_engine_asked_again(backend):
    asked, ready, wakers = [], threading.Event(), []
    async with connected(Waiting, asked=asked, ready=ready, wakers=wakers) as (llm, _):
        async with llm.generate([0]).remote_streaming() as stream:
            await stats_when(llm, lambda stats: stats["numActiveRequests"])
            ready.set()
            await anyio.to_thread.run_sync(wakers[0])
            assert (await anext(stream)).finish_reason == "stop"
    assert len(asked) < 15
    wakers[0]()  # Too late, and harmless.
    with pytest.raises(RuntimeError, match="on the engine's thread"):
        gpu_worker.waker()


class Uploads(ScriptedEngine):
    def __init__(self, **options):
        super().__init__(**options)
        self.total, self.batches = 0, []

    def add(self, number):
        self.total += number
        return self.total, threading.current_thread().name, trpc.current_call().method

    @trpc.endpoint
    async def running_totals(self, numbers):
        try:
            async for number in numbers:
                yield await gpu_worker.on_engine(self.add, number)
        finally:
            self.batches.append("closed")

    @trpc.endpoint
    async def add_one(self, number):
        return await gpu_worker.on_engine(self.add, number)

    @trpc.endpoint
    def sum_plainly(self, numbers):
        return sum(numbers)

    @trpc.endpoint
    @trpc.batched(max_size=4, max_wait=3600)
    def invert(self, numbers):
        where = len(numbers), threading.current_thread().name
        return [(1 / n, *where) if n else ZeroDivisionError("zero") for n in numbers]


async def test_an_async_endpoint_whose_sender_pauses_holds_up_nobody(backend):
    send, receive = anyio.create_memory_object_stream(1)
    with send, receive:
        async with connected(Uploads) as (llm, _), llm.running_totals(receive) as totals:
            await send.send(2)
            assert await anext(totals) == (2, ENGINE_THREAD, "running_totals")
            assert await tokens_of(llm, "x", max_tokens=3) == [0, 1, 2]
            assert await llm.add_one(1) == (3, ENGINE_THREAD, "add_one")
            with pytest.raises(trpc.RPCRemoteError, match="unsupported operand"):
                await llm.add_one("one")
            await send.send(4)
            assert (await anext(totals))[0] == 7
    with pytest.raises(RuntimeError, match="only within an engine's"):
        await gpu_worker.on_engine(print)


async def test_a_plain_endpoint_that_is_given_a_stream_warns_once(caplog):
    async def numbers():
        yield 1

    async with connected(Uploads) as (llm, _):
        assert await llm.sum_plainly([1]) == 1
        assert not caplog.text
        assert [await llm.sum_plainly(numbers()) for _ in range(2)] == [1, 1]
    assert caplog.text.count("Uploads.sum_plainly was given a stream") == 1
    assert "on_engine" in caplog.text


async def test_a_batch_runs_on_the_engines_thread_and_a_bad_item_fails_alone(backend):
    results = {}

    async def invert(number):
        try:
            results[number] = await llm.invert(number)
        except trpc.RPCRemoteError as error:
            results[number] = type(error.cause)

    async with connected(Uploads) as (llm, _):
        async with anyio.create_task_group() as tasks:
            for number in (0, 1, 2, 4):
                tasks.start_soon(invert, number)
        stats = (await llm.fetch_stats())[-1]
    assert results == {0: ZeroDivisionError} | {n: (1 / n, 4, ENGINE_THREAD) for n in (1, 2, 4)}
    assert (stats["numActiveCalls"], stats["numCompletedCalls"]) == (0, 4)


@dataclasses.dataclass
class Point:
    x: int


class Geometry:
    @trpc.endpoint
    def moved(self, point: Point) -> Point:
        return Point(point.x + 1)


async def test_the_classes_that_an_engines_endpoints_name_need_no_registration():
    async with gpu_worker.launch(Geometry) as worker:
        assert await worker.moved(Point(1)) == Point(2)


async def test_a_stuck_step_leaves_info_health_stats_and_top_answering():
    hang = threading.Event()
    async with scripted(hang=hang) as (llm, address):
        async with llm.generate("hang", max_tokens=1).remote_streaming():
            await until_live(llm, 1)
            assert (await llm.info())["model"] == "scripted"
            await llm.health()
            top = await anyio.to_thread.run_sync(run, "top", address, "--count", 1)
            assert "running 1/4" in top.stdout
            hang.set()


async def test_past_fatal_timeout_callers_get_the_cause_and_the_process_exits():
    async with gpu_worker.launch(ScriptedEngine, fatal_timeout=0.3) as llm:
        pid = (await llm.info())["pid"]
        await anyio.sleep(0.4)  # To be idle is not to be stuck.
        with pytest.raises(trpc.RPCConnectionLost, match=r"stuck.*fatal_timeout is 0\.3 s"):
            await deltas_of(llm, "hang")
        assert await anyio.to_thread.run_sync(ends_within, pid, 30)
    with serving(*SCRIPTED, "--fatal-timeout", 0.1) as process:
        assert "is stuck" in run("generate", "hang", "--connect", process.address).stderr
        assert process.wait() == 1


@pytest.mark.worker
async def test_fatal_timeout_is_on_by_default_for_our_engines_alone(tiny_llama):
    for model, limit in [(tiny_llama, 600), (Bare, math.inf)]:
        async with RpcWorker(model) as worker:
            await worker.setup_engine()
            assert worker._fatal_timeout == limit


class Slow(Bare):
    def __init__(self, began, closed, wait):
        super().__init__()
        self.began, self.close, self.wait = began, closed.set, wait

    def step(self):
        self.began.set()
        self.wait()
        return super().step()


async def leave_by_an_error_during_a_step(wait):
    began, closed = threading.Event(), threading.Event()
    with pytest.raises(KeyError):
        async with RpcWorker(Slow, began=began, closed=closed, wait=wait) as worker:
            await worker.setup_engine()
            await worker.submit(GenerationRequest(1, [5]))
            await anyio.to_thread.run_sync(began.wait)
            raise KeyError
    return closed


async def test_a_block_that_is_left_by_an_error_waits_for_the_step_and_closes_the_engine():
    assert (await leave_by_an_error_during_a_step(lambda: time.sleep(0.5))).is_set()


async def test_a_step_that_outlasts_that_wait_is_named_in_a_warning(monkeypatch, caplog):
    monkeypatch.setattr("gpu_worker._worker.life._CLOSE_TIMEOUT", 0.01)
    release = threading.Event()
    closed = await leave_by_an_error_during_a_step(release.wait)
    assert f"Slow did not close within 0.01 s, so the thread '{ENGINE_THREAD}'" in caplog.text
    release.set()
    assert closed.wait(30)


class SlowToAdmit(Bare):
    def add_request(self, request):
        time.sleep(0.03)
        super().add_request(request)

    def step(self):
        return {
            id: dataclasses.replace(d, text=str(len(self.left))) for id, d in super().step().items()
        }

    def abort_request(self, id):
        self.left.pop(id, None)


async def test_a_flood_of_slow_admissions_is_taken_a_few_to_a_step():
    async with RpcWorker(SlowToAdmit) as worker:
        await worker.setup_engine()
        for id in range(12):
            await worker.submit(GenerationRequest(id, [10**9]))
        sizes = [0]
        while sizes[-1] < 12:
            sizes += [int(r.delta.text) for r in await worker.fetch_responses() if r.client_id == 0]
    assert max(after - before for before, after in itertools.pairwise(sizes)) <= 2


class CountsItsBatch(Bare):
    def step(self):
        time.sleep(0.001)
        size = str(len(self.left))
        return {id: dataclasses.replace(d, text=size) for id, d in super().step().items()}


async def test_an_idle_engine_waits_a_share_of_a_step_for_the_rest_of_a_burst(monkeypatch):
    # So long that the test's own pace cannot matter. The wait for a third request ends the burst.
    for name, value in [
        ("_BURST_PAUSE_SHARE", 1e6),
        ("_LONGEST_BURST_PAUSE", 1),
        ("_LONGEST_ROUND", 60),
    ]:
        monkeypatch.setattr(f"gpu_worker._engine.thread.{name}", value)
    async with RpcWorker(CountsItsBatch) as worker:
        await worker.setup_engine()
        await deltas_of(worker, [0])
        await worker.submit(GenerationRequest(1, [0]))
        await stats_when(worker, lambda stats: stats["numActiveRequests"])
        assert [delta.text for delta in await deltas_of(worker, [0])] == ["2"]
