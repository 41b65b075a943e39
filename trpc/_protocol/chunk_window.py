"""How many bytes of chunks may be on their way at once.

Small calls and heartbeats queue behind them, so the window is as small as keeps the link full. It
grows while acknowledgements come about as fast as they ever have, and shrinks when they come late,
which means that chunks are waiting in a queue somewhere.
"""

import math
from collections import deque

from .._limits import MIB

SMALLEST = 2 * MIB
LARGEST = 32 * MIB
# A shorter round trip is mostly the work at its two ends, which a larger window would not speed up.
_SHORTEST_ROUND_TRIP = 0.002


class ChunkWindow:
    def __init__(self) -> None:
        self.size = SMALLEST
        self.in_flight = 0
        self._sent = 0
        # For each chunk in flight: the total that had been sent with it, and when.
        self._marks: deque[tuple[int, float]] = deque()
        self._fastest = math.inf

    def is_full(self) -> bool:
        return self.in_flight >= self.size

    def spend(self, size: int, now: float) -> None:
        self.in_flight += size
        self._sent += size
        self._marks.append((self._sent, now))

    def acknowledge(self, size: int, now: float) -> None:
        was_needed = 2 * self.in_flight >= self.size
        self.in_flight -= size
        sent_at = None
        while self._marks and self._marks[0][0] <= self._sent - self.in_flight:
            sent_at = self._marks.popleft()[1]
        if sent_at is None:
            return
        round_trip = now - sent_at
        self._fastest = min(self._fastest, round_trip)
        if self._fastest < _SHORTEST_ROUND_TRIP or round_trip > 2 * self._fastest:
            self.size = max(SMALLEST, self.size - size // 2)
        elif was_needed and round_trip < 1.5 * self._fastest:
            self.size = min(LARGEST, self.size + size // 2)
