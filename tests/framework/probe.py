"""A service that notes what becomes of its handlers, and a client joined to a service."""

import itertools
import tempfile
from contextlib import asynccontextmanager, contextmanager

import anyio

import trpc

from .journal import Journal


class Probe:
    def __init__(self):
        self.journal = Journal()

    async def echo(self, value=None):
        return value

    def echo_in_thread(self, value=None):
        return value

    async def note(self, entry):
        self.journal.note(entry)

    def note_in_thread(self, entry):
        self.journal.note(entry)

    async def hear(self, entry, times=1):
        await self.journal.wait(entry, times)
        return self.journal.count(entry)

    async def fail(self):
        raise ValueError("on purpose")

    async def hang(self):
        with self.journal.span():
            await anyio.sleep_forever()

    def hold_thread(self):
        """Returns, once "release" is noted, whether it was cancelled."""
        with self.journal.span():
            self.journal.block("release")
            cancelled = trpc.current_call().cancelled
            self.journal.note(("cancelled", cancelled))
            return cancelled

    async def time_left(self):
        return trpc.current_call().time_left

    async def metadata(self):
        return dict(trpc.current_call().metadata)

    async def count(self, stop=None):
        with self.journal.span():
            for number in itertools.islice(itertools.count(), stop):
                yield number

    def count_in_thread(self, stop=None):
        with self.journal.span():
            yield from itertools.islice(itertools.count(), stop)

    async def stall(self, items=1):
        with self.journal.span():
            for number in range(items):
                yield number
            await anyio.sleep_forever()

    async def total(self, numbers):
        with self.journal.span():
            return sum([number async for number in numbers])

    def total_in_thread(self, numbers):
        with self.journal.span():
            return sum(numbers)

    async def double(self, numbers):
        with self.journal.span():
            async for number in numbers:
                yield 2 * number

    def double_in_thread(self, numbers):
        with self.journal.span():
            for number in numbers:
                yield 2 * number


def offering(*functions):
    """A probe's methods, and these."""
    return trpc.endpoints(Probe()) | {function.__name__: function for function in functions}


@contextmanager
def _address_or_socket_file(address):
    with tempfile.TemporaryDirectory(prefix="trpc-") as folder:
        yield address or f"unix://{folder}/server.sock"


@asynccontextmanager
async def served(service, address=None, *, server=None, **client_options):
    """Gives the server, whose options are in `server`, and a client."""
    with _address_or_socket_file(address) as address:
        async with trpc.serve(service, address, **server or {}) as running:
            async with trpc.connect(running.address, **client_options) as client:
                yield running, client


@asynccontextmanager
async def client_of(service, address=None, **options):
    async with served(service, address, **options) as (_, client):
        yield client


@contextmanager
def blocking_client_of(service, address=None, *, server=None, **client_options):
    with _address_or_socket_file(address) as address:
        with trpc.RPCServer(service, **server or {}) as running:
            running.bind(address)
            running.start()
            with trpc.RPCClient(running.address, **client_options) as client:
                yield client


def retry_on(kind):
    async def retry(request, proceed):
        try:
            return await proceed()
        except kind:
            return await proceed()

    return retry


async def collect(stream):
    return [item async for item in stream]


async def record(outcomes, awaitable):
    """Add the result, or the error of trpc's, to a list."""
    try:
        outcomes.append(await awaitable)
    except trpc.RPCError as error:
        outcomes.append(error)


async def settle(client):
    """Let whatever either side has set going cross the wire, and have its effect."""
    for _ in range(5):
        await client.echo_in_thread()


async def upload(items, journal=None, *, then_hang=False):
    journal = journal or Journal()
    with journal.span():
        for item in items:
            journal.note("made")
            yield item
        if then_hang:
            await anyio.sleep_forever()
