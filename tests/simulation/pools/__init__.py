"""Schedules for a pool: its calls, and members that die, stall, drain, retire and get stuck."""

from functools import partial

from ..simulate import simulate as _simulate
from .checks import check
from .schedule import plan
from .world import play

simulate = partial(_simulate, plan=plan, play=play, check=check)
