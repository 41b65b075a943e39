import itertools
import random

import pytest

from gpu_worker._router.index import BlockIndex


@pytest.mark.parametrize("seed", range(5))
def test_matches_equal_those_counted_worker_by_worker(seed):
    rng = random.Random(seed)
    index, held = BlockIndex(), {worker: set() for worker in (0, 1, 63, 64, 999)}
    for _ in range(500):
        worker, hashes = rng.choice(list(held)), rng.sample(range(12), 3)
        if rng.random() < 0.7:
            index.add(worker, hashes)
            held[worker].update(hashes)
        else:
            index.discard(worker, hashes)
            held[worker].difference_update(hashes)
        prompt = rng.sample(range(12), rng.randrange(8))
        counts = {w: len(list(itertools.takewhile(held[w].__contains__, prompt))) for w in held}
        assert index.matches(prompt, among=sum(1 << w for w in held)) == [
            sum(1 << w for w in held if counts[w] >= n) for n in range(max(counts.values()) + 1)
        ]
        assert len(index) == len(set().union(*held.values()))
