"""Breaking trpc on purpose, to show that a simulation would notice."""

import pytest

from .ledger import Violation
from .simulate import simulate


def sabotage_test(sabotages, seeds, plan, play, check):
    """A test for each `(owner, name, replacement, promise)`, on the schedules of `seeds`."""

    def broken_promises(seed):
        schedule = plan(seed)
        ledger = play(schedule)
        check(schedule, ledger)
        return {violation.promise for violation in ledger.violations}

    names = [replacement.__name__ for _, _, replacement, _ in sabotages]

    @pytest.mark.parametrize(("owner", "name", "replacement", "promise"), sabotages, ids=names)
    def test(monkeypatch, owner, name, replacement, promise):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, replacement)
            seed = next((seed for seed in seeds if promise in broken_promises(seed)), None)
            assert seed is not None
            with pytest.raises(Violation, match=f"--first-seed {seed} "):
                simulate(seed, plan, play, check)
        assert not broken_promises(seed)

    return test
