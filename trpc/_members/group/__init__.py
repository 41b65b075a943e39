"""A group: each call runs on every rank, and every rank does the same things in the same order.

- `ranks` has the group itself. It keeps the ranks, which live and die together, and takes calls.
- `order` runs a call in its turn. A `ticket` is a call's place in that order, and a `broadcast` is
  its attempts on all ranks.
- `batches` forms the batches of a batched method, and runs each in one turn.
- `streams` gives each step of a plain generator a turn, and `rows` joins the ranks' items.
- `shares` has `each`.
"""

from .ranks import Group
from .shares import each

__all__ = ["Group", "each"]
