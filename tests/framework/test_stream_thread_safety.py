"""Any thread may close a stream, at any step of the work that another does on it."""

import itertools
import sys

from trpc._connection.stream import NO_ITEM, Inlet
from trpc._runtime import Condition, current_runtime


def interrupt_at(step, work, interruption):
    """Run `interruption` where CPython could switch threads. Returns whether `work` got so far."""
    left = step

    def hook(frame, event, _):
        nonlocal left
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith("trpc"):
            left -= 1
            if left == -1:
                sys.setprofile(None)
                interruption()

    sys.setprofile(hook)
    try:
        work()
    finally:
        sys.setprofile(None)
    return left < 0


async def test_items_that_arrive_as_a_stream_is_closed_are_dropped(backend):
    for step in itertools.count():
        inlet = Inlet(current_runtime(), "count")
        inlet.attach(bytes, lambda items, size: None, 8, 8)
        if not interrupt_at(step, lambda inlet=inlet: inlet.put([b"late"]), inlet.close):
            break
        assert inlet.take() is NO_ITEM
        assert inlet.is_used_up()
    assert step > 1


def test_ctrl_c_leaves_each_waiter_woken_or_still_to_be_woken():
    class Waiter:
        is_woken = False

        def wake(self):
            self.is_woken = True

    def press_ctrl_c():
        raise KeyboardInterrupt

    for step in itertools.count():
        condition, waiters = Condition(), [Waiter(), Waiter()]
        condition.waiters.update(dict.fromkeys(waiters))
        try:
            interrupt_at(step, condition.notify, press_ctrl_c)
        except KeyboardInterrupt:
            condition.notify()  # as the `with` block of a stream does, on its way out
            assert all(waiter.is_woken for waiter in waiters)
        else:
            break
    assert step > 1
