"""Play many schedules: python -m tests.simulation --schedules N [--first-seed S]"""

import argparse
import gc
import os
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from itertools import count
from pprint import pprint

from . import groups, pools, sessions
from . import simulate as servers
from .simulate import replay_command

# What a seed plays, by its last digit. The other digits are for one server and its clients.
_SUBJECTS = {7: sessions, 8: pools, 9: groups}
_MOST_FAILURES = 10
_STUCK_SECONDS = 60
_ALARM_SECONDS = 5


def give_up_if_stuck(seed):
    """The mock clock cannot end a busy loop, or a hang in a task that is shielded."""
    # Alarms are counted, since a process that was suspended for any time gets only one.
    alarms = count(1)

    def on_alarm(_signal, frame):
        if next(alarms) * _ALARM_SECONDS >= _STUCK_SECONDS:
            traceback.print_stack(frame)
            print(f"seed {seed} is stuck\n{replay_command(seed)}", flush=True)
            os._exit(1)

    signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, _ALARM_SECONDS, _ALARM_SECONDS)


def show(subject, seed):
    schedule = subject.plan(seed)
    pprint(schedule, width=120, compact=True)
    ledger = subject.play(schedule)
    pprint((ledger.lives, dict(enumerate(ledger.calls)), ledger.batches), width=120, compact=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print each schedule and its ledger")
    args = parser.parse_args()
    gc.freeze()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job lacks it
    warnings.filterwarnings("ignore", "the call of|coroutine")  # built, and then interrupted
    outcomes = Counter()
    passed = failed = faults = 0
    started = time.process_time()
    for seed in range(args.first_seed, args.first_seed + args.schedules):
        subject = _SUBJECTS.get(seed % 10, servers)
        give_up_if_stuck(seed)
        try:
            if args.show:
                show(subject, seed)
            ledger = subject.simulate(seed)
        except (Exception, BaseExceptionGroup):
            print(f"seed {seed} failed:", flush=True)
            traceback.print_exc(file=sys.stdout)
            failed += 1
            if failed == _MOST_FAILURES:
                break
            continue
        passed += 1
        faults += ledger.faults_seen
        outcomes.update(type(c.error).__name__ if c.error else c.outcome for c in ledger.calls)
        if passed % 10_000 == 0:
            print(f"{passed:,} passed", flush=True)
    signal.alarm(0)
    each = 1000 * (time.process_time() - started) / max(passed + failed, 1)
    print(
        f"{outcomes.total():,} calls:", ", ".join(f"{n:,} {o}" for o, n in outcomes.most_common())
    )
    print(f"{faults:,} crashes and Ctrl-Cs reached the program")
    print(f"{passed:,} schedules passed, {failed} failed; {each:.1f} ms of CPU each")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
