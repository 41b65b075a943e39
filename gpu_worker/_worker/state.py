"""What the engine has reported of itself, as feeds of stats and of cache events."""

import itertools
from typing import Any

from .._kv.mirror import CacheMirror
from .feed import Feed

Record = dict[str, Any]


class EngineState:
    """Lives on the event loop, so that a snapshot never waits for a step, nor slows one."""

    def __init__(self) -> None:
        self.latest_stats: Record = {}
        self._mirror = CacheMirror()
        self.stats: Feed[Record] = Feed(self._stats_snapshot, capacity=1024)
        self.events: Feed[Record] = Feed(self._mirror.snapshot)

    def update(self, stats: Record | None, events: list[Record]) -> None:
        if events:
            for event in events:
                self._mirror.apply(event)
            self.events.publish(events)
        if stats is not None:
            self.latest_stats = stats
            self.stats.publish([stats])

    def close(self, error: BaseException | None) -> None:
        self.stats.close(error)
        self.events.close(error)

    def _stats_snapshot(self) -> list[Record]:
        return [self.latest_stats] if self.latest_stats else []


class EventNumbering:
    """One reader's event ids. The engine's own would not rise through a snapshot."""

    def __init__(self) -> None:
        self._ids = itertools.count()

    def __call__(self, events: list[Record]) -> list[Record]:
        return [{**event, "event_id": next(self._ids)} for event in events]
