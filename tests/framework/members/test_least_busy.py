from hypothesis import given
from hypothesis import strategies as st

from trpc._members.least_busy import LeastBusy


class Candidate:
    load = 0


@given(st.lists(st.tuples(st.sampled_from("addtttrx"), st.integers(0, 3)), max_size=60))
def test_it_always_finds_the_least_busy_of_those_that_have_room(steps):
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
        elif step == "t":
            with_room = present - {candidate}
            found = chooser.find(with_room.__contains__)
            assert (found is None) == (not with_room)
            if found is not None:
                assert found in with_room
                assert found.load == min(other.load for other in with_room)
                chooser.charge(found)
