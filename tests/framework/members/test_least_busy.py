from hypothesis import given
from hypothesis import strategies as st

from trpc._members.least_busy import LeastBusy


class Candidate:
    load = 0


@given(st.lists(st.tuples(st.sampled_from("addtttrx"), st.integers(0, 3)), max_size=60))
def test_it_always_takes_a_candidate_with_the_lowest_load(steps):
    chooser, candidates, present = LeastBusy(), [Candidate() for _ in range(4)], set()
    for step, number in steps:
        candidate = candidates[number]
        if step in "ad":
            chooser.add(candidate)
            present.add(candidate)
        elif step == "x":
            chooser.discard(candidate)
            present.discard(candidate)
        elif step == "r" and candidate.load:
            chooser.release(candidate)
        elif step == "t" and present:
            lowest = min(other.load for other in present)
            taken = chooser.take()
            assert taken in present
            assert taken.load == lowest + 1
        elif step == "t":
            assert chooser.take() is None
