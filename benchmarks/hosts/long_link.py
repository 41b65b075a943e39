"""A link with a long round trip and no other limit, for kernels that have no netem."""

import os
import socket
import threading
import time
from fcntl import F_SETPIPE_SZ, fcntl
from queue import Queue

from .harness import HOST, MIB, Announce

# The bytes wait in pipes, so that the relay copies none, and leaves the cores to what is measured.
_PIPES = 256


def relay(announce: Announce, port: int, round_trip: float) -> None:
    with socket.create_server((HOST, 0)) as listener:
        announce(listener.getsockname()[1])
        while True:
            ends = listener.accept()[0], socket.create_connection((HOST, port))
            for source, target in (ends, ends[::-1]):
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=_carry, args=(source, target, round_trip / 2)).start()


def _carry(source: socket.socket, target: socket.socket, delay: float) -> None:
    empty: Queue[tuple[int, int]] = Queue()
    full: Queue[tuple[float, int, tuple[int, int]]] = Queue()
    for _ in range(_PIPES):
        empty.put(pipe := os.pipe())
        fcntl(pipe[1], F_SETPIPE_SZ, MIB)

    def deliver() -> None:
        while True:
            due, size, pipe = full.get()
            if (wait := due - time.monotonic()) > 0:
                time.sleep(wait)
            while size:
                size -= os.splice(pipe[0], target.fileno(), size)
            empty.put(pipe)

    threading.Thread(target=deliver).start()
    while size := os.splice(source.fileno(), (pipe := empty.get())[1], MIB):
        full.put((time.monotonic() + delay, size, pipe))
