"""A group: each call runs on every rank, and the ranks live and die together.

Collectives pair up by their order alone, so two lines keep the ranks in step:

- *Sending.* A call is sent once the one before it has been sent to every rank. A small message
  could otherwise overtake a large one on some connections and not on others.
- *Turns.* A plain call, a batch, and a step or the close of a plain generator each wait until every
  rank has finished the one before. So a call that is cancelled in the line is dropped everywhere,
  and a rank that failed before its collective cannot join that collective with its next call. What
  has been sent in a turn is run by every rank, even if its caller leaves.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._client import Attempt, CallRequest, Channel, Encoded, Values
from .._client.destination import MakeError
from .._connection.failures import overloaded
from .._connection.stream import Inlet
from .._errors import RPCError, RPCRemoteError, RPCStreamingError, RPCTimeout
from .._options import ClientSettings
from .._protocol import Kind, Method, Mode, Offer
from .._runtime import Line, Nursery, Task, protected
from .broadcast import Broadcast
from .launcher import Launcher
from .member import Member
from .rows import Rows
from .shares import copy_shares, encode_shares
from .supervisor import Run, Supervisor, lost
from .ticket import Ticket

# A call's attempts, one for each rank, or its error.
Outcome = Sequence[Attempt] | BaseException


class _Batch:
    """The group forms a batch, so that every rank has the same one."""

    def __init__(self, ticket: Ticket, options: Method) -> None:
        self.ticket = ticket
        self.options = options
        #: The tickets of the calls whose callers wait.
        self.calls: dict[Ticket, CallRequest[Encoded]] = {}
        self.outcomes: dict[Ticket, Outcome] = {}
        self.broadcast: Broadcast | None = None


class Group(Supervisor):
    def __init__(
        self,
        nursery: Nursery,
        make_client: Callable[[Channel], Any],
        *,
        settings: ClientSettings,
        launcher: Launcher,
        service: str,
        size: int,
        straggler_timeout: float,
    ) -> None:
        super().__init__(nursery, f"the group of {service}", settings, launcher, make_client)
        self._names = [f"rank {rank} of {service}" for rank in range(size)]
        self._straggler_timeout = straggler_timeout
        self._channels: list[Channel] = []
        self._offer = Offer()
        self._turns, self._sending = Line(), Line()
        self._tickets: dict[Ticket, None] = {}
        # By their methods, the batches that a new call may still join.
        self._open_batches: dict[str, _Batch] = {}
        self._start_error: Exception | None = None

    async def start(self) -> None:
        self.members = tuple(
            self._launch(self._make_member(name, rank)) for rank, name in enumerate(self._names)
        )
        try:
            await self._wait_until(lambda: all(member._child for member in self.members))
        except RPCError as error:
            raise self._start_error or error from None
        self._channels = [member._child.channel for member in self.members if member._child]
        if (end := self._channels[0].end) is not None:
            self._offer = end.session.offer
        self.state = "ready"

    def encode(self, method: str, values: Values, stream_types: tuple[type, ...]) -> Encoded:
        return encode_shares(self.encoder, len(self._names), method, values, stream_types)

    def copy_values(self, values: Values, encoded: Encoded) -> Values:
        return copy_shares(values, encoded, self._decode)

    # The way of a call.

    def _begin(self, request: CallRequest[Encoded], inlet: Inlet | None) -> Run:
        name, most = request.method, self.settings.limits.max_in_flight
        if not request.block and len(self._tickets) >= most:
            raise overloaded(f"{name!r} was not sent: {self.address} is at max_in_flight={most}")
        if (method := self._offer.method(name)).kind == Kind.SESSION:
            message = f"{name!r} is a session, which a group cannot open; use one rank's own client"
            raise RPCStreamingError(message, TypeError(message))
        ticket = self._issue_ticket(request)
        if method.kind == Kind.BATCHED and inlet is None:
            return partial(self._call_in_batch, ticket, self._join_batch(ticket, request, method))
        if method.kind == (Kind.FUNCTION if inlet is None else Kind.GENERATOR):
            self._close_batches()  # a later call must not overtake this one by joining them
            self._turns.join(ticket)
        if ticket not in self._turns or self._turns.is_first(ticket):
            self._sending.join(ticket)
        if inlet is None:
            return partial(self._call, ticket, request)
        return partial(self._stream, ticket, request, inlet)

    @protected
    async def _call(self, ticket: Ticket, request: CallRequest[Encoded]) -> list[Any]:
        broadcast = None
        try:
            broadcast = await self._send(ticket, [request])
            await self._wait_sent(broadcast)
            await self._settle(broadcast)
        finally:
            self._leave(ticket, broadcast, is_suspect=True)
        return await self._results(broadcast.error() or [each[0] for each in broadcast.attempts])

    @protected
    async def _stream(self, ticket: Ticket, request: CallRequest[Encoded], inlet: Inlet) -> None:
        takes_turns, broadcast = ticket in self._turns, None
        try:
            first_window = 1 if takes_turns else request.window
            broadcast = await self._send(ticket, [request._replace(window=first_window)])
            await self._wait_sent(broadcast)
            if all(attempts[0].connection is not None for attempts in broadcast.attempts):
                inlet.mark_sent()
                rows = Rows(broadcast, inlet, request.window)
                await (self._take_steps if takes_turns else self._run_freely)(ticket, rows)
            broadcast.is_suspect = True
            broadcast.cancel()
            await self._settle(broadcast)
        finally:
            # One rank's step may be long and healthy, unless the reader has given up on it.
            has_timed_out = isinstance(inlet.error, RPCTimeout) or self._has_expired(request)
            is_suspect = has_timed_out or not takes_turns
            self._leave(ticket, broadcast, is_suspect=is_suspect, needs_turn=takes_turns)
        if (error := broadcast.error()) is not None:
            raise error

    async def _take_steps(self, ticket: Ticket, rows: Rows) -> None:
        """A plain generator gets credit for one item in each turn."""
        while True:
            await ticket.wait(rows.has_finished_step)
            await rows.deliver()
            if rows.is_ending():
                return
            self._turns.leave(ticket)
            await ticket.wait(lambda: rows.has_room() or rows.is_ending())
            self._turns.join(ticket)
            await ticket.wait(partial(self._turns.is_first, ticket))
            if rows.is_ending():
                return
            rows.allow_one_step()

    async def _run_freely(self, ticket: Ticket, rows: Rows) -> None:
        while True:
            await ticket.wait(rows.has_news)
            await rows.deliver()
            rows.pass_on_credit()
            if rows.is_ending():
                break
        await ticket.wait(rows.has_caught_up, self._straggler_timeout)
        await rows.deliver()

    def _join_batch(self, ticket: Ticket, request: CallRequest[Encoded], options: Method) -> _Batch:
        name = request.method
        batch = self._open_batches.get(name)
        if is_new := batch is None:
            batch = self._open_batches[name] = _Batch(self._issue_ticket(None), options)
            self._turns.join(batch.ticket)
        assert batch is not None
        batch.calls[ticket] = request
        if len(batch.calls) >= options.batch_size:
            self._close_batch(name, batch)
        if is_new:
            self.start_task(partial(self._run_batch, name, batch), f"batch of {name!r}")
        return batch

    def _close_batch(self, name: str, batch: _Batch) -> None:
        if self._open_batches.get(name) is batch:
            del self._open_batches[name]
            batch.ticket.notify()

    def _close_batches(self) -> None:
        for name, batch in list(self._open_batches.items()):
            self._close_batch(name, batch)

    @protected
    async def _call_in_batch(self, ticket: Ticket, batch: _Batch) -> list[Any]:
        try:
            await ticket.wait(lambda: ticket in batch.outcomes)
        finally:
            del batch.calls[ticket], self._tickets[ticket]
            outcome = batch.outcomes.pop(ticket, None)
            if not batch.calls:
                batch.ticket.notify()
        assert outcome is not None
        return await self._results(outcome)

    async def _run_batch(self, name: str, batch: _Batch, task: Task) -> None:
        ticket = batch.ticket
        try:
            await ticket.wait(
                lambda: self._open_batches.get(name) is not batch or not batch.calls,
                batch.options.batch_wait,
            )
            await ticket.wait(partial(self._turns.is_first, ticket))
            self._close_batch(name, batch)
            parts = [list(batch.calls)]
            while parts:
                calls = [call for call in parts.pop() if call in batch.calls]
                if (fitting := self._count_fitting([batch.calls[c] for c in calls])) < len(calls):
                    parts += [calls[fitting:], calls[:fitting]]
                elif calls and not await self._run_part(batch, calls):
                    parts += [calls[len(calls) // 2 :], calls[: len(calls) // 2]]
        except RPCError:
            if self.make_error is None:  # if not, the callers have been told
                raise
        finally:
            self._close_batch(name, batch)
            self._leave(ticket, None)

    def _count_fitting(self, requests: Sequence[CallRequest[Encoded]]) -> int:
        """A rank waits for all of a batch's calls, so they must fit into its limits together."""
        sessions = [end.session for channel in self._channels if (end := channel.end)]
        slots = min((s.limits.max_in_flight - len(s.calls) for s in sessions), default=1)
        return min(len(requests), max(slots, 1))

    async def _run_part(self, batch: _Batch, calls: list[Ticket]) -> bool:
        """Returns False if the calls are to be run again, in two halves."""
        ticket = batch.ticket
        broadcast = await self._send(ticket, [batch.calls[call] for call in calls])
        for call in calls:
            call.has_begun = True
        try:
            await self._wait_sent(broadcast)
            await ticket.wait(
                lambda: (
                    broadcast.has_ended()
                    or broadcast.is_in_trouble()
                    or batch.calls.keys().isdisjoint(calls)
                )
            )
            if batch.calls.keys().isdisjoint(calls):
                broadcast.is_suspect = True
                broadcast.cancel()
            await self._settle(broadcast)
        finally:
            broadcast.close()
        errors = [broadcast.error(index) for index in range(len(calls))]
        # If a call dropped out on only some ranks, their rows in a collective did not line up.
        is_unanimous = broadcast.is_unanimous()
        if (all(errors) or not is_unanimous) and batch.options.is_idempotent and len(calls) > 1:
            return False
        for index, call in enumerate(calls):
            error = errors[index]
            if error is None and not is_unanimous:
                cause = next(filter(None, errors))
                error = RPCRemoteError(f"another call of its batch failed on some ranks: {cause}")
            if call in batch.calls:
                batch.outcomes[call] = error or [each[index] for each in broadcast.attempts]
                call.notify()
        return True

    # What all kinds of calls share.

    def _issue_ticket(self, request: CallRequest[Encoded] | None) -> Ticket:
        ticket = Ticket(request, self.runtime, self.address)
        ticket.interruption = self.make_error
        self._tickets[ticket] = None
        return ticket

    async def _send(self, ticket: Ticket, requests: Sequence[CallRequest[Encoded]]) -> Broadcast:
        if is_in_turn := ticket in self._turns:
            await ticket.wait(partial(self._turns.is_first, ticket))
        self._sending.join(ticket)
        await ticket.wait(partial(self._sending.is_first, ticket))
        for rank, channel in enumerate(self._channels):
            if channel.make_error is not None:  # it drains, or its task has yet to see its death
                self._lose_rank(rank, channel.make_error(may_have_run=False))
                await ticket.wait(lambda: False)
        broadcast = Broadcast(
            requests, self._channels, self._names, ticket, self._lose_rank, is_in_turn=is_in_turn
        )
        broadcast.send()
        return broadcast

    async def _wait_sent(self, broadcast: Broadcast) -> None:
        await broadcast.ticket.wait(broadcast.is_sent)
        self._sending.leave(broadcast.ticket)

    async def _settle(self, broadcast: Broadcast) -> None:
        """Wait for every rank. Once the call is in trouble, they have `straggler_timeout`.

        By then it is known whether a rank has died, so that the others' errors were consequences.
        """
        ticket, timeout = broadcast.ticket, self._straggler_timeout
        await ticket.wait(lambda: broadcast.has_ended() or broadcast.is_in_trouble())
        if await ticket.wait(broadcast.has_ended, timeout):
            return
        reason = (
            f"{self.address} was stopped: rank {', '.join(map(str, broadcast.unfinished_ranks()))} "
            f"did not finish {broadcast.method!r} within straggler_timeout={timeout:g} s"
        )
        if (error := broadcast.error()) is not None:
            error.add_note(reason)
        after = "it was cancelled" if error is None else f"this error: {error}"
        self._end_with("lost", partial(lost, f"{reason} after {after}", error))
        if error is None:
            await ticket.wait(lambda: False)

    def _leave(
        self,
        ticket: Ticket,
        broadcast: Broadcast | None,
        *,
        is_suspect: bool = False,
        needs_turn: bool = False,
    ) -> None:
        """A call that is still running keeps its places, and gets a task that sees it out."""
        if broadcast is not None and not broadcast.has_ended() and self.make_error is None:
            ticket.request = ticket.interruption = None
            broadcast.is_suspect |= is_suspect
            if needs_turn:  # a generator's cleanup may use collectives too
                self._turns.join(ticket)
            name = f"wait for the ranks of {broadcast.method!r}"
            self.start_task(partial(self._see_cancelled_out, broadcast), name)
            return
        if broadcast is not None:
            broadcast.close()
        self._sending.leave(ticket)
        self._turns.leave(ticket)
        del self._tickets[ticket]

    async def _see_cancelled_out(self, broadcast: Broadcast, task: Task) -> None:
        ticket = broadcast.ticket
        try:
            if broadcast.has_reached_a_rank():  # and so it must reach them all
                await self._wait_sent(broadcast)
            if ticket in self._turns:
                await ticket.wait(partial(self._turns.is_first, ticket))
            broadcast.cancel()
            self._sending.leave(ticket)
            await self._settle(broadcast)
        except RPCError:
            if self.make_error is None:  # if not, every caller has been told
                raise
        finally:
            broadcast.close()
            self._leave(ticket, None)

    async def _results(self, outcome: Outcome) -> list[Any]:
        if isinstance(outcome, BaseException):
            raise outcome
        if self.settings.tensor_device is not None:
            for attempt in outcome:
                await attempt.move_result_to_device(self.runtime)
        return [attempt.result() for attempt in outcome]

    def _has_expired(self, request: CallRequest[Encoded]) -> bool:
        return request.expiry <= self.runtime.now()

    def _fail_awaited_calls(self, make_error: MakeError) -> None:
        for ticket in self._tickets:
            if ticket.request is not None and ticket.request.mode != Mode.ONE_WAY:
                ticket.interrupt(make_error)

    def _fail_all_calls(self, make_error: MakeError) -> None:
        for ticket in self._tickets:
            ticket.interrupt(make_error)

    # The life of a rank.

    async def _supervise(self, member: Member) -> None:
        try:
            async with self.launcher.start(member._name, member._index, len(self._names)) as child:
                channel = child.channel
                member._child, member._is_running = child, True
                self.set_state(member, "ready")
                await channel.changed.wait_for(
                    lambda: member._is_leaving or (channel.make_error and channel.end is None),
                    self.runtime,
                )
                if channel.make_error is not None:
                    self._lose_rank(member._index, channel.make_error(may_have_run=False))
                self.set_state(member, "draining")
        except Exception as error:
            if member._is_running:  # a crash of our own
                raise
            if self.make_error is None:  # later errors follow from the first
                self._start_error = error
            self._lose_rank(member._index, error)

    def _lose_rank(self, rank: int, error: BaseException) -> None:
        if self.make_error is None:
            member = self.members[rank]
            member._error = error if isinstance(error, Exception) else None
            message = f"{self.address} was lost: {member._named(error)}"
            self._end_with("lost", partial(lost, message, error))

    def _dismiss(self, member: Member) -> None:
        super()._dismiss(member)
        if self.state == "lost" and member._task is not None:
            member._task.cancel()  # it may be stuck in a collective, so it gets little time
