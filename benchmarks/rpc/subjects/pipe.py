"""A yardstick: `multiprocessing.Pipe` to a forked child, with pickle and no RPC.

Values are pickled plainly. `Connection.send` would move a tensor into shared memory, which takes
longer and changes the sender's tensor.
"""

import functools
import multiprocessing
import pickle
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from multiprocessing.connection import Connection
from typing import Any

from ..catalog import Subject
from ..client import Client


def _send(pipe: Connection, value: object) -> None:
    pipe.send_bytes(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))


def _answer(pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()
    while True:
        try:
            _send(pipe, pipe.recv())
        except EOFError:
            return


@functools.cache
def _start_child() -> Connection:
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    context.Process(target=_answer, args=(theirs, ours), daemon=True).start()
    theirs.close()
    return ours


class PipeClient(Client):
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    async def echo(self, value: object) -> Any:
        _send(self._pipe, value)
        return self._pipe.recv()


@asynccontextmanager
async def connect(subject: Subject, address: str) -> AsyncIterator[Client]:
    yield PipeClient(_start_child())
