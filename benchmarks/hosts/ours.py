"""trpc's side of each workload, with its default options."""

import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import anyio
import numpy as np
from anyio.from_thread import start_blocking_portal

import trpc

from .harness import HOST, Announce, child, tls_context
from .long_link import relay

TRANSPORTS = ("unix", "tcp", "tcp+key", "tls")
# It guards nothing but a benchmark on loopback.
_KEY = b"the benchmark's key, known to all"


class Sink:
    def __init__(self) -> None:
        self._kept = np.ones(0, np.uint8)

    async def take(self, value: object) -> None:
        pass

    async def give(self, size: int) -> Any:
        if len(self._kept) != size:
            self._kept = np.ones(size, np.uint8)
        return self._kept

    async def stream(self, size: int, count: int) -> AsyncIterator[Any]:
        for _ in range(count):
            yield await self.give(size)

    async def upload(self, items: AsyncIterator[Any]) -> None:
        async for _ in items:
            pass


def options(transport: str, folder: Path, *, is_server: bool = False) -> dict[str, Any]:
    if transport == "tls":
        return {"tls": tls_context(folder, is_server=is_server)}
    return {"key": _KEY} if transport == "tcp+key" else {}


def serve(announce: Announce, transport: str, folder: Path) -> None:
    scheme = transport.partition("+")[0]
    address = f"unix://{folder}/{os.getpid()}" if scheme == "unix" else f"{scheme}://{HOST}:0"

    async def run() -> None:
        async with trpc.serve(Sink(), address, **options(transport, folder, is_server=True)) as it:
            announce(it.address)
            await anyio.sleep_forever()

    anyio.run(run)


@contextmanager
def entered(block: Callable[[], Any], backend: str = "asyncio") -> Iterator[tuple[Any, Any]]:
    """A portal to a loop, and the client that `async with block()` gives on that loop."""
    with start_blocking_portal(backend) as portal:
        with portal.wrap_async_context_manager(portal.call(block)) as client:
            yield portal, client


@contextmanager
def connected(transport: str, folder: Path, round_trip: float = 0) -> Iterator[tuple[Any, Any]]:
    with ExitStack() as stack:
        address = stack.enter_context(child(serve, transport, folder))
        if round_trip:
            start, _, port = address.rpartition(":")
            address = f"{start}:{stack.enter_context(child(relay, int(port), round_trip))}"
        settings = options(transport, folder)
        yield stack.enter_context(entered(lambda: trpc.connect(address, **settings)))


async def send(client: Any, value: object) -> None:
    await client.take(value)


@contextmanager
def sender(transport: str, folder: Path) -> Iterator[Callable[[Any], object]]:
    with connected(transport, folder) as (portal, client):
        yield lambda value: portal.call(send, client, value)
