"""`spawn`: a server in a child process that the caller's block owns."""

from .heritage import Heritage
from .parent import Spawned, spawn
from .plan import ChildOptions, Plan, make_plan

__all__ = ["ChildOptions", "Heritage", "Plan", "Spawned", "make_plan", "spawn"]
