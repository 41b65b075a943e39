"""A large value for all of a group's ranks is written once, and is still each rank's own."""

import os

import numpy as np
import pytest

import trpc
from trpc._limits import COPIED_AT_ONCE
from trpc._transport import linux
from trpc._transport.shared_memory import MOST_SEGMENTS

from ..transport.arrays import MIB, Arrays, filled, holds_only, segment_of

pytestmark = pytest.mark.skipif(not linux.is_available, reason="it needs memfd")


class Rank(Arrays):
    async def add_rank(self, array):
        array += int(os.environ["RANK"])
        self._kept = array
        return segment_of(array)

    async def kept_values(self):
        return np.unique(self._kept).tolist()

    async def look(self, array, value):
        assert holds_only(array, value)
        return segment_of(array)

    async def fork_with(self, array, value):
        checked, self._tell = os.pipe()
        if not (child := os.fork()):
            os.read(checked, 1)
            os._exit(0 if holds_only(array, value) else 1)
        self._child = child

    def child_saw_no_change(self):
        os.write(self._tell, b".")
        return os.waitpid(self._child, 0)[1] == 0


async def test_ranks_share_one_copy_that_nobody_else_changes():
    async def segments_of_later_calls():
        return {(await ranks.look(filled(n), n))[0] for n in range(20, 32)}

    async with trpc.group(Rank, size=2) as ranks:
        for size in (COPIED_AT_ONCE + MIB, 2 * MIB):
            first, second = await ranks.add_rank(filled(5, size))
            assert first == second is not None
            later = await segments_of_later_calls()
            assert len(later) <= 4
            assert first not in later
            assert await ranks.kept_values() == [[5], [6]]
        await ranks.fork_with(filled(7), 7)
        await segments_of_later_calls()
        assert await ranks.child_saw_no_change() == [True, True]


def test_memory_that_is_sealed_for_ranks_cannot_be_mapped_for_writing():
    fd = linux.create_sealed_memory(MIB)
    try:
        ours = linux.map_file(fd)
        linux.add_last_seal(fd, is_read_only=True)
        ours[0] = 1
        assert linux.map_file(fd, is_private=True)[0] == 1
        with pytest.raises(PermissionError):
            linux.map_file(fd)
    finally:
        os.close(fd)


class Keeper:
    def __init__(self):
        self._kept = []

    def keep(self, array):
        self._kept.append(array)

    def count_whole(self):
        return sum(holds_only(array, n) for n, array in enumerate(self._kept))


async def test_ranks_may_keep_more_values_than_they_may_map():
    count = 5 * MOST_SEGMENTS
    async with trpc.group(Keeper, size=5) as ranks:
        for n in range(count):
            await ranks.keep(filled(n, MIB + 4096))
        assert await ranks.count_whole() == [count] * 5
