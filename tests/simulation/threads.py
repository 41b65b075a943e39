"""Threads that take turns with the loop, so that plain handlers can be simulated too.

They are real threads, and run trpc's real code. But only one of them, or else the loop, runs at any
moment, and they wait by the mock clock. So a schedule still replays exactly.
"""

import math
import threading
from collections import deque
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import trio

from trpc._runtime import condition, threads


class _Thread(threading.Thread):
    def __init__(self, turns, *, target, name, daemon):
        super().__init__(name=name, daemon=daemon)
        self.has_returned = False
        self.turn = threading.Lock()
        self.turn.acquire()
        self._turns = turns
        self._body = target

    def start(self):
        super().start()
        self._turns.living.add(self)
        self._turns.make_ready(self)

    def run(self):
        self.turn.acquire()
        try:
            self._body()
        finally:
            self.has_returned = True
            self._turns.loops_turn.release()

    def join(self, timeout=None):
        self._turns.run_ready()
        self._turns.changed.set()  # a thread may have set a timer


class _Waiter:
    """One wait of one thread."""

    def __init__(self, turns):
        self._turns = turns
        self._thread = None
        self._is_woken = False

    def wake(self):
        self._is_woken = True
        if (thread := self._thread) is not None:
            self._thread = None
            self._turns.timers.pop(self, None)
            self._turns.make_ready(thread)

    def wait(self, timeout=math.inf):
        if not self._is_woken:
            thread = self._thread = threading.current_thread()
            if timeout != math.inf:
                self._turns.timers[self] = self._turns.now() + timeout
            self._turns.loops_turn.release()
            thread.turn.acquire()


class _Queue:
    def __init__(self, turns):
        self._turns = turns
        self._items = deque()
        self._waiters = deque()

    def put(self, item):
        self._items.append(item)
        if self._waiters:
            self._waiters.popleft().wake()

    def get(self):
        while not self._items:
            self._waiters.append(waiter := _Waiter(self._turns))
            waiter.wait()
        return self._items.popleft()


class Turns:
    def __init__(self):
        #: The mock clock, for any thread.
        self.now = trio.lowlevel.current_clock().current_time
        self.living = set()
        self.timers = {}
        self.changed = trio.Event()
        self.loops_turn = threading.Lock()
        self.loops_turn.acquire()
        self._ready = deque()
        self._is_running_threads = False

    def make_ready(self, thread):
        self._ready.append(thread)
        if not self._is_running_threads:
            self.changed.set()

    def run_ready(self):
        """The loop stands still until each thread has returned, or waits."""
        self._is_running_threads = True
        while self._ready:
            thread = self._ready.popleft()
            thread.turn.release()
            self.loops_turn.acquire()
            if thread.has_returned:
                threading.Thread.join(thread)
                self.living.remove(thread)
        self._is_running_threads = False

    async def run(self):
        while True:
            for waiter in [waiter for waiter, due in self.timers.items() if due <= self.now()]:
                waiter.wake()
            self.run_ready()
            self.changed = trio.Event()
            with trio.move_on_at(min(self.timers.values(), default=math.inf)):
                await self.changed.wait()


@asynccontextmanager
async def taking_turns():
    """Within the block, every thread that trpc starts takes turns. `living` has those left over."""
    turns = Turns()
    stand_in = SimpleNamespace(
        Thread=partial(_Thread, turns), current_thread=threading.current_thread
    )
    with (
        patch.object(threads, "threading", stand_in),
        patch.object(threads, "SimpleQueue", partial(_Queue, turns)),
        patch.object(condition, "_ThreadWaiter", partial(_Waiter, turns)),
        patch.object(condition, "time", SimpleNamespace(monotonic=turns.now)),
    ):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(turns.run)
            try:
                yield turns
            finally:
                turns.run_ready()
                nursery.cancel_scope.cancel()
