"""`trpc.map`: a block that calls a function for each item, a bounded number at a time.

The block's nursery has one task that reads the items, and one task for each call. They meet the
user, who may be on another thread, in a `Window`.
"""

from .block import map
from .results import MapResults

__all__ = ["MapResults", "map"]
