"""Waiting for calls to fail and for processes to end."""

import os
import select
import signal
from contextlib import contextmanager

import anyio
import pytest

import trpc
from trpc._transport.linux import open_pidfd

# A wait that only a broken promise can use up.
PATIENCE = 20
# With this heartbeat, news that comes within PATIENCE was not brought by a heartbeat.
NO_HEARTBEAT = {"heartbeat_timeout": 3600}
OTHER_BACKEND = {"trio": "asyncio", "asyncio": "trio"}

# Processes are dear, so each transport gets one back end for the client and the other for the
# server. ipc:// and tcp:// share their code, and unix:// runs both ways round.
_PAIRS = [("unix", "trio"), ("unix", "asyncio"), ("ipc", "trio"), ("tcp", "asyncio")]
on_each_transport_of_a_child = pytest.mark.parametrize(
    ("remote_address", "backend"), _PAIRS, indirect=["remote_address"]
)
on_each_transport = pytest.mark.parametrize(
    ("remote_address", "backend"), [*_PAIRS, ("tls", "trio")], indirect=["remote_address"]
)


async def error_of(call, kind=trpc.RPCError):
    with anyio.fail_after(PATIENCE), pytest.raises(kind) as caught:
        await call
    return caught.value


async def read_to_the_end(stream):
    return [item async for item in stream]


class Outcomes(list):
    """The results and errors of calls that run side by side, in the order of their ends."""

    def __init__(self, tasks):
        self._tasks = tasks

    def start(self, call):
        self._tasks.start_soon(self._record, call)

    async def _record(self, call):
        try:
            with anyio.fail_after(PATIENCE):
                self.append(await call)
        except trpc.RPCError as error:
            self.append(error)


async def ready(client):
    with anyio.fail_after(PATIENCE):
        await trpc.connection(client).wait_ready()


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)


@contextmanager
def all_end(*pids):
    """Checks that processes which are alive on entry end after the block. Survivors are killed."""
    handles = {pid: open_pidfd(pid) for pid in pids}
    try:
        assert not select.select(handles.values(), [], [], 0)[0]
        yield
        survivors = [pid for pid in pids if not select.select([handles[pid]], [], [], PATIENCE)[0]]
        assert not survivors
    finally:
        for pid, handle in handles.items():
            if not select.select([handle], [], [], 0)[0]:
                os.kill(pid, signal.SIGKILL)
            os.close(handle)


def descriptor_count(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))
