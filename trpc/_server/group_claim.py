"""Which group a server is a rank of. Two groups' collectives would pair up with each other."""

from collections.abc import Iterable

from .._protocol import Joined
from .._runtime import Condition, Runtime
from .call import RunningBatch


class GroupClaim:
    """A group holds it from its JOIN until it has hung up, and what it was running has ended."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._group: str | None = None
        self._is_connected = False
        self._batches: list[RunningBatch] = []  # a batch can outlive all of its calls
        self._changed = Condition()

    async def take(self, group: str, patience: float) -> str:
        """One of `Joined`. A group that has only just left gets `patience` seconds to be gone."""
        await self._changed.wait_for(
            lambda: group == self._group or self._is_free(), self._runtime, patience
        )
        if group == self._group:
            return Joined.TWICE
        if not self._is_free():
            return Joined.TAKEN if self._is_connected else Joined.FINISHING
        self._group, self._is_connected, self._batches = group, True, []
        self._changed.notify()
        return Joined.YES

    def note_hang_up(self, batches: Iterable[RunningBatch]) -> None:
        self._is_connected, self._batches = False, list(batches)

    def release(self) -> None:
        """The group has hung up, and its calls have ended."""
        self._group = None
        self._changed.notify()

    def _is_free(self) -> bool:
        return self._group is None and all(batch.task is None for batch in self._batches)
