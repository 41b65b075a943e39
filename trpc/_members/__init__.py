"""Nurseries of processes: a pool of replicas, and a group of ranks.

To a client, each of them stands where a connection's channel would. So verbs, middleware, streams
and the blocking API are a plain client's, and only what is submitted takes another way:

- `blocks` has `pool` and `group`, and `member` what `members` shows of them.
- `pool` sends each call to one member, chosen by `least_busy`, and restarts members that die.
- `group` keeps the ranks' calls in one order, and `broadcast` is one call on all of them.
- `launcher` starts one member, in the `environment` that it needs. `trpc.ray` has another launcher.
"""

from .blocks import group, members, pool
from .member import Member
from .shares import each
from .view import Members

__all__ = ["Member", "Members", "each", "group", "members", "pool"]
