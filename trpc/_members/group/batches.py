"""The group forms the batches of a batched method, so that every rank has the same ones.

A batch is a task of the group, since each of its callers must be able to leave. It takes one turn,
in which each rank is sent its calls, and is told how many they are.
"""

from functools import partial
from typing import Any

from ..._client import CallRequest, Encoded
from ..._errors import RPCError, RPCRemoteError
from ..._protocol import Method
from ..._runtime import Task, protected
from ..supervisor import Run
from .broadcast import Broadcast
from .order import Order, Outcome
from .ticket import Ticket


class _Batch:
    def __init__(self, ticket: Ticket, method: str, options: Method) -> None:
        self.ticket = ticket
        self.method = method
        self.options = options
        #: The calls whose callers still wait.
        self.calls: dict[Ticket, CallRequest[Encoded]] = {}
        self.outcomes: dict[Ticket, Outcome] = {}
        #: Those that the ranks run now. Each keeps its room, even if its caller leaves.
        self.running: set[Ticket] = set()


class Batches:
    def __init__(self, order: Order) -> None:
        self._order = order
        # By their methods, the batches that a new call may still join.
        self._open: dict[str, _Batch] = {}

    def join(self, ticket: Ticket, request: CallRequest[Encoded], options: Method) -> Run:
        method = request.method
        if is_new := method not in self._open:
            self._open[method] = _Batch(self._order.issue_ticket(None), method, options)
        batch = self._open[method]
        batch.calls[ticket] = request
        if len(batch.calls) >= min(options.batch_size, self._order.most_calls):
            self._close(batch)
        if is_new:
            self._order.line_up_for_turn(batch.ticket)
            self._order.group.start_task(partial(self._run, batch), f"batch of {method!r}")
        return partial(self._wait_for_outcome, ticket, batch)

    def close_all(self) -> None:
        for batch in list(self._open.values()):
            self._close(batch)

    def _is_open(self, batch: _Batch) -> bool:
        return self._open.get(batch.method) is batch

    def _close(self, batch: _Batch) -> None:
        if self._is_open(batch):
            del self._open[batch.method]
            batch.ticket.notify()

    @protected
    async def _wait_for_outcome(self, ticket: Ticket, batch: _Batch) -> list[Any]:
        try:
            await ticket.wait(lambda: ticket in batch.outcomes)
        finally:
            for parcel in batch.calls.pop(ticket).arguments.parcels:
                parcel.give_back()  # the batch may still be sending it
            outcome = batch.outcomes.pop(ticket, None)
            if ticket not in batch.running:
                self._order.leave(ticket)
            batch.ticket.notify()
        assert outcome is not None
        return await self._order.results(outcome)

    async def _run(self, batch: _Batch, task: Task) -> None:
        order, ticket = self._order, batch.ticket
        try:
            await ticket.wait(
                lambda: not (self._is_open(batch) and batch.calls), batch.options.batch_wait
            )
            await order.wait_for_turn(ticket)
            self._close(batch)
            await self._run_or_split(batch, list(batch.calls))
        except RPCError:
            if order.group.make_error is None:  # if not, the callers have been told
                raise
        finally:
            self._close(batch)
            order.leave(ticket)

    async def _run_or_split(self, batch: _Batch, calls: list[Ticket]) -> None:
        await self._order.wait_to_send(batch.ticket)
        # Only now, since a caller that has left was told that its call had not been sent.
        calls = [call for call in calls if call in batch.calls]
        if not calls:
            return self._order.end_sending(batch.ticket)
        broadcast = await self._run_on_all_ranks(batch, calls)
        is_aligned = broadcast.is_aligned()
        may_split = batch.options.is_idempotent and len(calls) > 1
        if may_split and (broadcast.has_failed_as_a_whole() or not is_aligned):
            await self._run_or_split(batch, calls[: len(calls) // 2])
            await self._run_or_split(batch, calls[len(calls) // 2 :])
            return
        for index, call in enumerate(calls):
            if call in batch.calls:
                is_sound = is_aligned or broadcast.has_failed(index)
                batch.outcomes[call] = broadcast.outcome(index) if is_sound else _misaligned(batch)
                call.notify()

    async def _run_on_all_ranks(self, batch: _Batch, calls: list[Ticket]) -> Broadcast:
        def have_all_left() -> bool:
            return batch.calls.keys().isdisjoint(calls)

        order, ticket = self._order, batch.ticket
        broadcast = order.make_broadcast(ticket, [batch.calls[call] for call in calls])
        for call in calls:
            call.has_begun = True
        batch.running.update(calls)
        try:
            await order.send(broadcast)
            await ticket.wait(lambda: broadcast.has_ended_or_is_in_trouble() or have_all_left())
            if have_all_left():
                broadcast.is_suspect = True
                broadcast.cancel()
            await order.wait_for_ranks(broadcast)
        finally:
            broadcast.close()
            batch.running.clear()
            for call in calls:
                if call not in batch.calls:
                    order.leave(call)
        return broadcast


def _misaligned(batch: _Batch) -> RPCError:
    return RPCRemoteError(
        f"the ranks ran different batches of {batch.method!r}, so their rows may not line up: "
        "another call of the batch was turned away by only some of them"
    )
