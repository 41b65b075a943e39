"""Choosing whoever has the fewest calls in flight, in constant time."""

from collections import OrderedDict, defaultdict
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
        self._candidates: set[T] = set()
        self._lowest = 0

    def __contains__(self, candidate: T) -> bool:
        return candidate in self._candidates

    def __len__(self) -> int:
        return len(self._candidates)

    def add(self, candidate: T) -> None:
        if not self._candidates or candidate.load < self._lowest:
            self._lowest = candidate.load
        self._candidates.add(candidate)
        self._buckets[candidate.load][candidate] = None

    def discard(self, candidate: T) -> None:
        if candidate in self._candidates:
            self._candidates.remove(candidate)
            del self._buckets[candidate.load][candidate]
            self._lowest = min((other.load for other in self._candidates), default=0)

    def take(self) -> T | None:
        """The least busy candidate, whose load now counts one more call."""
        if not self._candidates:
            return None
        bucket = self._buckets[self._lowest]
        candidate = bucket.popitem(last=False)[0]
        candidate.load += 1
        self._buckets[candidate.load][candidate] = None
        if not bucket:
            self._lowest += 1
        return candidate

    def release(self, candidate: T) -> None:
        candidate.load -= 1
        if candidate in self._candidates:
            del self._buckets[candidate.load + 1][candidate]
            self._buckets[candidate.load][candidate] = None
            if candidate.load < self._lowest:
                self._lowest = candidate.load
