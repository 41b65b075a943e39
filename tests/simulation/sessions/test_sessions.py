"""A quick batch of schedules with sessions, and proof that the checks catch a broken product."""

from trpc._runtime import Line
from trpc._server.end import ServerEnd
from trpc._server.session import ServedSession

from ..sabotage import sabotage_test
from . import check, plan, play, simulate


def test_a_batch_of_schedules_keeps_every_promise():
    sessions = [session for seed in range(200) for session in simulate(seed).calls]
    assert {session.outcome for session in sessions} >= {"result", "error", "cancelled"}
    left_as_it_opened = [s for s in sessions if s.openings and not s.was_entered]
    assert len(left_as_it_opened) > 10


def test_a_seed_replays_its_run_exactly():
    def trace(seed):
        return [(session.outcome, session.openings) for session in simulate(seed).calls]

    assert [trace(seed) for seed in range(15)] == [trace(seed) for seed in range(15)]


def always_commit(self, is_clean, on_leave=ServedSession.on_leave):
    on_leave(self, True)


def join_no_call(self):
    self._cancel_calls(but_one_way=False)
    return True


def jump_the_line(self, place, join=Line.join):
    join(self, place)
    self._places.move_to_end(place, last=False)


def never_resume_a_plain_generator(self, manager, context, error, leave=ServedSession._exit_plain):
    return leave(self, manager, context, error or GeneratorExit())


def serve_any_connection(self, arrival, within, admit=ServerEnd._admit):
    sessions = (c for c in self._all_calls if isinstance(c, ServedSession) and c.yielded)
    return admit(self, arrival, within or next(sessions, None))


SABOTAGES = [
    (ServedSession, "on_leave", always_commit, "commit"),
    (ServedSession, "_is_idle", join_no_call, "calls end first"),
    (Line, "join", jump_the_line, "in order"),
    (ServedSession, "_exit_plain", never_resume_a_plain_generator, "clean exit"),
    (ServerEnd, "_admit", serve_any_connection, "private"),
]


test_a_broken_promise_is_caught = sabotage_test(SABOTAGES, range(7, 5000, 10), plan, play, check)


def test_a_session_that_opens_as_middleware_gives_it_up_is_not_entered():
    _, retried = simulate(15857).calls
    assert retried.outcome == "result"
    assert [opening.closes for opening in retried.openings] == [["rolled back"], ["resumed"]]
