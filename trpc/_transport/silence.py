"""Telling a silent network from a busy peer, on a TCP socket.

A peer that holds the GIL says nothing, but its kernel still acknowledges what we send. So a peer is
lost only when those acknowledgements stop. On an idle connection, the kernel's keep-alive finds
that out. With data in flight the kernel sends no keep-alive and retries for a quarter of an hour,
so we read its counters. TCP_USER_TIMEOUT would not do: it also drops a live peer that is not
reading.
"""

import socket
import struct
import sys
from contextlib import suppress

from .._runtime import Runtime

# From Linux's `struct tcp_info`: unanswered probes, unacknowledged segments, and the milliseconds
# since we last sent data, received data and received an acknowledgement.
_TCP_INFO = struct.Struct("3xB20xI16xI4xII")
_TCP_RTO_MAX_MS = 44  # from Linux 6.15 on
_LONGEST_PAUSE = 120  # seconds: the most that TCP_RTO_MAX_MS takes
_MOST_PROBES = 127


def keep_alive(sock: socket.socket, timeout: float) -> None:
    """Have the kernel probe an idle peer, and give up within `timeout`, or 2 s if that is more."""
    pause = int(min(max(timeout / 5, 1), _LONGEST_PAUSE))
    # The kernel's timers may be late by an eighth.
    probes = int(min(max(0.88 * timeout / pause - 1, 1), _MOST_PROBES))
    idle_option = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", 0)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, idle_option, pause)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, pause)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, probes)
    if sys.platform == "linux":
        # Otherwise, the longer a peer has not been reading, the more rarely it is probed.
        with suppress(OSError):  # an older kernel
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, 1000 * pause)


async def wait_for_silence(runtime: Runtime, sock: socket.socket, timeout: float) -> None:
    """Return once the peer's kernel owes an answer, and has given none for nearly `timeout`.

    It also returns if the socket has been closed. No event tells of silence, so this has to look.
    """
    step = timeout / 8
    owed_since: float | None = None
    while True:
        await runtime.waiter().wait(step if sys.platform == "linux" else None)
        if sock.fileno() < 0:
            return
        is_owed, silent_for = _look(sock)
        now = runtime.now()
        if not is_owed:
            owed_since = None
        elif owed_since is None or silent_for < now - owed_since:
            owed_since = now
        # An idle peer may have been quiet for long, and still needs time to answer.
        elif now - owed_since >= 1.5 * step and silent_for >= timeout - step:
            return


def _look(sock: socket.socket) -> tuple[bool, float]:
    """Whether an answer is owed, and the seconds since the peer was last heard."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    probes, unacknowledged, since_sent, since_data, since_ack = _TCP_INFO.unpack(info)
    # A live peer that has no room answers data without acknowledging it. And it answers only two
    # probes a second, so one unanswered probe means nothing.
    is_owed = (unacknowledged > 0 and since_sent <= since_ack) or probes > 1
    return is_owed, min(since_data, since_ack) / 1000
