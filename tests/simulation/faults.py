"""Ctrl-C at any point of trpc's code, and crashes of trpc's own tasks."""

import os
import signal
import sys
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from unittest.mock import patch

import trpc
from trpc._client.channel import Channel
from trpc._connection.base import Connection
from trpc._runtime import Block
from trpc._server.call import ServerCall
from trpc._transport.memory import _MemoryLink

# Whose task this is: "server", or the number of a client.
side = ContextVar("side")

# A step that each of our tasks takes.
CRASH_SITES = {
    "reader": (_MemoryLink, "receive"),
    "sender": (_MemoryLink, "drain"),
    "connection": (_MemoryLink, "open"),
    "handshake": (Connection, "on_ready"),
    "dialer": (Channel, "_dial"),
    "call": (ServerCall, "_answer"),
}
_SOURCE = os.path.dirname(trpc.__file__)


class Bug(Exception):
    """What a crashing task raises."""


class Faults:
    """`on_crash` is told the side whose block has just been hit by a Bug or a KeyboardInterrupt."""

    def __init__(self, ledger, on_crash):
        self._ledger = ledger
        self._on_crash = on_crash
        self._patches = ExitStack()

    @contextmanager
    def watching(self):
        crash = Block._crash

        def note_and_crash(block, error):
            if isinstance(error, Bug | KeyboardInterrupt):
                self._on_crash(side.get())
            crash(block, error)

        with patch.object(Block, "_crash", note_and_crash):
            try:
                yield
            finally:
                self.disarm()

    def crash_at(self, site):
        """The next task that gets there."""

        def crash(*args):
            self._patches.close()
            self._ledger.faults_raised += 1
            raise Bug(site)

        self._patches.enter_context(patch.object(*CRASH_SITES[site], crash))

    def interrupt_after(self, steps):
        """A real SIGINT, once trpc has entered so many functions or returned from C."""

        def count(frame, event, argument):
            nonlocal steps
            # Python looks for signals there, but not as it passes through an `await` to resume.
            code = frame.f_code
            is_entry = event == "call" and frame.f_lineno == code.co_firstlineno
            if (is_entry or event == "c_return") and code.co_filename.startswith(_SOURCE):
                steps -= 1
                if steps < 0:
                    sys.setprofile(None)
                    self._ledger.faults_raised += 1
                    signal.raise_signal(signal.SIGINT)

        sys.setprofile(count)
        self._patches.callback(sys.setprofile, None)

    def disarm(self):
        self._patches.close()
