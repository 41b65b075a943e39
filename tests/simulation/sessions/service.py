"""Sessions that do as their plans say, and note what happens to them."""

from contextlib import contextmanager

import trio

import trpc
from trpc._runtime import Condition

from ..schedule import TICK
from ..service import Planned, pause
from .ledger import Opening

KINDS = ("plain", "with_await", "with_nursery")


def _sleep_in_thread(ticks):
    Condition().block_until(lambda: False, ticks * TICK)


class Service:
    """Each session is given its number, and then how long each side's middleware may wait."""

    _opening = None

    def __init__(self, schedule, ledger):
        self._schedule = schedule
        self._ledger = ledger

    @trpc.session
    def plain(self, number, *patience):
        session = self._schedule.calls[number]
        with self._running(is_plain=False):
            _sleep_in_thread(session.open_ticks)
            with self._opened(session) as (state, opening):
                try:
                    with self._closed(opening):
                        yield state
                finally:
                    _sleep_in_thread(session.close_ticks)

    @trpc.session
    async def with_await(self, number, *patience):
        session = self._schedule.calls[number]
        with self._running(is_plain=False):
            with trio.CancelScope(shield=bool(number % 2)):  # so that its caller may be gone
                await pause(session.open_ticks)
            with self._opened(session) as (state, opening):
                try:
                    with self._closed(opening):
                        yield state
                finally:
                    await pause(session.close_ticks)

    @trpc.session
    async def with_nursery(self, number, *patience):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            async with self.with_await(number) as state:
                yield state
            nursery.cancel_scope.cancel()

    @contextmanager
    def _opened(self, session):
        if session.fails == "open":
            raise Planned("open")
        self._ledger.calls[session.number].openings.append(opening := Opening())
        yield State(self._schedule, self._ledger, session.number, opening), opening
        if session.fails == "close":
            raise Planned("close")
        opening.has_finished = True

    @contextmanager
    def _closed(self, opening):
        try:
            yield
            opening.closes.append("resumed")
        except BaseException as error:
            is_ours = isinstance(error, trpc.RPCCancelled | trio.Cancelled | BaseExceptionGroup)
            opening.closes.append("rolled back" if is_ours else repr(error))
            raise
        finally:
            self._ledger.expect(not opening.running, "calls end first", opening)

    @contextmanager
    def _running(self, *, is_plain):
        opening, expect = self._opening or Opening(), self._ledger.expect
        expect(not opening.closes, "calls end first", f"a call began in {opening}")
        opening.running += 1
        if is_plain:
            expect(not opening.is_in_thread, "one at a time", opening)
            opening.is_in_thread = True
        try:
            yield
        finally:
            opening.running -= 1
            opening.is_in_thread &= not is_plain


class State(Service):
    """What a session yields. Each call is given its session's number, and its step's."""

    def __init__(self, schedule, ledger, number, opening):
        super().__init__(schedule, ledger)
        self._number = number
        self._opening = opening

    def function(self, number, step):
        with self._running(is_plain=True):
            _sleep_in_thread(self._begin(number, step))

    async def coroutine(self, number, step):
        with self._running(is_plain=False):
            try:
                await pause(self._begin(number, step))
            finally:
                with trio.CancelScope(shield=True):
                    await pause(step % 2)

    def generator(self, number, step):
        with self._running(is_plain=False):
            ticks = self._begin(number, step)
            for item in range(2):
                with self._running(is_plain=True):
                    _sleep_in_thread(ticks)
                yield item

    async def async_generator(self, number, step):
        with self._running(is_plain=False):
            yield 0
            await pause(self._begin(number, step))

    @trpc.batched(max_size=2)
    def batched(self, numbers, steps):
        with self._running(is_plain=True):
            _sleep_in_thread(max(map(self._begin, numbers, steps)))
        return steps

    def _begin(self, number, step):
        self._ledger.expect(number == self._number, "private", f"{number} reached {self._number}")
        self._opening.started.append(step)
        return self._schedule.calls[number].steps[step].ticks


async def impatient(request, proceed):
    """Middleware for either side. It gives up on a session, and then tries it again."""
    patience = request.args[1 + (request.side == "server")] if request.method in KINDS else None
    if patience is not None:
        with trio.move_on_after(patience * TICK):
            return await proceed()
        if patience % 2:
            return None
    return await proceed()
