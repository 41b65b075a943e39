"""The attempts of one call, or of one batch of calls, on all of a group's ranks.

It is *in trouble* once a rank has finished it badly. The other ranks may then be waiting in a
collective that the first will never join, so the group gives them only so long.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from .._client import Attempt, CallRequest, Channel, Encoded
from .._connection.failures import invites_retry
from .._connection.stream import Inlet
from .._errors import RPCError, RPCMethodNotFound, RPCRemoteError, RPCStreamingError
from .._protocol import Mode
from .ticket import Ticket


class Broadcast:
    def __init__(
        self,
        requests: Sequence[CallRequest[Encoded]],
        channels: Sequence[Channel],
        names: Sequence[str],
        ticket: Ticket,
        on_lost: Callable[[int, BaseException], None],
        *,
        is_in_turn: bool,
    ) -> None:
        """`on_lost` is told the rank and the error if a call fails since its rank has gone."""
        self.method = requests[0].method
        self.names = names
        self.ticket = ticket
        #: Whether ranks may be waiting for each other in vain, although none has raised.
        self.is_suspect = False
        self._channels = channels
        self._on_lost = on_lost
        self._is_stream = requests[0].mode == Mode.STREAM
        self._first_errors: dict[int, tuple[int, BaseException]] = {}
        # The caller may leave while a large argument is still on its way to some of the ranks.
        self._until_sent = ExitStack()
        turn = len(requests) if is_in_turn else 0
        #: By rank, and then by call.
        self.attempts: list[list[Attempt]] = [[] for _ in channels]
        for index, request in enumerate(requests):
            if request.arguments.parcels:
                self._until_sent.enter_context(request.arguments.unchanging())
            for rank, channel in enumerate(channels):
                attempt = Attempt(
                    request,
                    Inlet(channel.runtime, self.method, ticket) if self._is_stream else None,
                    notify=partial(self._on_step, rank, index),
                    payload_index=rank % len(request.arguments.payloads),
                    turn=turn,
                )
                self.attempts[rank].append(attempt)
        self._all = [attempt for attempts in self.attempts for attempt in attempts]

    def send(self) -> None:
        self.ticket.has_begun = True
        for channel, attempts in zip(self._channels, self.attempts, strict=True):
            for attempt in attempts:
                channel.submit(attempt)

    def is_sent(self) -> bool:
        """To every rank, or it has failed to be."""
        if any(attempt.state in ("unsent", "being read") for attempt in self._all):
            return False
        self._until_sent.close()
        return True

    def has_reached_a_rank(self) -> bool:
        return any(attempt.state in ("sent", "done") for attempt in self._all)

    def cancel(self) -> None:
        for channel, attempts in zip(self._channels, self.attempts, strict=True):
            for attempt in attempts:
                if attempt.state != "done":
                    channel.cancel(attempt)
        self._until_sent.close()

    def close(self) -> None:
        """The attempts refer back here, and may hold large results."""
        self.cancel()
        for attempt in self._all:
            attempt.notify = self.ticket.notify

    def unfinished_ranks(self) -> list[int]:
        """Those whose handlers still run. That includes one whose call has been cancelled."""
        return [
            rank
            for rank, attempts in enumerate(self.attempts)
            if any(attempt.is_running or attempt.state != "done" for attempt in attempts)
        ]

    def has_ended(self) -> bool:
        return all(attempt.state == "done" and not attempt.is_running for attempt in self._all)

    def is_in_trouble(self) -> bool:
        unfinished = self.unfinished_ranks()
        return any(
            self.is_suspect or all(each.error or each.has_failed_there for each in attempts)
            for rank, attempts in enumerate(self.attempts)
            if rank not in unfinished
        )

    def is_unanimous(self) -> bool:
        """Whether each call has failed on all ranks or on none."""
        return all(
            len({attempt.error is None for attempt in attempts}) == 1
            for attempts in zip(*self.attempts, strict=True)
        )

    def has_failed(self, index: int = 0) -> bool:
        return index in self._first_errors

    def fail(self, rank: int, error: BaseException, index: int = 0) -> None:
        self._first_errors.setdefault(index, (rank, error))

    def error(self, index: int = 0) -> BaseException | None:
        """The first error of a call, with its rank's name."""
        if index not in self._first_errors:
            return None
        rank, error = self._first_errors[index]
        if not isinstance(error, RPCError):
            return error  # the caller's own stream has raised
        if self.names[rank] not in str(error):
            # Only the message. An error of its cause's class keeps the `args` of that cause.
            vars(BaseException)["args"].__set__(error, (f"{self.names[rank]}: {error}",))
        if _never_ran(error) and not all(_never_ran(each[index].error) for each in self.attempts):
            kind = RPCStreamingError if self._is_stream else RPCRemoteError
            error = kind(f"{error}; other ranks have run the call, so do not simply retry", error)
            self._first_errors[index] = rank, error
        return error

    def _on_step(self, rank: int, index: int) -> None:
        attempt = self.attempts[rank][index]
        if (error := attempt.error) is not None:
            self.fail(rank, error, index)
            if isinstance(error, RPCError) and self._channels[rank].make_error is not None:
                self._on_lost(rank, error)
            elif attempt.upload_ids and not attempt.has_failed_there and not self.is_suspect:
                self.is_suspect = True  # the caller's own stream has raised
                self.cancel()
        self.ticket.notify()


def _never_ran(error: BaseException | None) -> bool:
    return error is not None and (invites_retry(error) or isinstance(error, RPCMethodNotFound))
