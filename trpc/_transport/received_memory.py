"""A segment as its receiver maps it: shared until this process forks, and private from then on.

Arrays are used in place, so a fork would share them with its parent. A mapping that was private
all along would avoid that, but each write would copy a page, and the segment could not be reused.
So there are two mappings. The second, private one is never touched until a fork, when it takes the
place of the first. It shows the same bytes, and the sender never writes to that segment again.

A segment that several processes have been given is mapped privately from the start.
"""

import os
import threading
import weakref

from . import linux


class ReceivedMemory:
    def __init__(self, fd: int, *, is_common: bool = False) -> None:
        self.memory = linux.map_file(fd, is_private=is_common)
        self.is_common = is_common
        self.has_forked = False
        self._unmap_spare = None
        if is_common:
            return
        # Made now, since it needs the descriptor, and to keep those would use them all up.
        self._spare = linux.map_spare(fd, len(self.memory))
        self._unmap_spare = weakref.finalize(self, linux.unmap, self._spare, len(self.memory))
        self._unmap_spare.atexit = False

    def begin_loan(self) -> None:
        """Arrays are about to be made of it."""
        _on_loan.add(self)
        if _forking_threads:  # too late for the hook of that fork
            self.make_private()

    def end_loan(self) -> None:
        _on_loan.discard(self)

    def make_private(self) -> None:
        with _lock:
            self.has_forked = True
            if self._unmap_spare is not None and self._unmap_spare.detach():
                linux.move_spare(self._spare, self.memory)


_on_loan: set[ReceivedMemory] = set()
_forking_threads: set[int] = set()
# A thread must not fork while another is halfway through `make_private`.
_lock = threading.RLock()


def _before_fork() -> None:
    _forking_threads.add(threading.get_ident())
    for memory in _on_loan.copy():
        memory.make_private()


def _after_fork_in_parent() -> None:
    _forking_threads.discard(threading.get_ident())


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()  # a thread that held it does not exist here
    _forking_threads.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
