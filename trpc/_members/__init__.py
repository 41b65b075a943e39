"""Nurseries of processes: a pool of replicas, and a group of ranks.

To a client, each of them is a destination, as one server's channel is. So verbs, middleware,
streams and the blocking API are a plain client's, and only the encoded request takes another way.

- `blocks` has `pool`, `group` and `members`. `view` and `member` are what `members` shows.
- `supervisor` is what pools and groups share: the members' tasks, and those of one-way calls.
- `pool` decides who the members are, and `keeper` keeps one running. `dispatch` runs a call on one
  of them, once the `queue` has found the `least_busy` of those whose `replica` has room.
- `group` runs calls on all ranks in one order. A `ticket` is a call's place in that order, and a
  `broadcast` its attempts. `rows` joins the ranks' streams, and `shares` has `each`.
- `launcher` starts one member, in the `environment` that it needs. `trpc.ray` has another launcher.
"""

from .blocks import group, members, pool
from .member import Member
from .shares import each
from .view import Members

__all__ = ["Member", "Members", "each", "group", "members", "pool"]
