"""Pools, groups, maps, sessions, frames and batches, beside Ray, Monarch and ProcessPoolExecutor.

python -m benchmarks.processes [--workloads NAME ...] [--seconds S] [--repeats N]

The subjects of a workload take turns, each in a client process of its own, so that they meet the
same machine. Every figure is the median of the repeats. Ray and Monarch listen on every interface,
so the whole run moves into a network namespace that has only loopback.
"""

import argparse
import asyncio
import itertools
import logging
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import trpc

from .rpc.catalog import RAY_ENVIRONMENT
from .rpc.processes import OWN_NETWORK

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SMALL = {"id": 7, "name": "small", "scores": [0.5, 0.25]}
IN_FLIGHT = 64
CALLERS = 32
MAPPED = [SMALL] * 2048
UNEVEN_CALLS = 1000
NAPS = (0.01, 0.1)  # of a fast member, and of one that is ten times as slow
SENTENCE = "A steam engine turns the heat of burning coal into the motion of a heavy wheel."
TEXTS = [" ".join(SENTENCE.split()[start % 5 : 10 + start % 7]) for start in range(35)]

# Works for the given seconds, and returns how many operations that was.
Work = Callable[[float], Awaitable[int]]


class Echo:
    async def echo(self, value: object) -> object:
        return value

    def step(self, value: object) -> object:
        return value


class Napper:
    def __init__(self, seconds: float | None = None) -> None:
        self._seconds = seconds or float(os.environ["NAP"])

    def nap(self, value: object) -> object:
        time.sleep(self._seconds)
        return value


class Opener(Echo):
    @trpc.session
    async def open(self) -> AsyncIterator[Echo]:
        yield Echo()


class Embedder:
    def __init__(self) -> None:
        from transformers import AutoModel, AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self._model = AutoModel.from_pretrained(MODEL).requires_grad_(False)

    def many(self, texts: list[str]) -> list[Any]:
        inputs = self._tokenizer(texts, padding=True, return_tensors="pt")
        states = self._model(**inputs).last_hidden_state
        mask = inputs["attention_mask"].unsqueeze(-1)
        return list(((states * mask).sum(dim=1) / mask.sum(dim=1)).numpy())

    def unbatched(self, text: str) -> Any:
        return self.many([text])[0]

    @trpc.batched(max_size=CALLERS)
    def batched(self, texts: list[str]) -> list[Any]:
        return self.many(texts)


def callers(count: int, call: Callable[[], Awaitable[object]]) -> Work:
    async def caller(end: float) -> int:
        done = 0
        while time.perf_counter() < end:
            await call()
            done += 1
        return done

    async def work(seconds: float) -> int:
        end = time.perf_counter() + seconds
        return sum(await asyncio.gather(*(caller(end) for _ in range(count))))

    return work


def blocking(call: Callable[[], object], operations: int = 1) -> Work:
    async def work(seconds: float) -> int:
        end, done = time.perf_counter() + seconds, 0
        while time.perf_counter() < end:
            call()
            done += operations
        return done

    return work


@asynccontextmanager
async def trpc_calls(block: Any, method: str, count: int = 1) -> AsyncIterator[Work]:
    async with block() as client:
        yield callers(count, partial(client[method], SMALL))


@asynccontextmanager
async def trpc_session_calls() -> AsyncIterator[Work]:
    async with trpc.spawn(Opener) as client, client.open() as session:
        yield callers(1, partial(session["echo"], SMALL))


@asynccontextmanager
async def trpc_sessions() -> AsyncIterator[Work]:
    async def open_and_close() -> None:
        async with client.open():
            pass

    async with trpc.spawn(Opener) as client:
        yield callers(1, open_and_close)


def large_array() -> Any:
    import numpy as np

    return np.random.default_rng(0).random((1_250_000, 10))  # 100 MB


def large_frame() -> Any:
    import pandas as pd

    return pd.DataFrame(large_array()).astype({0: "int64", 5: "int64"})


@asynccontextmanager
async def trpc_echo(make: Callable[[], object]) -> AsyncIterator[Work]:
    async with trpc.spawn(Echo) as client:
        yield callers(1, partial(client.echo, make()))


@asynccontextmanager
async def trpc_map() -> AsyncIterator[Work]:
    async def map_once() -> None:
        async with trpc.map(pool.step, MAPPED) as results:
            async for _ in results:
                pass

    async def work(seconds: float) -> int:
        return await callers(1, map_once)(seconds) * len(MAPPED)

    async with trpc.pool(Echo, 2) as pool:
        yield work


