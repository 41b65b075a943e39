"""A process that serves at several addresses."""

import itertools
import os
import weakref
import zlib
from collections import OrderedDict
from contextlib import AsyncExitStack, contextmanager

import anyio

import trpc

from .reporting import options_of, report, report_until_stopped, run_child

_MOST_OUTCOMES = 2000


class Tally:
    def __init__(self):
        self._numbers = []
        self.waiting = 0

    def add(self, number):
        self._numbers.append(number)
        return self._numbers

    async def wait(self):
        self.waiting += 1
        try:
            await anyio.sleep_forever()
        finally:
            self.waiting -= 1


class Service:
    def __init__(self):
        self._notes = weakref.WeakKeyDictionary()
        self.open_tallies = set()
        self._outcomes = OrderedDict()  # of the latest sessions

    @trpc.session
    def tally_in_a_thread(self, token, may_commit):
        with self._audited(token, may_commit) as tally:
            yield tally

    @trpc.session
    async def tally(self, token, may_commit):
        with self._audited(token, may_commit) as tally:
            yield tally

    async def outcome(self, token):
        return self._outcomes.get(token, "unknown")

    @contextmanager
    def _audited(self, token, may_commit):
        if token in self.open_tallies or token in self._outcomes:
            report(wrong=f"session {token} was opened twice")
        self.open_tallies.add(token)
        tally, outcome = Tally(), "rolled back"
        try:
            yield tally
            outcome = "committed"
        except GeneratorExit:
            outcome = "left to the collector"
            raise
        finally:
            self.open_tallies.remove(token)
            self._outcomes[token] = outcome
            if len(self._outcomes) > _MOST_OUTCOMES:
                self._outcomes.popitem(last=False)
            if tally.waiting or outcome not in ("rolled back", may_commit and "committed"):
                report(wrong=f"session {token} was {outcome}, with {tally.waiting} calls running")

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
    services = [Service() for _ in targets]
    async with AsyncExitStack() as stack:
        servers = [
            await stack.enter_async_context(trpc.serve(service, t["address"], **options_of(t)))
            for service, t in zip(services, targets, strict=True)
        ]

        def state():
            counts = [server.statistics() for server in servers]
            held = sum(c.connections + c.calls_running + c.calls_queued for c in counts)
            held += sum(len(service.open_tallies) for service in services)
            return {"addresses": [server.address for server in servers], "held": held}

        await report_until_stopped(state)
        for server in servers:
            server.shutdown_nowait(grace=0.2)
        for server in servers:
            await server.wait_closed()
    if left := [token for service in services for token in service.open_tallies]:
        report(wrong=f"these sessions outlived their server: {left}")


if __name__ == "__main__":
    run_child(main)
