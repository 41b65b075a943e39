"""What a pool's members serve: a method for each kind of room. It keeps the ledger."""

from contextlib import ExitStack, contextmanager

import trio

import trpc

from ..ledger import Run
from ..schedule import TICK
from ..service import Planned, Recorded, pause
from .schedule import BATCH_SIZE


class Service:
    def __init__(self, schedule, ledger, process):
        self._schedule = schedule
        self._ledger = ledger
        self._process = process
        self._is_prepared = schedule.on_start is None

    async def prepare(self):
        await pause(self._schedule.on_start)
        if self._process.number == self._schedule.spoilt_start:
            raise Planned("on_start")
        self._is_prepared = True

    def plain(self, number):
        with self._running(number) as (call, _):
            self._process.sleep(call.work * TICK)
        return number

    def other_plain(self, number):
        return self.plain(number)

    async def coroutine(self, number):
        with self._running(number) as (call, _):
            await self._work(call)
        return number

    async def upload(self, number, items):
        with self._running(number) as (call, run):
            run.received = [item async for item in items]
            await pause(call.work)
        return number

    async def stream(self, number):
        with self._running(number) as (call, run):
            for index in range(call.items):
                await self._work(call)
                run.yielded += 1
                yield [number, index]

    def generator(self, number):
        with self._running(number) as (call, run):
            for index in range(call.items):
                self._process.sleep(call.work * TICK)
                run.yielded += 1
                yield [number, index]

    @trpc.batched(max_size=BATCH_SIZE, max_wait=0)
    async def batched(self, numbers):
        with self._running_batch(numbers) as work:
            await pause(work)
        return numbers

    @trpc.batched(max_size=BATCH_SIZE, max_wait=0)
    def plain_batched(self, numbers):
        with self._running_batch(numbers) as work:
            self._process.sleep(work * TICK)
        return numbers

    async def _work(self, call):
        try:
            await pause(call.work)
        except trio.Cancelled:
            with trio.CancelScope(shield=not self._process.has_ended):
                await pause(call.cleanup)
            raise
        if call.kills:
            self._ledger.kill(self._process)
            await trio.sleep_forever()

    @contextmanager
    def _running_batch(self, numbers):
        with ExitStack() as stack:
            calls = [stack.enter_context(self._running(n, may_raise=False))[0] for n in numbers]
            yield max(call.work for call in calls)

    @contextmanager
    def _running(self, number, may_raise=True):
        ledger, process, call = self._ledger, self._process, self._schedule.calls[number]
        ledger.expect(self._is_prepared, "on_start", f"call {number} came before it")
        run = Run(process.now(), ledger.next_place(), process.number)
        if not process.has_ended:  # a real one would have run nothing more
            ledger.calls[number].runs.append(run)
        with Recorded(run, process.now):
            yield call, run
            if call.raises and may_raise:
                raise Planned(number)
