"""A process that keeps calling several servers, and checks every answer."""

import random
import time
import zlib
from collections import Counter
from contextlib import AsyncExitStack, suppress

import anyio
import numpy as np

import trpc

from .reporting import options_of, report, report_until_stopped, run_child

# No fault lasts a third of this. Calls have no timeout, so nothing but trpc can end them.
HUNG_SECONDS = 15
_STREAM_WINDOW = 64  # or endless streams would use up the processor
_NOISE = np.random.default_rng(0).integers(0, 256, 5 << 20, np.uint8)


class WrongAnswer(Exception):
    pass


def expect(actual, expected):
    if actual != expected:
        raise WrongAnswer(f"{actual!r:.300} is not {expected!r:.300}")


class Load:
    """The calls to one address."""

    def __init__(self, client, blocking, target):
        self.address = target["address"]
        self.counts = Counter()
        self.server_pid = None
        self.under_way = {}
        self._client = client
        self._blocking = blocking
        self._is_steady = target["is_steady"]

    async def keep_calling(self):
        weights = {
            self._identify: 20,
            self._burst: 10,
            self._slow_call: 6,
            self._threaded_call: 6,
            self._blocking_call: 6,
            self._failing_call: 2,
            self._cancelled_call: 6,
            self._expiring_call: 3,
            self._one_way_calls: 6,
            self._whole_stream: 6,
            self._abandoned_stream: 3,
            self._two_way_stream: 4,
            self._large_array: 1,
            self._committed_session: 6,
            self._failed_session: 3,
            self._cancelled_session: 4,
        }
        while True:
            [action] = random.choices(list(weights), weights.values())
            await self._attempt(action)
            await anyio.sleep(random.uniform(0, 0.2))

    async def _attempt(self, action):
        token = random.getrandbits(60)
        self.under_way[token] = time.monotonic(), action.__name__
        self.counts["calls"] += 1
        try:
            await action(token)
        except (trpc.RPCConnectionLost, trpc.RPCCancelled) as error:
            self.counts["interrupted"] += 1
            if self._is_steady or "dropped" in str(error):
                report(wrong=f"{action.__name__} at {self.address}: {error!r}")
        except (trpc.RPCError, WrongAnswer) as error:
            report(wrong=f"{action.__name__} at {self.address}: {error!r}")
        finally:
            self.under_way.pop(token, None)

    def report_hung_calls(self):
        for token, (since, name) in list(self.under_way.items()):
            if time.monotonic() - since > HUNG_SECONDS:
                del self.under_way[token]
                report(hung=f"{name} at {self.address}")

    async def _identify(self, token):
        self.server_pid = await self._client.pid()

    async def _echo(self, token):
        value = {"token": token, "parts": (1.5, "text", [None, b"raw"])}
        expect(await self._client.echo(value), value)

    async def _burst(self, token):
        async with anyio.create_task_group() as tasks:
            for _ in range(15):
                tasks.start_soon(self._attempt, self._echo)
            await self._attempt(self._echo)
        self.counts["calls"] -= 1  # it is no call itself

    async def _slow_call(self, token):
        expect(await self._client.echo(token, random.uniform(0, 1)), token)

    async def _threaded_call(self, token):
        data = _NOISE[token % 1000 : token % 100_000].tobytes()
        expect(await self._client.checksum(data), zlib.crc32(data))

    async def _blocking_call(self, token):
        expect(await anyio.to_thread.run_sync(lambda: self._blocking.echo(token).remote()), token)

    async def _failing_call(self, token):
        try:
            expect(await self._client.refuse(token), "an error")
        except trpc.RPCRemoteError as error:
            expect(repr(error.cause), repr(KeyError(token)))

    async def _cancelled_call(self, token):
        with anyio.CancelScope() as scope:
            call = self._client.echo(token, 3600)
            scope.deadline = anyio.current_time() + random.uniform(0, 0.05)
            expect(await call, "no answer")

    async def _expiring_call(self, token):
        try:
            expect(await self._client.echo(token, 3600).remote_async(0.02), "no answer")
        except trpc.RPCTimeout:
            return

    async def _one_way_calls(self, token):
        for number in range(3):
            await self._client.note(token, number).remote_async(need_response=False)
            self.counts["calls"] += 1
        notes = await self._client.take_notes(token)
        # A new connection does not see what was sent on the last.
        expect(notes, [0, 1, 2][0 if self._is_steady else 3 - len(notes) :])

    async def _whole_stream(self, token):
        items = []
        try:
            async for item in self._client.count(token, 30, random.choice([0, 0.01])):
                items.append(item)
        finally:
            expect(items, [(token, number) for number in range(len(items))])
        expect(len(items), 30)

    async def _abandoned_stream(self, token):
        async with self._client.count_in_a_thread(token) as items:
            for number in range(2 * _STREAM_WINDOW):
                expect(await anext(items, None), (token, number))

    async def _two_way_stream(self, token):
        async def numbers():
            for number in range(20):
                yield token + number
                await anyio.sleep(0.005 * (number % 2))

        items = [item async for item in self._client.reflect(numbers())]
        expect(items, list(range(token, token + 20)))

    def _session(self, token, *, may_commit):
        return self._client[random.choice(["tally", "tally_in_a_thread"])](token, may_commit)

    async def _expect_outcome(self, token, expected):
        if (outcome := await self._client.outcome(token)) != "unknown" or self._is_steady:
            expect(outcome, expected)

    async def _committed_session(self, token):
        async with self._session(token, may_commit=True) as tally:
            await tally.add(token).remote_async(need_response=False)
            with anyio.move_on_after(random.uniform(0, 0.1)):
                await tally.wait()
            expect(await tally.add(0), [token, 0])
        await self._expect_outcome(token, "committed")

    async def _failed_session(self, token):
        with suppress(ZeroDivisionError):
            async with self._session(token, may_commit=False) as tally:
                expect(await tally.add(token), [token])
                raise ZeroDivisionError
        await self._expect_outcome(token, "rolled back")

    async def _cancelled_session(self, token):
        with anyio.move_on_after(random.uniform(0, 0.02)), suppress(trpc.RPCTimeout):
            async with self._session(token, may_commit=False) as tally:
                expect(await tally.wait(), "no answer")

    async def _large_array(self, token):
        array = _NOISE[token % 1000 : random.randrange(1 << 19, len(_NOISE))]
        expect(np.array_equal(await self._client.echo(array), array), True)


async def main(targets):
    loads = []

    def state():
        for load in loads:
            load.report_hung_calls()
        counts = sum((load.counts for load in loads), Counter())
        oldest = min(
            (since for load in loads for since, _ in load.under_way.values()), default=None
        )
        return {
            "counts": counts,
            "pids": {load.address: load.server_pid for load in loads},
            "waiting_since": oldest or time.monotonic(),
        }

    async with AsyncExitStack() as stack:
        for target in targets:
            address = target["address"]
            options = options_of(target) | {"max_stream_items": _STREAM_WINDOW}
            client = await stack.enter_async_context(trpc.connect(address, **options))
            loads.append(
                Load(client, stack.enter_context(trpc.RPCClient(address, **options)), target)
            )
        async with anyio.create_task_group() as tasks:
            for load in 2 * loads:
                tasks.start_soon(load.keep_calling)
            await report_until_stopped(state)
            tasks.cancel_scope.cancel()


if __name__ == "__main__":
    run_child(main)
