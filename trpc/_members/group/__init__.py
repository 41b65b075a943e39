"""A group: each call runs on every rank, and every rank does the same things in the same order.

- `ranks` has the group itself. It keeps the ranks, which live and die together, and takes calls.
- `order` runs a call in its turn. A `ticket` is a call's place in that order, and a `broadcast` is
  its attempts on all ranks.
- `batches` forms the batches of a batched method, and runs each in one turn.
- `streams` gives each step of a plain generator a turn, and `rows` joins the ranks' items.
- `by_address` is a group of servers that are already running.
- `shares` has `each`.
"""

from .by_address import GroupByAddress, RankConnector
from .ranks import Group
from .shares import each

__all__ = ["Group", "GroupByAddress", "RankConnector", "each"]
