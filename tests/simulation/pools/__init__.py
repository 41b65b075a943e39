"""Schedules for a pool: its calls, and members that die, stall, drain, retire and get stuck."""

from ..simulate import replay_command
from .checks import check
from .schedule import plan
from .world import play


def simulate(seed):
    """Returns the ledger, or raises the first violation. Any error says how to replay it."""
    try:
        schedule = plan(seed)
        ledger = play(schedule)
        check(schedule, ledger)
        if ledger.violations:
            raise ledger.violations[0]
    except BaseException as error:
        error.add_note(replay_command(seed))
        raise
    return ledger
