"""The one order in which a group's ranks run its calls.

Collectives pair up by their order alone, so a call passes up to three lines:

- *Room.* A call waits until the ranks' limits have room for it. Otherwise one rank could refuse a
  call that the others run, or a call could hold the turn that an open stream needs in order to end.
- *Turns.* A plain call, a batch, and a step or the close of a plain generator each wait until every
  rank has finished the one before. So a call that is cancelled in the line is dropped everywhere,
  and a rank that failed before its collective cannot join that collective with its next call. What
  has been sent in a turn is run by every rank, even if its caller leaves.
- *Sending.* A call is sent once the one before it has been sent to every rank. A small message
  could otherwise overtake a large one on some connections and not on others.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ..._client import Attempt, CallRequest, Channel, Encoded
from ..._errors import RPCError
from ..._runtime import Line, Task, protected
from ..supervisor import Supervisor
from .broadcast import Broadcast
from .ticket import Ticket

# A call's attempts, one for each rank, or its error.
Outcome = Sequence[Attempt] | BaseException


class Order:
    def __init__(
        self,
        group: Supervisor,
        names: Sequence[str],
        straggler_timeout: float,
        lose_rank: Callable[[int, BaseException], None],
        lose_group: Callable[[str, BaseException | None], None],
    ) -> None:
        self.group = group
        self.straggler_timeout = straggler_timeout
        #: In rank order, once all ranks have started.
        self.channels: Sequence[Channel] = ()
        limits = group.settings.limits
        self.most_calls = min(limits.max_in_flight, limits.max_calls)
        self._names = names
        self._lose_rank = lose_rank
        self._lose_group = lose_group
        self._tickets: dict[Ticket, None] = {}
        self._admitted: set[Ticket] = set()
        self._waiting_for_room, self._turns, self._sending = Line(), Line(), Line()

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._tickets)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._tickets

    def is_empty(self) -> bool:
        return not self._tickets

    # A ticket's way through the lines.

    def issue_ticket(self, request: CallRequest[Encoded] | None) -> Ticket:
        """Whoever gets it must `leave`."""
        group = self.group
        ticket = Ticket(request, group.runtime, self._name_queue)
        ticket.interruption = group.make_error
        self._tickets[ticket] = None
        return ticket

    def _name_queue(self) -> str:
        """For a timeout, with the call that the others wait for."""
        holder = next((each for each in self._tickets if self._turns.is_first(each)), None)
        if holder is None or not holder.has_begun:
            return self.group.address
        running = "a batch" if holder.method is None else repr(holder.method)
        return f"{self.group.address}, whose ranks still run {running}"

    def has_room(self) -> bool:
        return len(self._admitted) < self.most_calls and not self._waiting_for_room

    def admit(self, ticket: Ticket) -> None:
        self._admitted.add(ticket)

    def line_up_for_room(self, ticket: Ticket) -> None:
        self._waiting_for_room.join(ticket)

    async def wait_for_room(self, ticket: Ticket) -> None:
        line = self._waiting_for_room
        await ticket.wait(lambda: line.is_first(ticket) and len(self._admitted) < self.most_calls)
        line.leave(ticket)

    def line_up_for_turn(self, ticket: Ticket) -> None:
        self._turns.join(ticket)

    def line_up_to_send(self, ticket: Ticket, *, needs_turn: bool) -> None:
        """A call that has to wait for its turn lets the calls of an `async def` pass."""
        if needs_turn:
            self._turns.join(ticket)
        if not needs_turn or self._turns.is_first(ticket):
            self._sending.join(ticket)

    async def wait_for_turn(self, ticket: Ticket) -> None:
        self._turns.join(ticket)
        await ticket.wait(partial(self._turns.is_first, ticket))

    def end_turn(self, ticket: Ticket) -> None:
        self._turns.leave(ticket)

    async def wait_to_send(self, ticket: Ticket) -> None:
        if ticket in self._turns and not self._turns.is_first(ticket):
            await self.wait_for_turn(ticket)
        self._sending.join(ticket)
        if ticket.interruption is not None or not self._sending.is_first(ticket):
            await ticket.wait(partial(self._sending.is_first, ticket))
        for rank, channel in enumerate(self.channels):
            if channel.make_error is not None:  # it drains, or its task has yet to see its death
                self._lose_rank(rank, channel.make_error(may_have_run=False))
                await ticket.wait(lambda: False)  # which raises that the group is lost

    def end_sending(self, ticket: Ticket) -> None:
        self._sending.leave(ticket)

    def leave(self, ticket: Ticket) -> None:
        self._sending.leave(ticket)
        self._turns.leave(ticket)
        self._admitted.discard(ticket)
        del self._tickets[ticket]
        if self._waiting_for_room:
            self._waiting_for_room.leave(ticket)
            self._waiting_for_room.notify_first()
        if not self.group.is_open:
            self.group.calls_changed.notify()

    # A call on all ranks.

    @protected
    async def call(self, ticket: Ticket, request: CallRequest[Encoded]) -> list[Any]:
        broadcast = None
        try:
            await self.wait_to_send(ticket)
            broadcast = self.make_broadcast(ticket, [request])
            await self.send(broadcast)
            await self.wait_for_ranks(broadcast)
        finally:
            self.finish(ticket, broadcast, is_suspect=True)
        return await self.results(broadcast.outcome())

    def make_broadcast(self, ticket: Ticket, requests: Sequence[CallRequest[Encoded]]) -> Broadcast:
        """Only after `wait_to_send`."""
        is_in_turn = ticket in self._turns
        return Broadcast(
            requests, self.channels, self._names, ticket, self._lose_rank, is_in_turn=is_in_turn
        )

    async def send(self, broadcast: Broadcast) -> None:
        await broadcast.send()
        self.end_sending(broadcast.ticket)

    async def wait_for_ranks(self, broadcast: Broadcast) -> None:
        """Once the call is in trouble, the ranks have `straggler_timeout` to finish it.

        By then it is known whether a rank has died, so that the others' errors were consequences.
        """
        ticket, timeout = broadcast.ticket, self.straggler_timeout
        await ticket.wait(broadcast.has_ended_or_is_in_trouble)
        if broadcast.has_ended() or await ticket.wait(broadcast.has_ended, timeout):
            return
        error = broadcast.error()
        if error is not None or self.group.is_open:  # if not, the block's exit has cancelled it
            ranks = ", ".join(map(str, broadcast.unfinished_ranks()))
            reason = (
                f"{self.group.address} was stopped: rank {ranks} did not finish "
                f"{broadcast.method!r} within straggler_timeout={timeout:g} s"
            )
            after = "it was cancelled" if error is None else f"this error: {error}"
            self._lose_group(f"{reason} after {after}", error)
            if error is not None:
                return error.add_note(reason)
        await ticket.wait(broadcast.has_ended)

    async def results(self, outcome: Outcome) -> list[Any]:
        if isinstance(outcome, BaseException):
            raise outcome
        if self.group.settings.tensor_device is not None:
            for attempt in outcome:
                await attempt.move_result_to_device(self.group.runtime)
        return [attempt.result() for attempt in outcome]

    def finish(
        self,
        ticket: Ticket,
        broadcast: Broadcast | None,
        *,
        is_suspect: bool,
        needs_turn: bool = False,
    ) -> None:
        """Its caller leaves. A call that still runs keeps its places, and gets a task."""
        if broadcast is not None and not broadcast.has_ended() and self.group.make_error is None:
            ticket.request = ticket.interruption = None
            broadcast.is_suspect |= is_suspect
            if broadcast.has_reached_a_rank():
                broadcast.give_back_arguments()
            elif not broadcast.is_sent():
                broadcast.cancel()  # now, before its arguments can change
            if needs_turn:
                self._turns.join(ticket)
            name = f"wait for the ranks of {broadcast.method!r}"
            self.group.start_task(partial(self._cancel_on_all_ranks, broadcast), name)
            return
        if broadcast is not None:
            broadcast.close()
        self.leave(ticket)

    async def _cancel_on_all_ranks(self, broadcast: Broadcast, task: Task) -> None:
        ticket = broadcast.ticket
        try:
            if broadcast.has_reached_a_rank():  # and so it must reach them all
                await ticket.wait(broadcast.is_sent)
                self.end_sending(ticket)
                if ticket in self._turns:
                    await self.wait_for_turn(ticket)
            broadcast.cancel()
            self.end_sending(ticket)
            await self.wait_for_ranks(broadcast)
        except RPCError:
            if self.group.make_error is None:  # if not, every caller has been told
                raise
        finally:
            broadcast.close()
            self.leave(ticket)
