"""`spawn`: a server in a child process that the caller's block owns."""

from .parent import Spawned, spawn
from .plan import Plan, make_plan

__all__ = ["Plan", "Spawned", "make_plan", "spawn"]
