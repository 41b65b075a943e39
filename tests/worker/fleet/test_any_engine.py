"""The router in front of engines that users wrote, and of workers that stop answering."""

import ctypes
import os
import signal

import anyio
import pytest
from anyio.to_thread import run_sync

import gpu_worker
import trpc
from gpu_worker import Delta
from gpu_worker._router import link

from ...release import NoHistory, unpack_release
from ..processes import last_word_of, run, serving, started
from ..test_any_engine import Geometry, Point
from .test_router import bias_towards
from .toy_engine import ToyEngine, answer
from .workers import child_worker, rest, served, take, tokens_in, toy_worker, until, until_state

ANY_PORT = "tcp://127.0.0.1:0"


class Spelling:
    """Spells its word, `width` letters to a delta, and stops after `hold_after` letters."""

    def __init__(self, word="abcdef", width=1, hold_after=None, features=None, resumes=False):
        self.word, self.width, self.hold_after, self.resumes = word, width, hold_after, resumes
        self.supported_features = features
        self.positions = {}

    def add_request(self, request):
        if request.resume_token_ids and self.resumes == "refused":
            raise ValueError("not this one")
        self.positions[request.id] = len(request.resume_token_ids) if self.resumes else 0

    def has_work(self):
        return any(at != self.hold_after for at in self.positions.values())

    def step(self):
        news = {}
        for id, at in list(self.positions.items()):
            text = self.word[at : at + self.width]
            self.positions[id] = end = at + len(text)
            reason = "stop" if end == len(self.word) else None
            scores = [-float(n) for n in range(at, end)]
            news[id] = Delta(text, list(text.encode()), reason, logprobs=scores)
            if reason:
                del self.positions[id]
        return news


async def moved_to(**heir):
    """The deltas of a stream whose worker is taken away after three letters."""
    async with served(Spelling, hold_after=3) as a, served(Spelling, **heir) as b:
        async with gpu_worker.route([a.address]) as router:
            stream = router.generate([1])
            deltas = await take(stream, 3)
            await router.add_worker(b.address)
            await router.remove_worker(a.address, grace=0)
            return deltas + await rest(stream)


@pytest.mark.parametrize(
    "heir",
    [
        {},
        {"width": 2},
        {"width": 6, "features": ()},
        {"word": "xxxdef", "resumes": True, "features": ["resume_token_ids"]},
        {"resumes": "refused", "features": ["resume_token_ids"]},
    ],
    ids=str,
)
async def test_a_stream_moves_with_nothing_repeated_whether_or_not_the_engine_resumes(heir, caplog):
    deltas = await moved_to(**heir)
    assert "".join(delta.text for delta in deltas) == "abcdef"
    assert tokens_in(deltas) == list(b"abcdef")
    assert [score for delta in deltas for score in delta.logprobs] == [0, -1, -2, -3, -4, -5]
    assert "Resuming" not in caplog.text


@pytest.mark.parametrize("word", ["abxdef", "ab"])
async def test_a_restarted_answer_that_differs_fails_and_names_the_cure(word):
    with pytest.raises(ConnectionError, match='name "resume_token_ids" in its supported_features'):
        await moved_to(word=word, features=())


async def test_with_no_features_an_answer_that_differs_is_resumed_with_a_warning(caplog):
    assert tokens_in(await moved_to(word="xxxdef", resumes=True)) == list(b"abcdef")
    assert 'name "resume_token_ids"' in caplog.text


async def test_a_request_goes_to_an_engine_that_honours_its_options():
    async with served(Spelling) as a, served(Spelling, word="z", features=["min_p"]) as b:
        async with gpu_worker.route([a.address, b.address]) as router:
            for _ in range(3):
                assert tokens_in(await rest(router.generate([1], min_p=0.5))) == list(b"z")
            with pytest.raises(ValueError, match="does not support logprobs"):
                await rest(router.generate([1], logprobs=1))


class Freezing(ToyEngine):
    def _do_harm(self, token):
        if self._fragile:
            ctypes.PyDLL(None).sleep(3600)  # PyDLL keeps the GIL.


@pytest.mark.parametrize("how", ["a step holds the GIL", "SIGSTOP"])
async def test_a_worker_that_does_not_answer_is_down_and_its_streams_move(how, monkeypatch):
    monkeypatch.setattr(link, "_PROBE_SECONDS", 0.05)
    monkeypatch.setattr(link, "_ANSWER_SECONDS", 1)
    prompt = [1] * 9
    async with child_worker(Freezing, fragile=True) as a, toy_worker() as b:
        async with gpu_worker.route([a.address, b.address], close_timeout=0.05) as router:
            await bias_towards(router, a, prompt)
            if how == "SIGSTOP":
                os.kill(a.pid, signal.SIGSTOP)
            assert tokens_in(await rest(router.generate(prompt, max_tokens=3))) == answer(prompt, 3)
            await until_state(router, a, "down")
            assert "did not answer" in (await router.fetch_workers())[0]["problem"]
            a.kill()


async def test_a_worker_that_connects_and_then_says_nothing_does_not_hold_up_the_start(monkeypatch):
    monkeypatch.setattr(link, "_JOIN_SECONDS", 0.05)
    async with toy_worker(replace=lambda _: {"info": anyio.sleep_forever}) as a:
        with pytest.raises(ConnectionError, match="did not answer within"):
            async with gpu_worker.route([a.address]):
                pass


