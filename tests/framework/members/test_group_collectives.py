"""Real collectives pair up rightly, whatever a group's callers do.

TRPC_TEST_GROUP_ANSWERS says how many answers to check. `nox -s soak-group` asks for 10,000.
"""

import itertools
import os
import random
from collections import Counter
from contextlib import suppress

import anyio
import pytest

import trpc

from .ranks import Reducer

ANSWERS = int(os.environ.get("TRPC_TEST_GROUP_ANSWERS", "400"))


@pytest.mark.worker
@pytest.mark.timeout(120 + ANSWERS // 10)
async def test_batches_generators_and_plain_calls_all_reduce_at_once_and_are_always_right():
    rng, numbers, answers, left = random.Random(0), itertools.count(10, 10), Counter(), Counter()

    async def call(method, number, timeout):
        if method != "generator":
            sums = await getattr(ranks, method)(number).remote_async(timeout=timeout)
            assert sums == [3 * number] * 2
            answers[method] += 1
            return
        window = rng.choice((1, None))
        async with ranks.generator(number).remote_streaming(timeout=timeout, window=window) as rows:
            async for sums in rows:
                assert sums == [3 * number] * 2
                answers[method] += 1
                number += 1
                if rng.random() < 0.15:
                    break

    async def keep_calling(method):
        while answers.total() < ANSWERS or len(answers) < 3 or len(left) < 3:
            await anyio.sleep(rng.choice((0, 0.001, 0.003)))
            timeout = rng.uniform(0.001, 0.05) if rng.random() < 0.15 else None
            has_ended = False
            with anyio.move_on_after(rng.uniform(0, 0.05) if rng.random() < 0.15 else None):
                with suppress(trpc.RPCTimeout):
                    await call(method, next(numbers), timeout)
                    has_ended = True
            if not has_ended:
                left[method] += 1

    async with trpc.group(Reducer, 2) as ranks:
        async with anyio.create_task_group() as tasks:
            for method in ["batched"] * 6 + ["generator", "plain"] * 2:
                tasks.start_soon(keep_calling, method)
        assert await ranks.mismatches() == [0, 0]
    print(f"right answers: {dict(answers)}; calls cancelled or timed out: {dict(left)}")
