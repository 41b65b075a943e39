"""Every interface over every transport, from 1 KiB to 1 GiB, to find the worst gap."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import trpc

from . import ours
from .harness import MIB, child, measure

SIZES = [1 << power for power in range(10, 31, 4)]
WAYS = ("call", "result", "stream", "upload")
LOOPS = ("trio", "asyncio", "blocking")
OWNERS = ("spawn", "pool", "group")

# One round: the way, the value, and how many times it is sent.
Round = Callable[[str, Any, int], object]


async def _async_round(client: Any, way: str, value: Any, count: int) -> None:
    async def items() -> AsyncIterator[Any]:
        for _ in range(count):
            yield value

    if way == "stream":
        async for _ in client.stream(len(value), count):
            pass
    elif way == "upload":
        await client.upload(items())
    else:
        for _ in range(count):
            await (client.take(value) if way == "call" else client.give(len(value)))


def _blocking_round(client: Any, way: str, value: Any, count: int) -> None:
    if way == "stream":
        for _ in client.stream(len(value), count):
            pass
    elif way == "upload":
        client.upload(value for _ in range(count)).remote()
    else:
        for _ in range(count):
            (client.take(value) if way == "call" else client.give(len(value))).remote()


@contextmanager
def _interface(name: str, transport: str, folder: Path) -> Iterator[Round]:
    with ExitStack() as stack:
        block: Callable[[], Any]
        if name in OWNERS:
            block = partial(getattr(trpc, name), ours.Sink)
            block = block if name == "spawn" else partial(block, size=1)
        else:
            address = stack.enter_context(child(ours.serve, transport, folder))
            options = ours.options(transport, folder)
            if name == "blocking":
                client = stack.enter_context(trpc.RPCClient(address, **options))
                yield partial(_blocking_round, client)
                return
            block = partial(trpc.connect, address, **options)
        backend = "trio" if name == "trio" else "asyncio"
        portal, client = stack.enter_context(ours.entered(block, backend))
        yield partial(portal.call, _async_round, client)


def sweep(name: str, transport: str, folder: Path, largest: int) -> None:
    """Print a row of MB/s for each way."""
    with _interface(name, transport, folder) as run_round:
        for way in WAYS[:3] if name == "group" else WAYS:
            cells = ""
            for size in filter(largest.__ge__, SIZES):
                count = max(1, min(200, 32 * MIB // size))
                cost = measure(partial(run_round, way, np.ones(size, np.uint8), count))
                cells += f"{size * count / cost.seconds / 1e6:10.1f}"
            print(f"{name:10}{transport:9}{way:8}{cells}", flush=True)
