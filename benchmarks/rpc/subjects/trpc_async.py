"""`trpc.serve` and `trpc.connect` with their default options, and the same loop at both ends."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio

import trpc

from .. import control
from ..catalog import Subject
from ..client import Client, Small, echo_from_tasks, smalls
from ..real_loads import Record

trpc.register(Record)

# It guards nothing but an echo on loopback.
KEY = b"the benchmark's key, known to all"


class Service:
    def __init__(self) -> None:
        self._arrived = 0
        self._all_here: anyio.Event | None = None

    async def echo(self, value: object) -> object:
        return value

    async def last(self, items: list[object]) -> object:
        return items[-1]

    def echo_in_thread(self, value: object) -> object:
        return value

    async def items(self, count: int) -> AsyncIterator[Small]:
        for item in smalls(count):
            yield item

    async def meet(self, crowd: int) -> int:
        """Return once `crowd` calls are in here together."""
        all_here = self._all_here = self._all_here or anyio.Event()
        self._arrived += 1
        if self._arrived == crowd:
            self._arrived, self._all_here = 0, None
            all_here.set()
        await all_here.wait()
        return crowd

    async def items_after_meeting(self, crowd: int, count: int) -> AsyncIterator[Small]:
        await self.meet(crowd)
        for item in smalls(count):
            yield item


def address_in(folder: Path, subject: Subject) -> str:
    return "tcp://127.0.0.1:0" if subject.scheme == "tcp" else f"{subject.scheme}://{folder}/socket"


async def serve(subject: Subject, folder: Path) -> None:
    key = KEY if subject.keyed else None
    async with trpc.serve(Service(), address_in(folder, subject), key=key) as server:
        control.announce(server.address)
        await control.dismissal()


class AsyncClient(Client):
    def __init__(self, remote: Any) -> None:
        self.remote = remote

    async def echo(self, value: object) -> Any:
        return await self.remote.echo(value)

    echo_array = echo

    async def echo_in_thread(self, value: Small) -> Any:
        return await self.remote.echo_in_thread(value)

    async def echo_many(self, count: int) -> Small:
        return await echo_from_tasks(self.echo, count)

    async def read_stream(self, count: int) -> Any:
        async for item in self.remote.items(count):
            final = item
        return final


@asynccontextmanager
async def connect(subject: Subject, address: str) -> AsyncIterator[Client]:
    async with trpc.connect(address, key=KEY if subject.keyed else None) as remote:
        yield AsyncClient(remote)
