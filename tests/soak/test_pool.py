import anyio

from .pool import soak


def test_a_short_soak_of_a_pool_finds_no_problem():
    run = anyio.run(soak, 6, 1)
    assert run.problems == []
    assert run.counts["kills"]
    assert run.counts["calls answered"]
    assert run.counts["sessions committed"]
