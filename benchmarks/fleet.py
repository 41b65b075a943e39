"""The router beside round robin, on two real workers, and the cost of one choice in a large fleet.

python -m benchmarks.fleet [--only choice prefixes hot relay] [--model NAME_OR_FOLDER]
"""

import argparse
import contextlib
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import anyio

import gpu_worker
import trpc
from gpu_worker._router.balancer import Balancer

BLOCK = 16
PREFIX_TOKENS = 512
PREFIXES = 8
TARGET = 3
# Four prefixes and their requests' own blocks: one cache cannot hold all eight, and two can.
KV_BLOCKS = 4 * (PREFIX_TOKENS // BLOCK + 4)


def tokens(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(3, 300) for _ in range(count)]


def time_choices(shared_tokens: int, workers: int = 1000, blocks: int = 1_000_000) -> list[float]:
    """Seconds to hash a cached 4,096-token prompt, choose its worker and book it there.

    Every worker has a report of its own, and caches the prompt's first `shared_tokens`.
    """
    rng = random.Random(0)
    balancer, shared = Balancer(), tokens(rng, shared_tokens)
    prompts = []
    for number in range(workers):
        account = balancer.open_account(BLOCK)
        account.available = True
        busy = gpu_worker.Load(request_active_slots=4, kv_active_blocks=rng.randrange(100, 200))
        account.publish(busy)
        prompts.append(shared + tokens(rng, 4096 - shared_tokens))
        hashes = gpu_worker.block_hashes(prompts[number], BLOCK)
        others = blocks // workers - (4096 - shared_tokens) // BLOCK
        hashes += [rng.getrandbits(62) for _ in range(others)]
        account.publish_stored(0, [], [], hashes, None, None)
    seconds = []
    for number in rng.choices(range(workers), k=2000):
        start = time.perf_counter()
        booking = balancer.choose(gpu_worker.block_hashes(prompts[number], BLOCK), 4096)
        seconds.append(time.perf_counter() - start)
        assert booking is not None
        assert shared_tokens > 2048 or booking.account.number == number
        booking.close()
    return seconds


def report_choices() -> None:
    print("One choice: 1,000 workers, a million distinct blocks, a 4,096-token prompt")
    for shared in (0, 1024, 4096):
        cuts = statistics.quantiles(time_choices(shared), n=100)
        print(
            f"  {shared:4} tokens cached on every worker: median {cuts[49] * 1e3:.2f} ms, "
            f"99th percentile {cuts[98] * 1e3:.2f} ms"
        )


@contextlib.asynccontextmanager
async def two_workers(model: str) -> AsyncIterator[dict[str, Any]]:
    """Clients by address. Each worker has one thread, as if it had a device of its own."""
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        workers = {}
        for address in (f"unix://{folder}/a", f"unix://{folder}/b"):
            launched = gpu_worker.launch(
                model,
                address=address,
                env={"OMP_NUM_THREADS": "1"},
                kv_blocks=KV_BLOCKS,
                block_size=BLOCK,
            )
            workers[address] = await stack.enter_async_context(launched)
        yield workers


async def run(
    pick: Callable[[], Any], prompts: list[list[int]], callers: int, max_tokens: int
) -> tuple[list[float], float]:
    """Each request's seconds to its first token, and the share of prompt tokens cached."""
    pending, waits, cached = iter(prompts), [], []

    async def caller() -> None:
        for prompt in pending:
            start, first = time.perf_counter(), True
            options = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
            async for delta in pick().generate(prompt, **options):
                if first:
                    waits.append(time.perf_counter() - start)
                    cached.append(delta.cached_tokens)
                    first = False

    async with anyio.create_task_group() as tasks:
        for _ in range(callers):
            tasks.start_soon(caller)
    return waits, sum(cached) / sum(map(len, prompts))


async def report_prefixes(workers: dict[str, Any], router: Any, callers: int) -> None:
    print(f"{PREFIXES} prefixes of {PREFIX_TOKENS} tokens, 4 to a cache, {callers} caller(s)")
    medians = {}
    for name, clients in {"round robin": workers.values(), "router": [router]}.items():
        pick = itertools.cycle(clients).__next__
        # The same order for both, and new prefixes, so that neither inherits a warm cache.
        rng, order = random.Random(f"{name} {callers}"), random.Random(0)
        prefixes = [tokens(rng, PREFIX_TOKENS) for _ in range(PREFIXES)]
        # Like conversations that take turns: each round has every prefix once, in a new order.
        rounds = [order.sample(prefixes, PREFIXES) for _ in range(4)]
        prompts = [prefix + tokens(rng, 8) for prefix in itertools.chain(*rounds)]
        await run(pick, prompts[:PREFIXES], callers, max_tokens=2)
        waits, hit_rate = await run(pick, prompts[PREFIXES:], callers, max_tokens=2)
        medians[name] = statistics.median(waits)
        print(
            f"  {name:14} first token: median {medians[name] * 1e3:5.0f} ms "
            f"({medians['round robin'] / medians[name]:.1f}x), "
            f"mean {statistics.mean(waits) * 1e3:5.0f} ms; {hit_rate:.0%} of tokens cached"
        )
    ratio = medians["round robin"] / medians["router"]
    print(f"  target: {TARGET} times as soon, {'met' if ratio >= TARGET else 'MISSED'}")


async def report_hot_prefix(workers: dict[str, Any], router: Any) -> None:
    async def completed() -> list[int]:
        return [(await w.fetch_stats())[-1]["numCompletedRequests"] for w in workers.values()]

    rng = random.Random("hot")
    prefix = tokens(rng, PREFIX_TOKENS)
    prompts = [prefix + tokens(rng, 8) for _ in range(33)]
    await run(lambda: router, prompts[:1], 1, max_tokens=1)
    before = await completed()
    await run(lambda: router, prompts[1:], 4, max_tokens=8)
    shares = [after - start for start, after in zip(before, await completed(), strict=True)]
    print(f"One hot prefix, cached on one worker, 4 callers: the workers served {shares} of 32")
    print(f"  target: each serves a quarter or more, {'met' if min(shares) >= 8 else 'MISSED'}")


async def report_real_workers(model: str, parts: list[str], callers: list[int]) -> None:
    async with (
        two_workers(model) as workers,
        gpu_worker.route(workers) as router,
    ):
        if "prefixes" in parts:
            for count in callers:
                await report_prefixes(workers, router, count)
        if "hot" in parts:
            await report_hot_prefix(workers, router)


class PacedEngine:
    """No model: a step takes 10 ms, as on a GPU, and gives each request a token."""

    def __init__(self) -> None:
        self._left: dict[Any, int] = {}

    def add_request(self, request: gpu_worker.GenerationRequest) -> None:
        self._left[request.id] = request.sampling_params.max_tokens

    def step(self) -> dict[Any, gpu_worker.Delta]:
        time.sleep(0.01)
        news = {
            id: gpu_worker.Delta(" word", [7], None if left > 1 else "length")
            for id, left in self._left.items()
        }
        self._left = {id: left - 1 for id, left in self._left.items() if left > 1}
        return news

    def abort_request(self, id: Any) -> None:
        self._left.pop(id, None)

    def has_work(self) -> bool:
        return bool(self._left)

    def stats(self) -> dict[str, Any]:
        return {"numActiveRequests": len(self._left)}

    def take_kv_cache_events(self) -> list[dict[str, Any]]:
        return []


class Callers:
    async def stream(self, address: str, streams: int, max_tokens: int) -> None:
        async with trpc.connect(address) as router:
            await run(lambda: router, [[3]] * streams, streams, max_tokens)


async def report_relay(streams: int = 64, max_tokens: int = 300) -> None:
    """The router is alone in this process, so the process's CPU time is the router's."""
    with tempfile.TemporaryDirectory() as folder:
        worker = f"unix://{folder}/worker"
        async with (
            gpu_worker.launch(PacedEngine, address=worker),
            gpu_worker.route([worker]) as router,
            trpc.serve(router, f"unix://{folder}/router") as server,
            trpc.spawn(Callers) as callers,
        ):
            start = time.process_time()
            await callers.stream(server.address, streams, max_tokens)
            seconds = (time.process_time() - start) / (streams * max_tokens)
    print(
        f"Relaying {streams} streams: {seconds * 1e6:.0f} µs of the router's CPU a token, "
        f"or {1 / seconds:,.0f} tokens/s on a full core"
    )


def main() -> None:
    parts = ["choice", "prefixes", "hot", "relay"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--callers", nargs="+", type=int, default=[1, 4], help="for prefixes")
    args = parser.parse_args()
    if "choice" in args.only:
        report_choices()
    if {"prefixes", "hot"} & set(args.only):
        anyio.run(report_real_workers, args.model, args.only, args.callers)
    if "relay" in args.only:
        anyio.run(report_relay)


if __name__ == "__main__":
    main()