class Tools:
    def __init__(self, name="tools"):
        self.name = name

    @trpc.endpoint
    def whoami(self, suffix=""):
        return self.name + suffix

    @trpc.endpoint
    def fail(self):
        raise KeyError("no such tool")

    @trpc.endpoint
    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    @trpc.endpoint
    def pid(self):
        return os.getpid()

    @trpc.endpoint
    async def names(self):
        yield self.name
        await anyio.sleep_forever()

    @trpc.endpoint
    async def totals(self, numbers):
        total = 0
        async for number in numbers:
            yield (total := total + number)

    @trpc.endpoint
    def fetch_secret(self): ...

    @trpc.endpoint
    def reset_prefix_cache(self, name):
        self.name = name


async def test_an_engines_own_calls_and_streams_go_to_the_least_busy_worker(backend):
    async def numbers():
        for number in (1, 2, 3):
            yield number

    async with (
        served(Tools, name="a") as a,
        served(Tools, name="b") as b,
        gpu_worker.route([a.address, b.address], allow_updates=True) as router,
        trpc.serve(router, ANY_PORT) as server,
        trpc.connect(server.address) as client,
    ):
        assert {await router.whoami(suffix="!") for _ in range(4)} == {"a!", "b!"}
        async with client.names() as names:
            busy = await anext(names)
            assert {await client.whoami() for _ in range(4)} == {"a", "b"} - {busy}
        assert await rest(client.totals(numbers())) == [1, 3, 6]
        with pytest.raises(trpc.RPCRemoteError, match="no such tool") as caught:
            await client.fail()
        assert type(caught.value.cause) is KeyError
        await client.reset_prefix_cache("both")
        assert await a.whoami() == await b.whoami() == "both"
        for name in ("shutdown", "submit", "abort_request", "fetch_stats", "fetch_secret"):
            with pytest.raises(trpc.RPCMethodNotFound):
                await client[name]()
        await until(router, lambda view: not any(w["requests"] for w in view.values()))
    assert not hasattr(gpu_worker.Router, "whoami")


async def test_a_value_whose_class_the_router_does_not_know_passes_through_it():
    async with (
        served(Geometry) as a,
        gpu_worker.route([a.address]) as router,
        trpc.serve(router, ANY_PORT) as server,
        trpc.connect(server.address, Geometry) as client,
    ):
        assert await client.moved(Point(1)) == Point(2)


async def test_a_forwarded_call_that_may_have_run_is_not_run_again():
    async with child_worker(Tools) as a, child_worker(Tools) as b:
        async with gpu_worker.route([a.address, b.address]) as router:
            with pytest.raises(ConnectionError, match="failed during the call"):
                await router.die()
            await until(router, lambda view: "down" in {w["state"] for w in view.values()})
            assert await router.whoami() == "tools"


@pytest.mark.worker
async def test_the_command_forwards_for_a_late_worker_and_top_and_metrics_count_the_calls():
    from .workers import scrape

    args = ["serve", "--engine", f"{__name__}:Tools", "--bind", ANY_PORT]
    with (
        started(*args, "--metrics", "127.0.0.1:0") as worker,
        started("route", "--bind", ANY_PORT) as process,
    ):
        url = last_word_of(worker.stderr, "Publishing metrics")
        address = last_word_of(process.stderr, "Routing at")
        async with trpc.connect(address) as router:
            await router.add_worker(last_word_of(worker.stderr, "Serving"))
            assert [await router.whoami() for _ in range(3)] == ["tools"] * 3
            async with router.names() as names:
                await anext(names)
                async for [view] in router.fetch_workers_loop_async(0):
                    if view["stats"].get("numActiveCalls") == 1:
                        break
                top = await run_sync(run, "top", address, "--count", 1)
                figures = await scrape(url)
    assert "running 1/0" in top.stdout and "done 3" in top.stdout
    assert figures["vllm:num_requests_running"] == 1
    assert figures["gpu_worker:call_duration_seconds_count"] == 3


RELEASED_ENGINE = """
import trpc
from gpu_worker import Delta

class Engine:
    '''It resumes, and has no stats.'''
    news = {}

    def add_request(self, request):
        rest = "xxxdef"[len(request.resume_token_ids):]
        self.news = {request.id: Delta(rest, list(rest.encode()), "stop")}

    def has_work(self):
        return bool(self.news)

    def step(self):
        news, self.news = self.news, {}
        return news

    @trpc.endpoint
    def age(self):
        return "old"
"""


async def test_the_released_worker_router_and_client_work_with_the_present_ones(tmp_path):
    try:
        unpack_release(tmp_path, "gpu_worker")
    except NoHistory as error:
        pytest.skip(str(error))
    (tmp_path / "old.py").write_text(RELEASED_ENGINE)
    released = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    with serving("--engine", "old:Engine", **released) as old:
        async with served(Spelling, hold_after=3) as a, gpu_worker.route([a.address]) as router:
            stream = router.generate([1])
            deltas = await take(stream, 3)
            await router.remove_worker(a.address, grace=0)
            await router.add_worker(old.address)
            assert tokens_in(deltas + await rest(stream)) == list(b"abcdef")
            assert await router.age() == "old"
    async with served(Bytewise, features=["seed"]) as new:
        with started("route", "--bind", ANY_PORT, "--worker", new.address, **released) as process:
            address = await run_sync(last_word_of, process.stderr, "Routing at")
            done = await run_sync(lambda: run("generate", "x", "--connect", address, **released))
    assert done.stdout == "abcdef\n"


class Bytewise(Spelling):
    def tokenize(self, prompt):
        return list(prompt.encode())
