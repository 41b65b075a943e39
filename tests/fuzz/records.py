"""The records of `unix://`, and the descriptors beside them, through a real socket."""

import asyncio
import fcntl
import os
import select
import socket
import struct
from contextlib import contextmanager

from trpc._errors import ProtocolError
from trpc._runtime import current_runtime
from trpc._transport.shared_memory import Budget
from trpc._transport.unix_link import UnixLink

from .trees import bytes_of

_SEGMENT_SIZE = 4096


@contextmanager
def _descriptor(kind):
    """A sealed segment, one that is not sealed, an empty one, or no segment at all."""
    if kind == 3:
        fd = os.eventfd(0)
    else:
        fd = os.memfd_create("fuzz", os.MFD_ALLOW_SEALING)
        os.ftruncate(fd, 0 if kind == 2 else _SEGMENT_SIZE)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, 0 if kind == 1 else fcntl.F_SEAL_SHRINK)
    try:
        yield fd
    finally:
        os.close(fd)


def _record(part):
    match part:
        case [int(kind), int(value)]:
            return struct.pack(">II", kind % 2**32, value % 2**32)
    return bytes_of(part)[:40_000]


def play_records(steps):
    open_before = len(os.listdir("/proc/self/fd"))
    loss = asyncio.run(_play(steps))
    assert len(os.listdir("/proc/self/fd")) == open_before, "a descriptor has leaked"
    if loss is not None:
        raise loss


async def _play(steps):
    """Returns the ProtocolError with which the link gave up, if it did."""
    runtime = current_runtime()
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    theirs.setblocking(False)
    link = UnixLink(runtime, ours, Budget(4 * _SEGMENT_SIZE))
    async with runtime.open_nursery() as nursery:
        await link.open(nursery, lambda: None)
        try:
            for step in steps:
                match step:
                    case ["write", list(parts), int(kind), int(count)]:
                        with _descriptor(kind % 4) as fd:
                            data = b"".join(map(_record, parts))[:60_000]
                            socket.send_fds(theirs, [data], [fd] * (count % 7))
                        await _read_all(link, ours)
                    case ["lend"]:
                        link.send(b"frame", link.share(_SEGMENT_SIZE))
        except ProtocolError as error:
            return ProtocolError(*error.args)  # its traceback would keep a segment mapped
        finally:
            link.close()
            theirs.close()
    return None


async def _read_all(link, sock):
    while select.select([sock], [], [], 0)[0]:
        for _, attachment in await link.receive():
            assert attachment is None or bytes(attachment) == bytes(_SEGMENT_SIZE)
