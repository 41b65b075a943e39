"""Choosing whoever has the fewest calls in flight, in constant time if that one has room."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar


class Loaded(Protocol):
    load: int


T = TypeVar("T", bound=Loaded)


class LeastBusy(Generic[T]):
    """Candidates in one bucket for each load. Equals take turns.

    A load changes only by one, so the lowest bucket is always known without a search. A candidate
    that has been discarded keeps its `load`, and its calls are still released here.
    """

    def __init__(self) -> None:
        self._buckets: defaultdict[int, OrderedDict[T, None]] = defaultdict(OrderedDict)
        self._candidates: dict[T, None] = {}
        self._lowest = 0

    def __contains__(self, candidate: T) -> bool:
        return candidate in self._candidates

    def __len__(self) -> int:
        return len(self._candidates)

    def __iter__(self) -> Iterator[T]:
        return iter(list(self._candidates))

    def add(self, candidate: T) -> None:
        if not self._candidates or candidate.load < self._lowest:
            self._lowest = candidate.load
        self._candidates[candidate] = None
        self._buckets[candidate.load][candidate] = None

    def discard(self, candidate: T) -> None:
        if self._candidates.pop(candidate, True) is None:
            del self._buckets[candidate.load][candidate]
            self._lowest = min((other.load for other in self._candidates), default=0)

    def find(self, has_room: Callable[[T], bool]) -> T | None:
        """The least busy of the candidates that have room."""
        if not self._candidates:
            return None
        if has_room(first := next(iter(self._buckets[self._lowest]))):
            return first
        return min(filter(has_room, self._candidates), key=lambda each: each.load, default=None)

    def charge(self, candidate: T) -> None:
        """Count one more call for one of the candidates."""
        del self._buckets[candidate.load][candidate]
        candidate.load += 1
        self._buckets[candidate.load][candidate] = None
        if not self._buckets[self._lowest]:
            self._lowest += 1

    def release(self, candidate: T) -> None:
        candidate.load -= 1
        if candidate in self._candidates:
            del self._buckets[candidate.load + 1][candidate]
            self._buckets[candidate.load][candidate] = None
            if candidate.load < self._lowest:
                self._lowest = candidate.load
