"""The attempts of one call, or of one batch of calls, on all of a group's ranks.

It is *in trouble* once a rank has finished it badly. The other ranks may then be waiting in a
collective that the first will never join, so the group gives them only so long.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from ..._client import Attempt, CallRequest, Channel, Encoded
from ..._connection.failures import invites_retry
from ..._connection.stream import Inlet
from ..._errors import (
    RPCEncodeError,
    RPCError,
    RPCMethodNotFound,
    RPCRemoteError,
    RPCStreamingError,
)
from ..._limits import LARGE
from ..._protocol import Mode
from .ticket import Ticket

# A rank counts the calls of a batch as they arrive. In place of one that could not be sent, it gets
# this call, which it refuses.
_PLACEHOLDER = CallRequest(Encoded((b"",), 0), "", Mode.UNARY)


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
        self._reached: set[Attempt] = set()  # those that their ranks have been sent
        self._failed_uploads: set[int] = set()  # by the calls' indexes
        # The caller may leave while a large argument is still on its way to some of the ranks.
        self._until_sent = ExitStack()
        self._parcels = [parcel for request in requests for parcel in request.arguments.parcels]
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

    async def send(self) -> None:
        """Call by call, or a small one might overtake a large one on some of the ranks."""
        self.ticket.has_begun = True
        for attempts in zip(*self.attempts, strict=True):
            self._share_in_common(attempts[0].request.arguments)
            for channel, attempt in zip(self._channels, attempts, strict=True):
                channel.submit(attempt)
            if not _are_sent(attempts):
                await self.ticket.wait(partial(_are_sent, attempts))
            for channel, attempt in zip(self._channels, attempts, strict=True):
                if attempt.turn > 1 and attempt not in self._reached:
                    channel.submit(Attempt(_PLACEHOLDER, turn=attempt.turn))
        self._let_go_of_arguments()

    def give_back_arguments(self) -> None:
        """A caller that has left may write to them, and the other ranks must still get them."""
        for parcel in self._parcels:
            parcel.give_back()

    def _let_go_of_arguments(self) -> None:
        self._parcels = []
        self._until_sent.close()

    def is_sent(self) -> bool:
        return _are_sent(self._all)

    def has_reached_a_rank(self) -> bool:
        return bool(self._reached)

    def has_reached_every_rank(self) -> bool:
        return len(self._reached) == len(self._all)

    def cancel(self) -> None:
        for index in range(len(self.attempts[0])):
            self._cancel_call(index)
        self._let_go_of_arguments()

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

    def has_ended_or_is_in_trouble(self) -> bool:
        unfinished = self.unfinished_ranks()
        return not unfinished or any(
            self.is_suspect or all(map(_has_failed, self._in_the_batch(attempts) or attempts))
            for rank, attempts in enumerate(self.attempts)
            if rank not in unfinished
        )

    def is_aligned(self) -> bool:
        """Whether each call was in the batch of every rank, or of none."""
        return all(
            len(set(map(self._was_left_out, attempts))) == 1
            for attempts in zip(*self.attempts, strict=True)
        )

    def has_failed_as_a_whole(self) -> bool:
        """Whether some rank's batch gave an error for each of its calls, as when it raises."""
        batches = map(self._in_the_batch, self.attempts)
        return any(batch and all(map(_has_failed, batch)) for batch in batches)

    def was_refused(self) -> bool:
        """Whether the first error says that its rank has not run the call."""
        return 0 in self._first_errors and _never_ran(self._first_errors[0][1])

    def has_failed(self, index: int = 0) -> bool:
        return index in self._first_errors

    def fail(self, rank: int, error: BaseException, index: int = 0) -> None:
        self._first_errors.setdefault(index, (rank, error))

    def outcome(self, index: int = 0) -> Sequence[Attempt] | BaseException:
        error = self.error(index)
        return [attempts[index] for attempts in self.attempts] if error is None else error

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
        was_not_sent = (
            isinstance(error, RPCEncodeError) and self.attempts[rank][index] not in self._reached
        )
        have_others_run = any(
            each[index] in self._reached and not _never_ran(each[index].error)
            for each in self.attempts
        )
        if (_never_ran(error) or was_not_sent) and have_others_run:
            kind = RPCStreamingError if self._is_stream else RPCRemoteError
            error = kind(f"{error}; other ranks have run the call, so do not simply retry", error)
            self._first_errors[index] = rank, error
        return error

    def _share_in_common(self, arguments: Encoded) -> None:
        """Have a large payload for all the ranks written once, where they can all read it."""
        if arguments.size <= LARGE or len(arguments.payloads) > 1 or len(self._channels) == 1:
            return
        [parcel] = arguments.parcels
        for channel in self._channels:
            if parcel.common is None and channel.end is not None:
                parcel.common = channel.end.link.share_in_common(len(parcel))

    def _was_left_out(self, attempt: Attempt) -> bool:
        """A rank says "queued" of a call that it answers without having put it in the batch."""
        return attempt.is_queued or attempt not in self._reached

    def _in_the_batch(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        return [attempt for attempt in attempts if not self._was_left_out(attempt)]

    def _cancel_call(self, index: int) -> None:
        for channel, attempts in zip(self._channels, self.attempts, strict=True):
            if attempts[index].state != "done":
                channel.cancel(attempts[index])

    def _on_step(self, rank: int, index: int) -> None:
        attempt = self.attempts[rank][index]
        if attempt.state == "sent" or attempt.is_running:
            self._reached.add(attempt)
        if (error := attempt.error) is not None:
            self.fail(rank, error, index)
            if isinstance(error, RPCError) and self._channels[rank].make_error is not None:
                self._on_lost(rank, error)
            elif attempt.upload_ids and not attempt.has_failed_there:
                self._failed_uploads.add(index)
        # The caller's own stream has raised, so the call is cancelled, once every rank has it.
        if index in self._failed_uploads and _are_sent([each[index] for each in self.attempts]):
            self._failed_uploads.remove(index)
            self.is_suspect = True
            self._cancel_call(index)
        self.ticket.notify()


def _are_sent(attempts: Sequence[Attempt]) -> bool:
    """Or have failed to be."""
    return all(attempt.state in ("sent", "done") for attempt in attempts)


def _has_failed(attempt: Attempt) -> bool:
    return attempt.error is not None or attempt.has_failed_there


def _never_ran(error: BaseException | None) -> bool:
    return error is not None and (invites_retry(error) or isinstance(error, RPCMethodNotFound))
