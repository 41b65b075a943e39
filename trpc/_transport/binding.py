"""Listening sockets. We bind them ourselves: libzmq deletes whatever is at an ipc:// path."""

import errno
import os
import socket
import stat
import weakref
from contextlib import suppress
from dataclasses import replace

from . import forks
from .address import Address

_BACKLOG = 4096


class Binding:
    """A listening socket, and its file if it has one."""

    def __init__(self, address: Address) -> None:
        """Takes a TCP address by number."""
        self.address = address
        self.socket = socket.socket(address.family)
        self._remove_file: weakref.finalize[..., Binding] | None = None
        self._fd = self.socket.fileno()
        try:
            if address.has_port:
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                self.socket.bind((address.place, address.port))
                self.address = replace(address, port=self.socket.getsockname()[1])
            elif address.is_abstract:
                self.socket.bind(address.socket_name)
            else:
                self._bind_file(address.place)
            self.socket.listen(_BACKLOG)
            self.socket.setblocking(False)
        except OSError as error:
            self.close()
            reason = error.strerror or error
            raise OSError(error.errno, f"cannot serve on {address}: {reason}") from None
        forks.guard(self._fd)

    def _bind_file(self, path: str) -> None:
        remove_if_stale(path)
        self.socket.bind(path)
        # Also at exit, for a program that never closes its server.
        self._remove_file = weakref.finalize(self, _remove_own, path, os.lstat(path), os.getpid())
        os.chmod(path, 0o600)  # nobody can connect before `listen`

    def close(self) -> None:
        # The file goes first: once the socket is closed, another server may take the path.
        if self._remove_file is not None:
            self._remove_file()
        forks.forget(self._fd)
        self.socket.close()


def remove_if_stale(path: str) -> None:
    try:
        mode = os.lstat(path).st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(mode):
        raise OSError(errno.EEXIST, "the path exists and is not a socket; choose another")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) not in (errno.ECONNREFUSED, errno.ENOENT):
            raise OSError(errno.EADDRINUSE, "the address is in use by a live server")
    with suppress(FileNotFoundError):
        os.unlink(path)


def _remove_own(path: str, bound: os.stat_result, owner: int) -> None:
    with suppress(FileNotFoundError):
        if os.getpid() == owner and os.path.samestat(os.lstat(path), bound):
            os.unlink(path)
