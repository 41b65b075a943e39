"""Nurseries of processes: a pool of replicas, and a group of ranks.

To a client, each of them is a destination, as one server's channel is. So verbs, middleware,
streams and the blocking API are a plain client's, and only the encoded request takes another way.

- `blocks` has `pool`, `group` and `members`. `view` and `member` are what `members` shows.
- `supervisor` is what pools and groups share: the members' tasks, and those of one-way calls.
- `pool` decides who the members are, and `keeper` keeps one running. `dispatch` runs a call on one
  of them, once the `queue` has found the `least_busy` of those whose `replica` has room.
- `resolving` is a pool whose members are the addresses of a name.
- `group` is a folder. It runs each call on all ranks, in one order.
- `launcher` starts one member, in the `environment` that it needs. `trpc.ray` has another launcher.
"""

from .group import each
from .member import Member
from .view import Members

__all__ = ["Member", "Members", "each"]
