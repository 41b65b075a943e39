"""Ranks whose results show whether they have done the same things in the same order."""

import itertools
import os
import random
import sys
import threading
import time
from datetime import timedelta

import anyio

import trpc

from ..faults.subject import Subject
from .services import rank


def count_steps():
    """Returns a function that ends the count of this thread's function calls, and gives it."""
    steps = itertools.count()
    sys.setprofile(lambda *_: next(steps))
    return lambda: sys.setprofile(None) or next(steps)


class Diarist(Subject):
    """Each rank is slow at other moments, and writes down what it does."""

    def __init__(self, diary=None):
        super().__init__()
        self._deeds = []
        self._diary = diary
        self._silences = 0
        self._released = threading.Event()
        self._random = random.Random(rank())

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        if self._diary is not None:
            with open(f"{self._diary}{rank()}", "w") as file:
                file.write(repr(self._deeds))

    def _do(self, deed):
        self._deeds.append(deed)
        if deed == "block":
            self._released.wait()
        if deed == "overloaded":
            raise trpc.RPCOverloaded("no room")
        time.sleep(self._random.choice((0, 0, 0.002)))
        return deed

    def deeds(self):
        return self._deeds

    async def has_begun(self, deed):
        return deed in self._deeds

    async def release(self):
        self._released.set()

    def plain(self, deed):
        return self._do(deed)

    async def coroutine(self, deed):
        return self._do(deed)

    def steps(self, deeds, cleanup="cleanup"):
        try:
            for deed in deeds:
                yield self._do(deed)
        finally:
            self._do(cleanup)

    async def async_steps(self, deeds):
        for deed in deeds:
            yield self._do(deed)

    async def silence(self):
        if not self._silences:
            self._no_silence = anyio.Event()
        self._silences += 1
        try:
            yield rank()
            await anyio.sleep_forever()
        finally:
            self._silences -= 1
            if not self._silences:
                self._no_silence.set()

    async def wait_for_silences(self):
        if self._silences:
            await self._no_silence.wait()

    async def count_steps(self):
        self._steps = count_steps()

    async def steps_counted(self):
        return self._steps()

    @trpc.batched(max_size=4, max_wait=60)
    def four(self, items, ballasts):
        """Each caller gets the whole batch."""
        self._deeds.append(items)
        if "block" in items:
            self._released.wait()
        if "poison" in items:
            raise ValueError("poison")
        if "overloaded" in items:
            raise trpc.RPCOverloaded("no room")
        return [KeyError(item) if item == "bad" else items for item in items]

    @trpc.batched(max_size=4, max_wait=60, idempotent=True)
    def idempotent_four(self, items):
        self._deeds.append(items)
        if "poison" in items:
            raise ValueError("poison")
        return items

    @trpc.batched(max_size=3, max_wait=0.002)
    async def some(self, items):
        await anyio.sleep(self._random.choice((0, 0.003)))
        self._deeds.append(items)
        return [items] * len(items)


async def gatekeeper(request, proceed):
    """Each rank lets calls through in another order, and answers some of them itself."""
    await anyio.sleep(random.choice((0, 0.002, 0.005)))
    if request.args[:1] == ["forbidden"]:
        raise PermissionError("forbidden")
    if request.args[:1] == ["cached"]:
        return "from the cache"
    return await proceed()


class FailsToSave:
    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        if rank() == 1:
            raise OSError("the disk is full")

    def step(self):
        return rank()


class Reducer:
    """Each result is a sum over the ranks, and so is wrong if the collectives were mispaired."""

    def __init__(self):
        import torch.distributed as dist

        size, limit = int(os.environ["WORLD_SIZE"]), timedelta(seconds=30)
        dist.init_process_group("gloo", os.environ["INIT_METHOD"], limit, size, rank())
        self._random = random.Random(rank())
        self._mismatches = 0

    def _sum(self, numbers):
        """Every collective has one shape, or gloo itself would notice most mistakes."""
        import torch

        time.sleep(self._random.choice((0, 0, 0.0005, 0.002)))
        padded = [*numbers, *[0] * (8 - len(numbers))]
        torch.distributed.all_reduce(sums := torch.tensor(padded) * (rank() + 1))
        self._mismatches += sums.tolist() != [3 * number for number in padded]
        return sums.tolist()[: len(numbers)]

    def mismatches(self):
        """Also in collectives whose results nobody got."""
        return self._mismatches

    def plain(self, number):
        return self._sum([number])[0]

    @trpc.batched(max_size=8, max_wait=0.001)
    def batched(self, numbers):
        return self._sum(numbers)

    def generator(self, number):
        try:
            for step in range(4):
                yield self._sum([number + step])[0]
        finally:
            self._sum([-number])
