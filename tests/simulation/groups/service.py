"""A rank, which does what the schedule says of each call, and writes down what it has done."""

from contextvars import ContextVar

import trio

import trpc

from ..schedule import TICK
from ..service import Planned

_LOOKS_EVERY = 100 * TICK
# The schedule and the rank, for middleware, which a rank is given by its name.
_served_by = ContextVar("served_by")


def make_rank(schedule, ledger, process):
    rank = process.index
    _served_by.set((schedule, rank))

    def note(kind, *numbers, step=None):
        ledger.deeds[rank].append((process.now(), (kind, numbers, step)))

    def duration(number):
        return schedule.calls[number].durations[rank] * TICK

    def work_for(seconds):
        """A rank in memory cannot be killed with its threads, so they give up once it stops."""
        end = process.now() + seconds
        while process.now() < min(end, ledger.stopping + _LOOKS_EVERY):
            process.sleep(min(end - process.now(), _LOOKS_EVERY))

    def has(number, mishap):
        return schedule.calls[number].mishaps[rank] == mishap

    def refuse_if_overloaded(number):
        if has(number, "overloaded"):
            raise trpc.RPCOverloaded("planned")

    def result(number):
        if has(number, "raises"):
            raise Planned(number)
        return [rank, number]

    def run_batch(numbers):
        note("batch", *numbers)
        work_for(max(map(duration, numbers)))
        return [
            Planned(number) if has(number, "returns an error") else [*result(number), numbers]
            for number in numbers
        ]

    def is_last_step(number, step):
        """A mishap comes in place of the second item."""
        if step == 1:
            result(number)
        return step == schedule.calls[number].items or (step == 1 and has(number, "ends early"))

    options = {"max_size": schedule.batch_size, "max_wait": schedule.batch_wait * TICK}

    class Rank:
        def plain(self, number, ballast):
            refuse_if_overloaded(number)
            note("plain", number)
            work_for(duration(number))
            return result(number)

        @trpc.batched(**options)
        def batched(self, numbers, ballasts):
            return run_batch(numbers)

        @trpc.batched(**options, idempotent=True)
        def idempotent(self, numbers, ballasts):
            return run_batch(numbers)

        def generator(self, number, ballast):
            refuse_if_overloaded(number)
            try:
                for step in range(100):
                    note("step", number, step=step)
                    work_for(duration(number))
                    if is_last_step(number, step):
                        return
                    yield [rank, number, step, ballast]
            finally:
                note("cleanup", number)

        async def coroutine(self, number, ballast):
            refuse_if_overloaded(number)
            note("async", number)
            await trio.sleep(duration(number))
            return result(number)

        async def async_generator(self, number, ballast):
            refuse_if_overloaded(number)
            note("async", number)
            for step in range(100):
                await trio.sleep(duration(number))
                if is_last_step(number, step):
                    return
                yield [rank, number, step, ballast]

    return Rank()


async def hold_or_turn_away(request, proceed):
    schedule, rank = _served_by.get()
    call = schedule.calls[request.args[0]]
    await trio.sleep(call.held[rank] * TICK)
    if call.mishaps[rank] == "turned away":
        raise trpc.RPCOverloaded("planned")
    return await proceed()
