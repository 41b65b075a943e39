"""Keeps our sockets out of forked children.

A child (a DataLoader's worker, say) that held its parent's sockets would hide the parent's death
from its peers, and keep its address taken.
"""

import os

_guarded: dict[tuple[int, int], tuple[int, int]] = {}
# This process's id, to be read without a system call.
pid = os.getpid()


def _identity(fd: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(fd)
    except OSError:  # libzmq closes descriptors on a thread of its own
        return None
    return status.st_dev, status.st_ino


def guard(fd: int, owner: object = None) -> None:
    """Give an `owner` if the close is heard of late, when the number may be another socket's."""
    if (identity := _identity(fd)) is not None:
        _guarded[fd, id(owner)] = identity


def forget(fd: int, owner: object = None) -> None:
    _guarded.pop((fd, id(owner)), None)


def _let_go_in_child() -> None:
    global pid
    pid = os.getpid()
    if not _guarded:
        return
    # Replaced, not closed: the objects that the child inherited will close these numbers.
    nothing = os.open(os.devnull, os.O_RDWR)
    for (fd, _), identity in _guarded.items():
        if _identity(fd) == identity:
            os.dup2(nothing, fd, inheritable=False)
    os.close(nothing)
    _guarded.clear()


os.register_at_fork(after_in_child=_let_go_in_child)
