"""One call of a group, on all of its ranks.

It is *in trouble* once a rank has failed it, or its caller has left. The other ranks may then be
waiting in a collective that the first will never join, so the group gives them only so long.
The caller of a call that failed gets its error only after that. By then it is known whether a rank
has died, in which case the others' errors were mere consequences.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._client import Channel
from .._client.call import ClientCall
from .._connection.stream import NO_ITEM, Inlet
from .._errors import RPCEncodeError, RPCError, RPCStreamingError
from .._protocol import Mode
from .attempt import Attempt, mark_sent
from .shares import Shares

logger = logging.getLogger("trpc")


class _RankInlet(Inlet):
    on_items: Callable[[], None]

    def put(self, payloads: list[Any]) -> None:
        super().put(payloads)
        self.on_items()


class Broadcast:
    def __init__(
        self,
        call: ClientCall,
        channels: Sequence[Channel],
        names: Sequence[str],
        on_change: Callable[["Broadcast", Attempt | None], None],
    ) -> None:
        """`on_change` is called when it has been sent, has its first item, or ends on a rank."""
        assert isinstance(call.payload, Shares)
        self.call = call
        self.first_error: BaseException | None = None
        self.is_in_trouble = False
        self.unsent = self.unanswered = len(channels)
        self.rows = 0
        self._names = names
        self._on_change = on_change
        self._inlets: list[_RankInlet] = []
        self.attempts = [
            Attempt(call, part, channel, self._on_end)
            for part, channel in zip(call.payload.parts, channels, strict=True)
        ]
        for attempt in self.attempts:
            attempt.on_sent = self._on_sent
            if call.mode == Mode.ONE_WAY:  # the group must still hear whether it failed
                attempt.mode = Mode.UNARY
            elif call.inlet is not None:
                attempt.inlet = inlet = _RankInlet(call.inlet.runtime, call.method)
                inlet.on_items = self._on_items
                self._inlets.append(inlet)
        if call.inlet is not None:
            # It holds a token for each row. The ranks' own inlets hold the items, and give credit.
            call.inlet.attach(partial(_take_row, self._inlets), lambda items, size: None, 1, 1)

    def send(self) -> None:
        self.call.take("begin to send")
        for attempt in self.attempts:
            if attempt.state == "unsent":
                attempt.channel.submit(attempt)

    def cancel(self) -> None:
        self.is_in_trouble = True
        for attempt in self.attempts:
            if attempt.state != "done":
                attempt.channel.cancel(attempt)

    def unfinished_ranks(self) -> list[int]:
        """Those whose handlers still run. That includes one whose call has been cancelled."""
        return [rank for rank, attempt in enumerate(self.attempts) if attempt.is_live()]

    def is_paused_by_its_reader(self) -> bool:
        """Whether a rank's stream may be waiting for credit, and not for another rank."""
        ranks = zip(self.attempts, self._inlets, strict=False)
        return any(attempt.state != "done" and inlet.has_item() for attempt, inlet in ranks)

    def finish(self) -> None:
        """Give the caller the results, or the first error."""
        call, error = self.call, self.first_error
        if call.mode == Mode.ONE_WAY and error is not None and call.state == "done":
            logger.error("the one-way call of %r failed: %s", call.method, error, exc_info=error)
        elif error is None and call.mode == Mode.UNARY:
            call.parts = self.attempts
        call.end(error)

    def _on_sent(self) -> None:
        self.unsent -= 1
        if not self.unsent:
            mark_sent(self.call)
            self._on_change(self, None)

    def _on_items(self) -> None:
        rows = min(inlet.items_put for inlet in self._inlets)
        if rows > self.rows:
            assert self.call.inlet is not None
            self.call.inlet.put([b""] * (rows - self.rows))
            is_first, self.rows = not self.rows, rows
            if is_first:
                self._on_change(self, None)
        if self.unanswered < len(self.attempts):
            self._stop_surplus_items()

    def _on_end(self, attempt: Attempt) -> None:
        self.unanswered -= 1
        if attempt.error is not None:
            self._fail(self.attempts.index(attempt), attempt.error)
            if attempt.upload_ids and not isinstance(attempt.error, RPCError):
                self.cancel()  # the caller's own source has raised
        if self._inlets:
            self._stop_surplus_items()
        self._on_change(self, attempt)

    def _fail(self, rank: int, error: BaseException) -> None:
        self.is_in_trouble = True
        if self.first_error is None:
            if isinstance(error, RPCError) and self._names[rank] not in str(error):
                error.args = (f"{self._names[rank]}: {error}",)
            self.first_error = error

    def _stop_surplus_items(self) -> None:
        """A stream has as many rows as the first rank to end it had items."""
        ranks = list(zip(self.attempts, self._inlets, strict=False))
        ended = [(i.items_put, rank) for rank, (a, i) in enumerate(ranks) if a.state == "done"]
        if not ended:
            return
        rows, shortest = min(ended)
        if not self.is_in_trouble and any(inlet.items_put > rows for _, inlet in ranks):
            message = (
                f"{self._names[shortest]} ended the stream {self.call.method!r} after {rows} "
                "items, and another rank went on; every rank must yield the same number"
            )
            self._fail(shortest, RPCStreamingError(message))
            self._on_change(self, None)
        for attempt, inlet in ranks:
            if self.is_in_trouble and attempt.state != "done" and inlet.items_put >= rows:
                attempt.channel.cancel(attempt)


def _take_row(inlets: list[_RankInlet], _token: object) -> list[Any]:
    row = [inlet.take() for inlet in inlets]
    for item, inlet in zip(row, inlets, strict=True):
        if item is NO_ITEM:
            raise inlet.error or RPCEncodeError(f"an item of {inlet.method!r} cannot be read")
    return row
