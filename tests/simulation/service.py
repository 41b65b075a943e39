"""The simulated service, and the generators that callers pass to it. Both keep the ledger."""

import math
import random
from contextlib import aclosing, asynccontextmanager

import trio

import trpc

from .ledger import Batch
from .schedule import MIB, TICK

_NOISE = random.Random(0).randbytes(3 * MIB + 1024)
DAMAGED = "damaged"


class Planned(Exception):
    """An error that the schedule asked for."""


def parcel(call, index, size):
    """A value that no other call or item has."""
    start = 16 * call.number + index
    return [call.number, index, _NOISE[start : start + size]]


def index_of(value, call, size):
    return value[1] if value == parcel(call, value[1], size) else DAMAGED


async def pause(ticks):
    if ticks:
        await trio.sleep(ticks * TICK)


class Recorded:
    """Notes how a run stops."""

    def __init__(self, run, now=trio.current_time):
        self._now = now
        self._run = run

    def __enter__(self):
        return self._run

    def __exit__(self, kind, error, traceback):
        run = self._run
        run.stopped = self._now()
        run.how = "returned" if kind is None else "raised" if kind is Planned else "cancelled"
        run.cleanups += 1


async def upload(call, history, ledger, window):
    history.sources.append(ledger.new_run())
    with Recorded(history.sources[-1]) as run:
        for index in range(call.items):
            await pause(call.upload_pause)
            run.yielded += 1
            read = sum(len(handler.received) for handler in history.runs)
            ledger.expect(run.yielded <= read + window, "credit", f"upload {call.number} ran ahead")
            yield parcel(call, index, call.upload_size)
        if call.upload_raises:
            raise Planned(call.number)


class Service:
    def __init__(self, schedule, ledger, life):
        self._schedule = schedule
        self._ledger = ledger
        self._life = life
        self._rows = [bytearray() for _ in range(schedule.batching["max_size"])]
        self._is_in_batch = False
        self._batch = trpc.batched(**schedule.batching)(self._run_batch)

    async def probe(self):
        self._ledger.expect(not self._batch._queues, "nothing left", "a queue of batches is kept")
        return self._life

    async def unary(self, argument):
        async with self._serving(argument) as (call, _):
            await pause(call.work)
            return parcel(call, 0, call.reply_size)

    async def batched(self, argument):
        async with self._serving(argument) as (call, run):
            try:
                return await self._batch(call, run)
            except Planned as error:
                self._check_error_of_batch(call, run, error)
                raise

    async def _run_batch(self, calls, callers):
        """Its results lie in memory that the next batch uses again."""
        ledger = self._ledger
        batch = Batch(ledger.new_run(self._life), [call.number for call in calls], callers)
        ledger.batches.append(batch)
        for caller in callers:
            caller.batches.append(batch)
        ledger.expect(not self._is_in_batch, "batches", f"{batch.numbers} ran beside another")
        self._is_in_batch = True
        try:
            with Recorded(batch.run):
                await pause(max(call.work for call in calls))
                if spoilers := [call.number for call in calls if call.in_batch == "spoils"]:
                    raise Planned(*spoilers)
        finally:
            self._is_in_batch = False
        results = []
        for call, row in zip(calls, self._rows, strict=False):
            *head, row[:] = parcel(call, 0, call.reply_size)
            results.append(Planned(call.number) if call.in_batch == "fails" else [*head, row])
        return results

    def _check_error_of_batch(self, call, run, error):
        schedule, expect = self._schedule, self._ledger.expect
        batch = run.batches[-1]
        if batch.run.how == "returned":
            is_own = call.in_batch == "fails" and error.args == (call.number,)
            return expect(is_own, "batches", f"call {call.number} got {error!r}")
        is_to_blame = len(batch.numbers) == 1 or not schedule.batching["idempotent"]
        expect(is_to_blame, "batches", f"call {call.number} failed with {batch.numbers}")
        named = [schedule.calls[number] for number in error.args if type(number) is int]
        is_private = all(other.client == call.client for other in named)
        expect(is_private, "private errors", f"call {call.number} got {error!r}")
        return expect(named or len(batch.numbers) > 1, "batches", f"{call.number} was not told why")

    async def upload(self, argument, items):
        async with self._serving(argument) as (call, run):
            async with aclosing(self._read(call, run, items, call.stop_after)) as indexes:
                async for _ in indexes:
                    await pause(call.read_pause)
            await pause(call.work)
            return parcel(call, 0, call.reply_size)

    async def stream(self, argument):
        async with self._serving(argument) as (call, run):
            for index in range(call.items):
                await pause(call.work)
                yield self._item(call, run, index)

    async def duplex(self, argument, items):
        async with self._serving(argument) as (call, run):
            async with aclosing(self._read(call, run, items, None)) as indexes:
                async for index in indexes:
                    await pause(call.work)
                    yield self._item(call, run, index)

    async def _read(self, call, run, items, most):
        async for item in items:
            run.received.append(index_of(item, call, call.upload_size))
            yield item[1]
            if len(run.received) == most:
                items.close()
                return
        run.saw_end = True

    def _item(self, call, run, index):
        schedule = self._schedule
        run.yielded += 1
        window = min(schedule.limit("max_stream_items", call.client), call.window or math.inf)
        read = len(self._ledger.calls[call.number].received)
        self._ledger.expect(run.yielded <= read + window, "credit", f"{call.number} ran ahead")
        return parcel(call, index, call.reply_size)

    @asynccontextmanager
    async def _serving(self, argument):
        schedule, ledger = self._schedule, self._ledger
        call = schedule.calls[argument[0]]
        context = trpc.current_call()  # first, since Ctrl-C may land in trpc's code
        peer, metadata = context.peer, context.metadata
        run = ledger.new_run(self._life)
        run.given_up = ledger.calls[call.number].gives_up
        ledger.calls[call.number].runs.append(run)
        ledger.expect(index_of(argument, call, call.size) == 0, "values", f"of call {call.number}")
        is_stamped = metadata.get("stamp") == call.number
        ledger.expect(is_stamped == schedule.client_middleware, "middleware", metadata)
        limits = {
            peer: schedule.limit("max_in_flight", call.client),
            self: schedule.limit("max_calls", call.client),
        }
        for owner, most in limits.items():
            ledger.running[owner] += 1
            ledger.expect(ledger.running[owner] <= most, "limits", f"call {call.number} is over")
        try:
            with Recorded(run):
                yield call, run
                if call.raises:
                    raise Planned(call.number)
        finally:
            if call.cleanup:
                with trio.CancelScope(shield=True):
                    await pause(call.cleanup)
            for owner in limits:
                ledger.running[owner] -= 1
