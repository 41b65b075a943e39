"""The router forwards calls of an engine's own endpoints."""

import os
import signal

import anyio
import pytest
from anyio.to_thread import run_sync

import gpu_worker
import trpc

from ..processes import last_word_of, run, started
from ..small_engines import Geometry, Point
from .workers import child_worker, rest, served, until

ANY_PORT = "tcp://127.0.0.1:0"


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