@asynccontextmanager
async def trpc_blocking_map() -> AsyncIterator[Work]:
    def map_once() -> None:
        with trpc.map(pool.step, MAPPED) as results:
            list(results)

    with trpc.pool(Echo, 2) as pool:
        yield blocking(map_once, len(MAPPED))


@asynccontextmanager
async def trpc_uneven() -> AsyncIterator[Work]:
    async def work(seconds: float) -> int:
        return len(await asyncio.gather(*(pool.nap(SMALL) for _ in range(UNEVEN_CALLS))))

    async with trpc.pool(Napper, 2, num_workers=1, env=lambda i: {"NAP": str(NAPS[i])}) as pool:
        yield work


@asynccontextmanager
async def ideal_uneven() -> AsyncIterator[Work]:
    """Two threads take the same naps, from one list. So calls cost nothing, and sleeps overrun."""

    def take_naps(seconds: float, calls: Iterator[int]) -> None:
        for _ in calls:
            time.sleep(seconds)

    async def work(seconds: float) -> int:
        calls = iter(range(UNEVEN_CALLS))
        await asyncio.gather(*(asyncio.to_thread(take_naps, nap, calls) for nap in NAPS))
        return UNEVEN_CALLS

    yield work


@asynccontextmanager
async def trpc_waiting(count: int, *, is_cancelled: bool) -> AsyncIterator[Work]:
    """All the calls are made at once, so all but a few wait in the pool."""

    async def work(seconds: float) -> int:
        tasks = [asyncio.create_task(pool.echo(SMALL).remote_async()) for _ in range(count)]
        await asyncio.sleep(0)
        if is_cancelled:
            for task in tasks:
                task.cancel()
        await asyncio.wait(tasks)
        return count

    async with trpc.pool(Echo, 2, max_per_member=IN_FLIGHT // 2) as pool:
        yield work


def step(value: object) -> object:
    return value


@asynccontextmanager
async def executor_map() -> AsyncIterator[Work]:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield blocking(lambda: list(pool.map(step, MAPPED)), len(MAPPED))


@asynccontextmanager
async def trpc_embeddings(method: str) -> AsyncIterator[Work]:
    texts = itertools.cycle(TEXTS)
    # One thread for either: on two cores, more threads only slow the unbatched one down.
    async with trpc.pool(Embedder, size=1, num_workers=1) as embedder:
        yield callers(CALLERS, lambda: embedder[method](next(texts)))


@asynccontextmanager
async def choosing(size: int) -> AsyncIterator[Work]:
    from trpc._members.least_busy import LeastBusy

    class Candidate:
        load = 0

    chooser = LeastBusy[Candidate]()
    for _ in range(size):
        chooser.add(Candidate())

    def take() -> Any:
        chosen: Any = chooser.find(lambda candidate: True)
        chooser.charge(chosen)
        return chosen

    in_flight = deque(take() for _ in range(2 * size))

    def choose_often() -> None:
        for _ in range(1000):
            in_flight.append(take())
            chooser.release(in_flight.popleft())

    yield blocking(choose_often, 1000)


@contextmanager
def ray_cluster(store_size: int = 200 << 20) -> Iterator[Any]:
    import ray

    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        ray.init(
            address="local",
            num_cpus=4,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            object_store_memory=store_size,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        try:
            yield ray
        finally:
            ray.shutdown()


def ray_actors(ray: Any) -> list[Any]:
    @ray.remote(enable_task_events=False)
    class Actor:
        def echo(self, value: object) -> object:
            return value

    return [Actor.remote() for _ in range(2)]


@asynccontextmanager
async def ray_actor_pool() -> AsyncIterator[Work]:
    with ray_cluster() as ray:
        # It gives an actor one call at a time. Listing each actor many times keeps 64 in flight.
        pool = ray.util.ActorPool(ray_actors(ray) * (IN_FLIGHT // 2))
        calls = partial(pool.map_unordered, lambda actor, value: actor.echo.remote(value))
        yield blocking(lambda: list(calls([SMALL] * 512)), 512)


@asynccontextmanager
async def ray_actor_pool_as_documented() -> AsyncIterator[Work]:
    with ray_cluster() as ray:
        pool = ray.util.ActorPool(ray_actors(ray))
        calls = partial(pool.map_unordered, lambda actor, value: actor.echo.remote(value))
        yield blocking(lambda: list(calls([SMALL] * 512)), 512)


@asynccontextmanager
async def ray_map() -> AsyncIterator[Work]:
    with ray_cluster() as ray:
        pool = ray.util.ActorPool(ray_actors(ray))
        calls = partial(pool.map, lambda actor, value: actor.echo.remote(value))
        yield blocking(lambda: list(calls(MAPPED)), len(MAPPED))


@asynccontextmanager
async def ray_uneven() -> AsyncIterator[Work]:
    async def work(seconds: float) -> int:
        naps = pool.map_unordered(lambda actor, value: actor.nap.remote(value), items)
        return len(list(naps))

    items = [SMALL] * UNEVEN_CALLS
    with ray_cluster() as ray:
        actor_class = ray.remote(enable_task_events=False)(Napper)
        pool = ray.util.ActorPool([actor_class.remote(nap) for nap in NAPS])
        yield work


@asynccontextmanager
async def ray_group() -> AsyncIterator[Work]:
    with ray_cluster() as ray:
        actors = ray_actors(ray)
        yield blocking(lambda: ray.get([actor.echo.remote(SMALL) for actor in actors]))


@asynccontextmanager
async def ray_frame() -> AsyncIterator[Work]:
    # Room for several frames, so that Ray spills none to disk.
    with ray_cluster(store_size=1 << 30) as ray:
        actor, frame = ray_actors(ray)[0], large_frame()
        yield blocking(lambda: ray.get(actor.echo.remote(frame)))


@asynccontextmanager
async def ray_serve() -> AsyncIterator[Work]:
    with ray_cluster():
        from ray import serve

        threads = {"env_vars": {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}}

        @serve.deployment(
            max_ongoing_requests=2 * CALLERS,
            ray_actor_options={"runtime_env": threads},
            logging_config={"enable_access_log": False, "log_level": "ERROR"},
        )
        class Served:
            def __init__(self) -> None:
                from benchmarks.processes import Embedder

                self._embedder = Embedder()

            @serve.batch(max_batch_size=CALLERS)
            async def __call__(self, texts: list[str]) -> list[Any]:
                return self._embedder.many(texts)

        await asyncio.to_thread(serve.start, proxy_location="Disabled")
        handle = await asyncio.to_thread(serve.run, Served.bind(), route_prefix=None)
        texts = itertools.cycle(TEXTS)
        yield callers(CALLERS, lambda: handle.remote(next(texts)))


@asynccontextmanager
async def monarch_group() -> AsyncIterator[Work]:
    from monarch.actor import Actor, endpoint, this_host

    class Rank(Actor):
        @endpoint
        def step(self, value: object) -> object:
            return value

    processes = this_host().spawn_procs(per_host={"ranks": 2})
    ranks = processes.spawn("ranks", Rank)
    yield callers(1, lambda: ranks.step.call(SMALL))
    await processes.stop()


def pool_of(size: int) -> Any:
    return lambda: trpc.pool(Echo, size)


SUBJECTS = {
    "plain": partial(trpc_calls, lambda: trpc.spawn(Echo), "echo"),
    "pool of one": partial(trpc_calls, pool_of(1), "echo"),
    "pool of two": partial(trpc_calls, pool_of(2), "echo"),
    "call in a session": trpc_session_calls,
    "open and close": trpc_sessions,
    "trpc pool": partial(trpc_calls, pool_of(2), "echo", IN_FLIGHT),
    "ActorPool": ray_actor_pool_as_documented,
    "ActorPool, 64 in flight": ray_actor_pool,
    "trpc pool, uneven": trpc_uneven,
    "ideal, uneven": ideal_uneven,
    "ActorPool, uneven": ray_uneven,
    "10,000 served": partial(trpc_waiting, 10_000, is_cancelled=False),
    "100,000 served": partial(trpc_waiting, 100_000, is_cancelled=False),
    "10,000 cancelled": partial(trpc_waiting, 10_000, is_cancelled=True),
    "100,000 cancelled": partial(trpc_waiting, 100_000, is_cancelled=True),
    "trpc.map": trpc_map,
    "trpc.map, blocking": trpc_blocking_map,
    "ProcessPoolExecutor.map": executor_map,
    "ActorPool.map": ray_map,
    "trpc group": partial(trpc_calls, lambda: trpc.group(Echo, 2), "step"),
    "Ray actors": ray_group,
    "Monarch": monarch_group,
    "trpc frame": partial(trpc_echo, large_frame),
    "trpc array": partial(trpc_echo, large_array),
    "Ray frame": ray_frame,
    "batched": partial(trpc_embeddings, "batched"),
    "unbatched": partial(trpc_embeddings, "unbatched"),
    "Ray Serve": ray_serve,
    "among 10": partial(choosing, 10),
    "among 1,000": partial(choosing, 1000),
}


@dataclass(frozen=True)
class Target:
    """The speed of `ours`, over that of the fastest of `others`, should be at least `times`."""

    ours: str
    others: tuple[str, ...]
    times: float


WORKLOADS = {
    "round-trip": [Target(pool, ("plain",), 1 / 1.15) for pool in ("pool of one", "pool of two")],
    "throughput": [Target("trpc pool", ("ActorPool", "ActorPool, 64 in flight"), 4)],
    "uneven": [
        Target("trpc pool, uneven", ("ideal, uneven",), 1 / 1.15),
        Target("trpc pool, uneven", ("ActorPool, uneven",), 1),
    ],
    "waiting": [
        Target(f"100,000 {end}", (f"10,000 {end}",), 1 / 1.15) for end in ("served", "cancelled")
    ],
    "sessions": [
        Target("call in a session", ("plain",), 1 / 1.1),
        Target("open and close", ("plain",), 1 / 2.5),
    ],
    "map": [
        Target(ours, (other,), times)
        for ours in ("trpc.map", "trpc.map, blocking")
        for other, times in (("ProcessPoolExecutor.map", 1.25), ("ActorPool.map", 4))
    ],
    "group": [Target("trpc group", ("Ray actors", "Monarch"), 2)],
    "frame": [Target("trpc frame", ("Ray frame",), 1), Target("trpc frame", ("trpc array",), 0.9)],
    "batching": [Target("batched", ("unbatched",), 2), Target("batched", ("Ray Serve",), 1)],
    "choosing": [Target("among 1,000", ("among 10",), 1 / 2)],
}


async def be_subject(name: str) -> None:
    """Read a number of seconds, work for that long, and answer with the rate."""
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # the peers print
        async with SUBJECTS[name]() as work:
            while order := await asyncio.to_thread(sys.stdin.readline):
                began = time.perf_counter()
                operations = await work(float(order))
                print(operations / (time.perf_counter() - began), file=answers, flush=True)


def measure(names: list[str], seconds: float, repeats: int) -> dict[str, float]:
    def rate(name: str) -> float:
        print(seconds, file=clients[name].stdin, flush=True)
        if not (answer := clients[name].stdout.readline()):
            raise SystemExit(f"{name} exited with code {clients[name].wait()}")
        return float(answer)

    with ExitStack() as stack:
        clients: dict[str, Any] = {}
        for name in names:
            command = [sys.executable, "-m", "benchmarks.processes", "--subject", name]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            clients[name] = stack.enter_context(subprocess.Popen(command, **pipes))
            rate(name)  # to warm up
        rounds = [{name: rate(name) for name in names} for _ in range(repeats)]
    return {name: statistics.median(rates[name] for rates in rounds) for name in names}


def report(workload: str, seconds: float, repeats: int) -> None:
    targets = WORKLOADS[workload]
    names = dict.fromkeys(name for target in targets for name in (target.ours, *target.others))
    rates = measure(list(names), seconds, repeats)
    print(f"\n{workload}")
    for name, rate in rates.items():
        print(f"  {name:24} {rate:12,.0f} /s {1e6 / rate:10,.2f} µs")
    for target in targets:
        best = max(target.others, key=rates.__getitem__)
        ratio = rates[target.ours] / rates[best]
        outcome = "met" if ratio >= target.times else "MISSED"
        print(f"  speed of {target.ours} / {best}: {ratio:.2f}; {target.times:.2f} is {outcome}")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=1.5, help="of each measurement")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--subject", help=argparse.SUPPRESS)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.subject:
        asyncio.run(be_subject(args.subject))
    elif args.isolated:
        for workload in args.workloads:
            report(workload, args.seconds, args.repeats)
    else:
        if "batching" in args.workloads:
            Embedder()  # downloads the model, while there is a network
        again = [sys.executable, "-m", "benchmarks.processes", "--isolated", *sys.argv[1:]]
        env = os.environ | dict(RAY_ENVIRONMENT) | {"HF_HUB_OFFLINE": "1"}
        sys.exit(subprocess.run([*OWN_NETWORK, *again], env=env).returncode)


if __name__ == "__main__":
    main()
