"""The way of a call through a pool: wait for a member, run there, and move if that is safe."""

import math
from collections import OrderedDict
from collections.abc import Collection
from functools import partial
from itertools import count
from typing import Any, Literal

from .._client import Attempt, CallRequest, Encoded
from .._client.destination import MakeError
from .._connection.failures import overloaded, timed_out
from .._connection.stream import Inlet
from .._errors import RPCCancelled, RPCConnectionLost
from .._protocol import Mode
from .._runtime import Condition, Task, protected
from .queue import CallQueue
from .replica import Replica, Seat
from .supervisor import Run, Supervisor

# An idempotent call may be what kills its members, so it must not visit them all.
_MOST_RUNS = 3

Outlook = Literal["ready", "rolling", "busy", "starting", "extinct"]


class Dispatch:
    def __init__(
        self,
        pool: Supervisor,
        idempotent: Collection[str],
        max_per_member: float,
        stuck_timeout: float,
    ) -> None:
        self.queue = CallQueue()
        self.max_per_member = max_per_member
        #: Every seat whose call has a task that waits for it.
        self.seats: dict[Seat, None] = {}
        self._pool = pool
        self._runtime = pool.runtime
        self._idempotent = idempotent
        self._stuck_timeout = stuck_timeout
        self._numbers = count()
        # While no member is ready: the waiting seats that may not wait for ever, and since when.
        self._timed: OrderedDict[Seat, float] = OrderedDict()
        self._is_timing = False
        self._outlook: Outlook = "starting"

    def begin(self, request: CallRequest[Encoded], inlet: Inlet | None) -> Run:
        changed = Condition() if inlet is None else inlet.changed
        attempt = Attempt(request, inlet, notify=changed.notify)
        seat = Seat(attempt, next(self._numbers), is_suspect=False)
        self._join(seat, has_moved=False)
        if not request.block and seat.replica is None and self._is_full():
            self._leave(seat)
            raise overloaded(f"{request.method!r} was not sent: {self._pool.address} is full")
        return partial(self._run, seat, changed)

    def fail(self, seats: Collection[Seat], make_error: MakeError) -> None:
        # The waiting ones first, or they would be sent into the room that the others leave.
        for seat in sorted(seats, key=lambda seat: (seat.replica is not None, -seat.number)):
            self._cancel(seat, make_error(may_have_run=seat.attempt.state == "sent"))

    def review(self, outlook: Outlook) -> None:
        """Say how the members stand, whenever that changes. It decides how long a call may wait.

        "ready": one is. "rolling": a roll has taken them away, and must fail no call. "busy": one
        lives but does not answer, so the calls that it would have had go on waiting. "starting":
        none of these. "extinct": none will ever come.
        """
        before, self._outlook = self._outlook, outlook
        if outlook in ("ready", "rolling"):
            self._timed.clear()
        elif outlook != "busy" and outlook != before:
            for seat in self.queue:
                self._start_timing(seat)

    @protected
    async def _run(self, seat: Seat, changed: Condition) -> Any:
        request, inlet, runs, is_suspect = seat.request, seat.attempt.inlet, 0, False
        while True:
            try:
                await self._wait_for_end(seat, changed)
            finally:
                self._leave(seat)
            attempt, error = seat.attempt, seat.attempt.error
            if not isinstance(error, RPCConnectionLost | RPCCancelled):
                break
            is_suspect |= isinstance(error, RPCConnectionLost) and error.may_have_run
            runs += error.may_have_run
            error.may_have_run = runs > 0
            if not self._may_move(seat, runs):
                break
            attempt = Attempt(request, inlet, notify=changed.notify)
            seat = Seat(attempt, seat.number, is_suspect=is_suspect)
            self._join(seat, has_moved=True)
        del error  # its traceback will hold this frame
        if self._pool.settings.tensor_device is not None:
            await attempt.move_result_to_device(self._runtime)
        return attempt.result()

    async def _wait_for_end(self, seat: Seat, changed: Condition) -> None:
        attempt, request, runtime = seat.attempt, seat.request, self._runtime
        inlet = attempt.inlet
        if inlet is not None:
            # Once it has an item it never runs again. Later items must not each wake this task.
            def has_begun() -> object:
                return attempt.state == "done" or inlet.items_put

            await changed.wait_for(has_begun, runtime, request.time_left(runtime))
            if inlet.items_put and seat.replica is not None:
                seat.replica.has_answered = True
                seat.replica.clear_suspect(seat)
                self.queue.serve(seat.replica)
                attempt.notify = (changed := Condition()).notify
        elif attempt.state == "done":
            await runtime.checkpoint()
        elif request.mode == Mode.ONE_WAY and request.deadline != math.inf:
            await self._wait_for_deadline(seat, changed)
        left = request.time_left(runtime)
        if not await changed.wait_for(lambda: attempt.state == "done", runtime, left):
            queue = self._pool.address if seat.replica is None else None
            raise timed_out(request.method, request.timeout or 0, attempt.is_queued, queue)
        if attempt.reply is not None and seat.replica is not None:
            seat.replica.has_answered = True

    async def _wait_for_deadline(self, seat: Seat, changed: Condition) -> None:
        """For a one-way call. Once a member has it, that member stops it at its deadline."""
        attempt, request, runtime = seat.attempt, seat.request, self._runtime
        left = request.deadline - runtime.now()
        if await changed.wait_for(lambda: attempt.state == "done", runtime, left):
            return
        if seat.replica is None:
            raise timed_out(request.method, request.timeout or 0, queue_of=self._pool.address)
        self._abandon(seat, seat.replica)

    def _may_move(self, seat: Seat, runs: int) -> bool:
        attempt, request = seat.attempt, seat.request
        if seat.replica is None or self._pool.refusal(request) is not None:
            return False
        # An upload that has begun cannot be read again, and items cannot be taken back.
        if attempt.upload_ids or (attempt.inlet is not None and attempt.inlet.items_put):
            return False
        is_idempotent = request.method in self._idempotent or (
            attempt.connection is not None
            and attempt.connection.wire.offer.method(request.method).is_idempotent
        )
        return not runs or (is_idempotent and runs < _MOST_RUNS)

    def _join(self, seat: Seat, *, has_moved: bool) -> None:
        self.seats[seat] = None
        self.queue.join(seat, has_moved=has_moved)
        if seat.replica is None and self._outlook not in ("ready", "rolling"):
            self._start_timing(seat)

    def _cancel(self, seat: Seat, error: BaseException | None) -> None:
        if seat.attempt.state == "done":
            return
        if seat.replica is not None:
            return seat.replica.channel.cancel(seat.attempt, error)
        self._timed.pop(seat, None)
        seat.attempt.end(error)
        self.queue.leave(seat)

    def _leave(self, seat: Seat) -> None:
        del self.seats[seat]
        self._cancel(seat, None)
        if seat.replica is None:
            return
        if not seat.attempt.is_running:
            return self.queue.release(seat)
        hold = partial(self._hold_until_ended, seat, seat.replica)
        self._pool.start_task(hold, f"cancelled call of {seat.request.method!r}")

    async def _hold_until_ended(self, seat: Seat, replica: Replica, task: Task) -> None:
        """A thread cannot be interrupted, so a call keeps its room after its caller has left."""
        attempt, changed = seat.attempt, Condition()
        attempt.notify = changed.notify
        wait_for_end = partial(changed.wait_for, lambda: not attempt.is_running, self._runtime)
        try:
            self._abandon(seat, replica)
            if seat.is_suspect and not await wait_for_end(self._stuck_timeout):
                replica.clear_suspect(seat)  # or the other suspects would wait for ever
                self.queue.serve(replica)
            await wait_for_end()
        finally:
            self.queue.release(seat)

    def _abandon(self, seat: Seat, replica: Replica) -> None:
        replica.abandon(seat)
        # If the member has already reported this call's thread as held, it counted twice till now.
        self.queue.serve(replica)

    def _is_full(self) -> bool:
        """Whether the members' limits would be reached if every call were sent to them."""
        limits, members = self._pool.settings.limits, len(self.queue.rotation)
        most = members * min(limits.max_in_flight, self.max_per_member) or limits.max_in_flight
        is_too_large = len(self.queue) > 1 and self.queue.size > limits.max_buffered_bytes
        return is_too_large or len(self.seats) > most

    def _start_timing(self, seat: Seat) -> None:
        self._timed.setdefault(seat, self._runtime.now())
        if not self._is_timing:
            self._is_timing = True
            self._pool.start_task(self._time_waiting_calls, "connect timer")

    async def _time_waiting_calls(self, task: Task) -> None:
        """One timer serves all the waiting calls: it is set for the one that has waited longest."""
        pool = self._pool
        while self._timed:
            limit = 0 if self._outlook == "extinct" else pool.settings.connect_timeout
            seat, since = next(iter(self._timed.items()))
            if (left := since + limit - self._runtime.now()) > 0:
                await pool.changed.wait_for(
                    lambda: not self._timed or self._outlook == "extinct", self._runtime, left
                )
                continue
            reasons = "; ".join(each._named(each.problem) for each in pool.members)
            within = f" within connect_timeout={limit:g} s" if limit else ""
            message = f"no member of {pool.address} was ready{within}: {reasons or 'it has none'}"
            del self._timed[seat]
            self._cancel(seat, RPCConnectionLost(message, may_have_run=False))
        self._is_timing = False

    def one_way_seats(self) -> list[Seat]:
        return [seat for seat in self.seats if seat.request.mode == Mode.ONE_WAY]
