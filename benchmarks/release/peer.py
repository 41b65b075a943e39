"""One end of a measurement: `peer.py TREE serve|call LOOP FOLDER`, on the trpc in TREE.

A client takes the names of workloads on its input, and prints each one's speed, per second.
"""

import sys

sys.path.insert(0, sys.argv[1])

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from statistics import median
from typing import Any

import anyio

import trpc

from ..rpc.client import Small, echo_from_tasks, smalls
from ..rpc.speed_workloads import rate, time_warm_echoes


class Service:
    async def echo(self, value: Small) -> Small:
        return value

    async def echo_after_waiting(self, value: Small) -> Small:
        await anyio.lowlevel.cancel_shielded_checkpoint()
        return value

    def echo_in_thread(self, value: Small) -> Small:
        return value

    async def items(self, count: int) -> AsyncIterator[Small]:
        for item in smalls(count):
            yield item


async def do_nothing(request: Any, proceed: Callable[[], Awaitable[Any]]) -> Any:
    return await proceed()


async def serve(plain: str, intercepted: str) -> None:
    async with trpc.serve(Service(), plain):
        async with trpc.serve(Service(), intercepted, middleware=[do_nothing]):
            await anyio.wait_readable(sys.stdin.fileno())


def serve_blocking(address: str) -> None:
    with trpc.RPCServer(Service()) as server:
        server.bind(address)
        server.start()
        sys.stdin.read()


async def round_trips(method: Any, seconds: float) -> float:
    return 1 / median(await time_warm_echoes(method, seconds))


async def read_stream(client: Any, count: int) -> Any:
    async for item in client.items(count):
        final = item
    return final


async def call(plain: str, intercepted: str) -> None:
    async with (
        trpc.connect(plain) as client,
        trpc.connect(intercepted, middleware=[do_nothing]) as with_middleware,
    ):
        workloads: dict[str, Callable[[float], Awaitable[float]]] = {
            "waits once: round trip": partial(round_trips, client.echo_after_waiting),
            "waits once: calls/s": partial(
                rate, partial(echo_from_tasks, client.echo_after_waiting)
            ),
            "never waits: round trip": partial(round_trips, client.echo),
            "never waits: calls/s": partial(rate, partial(echo_from_tasks, client.echo)),
            "plain def: round trip": partial(round_trips, client.echo_in_thread),
            "items/s": partial(rate, partial(read_stream, client)),
            "items/s with middleware": partial(rate, partial(read_stream, with_middleware)),
        }
        for line in sys.stdin:
            seconds, name = line.strip().split(maxsplit=1)
            print(await workloads[name](float(seconds)), flush=True)


def call_blocking(address: str) -> None:
    with trpc.RPCClient(address) as client:

        async def echo(value: Small) -> Any:
            return client.echo(value).remote()

        for line in sys.stdin:
            print(anyio.run(round_trips, echo, float(line.split()[0])), flush=True)


def main(tree: str, role: str, loop: str, folder: str) -> None:
    if not trpc.__file__.startswith(tree):
        raise RuntimeError(f"trpc was imported from {trpc.__file__}, and not from {tree}")
    addresses = f"unix://{folder}/plain", f"unix://{folder}/intercepted"
    if loop == "blocking":
        (serve_blocking if role == "serve" else call_blocking)(addresses[0])
    else:
        anyio.run(serve if role == "serve" else call, *addresses, backend=loop)


if __name__ == "__main__":
    main(*sys.argv[1:])
