"""Sessions, on one server and in a pool, through deaths, cancellations and rolls."""

from functools import partial

from ..simulate import simulate as _simulate
from .checks import check
from .schedule import plan
from .world import play

simulate = partial(_simulate, plan=plan, play=play, check=check)

__all__ = ["check", "plan", "play", "simulate"]
