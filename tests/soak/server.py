"""A process that serves at several addresses."""

import itertools
import os
import weakref
import zlib
from contextlib import AsyncExitStack

import anyio

import trpc

from .reporting import options_of, report_until_stopped, run_child


class Service:
    def __init__(self):
        self._notes = weakref.WeakKeyDictionary()

    async def pid(self):
        return os.getpid()

    async def echo(self, value, seconds=0):
        await anyio.sleep(seconds)
        return value

    def checksum(self, data):
        return zlib.crc32(data)

    async def refuse(self, token):
        raise KeyError(token)

    async def count(self, token, end, seconds):
        for number in range(end):
            yield token, number
            await anyio.sleep(seconds)

    def count_in_a_thread(self, token):
        for number in itertools.count():
            yield token, number

    async def reflect(self, items):
        async for item in items:
            yield item

    async def note(self, token, number):
        self._own_notes().setdefault(token, []).append(number)

    async def take_notes(self, token):
        return self._own_notes().pop(token, [])

    def _own_notes(self):
        return self._notes.setdefault(trpc.current_call().peer, {})


async def main(targets):
    async with AsyncExitStack() as stack:
        servers = [
            await stack.enter_async_context(trpc.serve(Service(), t["address"], **options_of(t)))
            for t in targets
        ]

        def state():
            counts = [server.statistics() for server in servers]
            held = sum(c.connections + c.calls_running + c.calls_queued for c in counts)
            return {"addresses": [server.address for server in servers], "held": held}

        await report_until_stopped(state)
        for server in servers:
            server.shutdown_nowait(grace=0.2)
        for server in servers:
            await server.wait_closed()


if __name__ == "__main__":
    run_child(main)
