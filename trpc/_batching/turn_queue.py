"""The queue of one batch that a group has formed. Every rank runs the same items in one order."""

from typing import Any

from .._server.turn import Turn
from .queue import Batch, Queue

# Middleware that lets only so many calls through at once would hold the others back for ever.
_LONGEST_WAIT_FOR_A_CALL = 30.0


class TurnQueue(Queue):
    """It never splits a batch, since the other ranks might not. The group does that."""

    _may_split = False

    def __init__(self, turn: Turn, *queue_arguments: Any) -> None:
        super().__init__(*queue_arguments)
        self._turn = turn
        self._filled = turn.changed

    def _is_filled(self) -> bool:
        return len(self._waiting) >= self._turn.unanswered

    async def _collect(self, batch: Batch) -> None:
        runtime, turn, waiting = batch.owner.runtime, self._turn, self._waiting
        await turn.changed.wait_for(lambda: self._is_filled() or not turn.not_arrived, runtime)
        is_whole = await turn.changed.wait_for(self._is_filled, runtime, _LONGEST_WAIT_FOR_A_CALL)
        if self._batch is not batch:
            return
        batch.is_collecting = False
        # By their ids, since middleware may have let them through in another order on this rank.
        for item in sorted(waiting, key=lambda item: item.call.id if item.call else 0):
            del waiting[item]
            batch.add(item)
            if item.call is not None:
                turn.in_the_batch.add(item.call.id)
        if not is_whole:
            message = (
                f"a group's batch of {self._function.name!r} lacks calls that the server's "
                f"middleware has held back for {_LONGEST_WAIT_FOR_A_CALL:g} s; let max_size through"
            )
            self._fail(batch, RuntimeError(message))
