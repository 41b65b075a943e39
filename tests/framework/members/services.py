"""What the members of the tests' pools and groups are made of."""

import asyncio
import ctypes
import dataclasses
import itertools
import logging
import os
import signal
import threading
import time
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

import trpc

from ..faults.subject import Subject
from ..faults.watching import PATIENCE


async def until(members, condition):
    with anyio.fail_after(PATIENCE):
        await members.wait_until(condition)


def is_gone(pid):
    return not Path(f"/proc/{pid}").exists()


def rank():
    return int(os.environ["RANK"])


@dataclasses.dataclass
class Query:
    text: str


class Replica(Subject):
    """Its constructor fails while the file `broken` exists."""

    def __init__(self, broken=None):
        super().__init__()
        if broken and os.path.exists(broken):
            raise FileNotFoundError("no such checkpoint")

    async def environment(self, *names):
        return [os.environ.get(name) for name in names]

    async def pid_after(self, event):
        await self.wait_for(event)
        return os.getpid()

    async def pids_after(self, event, first=False):
        if first:
            yield os.getpid()
        yield await self.pid_after(event)

    async def count_and_die(self, diary):
        with open(diary, "a") as file:
            file.write("x")
        os._exit(3)

    @trpc.batched(idempotent=True)
    async def count_batch_and_die(self, diaries):
        await self.count_and_die(diaries[0])

    async def log(self, level, text):
        logging.getLogger("app.model").log(level, "%s!", text, extra={"step": 7})

    @trpc.batched()
    def shout(self, queries: list[Query]) -> list[Query]:
        return [Query(query.text.upper()) for query in queries]

    async def sum_after(self, event, array):
        await self.wait_for(event)
        return int(array.sum())

    async def fail_and_stay(self):
        threading.Thread(target=threading.Event().wait).start()
        await self.fail("out of memory")

    async def divide(self, a, b):
        return a / b


def fails_if_told():
    if os.environ["FAIL"] == "yes":
        raise FileNotFoundError("no such checkpoint")
    threading.Event().wait()


class Rank(Replica):
    def __init__(self):
        super().__init__()
        self._thread = threading.get_ident()
        self._released = threading.Event()
        self._steps = []

    def step(self, value, ballast=None):
        assert threading.get_ident() == self._thread
        self._steps.append(value)
        return rank(), value

    def steps(self):
        return self._steps

    def act(self, action):
        """Plain, and so out of reach of a cancellation, like a collective."""
        self._steps.append(action)
        if action == "raise":
            raise ValueError("bad shard")
        if action == "block":
            self._released.wait()
        return action

    async def release(self):
        self._released.set()

    async def has_begun(self, action):
        return action in self._steps

    def numbers(self, count=None, failing_rank=None):
        for number in itertools.islice(itertools.count(), count):
            if number == 1 and rank() == failing_rank:
                raise ValueError("bad shard")
            yield 10 * rank() + number


def rank_that_dies_while_it_starts(moment):
    if rank() == 1:
        Path(moment).write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    threading.Event().wait()


def rank_that_dies_once_it_serves():
    if rank() == 0:
        threading.Event().wait()
    threading.Timer(0.3, os._exit, [3]).start()
    return Subject()


class Collective:
    def __init__(self):
        import torch.distributed as dist

        size = int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=rank(), world_size=size)

    @trpc.endpoint
    def total(self, number):
        import torch

        if number == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        torch.distributed.all_reduce(total := torch.tensor(number))
        return total.item()


class Threaded(Replica):
    """Its plain methods hold a thread until the test lets them go."""

    def __init__(self):
        super().__init__()
        self._released = threading.Event()
        self._loop = asyncio.get_running_loop()
        self._state = None

    def plain_pid(self):
        return os.getpid()

    def hold(self):
        self._loop.call_soon_threadsafe(self._write, "holding")
        self._released.wait()
        return os.getpid()

    def hold_with_the_gil(self, fifo):
        libc = ctypes.PyDLL(None)
        libc.close(libc.open(fifo.encode(), os.O_WRONLY))
        libc.pause()

    @trpc.batched(max_size=2, max_wait=0)
    def hold_batch(self, items):
        return [self.hold()] * len(items)

    def held_pids(self):
        yield os.getpid()
        yield self.hold()

    def record(self, number):
        if number == "poison":
            os._exit(9)
        time.sleep(0.002)
        return number

    async def release(self):
        self._released.set()

    async def load(self, state):
        self._state = state

    async def state(self):
        return self._state

    async def add_to_each(self, array, numbers):
        async for number in numbers:
            yield int(array.sum()) + number


@asynccontextmanager
async def fails_in_its_teardown():
    yield Replica()
    raise OSError("the checkpoint was not saved")
