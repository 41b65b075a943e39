"""A group whose ranks are servers in memory, under callers that leave and ranks that fail."""

from functools import partial

from ..simulate import simulate as _simulate
from .checks import check
from .schedule import plan
from .world import play

simulate = partial(_simulate, plan=plan, play=play, check=check)
