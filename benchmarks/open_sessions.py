"""What an open session costs in threads and memory, on its server and on its client.

python -m benchmarks.open_sessions [--sessions N]

Each row has a fresh pair of processes. Each session has had one call.
"""

import argparse
import gc
import itertools
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from typing import Any

import anyio
import psutil

import trpc

MOST_KIB = 20
# Enough for the worker threads to start, and for the caches to fill.
WARM_UP = 200


class Episode:
    def reset(self) -> None: ...

    def step(self, action: int) -> int:
        return action

    async def render(self) -> None: ...


def usage() -> tuple[int, int]:
    gc.collect()
    process = psutil.Process()
    return process.num_threads(), process.memory_info().rss


class Service:
    @trpc.session
    def plain(self) -> Iterator[Episode]:
        yield Episode()

    @trpc.session
    async def coroutine(self) -> AsyncIterator[Episode]:
        yield Episode()

    async def usage(self) -> tuple[int, int]:
        return usage()


async def measure(backend: Any, kind: str, count: int) -> None:
    async def open_more(more: int) -> list[tuple[int, int]]:
        for _ in range(more):
            episodes.append(await stack.enter_async_context(client[kind]()))
            await episodes[-1].step(0)
        return [await client.usage(), usage()]

    episodes: list[Any] = []
    async with trpc.spawn(Service, backend=backend) as client, AsyncExitStack() as stack:
        before, after = await open_more(WARM_UP), await open_more(count)
    for side, old, new in zip(("server", "client"), before, after, strict=True):
        threads, each = new[0] - old[0], (new[1] - old[1]) / count / 1024
        outcome = "met" if threads <= 0 and each < MOST_KIB else "MISSED"
        print(f"{backend:8} {kind:10} {side} {threads:+3} threads {each:6.1f} KiB each; {outcome}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sessions", type=int, default=10_000)
    parser.add_argument("--row", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.row:
        return anyio.run(measure, *args.row, args.sessions, backend=args.row[0])
    for row in itertools.product(("asyncio", "trio"), ("coroutine", "plain")):
        again = [sys.executable, "-m", "benchmarks.open_sessions", *sys.argv[1:], "--row", *row]
        subprocess.run(again, check=True)


if __name__ == "__main__":
    main()
