"""From a seed to a verdict."""

from .checks import check
from .schedule import plan
from .world import play


def simulate(seed, plan=plan, play=play, check=check):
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


def replay_command(seed):
    return f"replay: python -m tests.simulation --first-seed {seed} --schedules 1 --show"
